"""The inter-domain losses: distances between encoded speech and encoded text.

Each is (rows, frames, width). `heard` is the mask of the speech's real frames, and `read` that of the text's.
Both distances are of the frames on all the devices of `axis`, and are the same on each. They are 0 if a set is empty.
"""

import jax
import jax.numpy as jnp

RIDGE = 0.01  # Added to each variance, since a batch may have fewer frames than they are wide.


def mmd(speech: jax.Array, heard: jax.Array, text: jax.Array, read: jax.Array, axis: str | None = None) -> jax.Array:
    """The squared maximum mean discrepancy, under the kernel exp(-mean((x - y) ** 2))."""
    speech, speech_weights = _weighted(speech, heard, axis)
    text, text_weights = _weighted(text, read, axis)
    frames = jnp.concatenate([speech, text])
    weights = jnp.concatenate([speech_weights, -text_weights])
    # Each device compares its own frames with everyone's.
    others, their_weights = jax.lax.all_gather((frames, weights), axis, tiled=True) if axis else (frames, weights)
    products = jnp.matmul(frames, others.T, precision="highest")
    distances = (jnp.square(frames).sum(1)[:, None] + jnp.square(others).sum(1) - 2 * products) / frames.shape[1]
    value = _pooled((weights * (jnp.exp(-distances) * their_weights).sum(1)).sum(), axis)
    return jnp.where(_pooled(speech_weights.sum(), axis) * _pooled(text_weights.sum(), axis) > 0, value, 0)


def gaussian_kl(
    speech: jax.Array, heard: jax.Array, text: jax.Array, read: jax.Array, axis: str | None = None
) -> jax.Array:
    """KL(speech || text) in nats for each dimension, between Gaussians with the two sets' means and covariances."""
    mean, root = _gaussian(speech, heard, axis)
    text_mean, text_root = _gaussian(text, read, axis)
    whitened = jax.scipy.linalg.solve_triangular(text_root, jnp.column_stack([root, mean - text_mean]), lower=True)
    value = (jnp.square(whitened).sum() / len(mean) - 1) / 2 + jnp.log(jnp.diag(text_root) / jnp.diag(root)).mean()
    return jnp.where((_pooled(heard.sum(), axis) > 0) & (_pooled(read.sum(), axis) > 0), value, 0)


DISTANCES = {"mmd": mmd, "gaussian_kl": gaussian_kl}


def _weighted(x: jax.Array, mask: jax.Array, axis: str | None) -> tuple[jax.Array, jax.Array]:
    """The frames in one list, and each one's weight in a mean over all devices."""
    frames = jnp.where(mask[..., None], x.astype(jnp.float32), 0).reshape(-1, x.shape[-1])
    return frames, mask.ravel() / jnp.maximum(_pooled(mask.sum(), axis), 1)


def _gaussian(x: jax.Array, mask: jax.Array, axis: str | None) -> tuple[jax.Array, jax.Array]:
    """The mean, and the Cholesky factor of the covariance."""
    frames, weights = _weighted(x, mask, axis)
    mean = _pooled((weights[:, None] * frames).sum(0), axis)
    centred = frames - mean
    covariance = _pooled(jnp.matmul(centred.T * weights, centred, precision="highest"), axis)
    return mean, jnp.linalg.cholesky(covariance + RIDGE * jnp.eye(len(mean)))


def _pooled(x: jax.Array, axis: str | None) -> jax.Array:
    return jax.lax.psum(x, axis) if axis else x
