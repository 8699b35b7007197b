"""A head for a transformer's patches. Each gives the logits of 4 x 4 cells within it (Shi et al., 2016).

A token knows where things lie inside its patch. Interpolating between tokens, as other heads do, blurs that away.
It has no BatchNorm, so it trains alike on a batch of any size.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from common.layers import Dense, DepthwiseConv, LayerNorm, dropout, gelu
from common.layers.mode import Mode
from common.ops.upsample import upsample_logits

CELLS = 4  # Along a patch's side.

_BLOCKS = 2


class Block(nnx.Module):
    """ConvNeXt's residual block (Liu et al., 2022), with a 3x3 kernel and no expansion."""

    def __init__(self, width: int, *, rngs: nnx.Rngs) -> None:
        self.depthwise = DepthwiseConv(width, rngs=rngs)
        self.norm = LayerNorm(width)
        self.first = Dense(width, width, rngs=rngs)
        self.second = Dense(width, width, rngs=rngs)

    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        return x + self.second(gelu(self.first(self.norm(self.depthwise(x)))))


class CellClassifier(nnx.Module):
    """Each cell's own logits, added to its patch's. Those are interpolated, and learn from all of the cells at once."""

    def __init__(self, width: int, classes: int, *, rngs: nnx.Rngs) -> None:
        self.patch = Dense(width, classes, rngs=rngs)
        self.cells = Dense(width, CELLS * CELLS * classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        rows, down, across, _ = x.shape
        size = CELLS * down, CELLS * across
        cells = self.cells(x).reshape(rows, down, across, CELLS, -1).swapaxes(2, 3).reshape(rows, *size, -1)
        return cells + upsample_logits(self.patch(x), size)


class Subpixel(nnx.Module):
    """Its features are all on the grid of patches, and its logits on that of the cells."""

    align_corners = False
    on_patches = True

    def __init__(
        self, channels: Sequence[int], classes: int, *, width: int, dropout: float, rngs: nnx.Rngs, **_: Any
    ) -> None:
        self.dropout = dropout
        self.project = Dense(sum(channels), width, bias=False, rngs=rngs)
        self.norm = LayerNorm(width)
        self.blocks = nnx.List([Block(width, rngs=rngs) for _ in range(_BLOCKS)])
        self.classifier = CellClassifier(width, classes, rngs=rngs)

    def __call__(self, features: Sequence[jax.Array], mode: Mode) -> jax.Array:
        x = jax.nn.relu(self.norm(self.project(jnp.concatenate(features, -1))))
        for block in self.blocks:
            x = mode.run(block, x)
        return self.classifier(dropout(x, self.dropout, mode, "subpixel"))
