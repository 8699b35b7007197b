"""What a segmenter is trained to lower: cross-entropy with its refinements, Dice and Lovász.

Whatever looks at many pixels together looks at one image's, so no term depends on how a batch is split.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from common.io.errors import Refusal
from common.layers.mode import Mode
from common.task import Losses, Rows, Term
from segmentation.loss.balance import BALANCES
from segmentation.loss.pixelwise import full_size, upsampled_cross_entropy


@dataclasses.dataclass(frozen=True)
class Objective:
    """Fields as in `config.loss`. In its methods, arrays are (phases, classes, pixels) of one image."""

    class_weights: tuple[float, ...] = ()
    label_smoothing: float = 0.0
    ohem: float = 0.0
    ohem_keep: float = 0.1
    dice: float = 0.0
    lovasz: float = 0.0

    def terms(self, logits: jax.Array, labels: jax.Array, ignore_index: int, aligned: bool = False) -> dict[str, Term]:
        """For coarse logits, upsampled to the labels' size."""
        if not (self.class_weights or self.label_smoothing or self.ohem or self.dice or self.lovasz):
            return {"cross_entropy": upsampled_cross_entropy(logits, labels, ignore_index, aligned)}
        weights = {"cross_entropy": 1.0, "dice": self.dice, "lovasz": self.lovasz}
        losses = {"cross_entropy": self._cross_entropy, "dice": _dice, "lovasz": _lovasz}

        @jax.checkpoint  # So that only one image's full-size logits exist at a time.
        def of_image(one: tuple[jax.Array, jax.Array]) -> dict[str, tuple[jax.Array, jax.Array]]:
            log_probs, truth = full_size(*one, ignore_index, aligned)
            return {name: loss(log_probs, truth) for name, loss in losses.items() if weights[name]}

        each = jax.lax.map(of_image, (logits, labels))
        return {name: Term(total.sum(), size.sum(), weights[name]) for name, (total, size) in each.items()}

    def _cross_entropy(self, log_probs: jax.Array, truth: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Weighted and smoothed as PyTorch's is: the size is the sum of the true classes' weights."""
        classes, counted = truth.shape[1], truth.any(1, keepdims=True)
        if self.ohem:
            sure = jax.lax.stop_gradient(jnp.where(truth, log_probs, 0).sum(1, keepdims=True))
            ranked = jnp.sort(jnp.where(counted, sure, jnp.inf).ravel())
            hardest = ranked[jnp.maximum(jnp.ceil(self.ohem_keep * counted.sum()).astype(int) - 1, 0)]
            counted &= (sure < np.log(self.ohem)) | (sure <= hardest)
        weights = counted * np.array(self.class_weights or (1,) * classes, np.float32)[:, None]
        targets = (1 - self.label_smoothing) * truth + self.label_smoothing / classes
        return -(weights * targets * log_probs).sum(), (weights * truth).sum()


def _dice(log_probs: jax.Array, truth: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One less the soft Dice coefficient, for each class that the image has."""
    probs = jnp.exp(log_probs) * truth.any(1, keepdims=True)
    overlap, predicted, true = ((x * 1.0).sum((0, 2)) for x in (probs * truth, probs, truth))
    return (1 - 2 * overlap / jnp.maximum(predicted + true, 1)).sum(where=true > 0), (true > 0).sum()


def _lovasz(log_probs: jax.Array, truth: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Lovász-softmax (Berman et al., 2018), for each class that the image has."""
    errors = jnp.where(truth, 1 - jnp.exp(log_probs), jnp.exp(log_probs)) * truth.any(1, keepdims=True)
    errors, truth = (x.swapaxes(0, 1).reshape(x.shape[1], -1) for x in (errors, truth))
    order = jnp.argsort(-jax.lax.stop_gradient(errors))
    errors, truth = (jnp.take_along_axis(x, order, 1) for x in (errors, truth))
    true = truth.sum(1, keepdims=True)
    lost = 1 - (true - truth.cumsum(1)) / jnp.maximum(true + (~truth).cumsum(1), 1)  # Were all so far wrong.
    return (errors * jnp.diff(lost, prepend=0.0)).sum(where=true > 0), (true > 0).sum()


def make_objective(loss: ConfigDict, pixels: np.ndarray) -> Objective:
    """From `config.loss`, and each class's training pixels."""
    fields = loss.to_dict()
    fields.pop("terms", None)
    if (balance := fields.pop("balance")) and loss.class_weights:
        raise Refusal("config.loss has both class_weights and a balance to compute them by. Set one to nothing.")
    if loss.class_weights and len(loss.class_weights) != len(pixels):
        raise Refusal(
            f"config.loss.class_weights has {len(loss.class_weights)} weights for {len(pixels)} classes. Give one each."
        )
    weights = BALANCES[balance](pixels / max(pixels.sum(), 1)) if balance else loss.class_weights
    return Objective(**fields | {"class_weights": tuple(map(float, weights))})


_PLAIN = Objective()


def scene_loss(model: Any, rows: Rows, mode: Mode, ignore_index: int = 255, objective: Objective = _PLAIN) -> Losses:
    # A padding row's mask is all ignored, so it needs no care here.
    targets = rows["mask"], ignore_index, model.head.align_corners
    if not getattr(model, "auxiliary_weight", 0):
        return Losses(objective.terms(model.coarse_logits(rows["image"], mode), *targets))
    logits, extra = model.both_logits(rows["image"], mode)
    auxiliary = dataclasses.replace(objective, dice=0, lovasz=0).terms(extra, *targets)["cross_entropy"]
    return Losses(objective.terms(logits, *targets) | {"auxiliary": auxiliary._replace(weight=model.auxiliary_weight)})
