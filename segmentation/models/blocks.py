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
    return jax.lax.reduce_window(
        x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), [(0, 0), (1, 1), (1, 1), (0, 0)]
    )


def upsample(x: jax.Array, size: tuple[int, ...]) -> jax.Array:
    """Bilinear, with half-pixel centres: PyTorch's `align_corners=False`."""
    return jax.image.resize(x, (len(x), *size, x.shape[-1]), "bilinear", antialias=False)
