"""Attention, and the transformer layer that speech and image models share. x is (rows, positions, width)."""

import jax
import jax.numpy as jnp
from flax import nnx

from common.io.errors import Refusal
from common.layers import Dense, LayerNorm, dropout, gelu
from common.layers.mode import Mode


def similarities(query: jax.Array, key: jax.Array) -> jax.Array:
    """`query @ key.mT` in float32. Rounded to bfloat16, a score of 100 could be off by a quarter."""
    return jnp.matmul(query, key.mT, preferred_element_type=jnp.float32)


class SelfAttention(nnx.Module):
    def __init__(self, width: int, heads: int, *, rngs: nnx.Rngs) -> None:
        if width % heads:
            raise Refusal(f"a width of {width} can't be shared among {heads} heads. Change one in config.model.")
        self.query, self.key, self.value, self.out = (Dense(width, width, rngs=rngs) for _ in range(4))
        self.heads = heads

    def __call__(self, x: jax.Array, mask: jax.Array | None) -> jax.Array:
        """`mask` is (rows, positions), and False for padding, which nothing attends to."""
        query, key, value = (self.split(project(x)) for project in (self.query, self.key, self.value))
        scores = self.scores(query, key).astype(jnp.float32) * query.shape[-1] ** -0.5
        if mask is not None:
            scores = jnp.where(mask[:, None, None], scores, -1e30)  # Finite, for a row that is all padding.
        mixed = jax.nn.softmax(scores).astype(x.dtype) @ value
        return self.out(mixed.swapaxes(1, 2).reshape(x.shape))

    def split(self, x: jax.Array) -> jax.Array:
        """(rows, heads, positions, width / heads)."""
        return x.reshape(*x.shape[:2], self.heads, -1).swapaxes(1, 2)

    def scores(self, query: jax.Array, key: jax.Array) -> jax.Array:
        """(rows, heads, positions, positions) in float32, before scaling."""
        return similarities(query, key)


class TransformerLayer(nnx.Module):
    def __init__(
        self, width: int, heads: int, hidden: int, *, norm_first: bool, epsilon: float, dropout: float, rngs: nnx.Rngs
    ) -> None:
        self.attention, self.attention_norm = SelfAttention(width, heads, rngs=rngs), LayerNorm(width, epsilon)
        self.expand, self.contract = Dense(width, hidden, rngs=rngs), Dense(hidden, width, rngs=rngs)
        self.mlp_norm, self.norm_first, self.dropout = LayerNorm(width, epsilon), norm_first, dropout

    def __call__(self, x: jax.Array, mask: jax.Array | None, mode: Mode) -> jax.Array:
        for name, norm, branch in (
            ("attention", self.attention_norm, lambda x: self.attention(x, mask)),
            ("mlp", self.mlp_norm, lambda x: self.contract(gelu(self.expand(x)))),
        ):
            x += dropout(self.scaled(name, branch(norm(x) if self.norm_first else x)), self.dropout, mode, name)
            x = x if self.norm_first else norm(x)
        return x

    def scaled(self, branch: str, y: jax.Array) -> jax.Array:
        """What a branch adds to x."""
        return y
