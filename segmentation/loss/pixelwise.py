"""Cross-entropy over the pixels that have a label."""

import functools

import jax
import jax.numpy as jnp
import optax

from common.ops import upsample
from common.task import Term


def pixel_losses(logits: jax.Array, labels: jax.Array, ignore_index: int = 255) -> jax.Array:
    """Nats for each pixel, in float32. An ignored one gets 0, and passes no gradient.

    logits is (..., classes) and labels is (...). optax's integer form gives NaN for a label such as
    255, and its gradient is a slow scatter, so the targets are one-hot.
    """
    labelled = (labels != ignore_index)[..., None]
    targets = jax.nn.one_hot(labels, logits.shape[-1]) * labelled
    return optax.softmax_cross_entropy(jnp.where(labelled, logits.astype(jnp.float32), 0), targets)


def cross_entropy(logits: jax.Array, labels: jax.Array, ignore_index: int = 255) -> Term:
    return Term(pixel_losses(logits, labels, ignore_index).sum(), (labels != ignore_index).sum())


def upsampled_cross_entropy(
    logits: jax.Array, labels: jax.Array, ignore_index: int = 255, aligned: bool = False
) -> Term:
    """`cross_entropy` of coarse logits upsampled to the labels' size.

    It takes one image at a time, loss and gradient together, so no full-size logits are kept.
    """
    return Term(_total(logits, labels, ignore_index, aligned), (labels != ignore_index).sum())


def full_size(logits: jax.Array, labels: jax.Array, ignore_index: int, aligned: bool) -> tuple[jax.Array, jax.Array]:
    """One image's log-probabilities and one-hot truth, each (phases, classes, pixels). An ignored pixel has no class.

    The labels are rearranged to match `upsample.phases`, which is cheaper than interleaving the logits.
    """
    height, width, classes = logits.shape
    scale = upsample.factors((height, width), labels.shape)
    down, across = scale
    margins = [(0, height * down - labels.shape[0]), (0, width * across - labels.shape[1])]
    labels = jnp.pad(labels, margins, constant_values=ignore_index).reshape(height, down, width, across)
    labels = labels.transpose(1, 3, 0, 2).reshape(down * across, 1, -1)
    fine = upsample.phases(jnp.moveaxis(logits.astype(jnp.float32), -1, 0), scale, aligned)
    fine = fine.reshape(down * across, classes, -1)
    log_probs = jax.nn.log_softmax(fine, axis=1)
    truth = (labels == jnp.arange(classes)[:, None]) & (labels != ignore_index)
    return log_probs, truth


def _image_total(logits: jax.Array, labels: jax.Array, ignore_index: int, aligned: bool) -> jax.Array:
    log_probs, truth = full_size(logits, labels, ignore_index, aligned)
    return -jnp.where(truth, log_probs, 0).sum()


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _total(logits: jax.Array, labels: jax.Array, ignore_index: int, aligned: bool) -> jax.Array:
    return _total_and_gradient(logits, labels, ignore_index, aligned)[0]


def _total_and_gradient(
    logits: jax.Array, labels: jax.Array, ignore_index: int, aligned: bool
) -> tuple[jax.Array, jax.Array]:
    of_image = jax.value_and_grad(_image_total)
    totals, gradient = jax.lax.map(lambda one: of_image(*one, ignore_index, aligned), (logits, labels))
    return totals.sum(), gradient


def _backward(ignore_index: int, aligned: bool, gradient: jax.Array, scale: jax.Array) -> tuple[jax.Array, None]:
    return gradient * scale.astype(gradient.dtype), None


_total.defvjp(_total_and_gradient, _backward)
