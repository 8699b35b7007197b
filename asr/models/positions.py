"""Self-attention with rotary or relative position encoding."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from common.layers import Dense
from common.layers.transformer import SelfAttention, recomputable, similarities


class RotaryAttention(SelfAttention):
    """RoFormer's (Su et al., 2021): queries and keys turn by an angle that grows with their position."""

    @recomputable
    def scores(self, query: jax.Array, key: jax.Array) -> jax.Array:
        cos, sin = _sinusoids(jnp.arange(query.shape[2]), query.shape[3], query.dtype)

        def rotated(x: jax.Array) -> jax.Array:
            first, second = jnp.split(x, 2, -1)
            return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

        return similarities(rotated(query), rotated(key))


class RelativeAttention(SelfAttention):
    """Transformer-XL's (Dai et al., 2019): a query also meets an embedding of each distance."""

    def __init__(self, width: int, heads: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(width, heads, rngs=rngs)
        self.distance = Dense(width, width, bias=False, rngs=rngs)
        self.bias = nnx.Param(jnp.zeros((2, heads, 1, width // heads)))  # Of the query: for content, for distance.

    @recomputable
    def scores(self, query: jax.Array, key: jax.Array) -> jax.Array:
        rows, heads, frames, size = query.shape
        content, distance = self.bias[...].astype(query.dtype)
        sinusoids = jnp.concatenate(_sinusoids(jnp.arange(frames, -frames, -1), heads * size, query.dtype), -1)
        distances = self.split(self.distance(sinusoids)[None])[0]
        by_distance = jnp.einsum("rhtc,hdc->rhtd", query + distance, distances, preferred_element_type=jnp.float32)
        # Read in lines that are one shorter, each query's distances move one place along, and line up with the keys.
        by_key = by_distance.reshape(rows, heads, -1)[..., frames:].reshape(rows, heads, frames, -1)[..., :frames]
        return similarities(query + content, key) + by_key


ATTENTIONS = {"relative": RelativeAttention, "rotary": RotaryAttention}


def _sinusoids(positions: jax.Array, size: int, dtype: jax.typing.DTypeLike) -> list[jax.Array]:
    """Cosines and sines, each (positions, size / 2)."""
    angles = positions[:, None] * 1e4 ** -(np.arange(0, size, 2, dtype=np.float32) / size)
    return [jnp.cos(angles).astype(dtype), jnp.sin(angles).astype(dtype)]
