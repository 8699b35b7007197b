"""What the log shows of the pseudo-labels, and the warning when they collapse to one class."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from common.task import Logged, Rows, Sums
from segmentation.unlabelled.objective import pixels_with_data

# A collapse is a teacher that is sure of most pixels, and gives nearly all of them one class.
_MOSTLY_CONFIDENT = 0.5
_NEARLY_ALL = 0.99
_TOO_RARE = 0.1  # The other classes' share, over theirs in the masks. A background may truly fill 99% of the images.


def count_pixels(rows: Rows, classes: int, ignore_index: int) -> dict[str, jax.Array]:
    """For `Losses.counts`."""

    def by_class(labels: jax.Array) -> jax.Array:
        return (labels.ravel() == jnp.arange(classes)[:, None]).sum(1)

    return {
        "unlabelled_pixels": pixels_with_data(rows),
        "confident_pixels": by_class(rows["pseudo_labels"]),
        "labelled_pixels": jnp.where(jnp.arange(classes) == ignore_index, 0, by_class(rows["mask"])),
    }


def log_pixels(counts: Sums, names: Sequence[str]) -> Logged:
    """From the totals of `count_pixels` over some steps, and the classes' names."""
    confident = counts["confident_pixels"]
    commonest = int(np.argmax(confident))
    confident_share = float(confident.sum() / max(counts["unlabelled_pixels"], 1))
    commonest_share = float(confident[commonest] / max(confident.sum(), 1))
    fields = {"confident_share": confident_share, "pseudo_commonest_share": commonest_share}

    labelled = counts["labelled_pixels"]
    share_in_masks = labelled[commonest] / max(labelled.sum(), 1)
    has_lost_others = 1 - commonest_share < _TOO_RARE * (1 - share_in_masks)
    if not (confident_share > _MOSTLY_CONFIDENT and commonest_share > _NEARLY_ALL and has_lost_others):
        return Logged(fields)
    warning = (
        f"the pseudo-labels have collapsed to one class: {commonest_share:.1%} are {names[commonest]!r}, "
        f"which has {share_in_masks:.1%} of the labelled pixels.\n"
        "  If that lasts, see that the unlabelled images are like the labelled ones. Then raise\n"
        "  config.unlabelled.confidence, lower config.unlabelled.weight, or start from a supervised run's weights."
    )
    return Logged(fields, warning)
