"""Bilinear resizing to any size, of (rows, height, width, channels), and the form that a GPU gives all resampling.

`jax.image` multiplies by a dense matrix along each axis. XLA's CUDA compiler fuses such a product with the transposes
around it, and its default tiles often don't suit the result. A few taps for each pixel need no product at all.
"""

import jax
import jax.numpy as jnp
import numpy as np

from common.ops.shapes import by_platform

Size = tuple[int, ...]


def plain(x: jax.Array, size: Size) -> jax.Array:
    """The definition: half-pixel centres, and antialiased where it shrinks."""
    return jax.image.resize(x, (x.shape[0], *size, x.shape[-1]), "bilinear")


def resize(x: jax.Array, size: Size) -> jax.Array:
    """Resizes x to `size`, which is (height, width). The result is that of `plain`."""
    if x.shape[1:3] == tuple(size):
        return x

    def on_gpu() -> jax.Array:
        return by_taps(x, _triangles(x.shape[1], size[0]), _triangles(x.shape[2], size[1]))

    return by_platform(x, cuda=on_gpu, default=lambda: plain(x, size))


def by_taps(x: jax.Array, down: np.ndarray, across: np.ndarray) -> jax.Array:
    """Multiplies x by a sparse (outputs, inputs) matrix along its height, and by another along its width.

    The gradient gathers too, where JAX's own would scatter, which a GPU does in no fixed order.
    """

    def apply(x: jax.Array, down: np.ndarray, across: np.ndarray) -> jax.Array:
        return _along(_along(x, across, 2), down, 1).astype(x.dtype)

    resample = jax.custom_vjp(lambda x: apply(x, down, across))
    resample.defvjp(lambda x: (resample(x), None), lambda _, dy: (apply(dy, down.T, across.T),))
    return resample(x)


def _along(x: jax.Array, matrix: np.ndarray, axis: int) -> jax.Array:
    """Multiplies x by a sparse (outputs, inputs) matrix along `axis`, by gathering each output's few inputs."""
    taps = np.count_nonzero(matrix, axis=1).max()
    places = np.argsort(matrix == 0, axis=1, kind="stable")[:, :taps]
    weights = np.take_along_axis(matrix, places, 1).astype(np.float32)
    weights = weights.reshape(weights.shape + (1,) * (x.ndim - 1 - axis))
    return (jnp.take(x, places, axis, mode="clip") * weights).sum(axis + 1)


def _triangles(before: int, after: int) -> np.ndarray:
    """(after, before): the weights of `plain` along one axis."""
    step = before / after
    centres = (np.arange(after) + 0.5) * step - 0.5
    weights = np.maximum(1 - abs(centres[:, None] - np.arange(before)) / max(step, 1), 0)
    return weights / weights.sum(1, keepdims=True)
