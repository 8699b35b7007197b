"""wav2vec 2.0 (Baevski et al., 2020): strided convolutions over the samples, then a transformer.

HuBERT and XLS-R have the same layers. WavLM adds a relative position bias, and MMS an adapter after each layer.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft
from flax import nnx

from asr.models.encoder import Encoder, emitted, within
from asr.models.positions import BiasGate, BucketedBias
from common.io.errors import Refusal
from common.layers import Dense, LayerNorm, dropout, gelu, random_kernel
from common.layers.mode import Mode
from common.layers.transformer import TransformerLayer
from common.ops import conv
from common.ops.shapes import by_platform

_PIECE = 32  # Frames that a CPU extracts at a time, so that the first layers stay in its cache.


class Strided(nnx.Module):
    """A convolution with no padding. On a CPU it is a product with each window of x."""

    def __init__(
        self, inputs: int, outputs: int, size: int, stride: int, *, bias: bool, norm: bool, rngs: nnx.Rngs
    ) -> None:
        self.size = size
        self.stride = stride
        self.conv = Dense(size * inputs, outputs, bias=bias, rngs=rngs)
        self.norm = LayerNorm(outputs) if norm else None

    def windows(self, x: jax.Array) -> jax.Array:
        """(rows, frames, size * channels). Whole strides are joined, which compiles faster than joining taps."""
        rows, length, channels = x.shape
        spans = -(-self.size // self.stride)
        frames = (length - self.size) // self.stride + 1
        x = jax.lax.pad(
            x, jnp.zeros((), x.dtype), [(0, 0, 0), (0, (frames + spans - 1) * self.stride - length, 0), (0, 0, 0)]
        )
        strides = x.reshape(rows, -1, self.stride * channels)
        return jnp.concatenate([strides[:, n : n + frames] for n in range(spans)], -1)[..., : self.size * channels]

    def __call__(self, x: jax.Array) -> jax.Array:
        y = by_platform(x, cpu=lambda: self.conv(self.windows(x)), default=lambda: self._convolve(x))
        return gelu(y if self.norm is None else self.norm(y))

    def _convolve(self, x: jax.Array) -> jax.Array:
        kernel = self.conv.kernel[...].astype(x.dtype).reshape(self.size, x.shape[-1], -1)
        y = jax.lax.conv_general_dilated(x, kernel, [self.stride], [(0, 0)], dimension_numbers=("NWC", "WIO", "NWC"))
        return y if self.conv.bias is None else y + self.conv.bias[...].astype(x.dtype)


class Extractor(nnx.Module):
    """With `grouped`, only the first layer has a norm: of each channel, over the whole clip."""

    def __init__(self, shapes: Sequence[tuple[int, int, int]], bias: bool, grouped: bool, *, rngs: nnx.Rngs) -> None:
        """`shapes` has each layer's (channels, size, stride)."""
        self.layers = nnx.List[Strided]()
        self.grouped = grouped
        self.hop = 1  # The samples from one frame to the next.
        self.reach = 1  # A frame's receptive field, in samples.
        for (inputs, *_), (outputs, size, stride) in itertools.pairwise([(1, 0, 0), *shapes]):
            norm = not (grouped and len(self.layers))
            self.layers.append(Strided(inputs, outputs, size, stride, bias=bias, norm=norm, rngs=rngs))
            self.reach += (size - 1) * self.hop
            self.hop *= stride

    def __call__(self, samples: jax.Array, lengths: jax.Array, mode: Mode) -> jax.Array:
        """(rows, samples, 1) -> (rows, frames, channels)."""
        samples = jnp.where(within(lengths, samples.shape[1])[..., None], samples, 0)
        moments = self._moments(samples, lengths) if self.grouped else ()

        def extract(x: jax.Array, *moments: jax.Array) -> jax.Array:
            x = (self._first_grouped(x, *moments) if moments else self.layers[0](x)).astype(mode.dtype)
            for layer in self.layers[1:]:
                x = layer(x)
            return x

        def in_pieces() -> jax.Array:
            frames = (samples.shape[1] - self.reach) // self.hop + 1
            pieces = -(-frames // _PIECE)
            step = _PIECE * self.hop
            span = step + self.reach - self.hop
            padded = jnp.pad(samples, [(0, 0), (0, span), (0, 0)])

            def one(place: jax.Array) -> jax.Array:
                row = place // pieces
                start = place % pieces * step
                inputs = jax.lax.dynamic_slice(padded, (row, start, 0), (1, span, 1)), *(m[row][None] for m in moments)
                blank = jnp.zeros((1, _PIECE, self.layers[-1].conv.kernel.shape[1]), mode.dtype)
                return jax.lax.cond(
                    start < jnp.asarray(lengths)[row], jax.checkpoint(extract), lambda *_: blank, *inputs
                )

            x = jax.lax.map(one, jnp.arange(len(samples) * pieces))
            return x.reshape(len(samples), pieces * _PIECE, -1)[:, :frames]

        return by_platform(samples, cpu=in_pieces, default=lambda: extract(samples, *moments))

    def _moments(self, samples: jax.Array, lengths: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The mean of a clip's own windows, and each channel's variance, which follows from their covariance.

        Padding is in neither, so a clip doesn't depend on what it is batched with.
        """
        first = self.layers[0]
        windows = first.windows(samples)
        real = within((lengths - first.size) // first.stride + 1, windows.shape[1])[..., None]
        count = jnp.maximum(real.sum(1, keepdims=True), 1)
        mean = (windows * real).sum(1, keepdims=True) / count
        # Neighbouring samples are so alike that their covariance would round away the weak frequencies.
        cosines = scipy.fft.dct(np.eye(first.size, dtype=np.float32), norm="ortho")
        with jax.default_matmul_precision("highest"):
            centred = (windows - mean) * real @ cosines
            kernel = cosines.T @ first.conv.kernel[...]
            variance = ((centred.mT @ centred / count) @ kernel * kernel).sum(1, keepdims=True)
        return mean, jnp.maximum(variance, 0)

    def _first_grouped(self, samples: jax.Array, mean: jax.Array, variance: jax.Array) -> jax.Array:
        first = self.layers[0]
        assert first.norm is not None
        kernel = first.conv.kernel[...] * first.norm.scale[...] * jax.lax.rsqrt(variance + first.norm.epsilon)
        return gelu(jnp.matmul(first.windows(samples) - mean, kernel, precision="highest") + first.norm.bias[...])


class Positions(nnx.Module):
    """The convolutional position embedding."""

    def __init__(self, width: int, size: int, groups: int, *, rngs: nnx.Rngs) -> None:
        self.kernel = random_kernel(rngs, (size, width // groups, width), groups / (size * width))
        self.bias = nnx.Param(jnp.zeros(width))

    def __call__(self, x: jax.Array, mask: jax.Array, mode: Mode) -> jax.Array:
        x = jnp.where(mask[..., None], x, 0)
        return x + gelu(conv.grouped_1d(x, self.kernel[...].astype(x.dtype)) + self.bias[...].astype(x.dtype))


class Adapter(nnx.Module):
    """MMS's (Pratap et al., 2023): a small residual MLP, whose weights are a language's own."""

    def __init__(self, width: int, hidden: int, *, rngs: nnx.Rngs) -> None:
        self.norm = LayerNorm(width)
        self.contract = Dense(width, hidden, rngs=rngs)
        self.expand = Dense(hidden, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.expand(jax.nn.relu(self.contract(self.norm(x))))


class Layer(TransformerLayer):
    def __init__(
        self, width: int, heads: int, hidden: int, *, gated: bool, adapter_width: int, rngs: nnx.Rngs, **options: Any
    ) -> None:
        super().__init__(width, heads, hidden, **options, rngs=rngs)
        self.gate = BiasGate(width, heads, rngs=rngs) if gated else None
        self.adapter = Adapter(width, adapter_width, rngs=rngs) if adapter_width else None

    def __call__(self, x: jax.Array, mask: jax.Array, bias: jax.Array | None, mode: Mode) -> jax.Array:  # type: ignore[override]
        """`bias` is what `BucketedBias` gives, if the layer is gated."""

        def attend(x: jax.Array) -> jax.Array:
            if self.gate is None:
                return self.attention(x, mask)
            assert bias is not None
            return self.attention(x, mask, functools.partial(self.gate, self.attention.split(x), bias))

        x = self.with_attention(attend, x, mode)
        return x if self.adapter is None else self.adapter(x)


class Wav2Vec2(Encoder):
    """Its layers are a list and not a scan, so that any can be frozen, and then cost no backward pass."""

    def __init__(
        self,
        *,
        bins: int,
        symbols: int,
        convolutions: Sequence[tuple[int, int, int]],
        conv_bias: bool,
        conv_norm: str,
        position_size: int,
        position_groups: int,
        layers: int,
        width: int,
        heads: int,
        hidden: int,
        norm_first: bool,
        epsilon: float,
        dropout: float,
        projection_norm: bool = True,
        adapter_width: int = 0,
        relative_buckets: int = 0,
        relative_distance: int = 800,
        rngs: nnx.Rngs,
    ) -> None:
        if bins != 1:
            raise Refusal("wav2vec 2.0 takes the samples themselves. Add --config.features.kind=waveform.")
        self.extractor = Extractor(convolutions, conv_bias, conv_norm == "group", rngs=rngs)
        self.subsampling = self.extractor.hop
        self.margin = self.extractor.reach - 1
        self.width = width
        channels = convolutions[-1][0]
        norm = LayerNorm(channels, epsilon) if projection_norm else jax.nn.identity
        self.projection = nnx.Sequential(norm, Dense(channels, width, rngs=rngs))
        self.positions = Positions(width, position_size, position_groups, rngs=rngs)
        self.norm = LayerNorm(width, epsilon)
        self.norm_first = norm_first
        self.dropout = dropout
        self.distances = BucketedBias(heads, relative_buckets, relative_distance) if relative_buckets else None
        options: dict[str, Any] = dict(norm_first=norm_first, epsilon=epsilon, dropout=dropout, rngs=rngs)
        options |= dict(gated=bool(relative_buckets), adapter_width=adapter_width)
        self.layers = nnx.List([Layer(width, heads, hidden, **options) for _ in range(layers)])
        self.output = Dense(width, symbols, rngs=rngs)

    def lower(self, features: jax.Array, frames: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        x = self.projection(mode.run(self.extractor, features, frames))
        mask = within(emitted(self, frames), x.shape[1]) & mode.real_rows(x.shape[0])[:, None]
        x = mode.run(self.positions, x, mask)
        x = dropout(x if self.norm_first else self.norm(x), self.dropout, mode, "inputs")
        return self._attend(range(len(self.layers) // 2), x, mask, mode), mask

    def upper(self, x: jax.Array, mask: jax.Array, mode: Mode) -> jax.Array:
        return self._attend(range(len(self.layers) // 2, len(self.layers)), x, mask, mode)

    def readout(self, x: jax.Array, mask: jax.Array, mode: Mode) -> jax.Array:
        return self.output(self.norm(x) if self.norm_first else x)

    def _attend(self, layers: range, x: jax.Array, mask: jax.Array, mode: Mode) -> jax.Array:
        bias = None if self.distances is None else self.distances(x.shape[1])
        for number in layers:
            x = mode.branch(number).run(self.layers[number], x, mask, bias)
        return x
