"""Bilinear upsampling with half-pixel centres, of (rows, height, width, channels).

It enlarges by the power of two that x was strided by, and cuts the result to `size`. Resizing straight
to an odd size would line the pixels up differently than at an even one, and a model trained on
769-pixel crops would then be shifted on whole images.

With `aligned`, pixel i of x lands on pixel i * factor. At sizes such as 769 that is resizing with aligned corners.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from common.ops.resize import by_taps
from common.ops.shapes import by_platform, typical

Size = tuple[int, ...]


def factors(small: Size, size: Size) -> list[int]:
    """The strides that take `size` to `small`."""
    return [1 << (-(-typical(full) // typical(n)) - 1).bit_length() for n, full in zip(small, size, strict=True)]


def plain(x: jax.Array, size: Size, aligned: bool = False) -> jax.Array:
    """The definition, by `jax.image`. `size` is (height, width)."""
    scale = np.array(factors(x.shape[1:3], size))
    if not aligned and x.shape[1:3] == tuple(size):
        return x
    edged = jnp.pad(x, [(0, 0), (0, 1), (0, 1), (0, 0)], mode="edge") if aligned else x
    shape = x.shape[0], *size, x.shape[-1]
    shift = (1 - scale) / 2 if aligned else np.zeros(2)
    y = jax.image.scale_and_translate(
        edged,
        shape,
        (1, 2),
        jnp.asarray(scale, jnp.float32),
        jnp.asarray(shift, jnp.float32),
        "bilinear",
        antialias=False,
    )
    return y.astype(x.dtype)


def upsample(x: jax.Array, size: Size, aligned: bool = False) -> jax.Array:
    """`plain`, on a CPU as two matrix products that move no axis of x or of its gradient.

    They copy one matrix for each line, which is small beside x only if x has many channels.
    """
    return by_platform(
        x,
        cpu=lambda: _upsample(x, x.shape[1:3], size, aligned),
        cuda=lambda: _by_taps(x, size, aligned),
        default=lambda: plain(x, size, aligned),
    )


def upsample_logits(x: jax.Array, size: Size, aligned: bool = False) -> jax.Array:
    """`upsample` for an x with few channels, such as logits."""
    return by_platform(x, cuda=lambda: _by_taps(x, size, aligned), default=lambda: plain(x, size, aligned))


def phases(x: jax.Array, scale: list[int], aligned: bool = False) -> jax.Array:
    """One image (channels, height, width), enlarged but not interleaved.

    In the result, [i, j, c, y, x] is channel c of the pixel (y * scale[0] + i, x * scale[1] + j).
    """
    channels, height, width = x.shape
    edged = jnp.pad(x, [(0, 0), (1, 1), (1, 1)], mode="edge")
    around = jnp.stack([edged[:, i : i + height, j : j + width] for i in range(3) for j in range(3)])
    weights = np.kron(*(_weights(3, factor, aligned)[factor : 2 * factor] for factor in scale))
    return _product(weights, around.reshape(9, -1)).reshape(*scale, channels, height, width)


def _weights(n: int, factor: int, aligned: bool) -> np.ndarray:
    """The (n * factor, n) matrix that enlarges one axis."""
    half = 0 if aligned else 0.5
    centres = np.clip((np.arange(n * factor) + half) / factor - half, 0, n - 1)
    return np.maximum(1 - abs(centres[:, None] - np.arange(n)), 0)


def _matrices(small: Size, size: Size, aligned: bool) -> list[np.ndarray]:
    """The matrices that enlarge the height and the width from `small` to `size`."""
    axes = zip(small, factors(small, size), size, strict=True)
    return [_weights(n, factor, aligned)[:full] for n, factor, full in axes]


def _by_taps(x: jax.Array, size: Size, aligned: bool) -> jax.Array:
    return by_taps(x, *_matrices(x.shape[1:3], size, aligned))


def _product(matrix: np.ndarray, x: jax.Array) -> jax.Array:
    left = jnp.broadcast_to(jnp.asarray(matrix, x.dtype), x.shape[:-2] + matrix.shape)
    return jnp.matmul(left, x, precision="highest")


def _resample(x: jax.Array, down: np.ndarray, across: np.ndarray) -> jax.Array:
    rows, height, width, channels = x.shape
    y = _product(across, x.reshape(rows * height, width, channels))
    return _product(down, y.reshape(rows, height, -1)).reshape(rows, len(down), len(across), channels)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _upsample(x: jax.Array, small: Size, size: Size, aligned: bool) -> jax.Array:
    return _resample(x, *_matrices(small, size, aligned))


_upsample.defvjp(
    lambda x, *shapes: (_upsample(x, *shapes), None),
    lambda small, size, aligned, _, dy: (_resample(dy, *(matrix.T for matrix in _matrices(small, size, aligned))),),
)
