"""The writer's layers: a GRU, additive attention with coverage, and a multi-hop memory network."""

import jax
import jax.numpy as jnp
from flax import nnx

from common.layers import Dense


class GRU(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.input = Dense(width, 3 * width, rngs=rngs)
        self.recurrent = Dense(width, 3 * width, rngs=rngs)

    def __call__(
        self, x: jax.Array, state: jax.Array, mask: jax.Array, reverse: bool = False
    ) -> tuple[jax.Array, jax.Array]:
        """The last state, and all of them, for x of (rows, words, width). Outside `mask`, the state stays."""

        def step(state: jax.Array, inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            projected, is_word = inputs
            x_reset, x_keep, x_new = jnp.split(projected, 3, -1)
            state_reset, state_keep, state_new = jnp.split(self.recurrent(state), 3, -1)
            new = jnp.tanh(x_new + jax.nn.sigmoid(x_reset + state_reset) * state_new)
            keep = jnp.where(is_word[:, None], jax.nn.sigmoid(x_keep + state_keep), 1)
            state = keep * state + (1 - keep) * new
            return state, state

        last, states = jax.lax.scan(step, state, (self.input(x).swapaxes(0, 1), mask.T), reverse=reverse)
        return last, states.swapaxes(0, 1)


class Attention(nnx.Module):
    """Additive attention. Its caller applies `key` to the values, once for all of a text's queries."""

    def __init__(self, queries: int, values: int, width: int, has_coverage: bool, rngs: nnx.Rngs) -> None:
        self.key = Dense(values, width, rngs=rngs)
        self.query = Dense(queries, width, bias=False, rngs=rngs)
        self.coverage = nnx.Param(jnp.zeros(width)) if has_coverage else None
        self.score = nnx.Param(jax.random.normal(rngs.params(), (width,)) / width**0.5)

    def __call__(self, query: jax.Array, keys: jax.Array, mask: jax.Array, coverage: jax.Array | None) -> jax.Array:
        """(rows, places) float32 weights. They are 0 outside `mask`, even if it is empty."""
        hidden = keys + self.query(query)[:, None]
        if self.coverage is not None and coverage is not None:
            hidden += (coverage[..., None] * self.coverage[...]).astype(hidden.dtype)
        scores = (jnp.tanh(hidden) * self.score[...]).sum(-1)
        return jax.nn.softmax(jnp.where(mask, scores, -1e9)) * mask


class MemoryNetwork(nnx.Module):
    """Each hop has its own attention over the terms, and adds what it reads to the query."""

    def __init__(self, width: int, attention_width: int, hops: int, has_coverage: bool, rngs: nnx.Rngs) -> None:
        self.hops = nnx.List([Attention(width, width, attention_width, has_coverage, rngs) for _ in range(hops)])

    def keys(self, terms: jax.Array) -> list[jax.Array]:
        return [hop.key(terms) for hop in self.hops]

    def __call__(
        self,
        query: jax.Array,
        terms: jax.Array,
        keys: list[jax.Array],
        mask: jax.Array,
        coverage: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """The last hop's context and weights."""
        for hop, hop_keys in zip(self.hops, keys, strict=True):
            weights = hop(query, hop_keys, mask, coverage)
            context = (weights[..., None] * terms).sum(1).astype(terms.dtype)
            query += context
        return context, weights
