"""Self-attention and a transformer encoder layer. x is (rows, positions, width)."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from common.io.errors import Refusal
from common.layers import Dense, LayerNorm, dropout, gelu
from common.layers.mode import Mode
from common.ops.recompute import recomputed_on_gpu
from common.ops.shapes import by_platform

Scores = TypeVar("Scores", bound=Callable[..., jax.Array])


def similarities(query: jax.Array, key: jax.Array) -> jax.Array:
    """`query @ key.mT` in float32. Rounded to bfloat16, a score of 100 could be off by a quarter."""
    return jnp.matmul(query, key.mT, preferred_element_type=jnp.float32)


def weighted_mean(scores: jax.Array, value: jax.Array) -> jax.Array:
    """`softmax(scores) @ value`. A CPU divides after the product, which spares its gradient passes over the scores."""

    def on_cpu() -> jax.Array:
        weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
        return (weights.astype(value.dtype) @ value / weights.sum(-1, keepdims=True)).astype(value.dtype)

    return by_platform(scores, cpu=on_cpu, default=lambda: jax.nn.softmax(scores).astype(value.dtype) @ value)


def recomputable(scores: Scores) -> Scores:
    """Marks a `scores` method that changes no state, so that a GPU may call it again for the gradient."""
    vars(scores)["recomputable"] = True
    return scores


class SelfAttention(nnx.Module):
    """Multi-head self-attention. A subclass may override `scores`, as for relative positions.

    If `scores` is `recomputable`, a GPU keeps no (positions, positions) matrix for the gradient.
    """

    recompute_scores: bool = True

    def __init__(self, width: int, heads: int, *, rngs: nnx.Rngs) -> None:
        if width % heads:
            raise Refusal(f"a width of {width} can't be shared among {heads} heads. Change one in config.model.")
        self.query = Dense(width, width, rngs=rngs)
        self.key = Dense(width, width, rngs=rngs)
        self.value = Dense(width, width, rngs=rngs)
        self.out = Dense(width, width, rngs=rngs)
        self.heads = heads

    def __call__(self, x: jax.Array, mask: jax.Array | None, bias: Callable[[], jax.Array] | None = None) -> jax.Array:
        """`mask` is (rows, positions) or (rows, queries, keys), and False for what is not attended to, as padding.

        What `bias` returns is added to the scaled scores. It is a function, so that it is recomputed with them.
        """
        attend = functools.partial(self._attend, mask=mask, bias=bias)
        projected = [self.query(x), self.key(x), self.value(x)]
        if self.recompute_scores and hasattr(self.scores, "recomputable"):
            return self.out(recomputed_on_gpu(attend, *projected))
        return self.out(attend(*projected))

    def step(
        self, x: jax.Array, mask: jax.Array, keys: jax.Array, values: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """x attends to itself, and to the cached `keys` and `values` before it. `mask` covers those, and then x.

        Also returns as many of the latest keys and values. They hold no position: `scores` counts from the first.
        """
        key = jnp.concatenate([keys.astype(x.dtype), self.key(x)], 1)
        value = jnp.concatenate([values.astype(x.dtype), self.value(x)], 1)
        y = self.out(self._attend(self.query(x), key, value, mask))
        return y, key[:, x.shape[1] :].astype(keys.dtype), value[:, x.shape[1] :].astype(values.dtype)

    def split(self, x: jax.Array) -> jax.Array:
        """Splits x into heads: (rows, heads, positions, width / heads)."""
        return x.reshape(*x.shape[:2], self.heads, -1).swapaxes(1, 2)

    @recomputable
    def scores(self, query: jax.Array, key: jax.Array) -> jax.Array:
        """The attention logits before scaling: (rows, heads, queries, keys) in float32.

        Where there are fewer queries than keys, they are at the last positions.
        """
        return similarities(query, key)

    def _attend(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        mask: jax.Array | None,
        bias: Callable[[], jax.Array] | None = None,
    ) -> jax.Array:
        shape = query.shape
        query = self.split(query)
        key = self.split(key)
        value = self.split(value)
        scores = self.scores(query, key).astype(jnp.float32) * query.shape[-1] ** -0.5
        if bias is not None:
            scores += bias()
        if mask is not None:
            visible = mask[:, None, None] if mask.ndim == 2 else mask[:, None]
            scores = jnp.where(visible, scores, -1e30)  # Finite, for a row that is all padding.
        return weighted_mean(scores, value).swapaxes(1, 2).reshape(shape)


def keep_scores(model: nnx.Module) -> None:
    """Makes each attention layer keep its scores for the gradient, on a GPU too."""
    for _, layer in nnx.iter_modules(model):
        if isinstance(layer, SelfAttention):
            layer.recompute_scores = False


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
        return self.with_attention(lambda x: self.attention(x, mask), x, mode)

    def with_attention(self, attend: Callable[[jax.Array], jax.Array], x: jax.Array, mode: Mode) -> jax.Array:
        """The layer, with `attend` as its attention branch."""

        def residual(name: str, norm: LayerNorm, branch: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
            y = branch(norm(x) if self.norm_first else x)
            x += dropout(self.scaled(name, y), self.dropout, mode, name)
            return x if self.norm_first else norm(x)

        x = residual("attention", self.attention_norm, attend, x)
        return residual("mlp", self.mlp_norm, lambda x: self.contract(gelu(self.expand(x))), x)

    def scaled(self, branch: str, y: jax.Array) -> jax.Array:
        """What the branch "attention" or "mlp" adds to x, given its output. Override it for LayerScale."""
        return y
