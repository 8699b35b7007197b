"""The loss of classes that may overlap: binary cross-entropy and Dice, on a sigmoid for each class.

The labels have a layer for each class, which holds 1, 0 or the ignore label.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from common.io.errors import Refusal
from common.ops.upsample import upsample_logits
from common.task import Term
from segmentation.loss.balance import BALANCES, positive_weights
from segmentation.loss.objective import Objective, TotalAndSize, make_objective


@dataclasses.dataclass(frozen=True)
class SigmoidObjective(Objective):
    """`class_weights` are for the pixels that have the class, as PyTorch's `pos_weight` is."""

    def terms(self, logits: jax.Array, labels: jax.Array, ignore_index: int, aligned: bool = False) -> dict[str, Term]:
        weights = {"cross_entropy": 1.0, "dice": self.dice}

        @jax.checkpoint  # So that only one image's full-size logits exist at a time.
        def of_image(one: tuple[jax.Array, jax.Array]) -> dict[str, TotalAndSize]:
            coarse, layers = one
            fine = upsample_logits(coarse[None], layers.shape[:2], aligned)[0]
            labelled = layers != ignore_index
            losses = binary_losses(fine, layers, ignore_index, self.class_weights, self.label_smoothing)
            parts = {"cross_entropy": (losses.sum(), labelled.sum(dtype=jnp.float32))}
            if self.dice:
                parts["dice"] = _dice(jax.nn.sigmoid(fine) * labelled, layers == 1)
            return parts

        each = jax.lax.map(of_image, (logits, labels))
        return {name: Term(total.sum(), size.sum(), weights[name]) for name, (total, size) in each.items()}


def binary_losses(
    logits: jax.Array,
    labels: jax.Array,
    ignore_index: int,
    class_weights: tuple[float, ...] = (),
    label_smoothing: float = 0.0,
) -> jax.Array:
    """Nats for each class of each pixel. An ignored one gets 0."""
    targets = (1 - label_smoothing) * (labels == 1) + label_smoothing / 2
    present = np.array(class_weights or 1, np.float32) * targets * jax.nn.log_sigmoid(logits)
    absent = (1 - targets) * jax.nn.log_sigmoid(-logits)
    return jnp.where(labels != ignore_index, -present - absent, 0)


def _dice(probabilities: jax.Array, truth: jax.Array) -> TotalAndSize:
    """One less the soft Dice coefficient, for each class that the image has. Both are (height, width, classes)."""
    true = truth.sum((0, 1))
    overlap = (probabilities * truth).sum((0, 1))
    losses = 1 - 2 * overlap / jnp.maximum(probabilities.sum((0, 1)) + true, 1)
    return losses.sum(where=true > 0), (true > 0).sum()


def make_sigmoid_objective(loss: ConfigDict, shares: np.ndarray) -> SigmoidObjective:
    """From `config.loss`, and the share of the training pixels that has each class."""
    for field in "ohem", "lovasz":
        if loss[field]:
            raise Refusal(f"config.loss.{field} is for a softmax. With --multi_label, set it to 0, and try loss.dice.")
    fields = dataclasses.asdict(make_objective(loss, shares))
    if loss.balance:
        fields["class_weights"] = tuple(positive_weights(BALANCES[loss.balance], shares).tolist())
    return SigmoidObjective(**fields)
