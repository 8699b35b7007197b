"""Tries a user's loss terms on ignored pixels before step 1, since the first batch may have none."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from common.config.pieces import Piece
from common.data.plans import Row
from common.layers.mode import Mode
from common.task import Rows
from common.training.terms import compute_terms
from segmentation.loss.outputs import Outputs
from segmentation.models import Forward

_ROWS = 2


def try_ignored_labels(
    pieces: Mapping[str, Piece], build_model: Callable[[nnx.Rngs], Any], row: Row, classes: int, ignore_index: int
) -> None:
    """Refuses a term that is finite on labelled crops, but not once some pixels are ignored. `row` is a blank one.

    The model's outputs are made up, so a term that runs the model itself is left to the trial of the first step.
    """
    pieces = {name: piece for name, piece in pieces.items() if not (piece.takes("model") or piece.takes("mode"))}
    if not pieces:
        return
    rng = np.random.default_rng(0)
    rows: dict[str, Any] = {name: np.ones((_ROWS, *blank.shape), blank.dtype) for name, blank in row.items()}
    shapes = jax.eval_shape(lambda images: build_model(nnx.Rngs(0)).forward(images, Mode()), rows["image"])
    forward = jax.tree.map(lambda one: rng.random(one.shape, np.float32), shapes)

    labels = [n for n in range(classes) if n != ignore_index]
    labelled = rng.choice(labels, rows["mask"].shape).astype(rows["mask"].dtype)
    partly_ignored = labelled.copy()
    partly_ignored[:, :, ::2] = ignore_index
    with_padding_row = labelled.copy()
    with_padding_row[-1] = ignore_index

    for name, piece in pieces.items():
        is_finite = _finite_check(name, piece, forward, ignore_index)
        if not is_finite(rows | {"mask": labelled}):
            continue  # The made-up outputs may be to blame.
        if not is_finite(rows | {"mask": partly_ignored}):
            raise piece.mistake(
                f'gives NaN or infinity, or such a gradient, where a pixel is ignored: rows["mask"] is {ignore_index} '
                "there, which is no class. Index by outputs.labels, which has 0 there, and sum with where=outputs.mask."
            )
        if not is_finite(rows | {"mask": with_padding_row}):
            raise piece.mistake(
                "gives NaN or infinity, or such a gradient, for a row with no labelled pixel, such as one that pads a "
                "batch. Divide by jnp.maximum(count, 1), or return the count as the Term's size."
            )


def _finite_check(name: str, piece: Piece, forward: Forward, ignore_index: int) -> Callable[[Rows], bool]:
    """A function that says whether the term and its gradient are finite for some rows."""

    @jax.jit
    @jax.value_and_grad
    def total(forward: Forward, rows: Rows) -> jax.Array:
        outputs = Outputs(forward, rows["mask"], ignore_index, align_corners=False)
        return compute_terms({name: piece}, outputs, rows)[name].total

    def is_finite(rows: Rows) -> bool:
        with jax.default_device(jax.local_devices(backend="cpu")[0]):  # An accelerator's memory is for the step.
            return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(total(forward, rows)))

    return is_finite
