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
        self.dropout, self.align_corners = dropout, align_corners
        self.groups = tuple(tuple(n for n, own in enumerate(strides) if own == s) for s in sorted(set(strides))[::-1])
        self.levels, below = nnx.List[nnx.List[ConvUnit]](), 0
        for level, group in enumerate(self.groups):
            inputs, outputs = below + sum(channels[n] for n in group), max(width >> level, min(width, _NARROWEST))
            units = ConvUnit(inputs, outputs, 3 if level else 1, rngs=rngs), ConvUnit(outputs, outputs, 3, rngs=rngs)
            self.levels.append(nnx.List(units))
            below = outputs
        self.classifier = Dense(below, classes, rngs=rngs)

    def __call__(self, features: Sequence[jax.Array], inside: jax.Array | None, mode: Mode) -> jax.Array:
        x = features[-1]
        for level, (group, units) in enumerate(zip(self.groups, self.levels, strict=True)):
            skips = [features[n] for n in group]
            below = [upsample(x, skips[0].shape[1:3], self.align_corners)] if level else []
            x = mode.run(units[1], mode.run(units[0], jnp.concatenate([*below, *skips], -1)))
            x = x if level else dropout(x, self.dropout, mode, "unet")
        return self.classifier(x)


class MLP(nnx.Module):
    """SegFormer's (Xie et al., 2021). Its two linear layers in a row are one here: project, upsample and add."""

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
        self.dropout, self.align_corners = dropout, align_corners
        self.projections = nnx.List([Dense(inputs, width, bias=False, rngs=rngs) for inputs in channels])
        self.norm, self.classifier = BatchNorm(width), Dense(width, classes, rngs=rngs)

    def __call__(self, features: Sequence[jax.Array], inside: jax.Array | None, mode: Mode) -> jax.Array:
        by_size: dict[tuple[int, ...], Any] = {}
        for project, x in zip(self.projections, features, strict=True):
            by_size[x.shape[1:3]] = by_size.get(x.shape[1:3], 0) + project(x)
        x, *coarser = by_size.values()
        x += sum(upsample(other, x.shape[1:3], self.align_corners) for other in coarser)
        return self.classifier(dropout(jax.nn.relu(self.norm(x, mode)), self.dropout, mode, "mlp"))


class Auxiliary(nnx.Module):
    """One convolution and a classifier, which only training uses."""

    def __init__(self, inputs: int, classes: int, width: int, dropout: float, *, rngs: nnx.Rngs) -> None:
        self.unit, self.classifier = ConvUnit(inputs, width, 3, rngs=rngs), Dense(width, classes, rngs=rngs)
        self.dropout = dropout

    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        return self.classifier(dropout(self.unit(x, mode), self.dropout, mode, "auxiliary"))
