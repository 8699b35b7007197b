"""Cross-entropy with class weights, label smoothing and OHEM, and the Dice and Lovász-softmax losses.

Whatever looks at many pixels together looks at one image's, so no term depends on how a batch is split.
Below, `log_probs` and the one-hot `truth` are one image's, as `pixelwise.full_size` gives them.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from common.io.errors import Refusal
from common.task import Term
from segmentation.loss.balance import BALANCES
from segmentation.loss.pixelwise import full_size, upsampled_cross_entropy

TotalAndSize = tuple[jax.Array, jax.Array]


@dataclasses.dataclass(frozen=True)
class Objective:
    """Fields as in `config.loss`."""

    class_weights: tuple[float, ...] = ()
    label_smoothing: float = 0.0
    ohem: float = 0.0
    ohem_keep: float = 0.1
    dice: float = 0.0
    lovasz: float = 0.0
    cross_entropy: float = 1.0  # `scene_loss` applies this weight, which the auxiliary head does not share.

    def terms(self, logits: jax.Array, labels: jax.Array, ignore_index: int, aligned: bool = False) -> dict[str, Term]:
        """Those with a weight, for coarse logits. They share one pass, which upsamples an image at a time."""
        if not (self.class_weights or self.label_smoothing or self.ohem or self.dice or self.lovasz):
            return {"cross_entropy": upsampled_cross_entropy(logits, labels, ignore_index, aligned)}
        weights = {"cross_entropy": 1.0, "dice": self.dice, "lovasz": self.lovasz}
        losses = {"cross_entropy": self._cross_entropy, "dice": _dice, "lovasz": _lovasz}

        @jax.checkpoint  # So that only one image's full-size logits exist at a time.
        def of_image(one: tuple[jax.Array, jax.Array]) -> dict[str, TotalAndSize]:
            log_probs, truth = full_size(*one, ignore_index, aligned)
            return {name: loss(log_probs, truth) for name, loss in losses.items() if weights[name]}

        each = jax.lax.map(of_image, (logits, labels))
        return {name: Term(total.sum(), size.sum(), weights[name]) for name, (total, size) in each.items()}

    def _cross_entropy(self, log_probs: jax.Array, truth: jax.Array) -> TotalAndSize:
        """Weighted and smoothed as PyTorch's is: the size is the sum of the true classes' weights."""
        classes = truth.shape[1]
        counted = truth.any(1, keepdims=True)
        if self.ohem:
            true_log_probs = jax.lax.stop_gradient(jnp.where(truth, log_probs, 0).sum(1, keepdims=True))
            hardest_first = jnp.sort(jnp.where(counted, true_log_probs, jnp.inf).ravel())
            least_kept = jnp.ceil(self.ohem_keep * counted.sum()).astype(int)
            last_kept = hardest_first[jnp.maximum(least_kept - 1, 0)]
            counted &= (true_log_probs < np.log(self.ohem)) | (true_log_probs <= last_kept)
        weights = counted * np.array(self.class_weights or np.ones(classes), np.float32)[:, None]
        targets = (1 - self.label_smoothing) * truth + self.label_smoothing / classes
        return -(weights * targets * log_probs).sum(), (weights * truth).sum()


def _dice(log_probs: jax.Array, truth: jax.Array) -> TotalAndSize:
    """One less the soft Dice coefficient, for each class that the image has."""

    def by_class(x: jax.Array) -> jax.Array:
        return (x * 1.0).sum((0, 2))

    probs = jnp.exp(log_probs) * truth.any(1, keepdims=True)
    overlap = by_class(probs * truth)
    predicted = by_class(probs)
    true = by_class(truth)
    losses = 1 - 2 * overlap / jnp.maximum(predicted + true, 1)
    return losses.sum(where=true > 0), (true > 0).sum()


def _lovasz(log_probs: jax.Array, truth: jax.Array) -> TotalAndSize:
    """Lovász-softmax (Berman et al., 2018), for each class that the image has."""
    classes = truth.shape[1]
    errors = jnp.where(truth, 1 - jnp.exp(log_probs), jnp.exp(log_probs)) * truth.any(1, keepdims=True)
    errors = errors.swapaxes(0, 1).reshape(classes, -1)
    truth = truth.swapaxes(0, 1).reshape(classes, -1)
    order = jnp.argsort(-jax.lax.stop_gradient(errors))
    errors = jnp.take_along_axis(errors, order, 1)
    truth = jnp.take_along_axis(truth, order, 1)
    true = truth.sum(1, keepdims=True)
    # The Jaccard loss if every pixel up to this one were wrong.
    jaccard = 1 - (true - truth.cumsum(1)) / jnp.maximum(true + (~truth).cumsum(1), 1)
    return (errors * jnp.diff(jaccard, prepend=0.0)).sum(where=true > 0), (true > 0).sum()


def make_objective(loss: ConfigDict, pixels: np.ndarray) -> Objective:
    """From `config.loss`, and each class's training pixels."""
    if loss.balance and loss.class_weights:
        raise Refusal("config.loss has both class_weights and a balance to compute them by. Set one to nothing.")
    if loss.class_weights and len(loss.class_weights) != len(pixels):
        raise Refusal(
            f"config.loss.class_weights has {len(loss.class_weights)} weights for {len(pixels)} classes. Give one each."
        )
    if not (loss.cross_entropy or loss.dice or loss.lovasz or loss.terms):
        raise Refusal("config.loss.cross_entropy is 0, and nothing replaces it. Add a term to config.loss.terms.")
    weights = loss.class_weights
    if loss.balance:
        weights = BALANCES[loss.balance](pixels / max(pixels.sum(), 1))
    return Objective(
        class_weights=tuple(map(float, weights)),
        label_smoothing=loss.label_smoothing,
        ohem=loss.ohem,
        ohem_keep=loss.ohem_keep,
        dice=loss.dice,
        lovasz=loss.lovasz,
        cross_entropy=loss.cross_entropy,
    )
