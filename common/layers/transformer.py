"""Self-attention and a transformer encoder layer. x is (rows, positions, width)."""

from collections.abc import Callable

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
    """Multi-head self-attention. A subclass may override `scores`, as for relative positions."""

    def __init__(self, width: int, heads: int, *, rngs: nnx.Rngs) -> None:
        if width % heads:
            raise Refusal(f"a width of {width} can't be shared among {heads} heads. Change one in config.model.")
        self.query = Dense(width, width, rngs=rngs)
        self.key = Dense(width, width, rngs=rngs)
        self.value = Dense(width, width, rngs=rngs)
        self.out = Dense(width, width, rngs=rngs)
        self.heads = heads

    def __call__(self, x: jax.Array, mask: jax.Array | None) -> jax.Array:
        """`mask` is (rows, positions), and False for padding, which nothing attends to."""
        query = self.split(self.query(x))
        key = self.split(self.key(x))
        value = self.split(self.value(x))
        scores = self.scores(query, key).astype(jnp.float32) * query.shape[-1] ** -0.5
        if mask is not None:
            scores = jnp.where(mask[:, None, None], scores, -1e30)  # Finite, for a row that is all padding.
        mixed = jax.nn.softmax(scores).astype(x.dtype) @ value
        return self.out(mixed.swapaxes(1, 2).reshape(x.shape))

    def split(self, x: jax.Array) -> jax.Array:
        """Splits x into heads: (rows, heads, positions, width / heads)."""
        return x.reshape(*x.shape[:2], self.heads, -1).swapaxes(1, 2)

    def scores(self, query: jax.Array, key: jax.Array) -> jax.Array:
        """The attention logits before scaling: (rows, heads, positions, positions) in float32."""
        return similarities(query, key)


class TransformerLayer(nnx.Module):
    """Self-attention and an MLP, each in a residual branch. It is pre-norm if `norm_first`, else post-norm."""

    def __init__(
        self, width: int, heads: int, hidden: int, *, norm_first: bool, epsilon: float, dropout: float, rngs: nnx.Rngs
    ) -> None:
        self.attention = SelfAttention(width, heads, rngs=rngs)
        self.attention_norm = LayerNorm(width, epsilon)
        self.expand = Dense(width, hidden, rngs=rngs)
        self.contract = Dense(hidden, width, rngs=rngs)
        self.mlp_norm = LayerNorm(width, epsilon)
        self.norm_first = norm_first
        self.dropout = dropout

    def __call__(self, x: jax.Array, mask: jax.Array | None, mode: Mode) -> jax.Array:
        """`mask` is (rows, positions), and False for padding."""

        def residual(name: str, norm: LayerNorm, branch: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
            y = branch(norm(x) if self.norm_first else x)
            x += dropout(self.scaled(name, y), self.dropout, mode, name)
            return x if self.norm_first else norm(x)

        x = residual("attention", self.attention_norm, lambda x: self.attention(x, mask), x)
        return residual("mlp", self.mlp_norm, lambda x: self.contract(gelu(self.expand(x))), x)

    def scaled(self, branch: str, y: jax.Array) -> jax.Array:
        """What the branch "attention" or "mlp" adds to x, given its output. Override it for LayerScale."""
        return y
