"""Self-attention with rotary or relative position encoding."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from common.io.errors import Refusal
from common.layers import Dense
from common.layers.transformer import SelfAttention, recomputable, similarities


class RotaryAttention(SelfAttention):
    """RoFormer's (Su et al., 2021): queries and keys turn by an angle that grows with their position."""

    @recomputable
    def scores(self, query: jax.Array, key: jax.Array) -> jax.Array:
        cos, sin = _sinusoids(jnp.arange(key.shape[2]), query.shape[3], query.dtype)

        def rotated(x: jax.Array) -> jax.Array:
            first, second = jnp.split(x, 2, -1)
            own_cos = cos[key.shape[2] - x.shape[2] :]
            own_sin = sin[key.shape[2] - x.shape[2] :]
            return jnp.concatenate([first * own_cos - second * own_sin, second * own_cos + first * own_sin], -1)

        return similarities(rotated(query), rotated(key))


class RelativeAttention(SelfAttention):
    """Transformer-XL's (Dai et al., 2019): a query also meets an embedding of each distance."""

    def __init__(self, width: int, heads: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(width, heads, rngs=rngs)
        self.distance = Dense(width, width, bias=False, rngs=rngs)
        self.bias = nnx.Param(jnp.zeros((2, heads, 1, width // heads)))  # Of the query: for content, for distance.

    @recomputable
    def scores(self, query: jax.Array, key: jax.Array) -> jax.Array:
        _, heads, queries, size = query.shape
        content, distance = self.bias[...].astype(query.dtype)
        sinusoids = jnp.concatenate(_sinusoids(jnp.arange(key.shape[2], -queries, -1), heads * size, query.dtype), -1)
        distances = self.split(self.distance(sinusoids)[None])[0]
        by_distance = jnp.einsum("rhtc,hdc->rhtd", query + distance, distances, preferred_element_type=jnp.float32)
        return similarities(query + content, key) + _by_key(by_distance)


class BucketedBias(nnx.Module):
    """T5's relative position bias, as WavLM has it: near distances have a bucket each, and far ones share them."""

    def __init__(self, heads: int, buckets: int, farthest: int) -> None:
        if not 4 <= buckets < 4 * farthest:
            raise Refusal("config.model.relative_buckets must be at least 4, and under 4 x relative_distance.")
        self.embedding = nnx.Param(jnp.zeros((buckets, heads)))
        self.farthest = farthest

    def __call__(self, frames: int) -> jax.Array:
        """(heads, 2 * frames): the bias of each key from `frames` before its query to `frames` - 1 after it."""
        near = self.embedding[...][self._buckets()]
        return near[jnp.clip(jnp.arange(-frames, frames), -self.farthest, self.farthest) + self.farthest].T

    def _buckets(self) -> np.ndarray:
        """For each offset from -`farthest` to `farthest`."""
        offsets = np.arange(-self.farthest, self.farthest + 1)
        each_way = self.embedding.shape[0] // 2
        exact = each_way // 2
        distances = np.abs(offsets).astype(np.float32)
        share = np.log(np.maximum(distances, exact) / exact) / math.log(self.farthest / exact)
        logarithmic = np.minimum(exact + share * (each_way - exact), each_way - 1)
        return (offsets > 0) * each_way + np.where(distances < exact, distances, logarithmic).astype(int)


class BiasGate(nnx.Module):
    """WavLM's (Chen et al., 2022): each query scales the position bias by a gate that it computes from its frame."""

    def __init__(self, width: int, heads: int, *, rngs: nnx.Rngs) -> None:
        self.project = Dense(width // heads, 8, rngs=rngs)
        self.gain = nnx.Param(jnp.ones(heads))

    def __call__(self, x: jax.Array, bias: jax.Array) -> jax.Array:
        """From x in heads and what `BucketedBias` gives, to (rows, heads, frames, frames)."""
        _, heads, frames, _ = x.shape
        gates = jax.nn.sigmoid(self.project(x).reshape(*x.shape[:3], 2, 4).sum(-1, jnp.float32))
        gate = gates[..., :1] * (gates[..., 1:] * self.gain[...][:, None, None] - 1) + 2
        return gate * _by_key(jnp.broadcast_to(bias[None, :, None], (1, heads, frames, 2 * frames)))


ATTENTIONS = {"relative": RelativeAttention, "rotary": RotaryAttention}


def _by_key(by_distance: jax.Array) -> jax.Array:
    """From (rows, heads, queries, keys + queries), where column `keys` is a query's own, to a column for each key."""
    rows, heads, queries, columns = by_distance.shape
    # Read in lines that are one shorter, each query's distances move one place along, and line up with the keys.
    lines = by_distance.reshape(rows, heads, -1)[..., queries:].reshape(rows, heads, queries, -1)
    return lines[..., : columns - queries]


def _sinusoids(positions: jax.Array, size: int, dtype: jax.typing.DTypeLike) -> list[jax.Array]:
    """Cosines and sines, each (positions, size / 2)."""
    angles = positions[:, None] * 1e4 ** -(np.arange(0, size, 2, dtype=np.float32) / size)
    return [jnp.cos(angles).astype(dtype), jnp.sin(angles).astype(dtype)]
