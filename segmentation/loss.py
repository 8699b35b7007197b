"""Cross-entropy over the pixels that have a label."""

import jax
import jax.numpy as jnp
import optax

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
