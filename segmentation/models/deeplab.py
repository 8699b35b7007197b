"""The DeepLabv3+ head (Chen et al., 2018)."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from common.layers import Dense, dropout
from common.layers.mode import Mode
from common.ops.upsample import upsample
from segmentation.models.blocks import ConvUnit, Separable, image_mean

_DETAIL_CHANNELS = 48


class ASPP(nnx.Module):
    """Atrous spatial pyramid pooling: context at several dilations, and from the whole image."""

    def __init__(self, inputs: int, width: int, rates: Sequence[int], *, rngs: nnx.Rngs) -> None:
        self.pooled = ConvUnit(inputs, width, rngs=rngs)
        atrous = [Separable(inputs, width, rate, rngs=rngs) for rate in rates]
        self.branches = nnx.List([ConvUnit(inputs, width, rngs=rngs), *atrous])
        self.project = ConvUnit((len(rates) + 2) * width, width, rngs=rngs)

    def __call__(self, x: jax.Array, inside: jax.Array | None, mode: Mode) -> jax.Array:
        branches = [branch(x, mode) for branch in self.branches]
        pooled = jnp.broadcast_to(self.pooled(image_mean(x, inside), mode), branches[0].shape)
        return self.project(jnp.concatenate([pooled, *branches], -1), mode)


class DeepLabV3Plus(nnx.Module):
    """ASPP on the coarsest features, and a decoder that joins its output to the finest."""

    def __init__(
        self,
        channels: Sequence[int],
        classes: int,
        *,
        width: int,
        rates: Sequence[int],
        dropout: float,
        align_corners: bool,
        rngs: nnx.Rngs,
    ) -> None:
        self.dropout = dropout
        self.align_corners = align_corners
        self.aspp = ASPP(channels[-1], width, rates, rngs=rngs)
        self.detail = ConvUnit(channels[0], _DETAIL_CHANNELS, rngs=rngs)
        self.decoder = nnx.List([Separable(inputs, width, rngs=rngs) for inputs in (width + _DETAIL_CHANNELS, width)])
        self.classifier = Dense(width, classes, rngs=rngs)

    def __call__(self, features: Sequence[jax.Array], inside: jax.Array | None, mode: Mode) -> jax.Array:
        """Logits at the stride of the first features."""
        context = dropout(mode.run(self.aspp, features[-1], inside), self.dropout, mode, "aspp")
        detail = mode.run(self.detail, features[0])
        x = jnp.concatenate([upsample(context, detail.shape[1:3], self.align_corners), detail], -1)
        for unit in self.decoder:
            x = mode.run(unit, x)
        return self.classifier(x)
