"""The Xception-65 of DeepLabv3+ (Chen et al., 2018), in which nearly every convolution is separable."""

from collections.abc import Sequence

import jax
from flax import nnx

from common.layers import BatchNorm, Conv, DepthwiseConv, Repeated
from common.layers.mode import Mode
from segmentation.models.blocks import ConvUnit, Separable, Shortcut, stage_strides

_MIDDLE_BLOCKS = 16
_EPSILON = 1e-3  # Of its norms, as pretrained weights expect.


class Unit(nnx.Module):
    """ReLU, then a depthwise and a 1x1 convolution, each with BatchNorm."""

    def __init__(self, inputs: int, outputs: int, stride: int, dilation: int, *, rngs: nnx.Rngs) -> None:
        self.depthwise = DepthwiseConv(inputs, stride, dilation, rngs=rngs)
        self.depthwise_norm = BatchNorm(inputs)
        self.pointwise = Conv(inputs, outputs, rngs=rngs)
        self.pointwise_norm = BatchNorm(outputs)

    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        x = self.depthwise_norm(self.depthwise(jax.nn.relu(x)), mode)
        return self.pointwise_norm(self.pointwise(x), mode)


class Block(nnx.Module):
    """Three units, of which the last may stride, around a shortcut."""

    def __init__(self, inputs: int, widths: Sequence[int], stride: int, dilation: int, *, rngs: nnx.Rngs) -> None:
        shapes = zip([inputs, *widths[:-1]], widths, (1, 1, stride), strict=True)
        self.units = nnx.List([Unit(*shape, dilation, rngs=rngs) for shape in shapes])
        self.shortcut = Shortcut(inputs, widths[-1], stride, rngs=rngs) if inputs != widths[-1] else None

    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        return self.with_inner(x, mode)[0]

    def with_inner(self, x: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        """The output, and the features from before the stride."""
        inner = mode.run(self.units[0], x)
        inner = mode.run(self.units[1], inner)
        y = mode.run(self.units[2], inner)
        skip = x if self.shortcut is None else self.shortcut(x, mode)
        return y + skip, inner


class Xception65(nnx.Module):
    channels = (256, 2048)
    layer_order = "stem", "entry", "middle", "exit", "top"

    def __init__(self, output_stride: int, *, bands: int = 3, rngs: nnx.Rngs) -> None:
        stages = stage_strides(output_stride)
        entry_stride, _, middle_dilation = stages[2]
        exit_stride, _, top_dilation = stages[3]
        self.stem = nnx.List([ConvUnit(bands, 32, 3, 2, rngs=rngs), ConvUnit(32, 64, 3, rngs=rngs)])
        entry = (64, 128, 2), (128, 256, 2), (256, 728, entry_stride)
        self.entry = nnx.List([Block(inputs, [width] * 3, stride, 1, rngs=rngs) for inputs, width, stride in entry])
        self.middle = Repeated(
            lambda: Block(728, [728] * 3, 1, middle_dilation, rngs=rngs), _MIDDLE_BLOCKS, recomputable=True
        )
        self.exit = Block(728, (728, 1024, 1024), exit_stride, middle_dilation, rngs=rngs)
        widths = (1024, 1536), (1536, 1536), (1536, 2048)
        self.top = nnx.List([Separable(inputs, outputs, top_dilation, rngs=rngs) for inputs, outputs in widths])
        for _, layer in nnx.iter_modules(self):
            if isinstance(layer, BatchNorm):
                layer.epsilon = _EPSILON

    def __call__(self, x: jax.Array, mode: Mode) -> list[jax.Array]:
        """Features at stride 4, and at the output stride."""
        for layer in self.stem:
            x = mode.run(layer, x)
        x = self.entry[0](x, mode)
        x, detail = self.entry[1].with_inner(x, mode)
        x = self.entry[2](x, mode)
        x = self.middle(x, mode)
        x = self.exit(x, mode)
        for unit in self.top:
            x = mode.run(unit, x)
        return [detail, x]
