"""Encoders that also run a chunk at a time, with a cache of fixed size in place of all that went before."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from asr.models.conformer import Block, Conformer, Convolution
from asr.models.deepspeech2 import DeepSpeech2
from asr.models.encoder import Encoder, output_frames
from asr.models.recurrent import Unidirectional
from common.layers.mode import Mode

Cache = Any  # A tree of float32 arrays, with the rows first.

_WHOLE_CLIP = 2**30  # As a chunk's frames.


class StreamingEncoder(Encoder):
    """A chunk comes with the features around it that the subsampling convolutions read, so those need no cache."""

    @property
    def context(self) -> tuple[int, int]:
        """The input frames that `step` needs before a chunk, which the subsampling divides, and those after it."""
        raise NotImplementedError

    def empty_cache(self, rows: int) -> Cache:
        """That of streams that have not started: all zeros."""
        raise NotImplementedError

    def step(self, features: jax.Array, mask: jax.Array, cache: Cache, mode: Mode) -> tuple[jax.Array, Cache]:
        """One chunk's logits, and the next cache.

        `features` is (rows, frames, bins), with its `context`. `mask` is False before the audio's start and after
        its end.
        """
        raise NotImplementedError

    def _chunk_of(self, frames: int) -> slice:
        """The chunk's own output frames, among those that so many input frames with their context give."""
        before, after = self.context
        return slice(before // self.subsampling, (frames - after) // self.subsampling)


class CausalConvolution(Convolution):
    """Its kernel ends at the frame that it gives."""

    def mix(self, x: jax.Array) -> jax.Array:
        delayed = jnp.pad(x, [(0, 0), (self.kernel.shape[0] // 2, 0), (0, 0)])
        return super().mix(delayed)[:, : x.shape[1]]

    def step(self, x: jax.Array, mask: jax.Array, past: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        """`past` has the gated frames that the kernel reaches back to. It is returned for the next chunk."""
        frames = x.shape[1]
        gated = jnp.concatenate([past.astype(x.dtype), self.gate(x, mask)], 1)
        mixed = self.mix(gated)[:, -frames:]
        return self.activate(mixed, mask, mode), gated[:, frames:].astype(past.dtype)


class StreamingBlock(Block):
    convolution_class = CausalConvolution
    convolution: CausalConvolution

    def __call__(self, x: jax.Array, mask: jax.Array, visible: jax.Array, mode: Mode) -> jax.Array:  # type: ignore[override]
        return self.attending_to(visible, x, mask, mode)

    def step(
        self, x: jax.Array, cache: Cache, mask: jax.Array, visible: jax.Array, mode: Mode
    ) -> tuple[jax.Array, Cache]:
        """`visible` is `mask`, after that of the cached frames."""
        x += self.before(x, mode) / 2
        attended, keys, values = self.attention.heads.step(
            self.attention.norm(x), visible, cache["keys"], cache["values"]
        )
        x += attended
        convolved, gated = self.convolution.step(x, mask, cache["gated"], mode)
        x += convolved
        x += self.after(x, mode) / 2
        return self.norm(x), {"keys": keys, "values": values, "gated": gated}


class StreamingConformer(Conformer, StreamingEncoder):
    """Dynamic chunk training (Zhang et al., 2020): one set of weights serves whole clips, and chunks of any size.

    A frame attends to all of its own chunk, and to `left_context` frames before that. Convolutions are causal.
    """

    block_class = StreamingBlock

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
        left_context: int,
        chunk_frames: Sequence[int],
        full_context: float,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(
            bins=bins,
            symbols=symbols,
            subsampling=subsampling,
            conv_channels=conv_channels,
            layers=layers,
            width=width,
            heads=heads,
            hidden=hidden,
            kernel_size=kernel_size,
            attention=attention,
            dropout=dropout,
            rngs=rngs,
        )
        self.kernel_size = kernel_size
        self.left_context = left_context
        self.chunk_frames = tuple(chunk_frames)
        self.full_context = full_context

    def lower(self, features: jax.Array, frames: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        x, mask = self.subsample(features, frames, mode)
        return self.first(x, mode.branch(0), mask, self._visible(mask, mode)), mask

    def upper(self, x: jax.Array, mask: jax.Array, mode: Mode) -> jax.Array:
        return self.second(x, mode.branch(1), mask, self._visible(mask, mode))

    def in_chunks(self, features: jax.Array, frames: jax.Array, chunk: int, mode: Mode) -> jax.Array:
        """The logits of whole clips, under the mask of chunks of so many output frames. It defines `step`."""
        x, mask = self.subsample(features, frames, mode)
        visible = chunk_mask(mask, jnp.full(len(mask), chunk), self.left_context)
        return self.output(self.second(self.first(x, mode, mask, visible), mode, mask, visible))

    def draw_chunks(self, mode: Mode) -> jax.Array:
        """(rows,): each clip's chunk size in this train step. It is data, so no size is compiled."""
        least, most = self.chunk_frames
        sizes = jax.vmap(lambda key: jax.random.randint(key, (), least, most + 1))(mode.row_keys("chunk_frames"))
        whole = jax.vmap(lambda key: jax.random.bernoulli(key, self.full_context))(mode.row_keys("full_context"))
        return jnp.where(whole, _WHOLE_CLIP, sizes)

    @property
    def context(self) -> tuple[int, int]:
        return self.subsampling, 0

    def empty_cache(self, rows: int) -> Cache:
        def of_half(blocks: int) -> Cache:
            lengths = {"keys": self.left_context, "values": self.left_context, "gated": self.kernel_size - 1}
            return {name: jnp.zeros((rows, blocks, frames, self.width)) for name, frames in lengths.items()}

        real = jnp.zeros((rows, self.left_context))  # 1 for each cached frame that the stream has had.
        return {"real": real, "first": of_half(self.first.count), "second": of_half(self.second.count)}

    def step(self, features: jax.Array, mask: jax.Array, cache: Cache, mode: Mode) -> tuple[jax.Array, Cache]:
        chunk = self._chunk_of(features.shape[1])
        x, mask = self.subsampler(features, mask, mode)
        x = x[:, chunk]
        mask = mask[:, chunk]
        visible = jnp.concatenate([cache["real"] > 0, mask], 1)
        x, first = self.first.step(x, cache["first"], mode, mask, visible)
        x, second = self.second.step(x, cache["second"], mode, mask, visible)
        real = visible[:, mask.shape[1] :].astype(jnp.float32)
        return self.output(x), {"real": real, "first": first, "second": second}

    def _visible(self, mask: jax.Array, mode: Mode) -> jax.Array:
        """Outside training, a whole clip has its whole context."""
        return chunk_mask(mask, self.draw_chunks(mode), self.left_context) if mode.training else mask


class StreamingDeepSpeech2(DeepSpeech2, StreamingEncoder):
    """Its recurrent layers run forwards only, so chunks of any size give what a whole clip does."""

    recurrent_class = Unidirectional
    rnns: nnx.List[Unidirectional]  # type: ignore[assignment]

    @property
    def context(self) -> tuple[int, int]:
        reach = 0  # Of the convolutions, in input frames to either side of an output frame's first.
        stride = 1
        for block in self.convs:
            reach += block.conv.kernel.shape[0] // 2 * stride
            stride *= block.conv.stride[0]
        return output_frames(reach, stride) * stride, max(reach + 1 - stride, 0)

    def empty_cache(self, rows: int) -> Cache:
        return [(jnp.zeros((rows, self.width)),) * layer.cell.carries for layer in self.rnns]

    def step(self, features: jax.Array, mask: jax.Array, cache: Cache, mode: Mode) -> tuple[jax.Array, Cache]:
        chunk = self._chunk_of(features.shape[1])
        x, mask = self.subsample(features, mask, mode)
        x = x[:, chunk]
        mask = mask[:, chunk]
        carries = []
        for number, layer in enumerate(self.rnns):
            y, carry = layer.step(x, mask, cache[number], mode)
            x = x + y if self.residual and number else y
            carries.append(carry)
        return self.readout(x, mask, mode), carries


def chunk_mask(mask: jax.Array, chunks: jax.Array, left_context: int) -> jax.Array:
    """(rows, queries, keys): the real frames that each frame attends to. `chunks` has each row's chunk size."""
    places = jnp.arange(mask.shape[1])
    sizes = chunks[:, None, None]
    starts = places[:, None] // sizes * sizes
    return (places >= starts - left_context) & (places < starts + sizes) & mask[:, None]
