"""The compiled step that takes several streams one chunk further."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from asr.inference.streaming.chunks import Chunk
from asr.models.streaming import StreamingEncoder
from common.hardware.devices import products_as_trained
from common.layers.mode import Mode
from common.layers.network import Network, Weights

# Streams in a step. Each batch size rounds in its own way, so there is only one, and a stream's bits are the same
# alone as in company. Spare rows cost an accelerator little, and a CPU their full share.
_CPU_ROWS = 4
ACCELERATOR_ROWS = 32


class Steps:
    """A model's, shared by all its streams. It compiles once for each chunk size.

    A stream's cache is one flat array that stays on the device, so it is freed with the stream.
    """

    def __init__(self, network: Network, weights: Weights, dtype: Any, precision: str) -> None:
        encoder: StreamingEncoder = network.bind(network.shapes)
        self.context = encoder.context
        self.subsampling = encoder.subsampling
        self._weights = weights
        self._precision = precision
        placement = next(iter(weights.params.values())).sharding
        self.rows = _CPU_ROWS if next(iter(placement.device_set)).platform == "cpu" else ACCELERATOR_ROWS
        self.empty_cache = jax.device_put(np.zeros(cache_size(encoder), np.float32), placement)
        self._step = jax.jit(functools.partial(step, network, dtype), out_shardings=placement)

    def __call__(self, chunks: Sequence[Chunk], caches: Sequence[jax.Array]) -> list[tuple[np.ndarray, jax.Array]]:
        """The emissions and the next cache of each of up to `rows` streams, whose chunks are of one size."""
        spare = self.rows - len(chunks)
        features = np.pad([chunk.features for chunk in chunks], [(0, spare), (0, 0), (0, 0)])
        mask = np.pad([chunk.mask for chunk in chunks], [(0, spare), (0, 0)])
        with products_as_trained(self._precision):
            emissions, caches = self._step(self._weights, features, mask, [*caches, *[self.empty_cache] * spare])
        emissions = np.asarray(emissions)
        lengths = [-(-chunk.frames // self.subsampling) for chunk in chunks]
        return [(emissions[row, :length].copy(), caches[row]) for row, length in enumerate(lengths)]


def cache_size(encoder: StreamingEncoder) -> int:
    """The numbers in one stream's cache."""
    return sum(array.size for array in jax.tree.leaves(jax.eval_shape(lambda: encoder.empty_cache(1))))


def step(
    network: Network, dtype: Any, weights: Weights, features: jax.Array, mask: jax.Array, caches: list[jax.Array]
) -> tuple[jax.Array, list[jax.Array]]:
    """`StreamingEncoder.step`, with emissions for its logits, and with each row's cache as a flat array."""
    encoder = network.bind(weights)
    _, unflatten = ravel_pytree(jax.tree.map(lambda array: array[0], encoder.empty_cache(1)))
    logits, cache = encoder.step(features, mask, jax.vmap(unflatten)(jnp.stack(caches)), Mode(dtype=dtype))
    flat = jax.vmap(lambda row: ravel_pytree(row)[0])(cache)
    return jax.nn.log_softmax(logits.astype(jnp.float32)), list(flat)
