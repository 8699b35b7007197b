"""The heads other than DeepLab's. Each takes features from fine to coarse, and gives logits at the finest stride."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from common.layers import BatchNorm, Dense, dropout
from common.layers.mode import Mode
from common.ops.upsample import upsample
from segmentation.models.blocks import ConvUnit

_NARROWEST = 32


class UNet(nnx.Module):
    """U-Net's decoder (Ronneberger et al., 2015): upsample, join the next finer features, and convolve twice.

    Features of one stride, as a transformer's or a dilated network's are, share a level. Each level halves the width.
    """

    def __init__(
        self,
        channels: Sequence[int],
        classes: int,
        *,
        strides: Sequence[int],
        width: int,
        dropout: float,
        align_corners: bool,
        rngs: nnx.Rngs,
        **_: Any,
    ) -> None:
        self.dropout = dropout
        self.align_corners = align_corners
        # For each level, from coarse to fine, the indices of its features.
        self.groups = tuple(
            tuple(index for index, own in enumerate(strides) if own == stride)
            for stride in sorted(set(strides), reverse=True)
        )
        self.levels = nnx.List[nnx.List[ConvUnit]]()
        below = 0
        for level, group in enumerate(self.groups):
            inputs = below + sum(channels[index] for index in group)
            outputs = max(width >> level, min(width, _NARROWEST))
            first = ConvUnit(inputs, outputs, 3 if level else 1, rngs=rngs)
            second = ConvUnit(outputs, outputs, 3, rngs=rngs)
            self.levels.append(nnx.List([first, second]))
            below = outputs
        self.classifier = Dense(below, classes, rngs=rngs)

    def __call__(self, features: Sequence[jax.Array], inside: jax.Array | None, mode: Mode) -> jax.Array:
        x = features[-1]
        for level, (group, units) in enumerate(zip(self.groups, self.levels, strict=True)):
            inputs = [features[index] for index in group]
            if level > 0:
                inputs.insert(0, upsample(x, inputs[0].shape[1:3], self.align_corners))
            x = jnp.concatenate(inputs, -1)
            for unit in units:
                x = mode.run(unit, x)
            if level == 0:
                x = dropout(x, self.dropout, mode, "unet")
        return self.classifier(x)


class MLP(nnx.Module):
    """SegFormer's head (Xie et al., 2021). Its two linear layers in a row are one: project, upsample and add."""

    def __init__(
        self,
        channels: Sequence[int],
        classes: int,
        *,
        width: int,
        dropout: float,
        align_corners: bool,
        rngs: nnx.Rngs,
        **_: Any,
    ) -> None:
        self.dropout = dropout
        self.align_corners = align_corners
        self.projections = nnx.List([Dense(inputs, width, bias=False, rngs=rngs) for inputs in channels])
        self.norm = BatchNorm(width)
        self.classifier = Dense(width, classes, rngs=rngs)

    def __call__(self, features: Sequence[jax.Array], inside: jax.Array | None, mode: Mode) -> jax.Array:
        by_size: dict[tuple[int, ...], Any] = {}
        for project, x in zip(self.projections, features, strict=True):
            by_size[x.shape[1:3]] = by_size.get(x.shape[1:3], 0) + project(x)
        x, *coarser = by_size.values()
        x += sum(upsample(other, x.shape[1:3], self.align_corners) for other in coarser)
        x = jax.nn.relu(self.norm(x, mode))
        return self.classifier(dropout(x, self.dropout, mode, "mlp"))


class Auxiliary(nnx.Module):
    """One convolution and a classifier, which only training uses."""

    def __init__(self, inputs: int, classes: int, width: int, dropout: float, *, rngs: nnx.Rngs) -> None:
        self.unit = ConvUnit(inputs, width, 3, rngs=rngs)
        self.classifier = Dense(width, classes, rngs=rngs)
        self.dropout = dropout

    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        return self.classifier(dropout(self.unit(x, mode), self.dropout, mode, "auxiliary"))
