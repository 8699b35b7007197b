"""Pieces that backbones and heads share. Feature maps are (rows, height, width, channels)."""

import jax
import jax.numpy as jnp
from flax import nnx

from common.layers import BatchNorm, Conv, DepthwiseConv
from common.mode import Mode


class Pointwise(nnx.Module):
    """A 1x1 convolution, BatchNorm and ReLU."""

    def __init__(self, inputs: int, outputs: int, *, rngs: nnx.Rngs) -> None:
        self.conv, self.norm = Conv(inputs, outputs, rngs=rngs), BatchNorm(outputs)

    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        return jax.nn.relu(self.norm(self.conv(x), mode))


class Separable(nnx.Module):
    """A depthwise 3x3 convolution, BatchNorm and ReLU, then `Pointwise`."""

    def __init__(self, inputs: int, outputs: int, dilation: int = 1, *, rngs: nnx.Rngs) -> None:
        self.depthwise, self.norm = DepthwiseConv(inputs, dilation=dilation, rngs=rngs), BatchNorm(inputs)
        self.pointwise = Pointwise(inputs, outputs, rngs=rngs)

    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        return self.pointwise(jax.nn.relu(self.norm(self.depthwise(x), mode)), mode)


def max_pool(x: jax.Array) -> jax.Array:
    """3x3 with stride 2, padded as in PyTorch."""
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), [(0, 0), (1, 1), (1, 1), (0, 0)])


def upsample(x: jax.Array, size: tuple[int, ...]) -> jax.Array:
    """Bilinear with half-pixel centres, by the power of two that x was strided by, and cut to `size`.

    Resizing straight to an odd size would line the pixels up differently than at an even one, and a
    model trained on 769-pixel crops would then be shifted on whole images.
    """
    whole = [n * _stride(n, full) for n, full in zip(x.shape[1:3], size, strict=True)]
    return jax.image.resize(x, (len(x), *whole, x.shape[-1]), "bilinear", antialias=False)[:, : size[0], : size[1]]


def image_mean(x: jax.Array, inside: jax.Array | None) -> jax.Array:
    """(rows, 1, 1, channels), over the positions of x that are not padding. `inside` marks an image's own pixels."""
    if inside is None:
        return x.mean((1, 2), keepdims=True)
    rows, columns = (_stride(n, full) for n, full in zip(x.shape[1:3], inside.shape[1:], strict=True))
    mask = inside[:, ::rows, ::columns, None]
    total = jnp.sum(x * mask, (1, 2), jnp.float32, keepdims=True)
    return (total / jnp.maximum(mask.sum((1, 2), keepdims=True), 1)).astype(x.dtype)


def _stride(size: int, full_size: int) -> int:
    return 1 << (-(-full_size // size) - 1).bit_length()
