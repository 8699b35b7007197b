"""Conformer (Gulati et al., 2020): blocks of attention and convolution, between two half-steps of feed-forward."""

import jax
import jax.numpy as jnp
from flax import nnx

from asr.models.encoder import Encoder, within
from asr.models.positions import ATTENTIONS
from common.io.errors import Refusal, choose
from common.layers import BatchNorm, Conv, Dense, DepthwiseConv, LayerNorm, Repeated, dropout, random_kernel
from common.layers.mode import Mode
from common.ops import conv
from common.ops.recompute import recomputed_on_gpu
from common.ops.shapes import every


class Subsampler(nnx.Module):
    """3x3 convolutions, each of which halves time and frequency, then a projection."""

    def __init__(self, bins: int, channels: int, halvings: int, width: int, *, rngs: nnx.Rngs) -> None:
        self.convs = nnx.List([Conv(channels if n else 1, channels, 3, 2, rngs=rngs) for n in range(halvings)])
        self.bias = nnx.Param(jnp.zeros((halvings, channels)))
        self.project = Dense(channels * -(-bins // 2**halvings), width, rngs=rngs)
        self.norm = LayerNorm(width)

    def __call__(self, features: jax.Array, mask: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        x = features[..., None].astype(mode.dtype)
        for layer, bias in zip(self.convs, self.bias[...].astype(x.dtype), strict=True):
            # Zeros past the end are just what a clip alone would be padded with.
            x = jax.nn.relu(layer(jnp.where(mask[..., None, None], x, 0)) + bias)
            mask = every(mask, 2)
        return self.norm(self.project(x.reshape(*x.shape[:2], -1))), mask


class SeparableSubsampler(nnx.Module):
    """FastConformer's: each convolution after the first is depthwise and then pointwise."""

    def __init__(self, bins: int, channels: int, halvings: int, width: int, *, rngs: nnx.Rngs) -> None:
        later = range(halvings - 1)
        self.convs = nnx.List(
            [Conv(1, channels, 3, 2, rngs=rngs), *(DepthwiseConv(channels, 2, rngs=rngs) for _ in later)]
        )
        self.bias = nnx.Param(jnp.zeros((halvings, channels)))
        self.pointwise = nnx.List([Dense(channels, channels, rngs=rngs) for _ in later])
        self.project = Dense(channels * -(-bins // 2**halvings), width, rngs=rngs)

    def __call__(self, features: jax.Array, mask: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        x = features[..., None].astype(mode.dtype)
        for number, layer in enumerate(self.convs):
            x = layer(jnp.where(mask[..., None, None], x, 0)) + self.bias[number].astype(x.dtype)
            x = jax.nn.relu(self.pointwise[number - 1](x) if number else x)
            mask = every(mask, 2)
        return self.project(x.reshape(*x.shape[:2], -1)), mask


class FeedForward(nnx.Module):
    def __init__(self, width: int, hidden: int, *, rngs: nnx.Rngs) -> None:
        self.norm = LayerNorm(width)
        self.expand = Dense(width, hidden, rngs=rngs)
        self.contract = Dense(hidden, width, rngs=rngs)

    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        return self.contract(recomputed_on_gpu(jax.nn.silu, self.expand(self.norm(x))))


class Convolution(nnx.Module):
    def __init__(self, width: int, size: int, *, rngs: nnx.Rngs) -> None:
        self.norm = LayerNorm(width)
        self.gated = Dense(width, 2 * width, rngs=rngs)
        self.kernel = random_kernel(rngs, (size, 1, 1, width), 1 / size)  # Depthwise.
        self.batch_norm = BatchNorm(width)
        self.project = Dense(width, width, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array, mode: Mode) -> jax.Array:
        return self.activate(self.mix(self.gate(x, mask)), mask, mode)

    def gate(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        x = recomputed_on_gpu(jax.nn.glu, self.gated(self.norm(x)))
        return jnp.where(mask[..., None], x, 0)

    def mix(self, x: jax.Array) -> jax.Array:
        """Along time, with the kernel centred on each frame."""
        return conv.depthwise(x[:, :, None], self.kernel[...].astype(x.dtype), (1, 1), 1)[:, :, 0]

    def activate(self, x: jax.Array, mask: jax.Array, mode: Mode) -> jax.Array:
        return self.project(recomputed_on_gpu(jax.nn.silu, self.batch_norm(x, mode, mask)))


class Attention(nnx.Module):
    def __init__(self, width: int, heads: int, positions: str, *, rngs: nnx.Rngs) -> None:
        self.norm = LayerNorm(width)
        self.heads = choose(ATTENTIONS, positions, "model.attention")(width, heads, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array, mode: Mode) -> jax.Array:
        return self.heads(self.norm(x), mask)


class Block(nnx.Module):
    convolution_class: type[Convolution] = Convolution

    def __init__(
        self, width: int, heads: int, hidden: int, kernel_size: int, attention: str, dropout: float, *, rngs: nnx.Rngs
    ) -> None:
        self.before = FeedForward(width, hidden, rngs=rngs)
        self.after = FeedForward(width, hidden, rngs=rngs)
        self.attention = Attention(width, heads, attention, rngs=rngs)
        self.convolution = self.convolution_class(width, kernel_size, rngs=rngs)
        self.norm = LayerNorm(width)
        self.dropout = dropout

    def __call__(self, x: jax.Array, mask: jax.Array, mode: Mode) -> jax.Array:
        return self.attending_to(mask, x, mask, mode)

    def attending_to(self, visible: jax.Array, x: jax.Array, mask: jax.Array, mode: Mode) -> jax.Array:
        """The block, with `visible` as its attention's mask."""
        x += dropout(mode.run(self.before, x), self.dropout, mode, "before") / 2
        x += dropout(mode.run(self.attention, x, visible), self.dropout, mode, "attention")
        x += dropout(mode.run(self.convolution, x, mask), self.dropout, mode, "convolution")
        x += dropout(mode.run(self.after, x), self.dropout, mode, "after") / 2
        return self.norm(x)


class Conformer(Encoder):
    subsampler_class: type[Subsampler | SeparableSubsampler] = Subsampler
    block_class: type[Block] = Block

    def __init__(
        self,
        *,
        bins: int,
        symbols: int,
        subsampling: int,
        conv_channels: int,
        layers: int,
        width: int,
        heads: int,
        hidden: int,
        kernel_size: int,
        attention: str,
        dropout: float,
        rngs: nnx.Rngs,
    ) -> None:
        if layers < 2 or width % (2 * heads):
            raise Refusal("a Conformer needs config.model.layers of 2 or more, and a width that 2 x heads divides.")

        def block() -> Block:
            return self.block_class(width, heads, hidden, kernel_size, attention, dropout, rngs=rngs)

        self.subsampling = subsampling
        self.width = width
        self.subsampler = self.subsampler_class(bins, conv_channels, subsampling.bit_length() - 1, width, rngs=rngs)
        self.first = Repeated(block, layers // 2, recomputable=True)
        self.second = Repeated(block, layers - layers // 2, recomputable=True)
        self.output = Dense(width, symbols, rngs=rngs)

    def subsample(self, features: jax.Array, frames: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        mask = within(frames, features.shape[1]) & mode.real_rows(features.shape[0])[:, None]
        return mode.run(self.subsampler, features, mask)

    def lower(self, features: jax.Array, frames: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        x, mask = self.subsample(features, frames, mode)
        return self.first(x, mode.branch(0), mask), mask

    def upper(self, x: jax.Array, mask: jax.Array, mode: Mode) -> jax.Array:
        return self.second(x, mode.branch(1), mask)


class FastConformer(Conformer):
    """Rekesh et al., 2023, as in Parakeet: a Conformer that subsamples cheaply, and mostly by 8."""

    subsampler_class = SeparableSubsampler
