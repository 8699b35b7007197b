"""DeepSpeech2 (Amodei et al., 2016): convolutions, bidirectional recurrence, and a linear output."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from asr.models.cells import CELLS, clipped_relu
from asr.models.encoder import Encoder, within
from asr.models.recurrent import Bidirectional, Recurrent
from common.io.errors import Refusal, choose
from common.layers import BatchNorm, Conv, Dense, dropout
from common.layers.mode import Mode
from common.ops.shapes import every


class ConvBlock(nnx.Module):
    def __init__(
        self, inputs: int, outputs: int, size: tuple[int, int], stride: tuple[int, int], cap: float, *, rngs: nnx.Rngs
    ) -> None:
        self.conv = Conv(inputs, outputs, size, stride, rngs=rngs)
        self.norm = BatchNorm(outputs)
        self.cap = cap

    def __call__(self, x: jax.Array, mask: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        # Zeros past the end are just what a clip alone would be padded with.
        x = self.conv(jnp.where(mask[..., None, None], x, 0))
        mask = every(mask, self.conv.stride[0])
        return clipped_relu(self.norm(x, mode, mask), self.cap), mask


class DenseBlock(nnx.Module):
    def __init__(self, inputs: int, outputs: int, *, rngs: nnx.Rngs) -> None:
        self.dense = Dense(inputs, outputs, bias=False, rngs=rngs)
        self.norm = BatchNorm(outputs)

    def __call__(self, x: jax.Array, mask: jax.Array, mode: Mode) -> jax.Array:
        return jax.nn.relu(self.norm(self.dense(x), mode, mask))


class DeepSpeech2(Encoder):
    recurrent_class: type[Recurrent] = Bidirectional

    def __init__(
        self,
        *,
        bins: int,
        symbols: int,
        conv_channels: int,
        conv_kernels: Sequence[tuple[int, int]],
        conv_strides: Sequence[tuple[int, int]],
        conv_cap: float,
        cell: str,
        rnn_layers: int,
        rnn_width: int,
        share_inputs: bool,
        residual: bool,
        dense_width: int,
        dropout: float,
        rngs: nnx.Rngs,
    ) -> None:
        if len(conv_kernels) != len(conv_strides):
            raise Refusal("config.model.conv_kernels and conv_strides must each have one pair for each layer.")
        self.subsampling = math.prod(stride for stride, _ in conv_strides)
        self.residual = residual
        self.dropout = dropout
        self.half = max(rnn_layers // 2, 1)  # The recurrent layers in `lower`.

        self.convs = nnx.List[ConvBlock]()
        channels = 1
        for size, stride in zip(conv_kernels, conv_strides, strict=True):
            self.convs.append(ConvBlock(channels, conv_channels, size, stride, conv_cap, rngs=rngs))
            channels = conv_channels
            bins = math.ceil(bins / stride[1])

        self.rnns = nnx.List[Recurrent]()
        unit = choose(CELLS, cell, "model.cell")
        width = channels * bins
        shared = share_inputs and unit.gates == 1
        for _ in range(rnn_layers):
            self.rnns.append(self.recurrent_class(width, rnn_width, unit, shared=shared, rngs=rngs))
            width = self.recurrent_class.directions * rnn_width
        self.width = width
        self.hidden = DenseBlock(width, dense_width, rngs=rngs) if dense_width else None
        self.output = Dense(dense_width or width, symbols, rngs=rngs)

    def subsample(self, features: jax.Array, mask: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        x = features[..., None].astype(mode.dtype)
        for block in self.convs:
            x, mask = mode.run(block, x, mask)
        return x.reshape(*x.shape[:2], -1), mask

    def lower(self, features: jax.Array, frames: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        mask = within(frames, features.shape[1]) & mode.real_rows(features.shape[0])[:, None]
        x, mask = self.subsample(features, mask, mode)
        return self._recur(range(self.half), x, mask, mode), mask

    def upper(self, x: jax.Array, mask: jax.Array, mode: Mode) -> jax.Array:
        return self._recur(range(self.half, len(self.rnns)), x, mask, mode)

    def readout(self, x: jax.Array, mask: jax.Array, mode: Mode) -> jax.Array:
        return self.output(x if self.hidden is None else mode.run(self.hidden, x, mask))

    def _recur(self, layers: range, x: jax.Array, mask: jax.Array, mode: Mode) -> jax.Array:
        for number in layers:
            y = dropout(mode.run(self.rnns[number], x, mask), self.dropout, mode, f"rnn{number}")
            x = x + y if self.residual and number else y
        return x
