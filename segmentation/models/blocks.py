"""Layers that backbones and heads share. Feature maps are (rows, height, width, channels)."""

import itertools

import jax
import jax.numpy as jnp
from flax import nnx

from common.layers import BatchNorm, Conv, DepthwiseConv
from common.layers.mode import Mode
from common.ops.upsample import factors


class ConvUnit(nnx.Module):
    """A convolution, 1x1 by default, then BatchNorm and ReLU."""

    def __init__(self, inputs: int, outputs: int, size: int = 1, stride: int = 1, *, rngs: nnx.Rngs) -> None:
        self.conv = Conv(inputs, outputs, size, stride, rngs=rngs)
        self.norm = BatchNorm(outputs)

    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        return jax.nn.relu(self.norm(self.conv(x), mode))


class Separable(nnx.Module):
    """A depthwise 3x3 convolution, BatchNorm and ReLU, then a 1x1 `ConvUnit`."""

    def __init__(self, inputs: int, outputs: int, dilation: int = 1, *, rngs: nnx.Rngs) -> None:
        self.depthwise = DepthwiseConv(inputs, dilation=dilation, rngs=rngs)
        self.norm = BatchNorm(inputs)
        self.pointwise = ConvUnit(inputs, outputs, rngs=rngs)

    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        return self.pointwise(jax.nn.relu(self.norm(self.depthwise(x), mode)), mode)


class Shortcut(nnx.Module):
    """The projection shortcut of a residual block."""

    def __init__(self, inputs: int, outputs: int, stride: int, *, rngs: nnx.Rngs) -> None:
        self.conv = Conv(inputs, outputs, 1, stride, rngs=rngs)
        self.bn = BatchNorm(outputs)

    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        return self.bn(self.conv(x), mode)


def stage_strides(output_stride: int) -> list[tuple[int, int, int]]:
    """For the stages that would end at strides 4, 8, 16 and 32: (stride, dilation before it, dilation after).

    Past the output stride, dilation takes the place of each stride. The convolution that would have
    strided keeps the old dilation, so pretrained features stay exactly as they were.
    """
    dilations = [max(full // output_stride, 1) for full in (4, 8, 16, 32)]
    stages = [(1, 1, 1)]
    for before, after in itertools.pairwise(dilations):
        stride = 1 if after > before else 2
        stages.append((stride, before, after))
    return stages


def max_pool(x: jax.Array) -> jax.Array:
    """3x3 with stride 2, padded as in PyTorch."""
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), [(0, 0), (1, 1), (1, 1), (0, 0)])


def image_mean(x: jax.Array, inside: jax.Array | None) -> jax.Array:
    """(rows, 1, 1, channels), over the positions of x that are not padding. `inside` marks an image's own pixels."""
    if inside is None:
        return x.mean((1, 2), keepdims=True)
    mask = inside[..., None]
    for axis, stride in enumerate(factors(x.shape[1:3], inside.shape[1:]), 1):
        mask = jnp.take(mask, stride * jnp.arange(x.shape[axis]), axis, mode="clip")
    total = jnp.sum(x * mask, (1, 2), jnp.float32, keepdims=True)
    return (total / jnp.maximum(mask.sum((1, 2), keepdims=True), 1)).astype(x.dtype)
