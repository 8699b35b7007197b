"""The writer's network. It reads a title and terms, and at each word either generates one or copies one of theirs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from ml_collections import ConfigDict

from common import Mode
from common.layers import Dense, dropout
from examples.paper_writer.layers import GRU, Attention, MemoryNetwork
from examples.paper_writer.vocabulary import END, UNKNOWN, Vocabulary


class Source(NamedTuple):
    """What the decoder attends to. Each array is (rows, places, ...), and ids are padded with END."""

    title_ids: jax.Array
    title: jax.Array
    title_keys: jax.Array
    term_ids: jax.Array
    terms: jax.Array
    term_keys: list[jax.Array]  # For each hop.


class State(NamedTuple):
    """The decoder between two words. Coverage is the sum of an attention's earlier weights."""

    hidden: jax.Array
    title_coverage: jax.Array
    term_coverage: jax.Array


class Prediction(NamedTuple):
    """The next word's distribution at each of (rows, words), as a mixture."""

    vocabulary: jax.Array  # (rows, words, vocabulary): the generator's softmax.
    generating: jax.Array  # (rows, words): its share.
    copies: jax.Array  # (rows, words, places): the rest, over the title's places and then the terms'.
    copy_ids: jax.Array  # (rows, places): the word at each.
    overlap: jax.Array  # (rows, words): min(attention, coverage), summed over both attentions.

    def generated(self, ids: jax.Array) -> jax.Array:
        """The generator's own probability of each of `ids`, which is 0 past the vocabulary."""
        return jnp.take_along_axis(self.vocabulary, ids[..., None], -1, mode="fill", fill_value=0)[..., 0]

    def probability(self, ids: jax.Array) -> jax.Array:
        """Of each of `ids`, (rows, words). It picks them out, and never makes the whole distribution."""
        copied = self.copies.sum(-1, where=self.copy_ids[:, None] == ids[..., None])
        return self.generating * self.generated(ids) + copied

    def distribution(self) -> jax.Array:
        """(rows, words, vocabulary + places), by id."""
        generated = self.generating[..., None] * self.vocabulary
        extended = jnp.pad(generated, [(0, 0), (0, 0), (0, self.copy_ids.shape[-1])])
        return jax.vmap(lambda row, ids, copies: row.at[:, ids].add(copies))(extended, self.copy_ids, self.copies)


class Writer(nnx.Module):
    def __init__(self, symbols: int, settings: ConfigDict, rngs: nnx.Rngs) -> None:
        """`settings` is `config.model`."""
        width = settings.width
        self.symbols = symbols
        self.copy = settings.copy
        self.dropout = settings.dropout
        self.output_dropout = settings.output_dropout
        self.embedding = nnx.Param(0.1 * jax.random.normal(rngs.params(), (symbols, width)))
        self.forwards = GRU(width, rngs)
        self.backwards = GRU(width, rngs)
        self.summary = Dense(2 * width, width, rngs=rngs)
        self.first_memory = MemoryNetwork(width, settings.attention_width, settings.hops, False, rngs)
        self.decoder = GRU(width, rngs)
        self.attention = Attention(width, 2 * width, settings.attention_width, True, rngs)
        self.memory = MemoryNetwork(width, settings.attention_width, settings.hops, True, rngs)
        self.output = Dense(4 * width, width, rngs=rngs)  # The embedding then gives the logits.
        self.bias = nnx.Param(jnp.zeros(symbols))
        self.generate_gate = Dense(2 * width, 1, rngs=rngs)
        self.title_gate = Dense(3 * width, 1, rngs=rngs)

    def __call__(self, title: jax.Array, terms: jax.Array, target: jax.Array, mode: Mode) -> Prediction:
        """Each of the target's words, given those before it."""
        previous = jnp.pad(target[:, :-1], [(0, 0), (1, 0)], constant_values=END)
        return self.decode(*self.encode(title, terms, mode), previous, mode)[0]

    def known(self, ids: jax.Array) -> jax.Array:
        """`ids`, with UNKNOWN for each word that can only be copied."""
        return jnp.where(ids < self.symbols, ids, UNKNOWN)

    def encode(self, title_ids: jax.Array, term_ids: jax.Array, mode: Mode) -> tuple[Source, State]:
        words = self._embed(title_ids, mode, "title")
        terms = self._embed(term_ids, mode, "terms")
        zeros = jnp.zeros_like(words[:, 0])
        last, forwards = self.forwards(words, zeros, title_ids != END)
        first, backwards = self.backwards(words, zeros, title_ids != END, reverse=True)
        title = jnp.concatenate([forwards, backwards], -1)
        query = self.summary(jnp.concatenate([last, first], -1))
        hidden, _ = self.first_memory(query, terms, self.first_memory.keys(terms), term_ids != END)
        source = Source(title_ids, title, self.attention.key(title), term_ids, terms, self.memory.keys(terms))
        return source, State(hidden, jnp.zeros(title_ids.shape), jnp.zeros(term_ids.shape))

    def decode(self, source: Source, state: State, previous: jax.Array, mode: Mode) -> tuple[Prediction, State]:
        """What follows each of the `previous` words, (rows, words), and the state after them all."""
        is_title = source.title_ids != END
        is_term = source.term_ids != END

        def attend(state: State, hidden: jax.Array) -> tuple[State, tuple]:
            on_title = self.attention(hidden, source.title_keys, is_title, state.title_coverage)
            context, on_terms = self.memory(hidden, source.terms, source.term_keys, is_term, state.term_coverage)
            overlap = jnp.minimum(on_title, state.title_coverage).sum(-1)
            overlap += jnp.minimum(on_terms, state.term_coverage).sum(-1)
            state = State(hidden, state.title_coverage + on_title, state.term_coverage + on_terms)
            return state, (on_title, on_terms, context, overlap)

        words = self._embed(previous, mode, "previous")
        _, hidden = self.decoder(words, state.hidden, jnp.ones(previous.shape, bool))
        # Every word's attention over every place would be most of a step's memory, so it is computed again.
        state, steps = jax.lax.scan(jax.checkpoint(attend, prevent_cse=False), state, hidden.swapaxes(0, 1))
        on_title, on_terms, term_context, overlap = (array.swapaxes(0, 1) for array in steps)
        contexts = jnp.concatenate([on_title.astype(mode.dtype) @ source.title, term_context], -1)

        output = dropout(self.output(jnp.concatenate([hidden, contexts], -1)), self.output_dropout, mode, "output")
        logits = output @ self.embedding[...].astype(mode.dtype).T + self.bias[...]
        generating = _gate(self.generate_gate, jnp.concatenate([hidden, words], -1))
        if not self.copy:
            generating = jnp.ones_like(generating)
        from_title = jnp.where(is_term.any(-1)[:, None, None], _gate(self.title_gate, contexts), 1)
        copies = (1 - generating) * jnp.concatenate([from_title * on_title, (1 - from_title) * on_terms], -1)
        copy_ids = jnp.concatenate([source.title_ids, source.term_ids], -1)
        return Prediction(jax.nn.softmax(logits), generating[..., 0], copies, copy_ids, overlap), state

    def _embed(self, ids: jax.Array, mode: Mode, stream: str) -> jax.Array:
        return dropout(self.embedding[...][self.known(ids)].astype(mode.dtype), self.dropout, mode, stream)


def build(config: ConfigDict, assets: Mapping[str, Any], rngs: nnx.Rngs) -> Writer:
    return Writer(len(Vocabulary(assets["words"])), config.model, rngs)


def _gate(layer: Dense, x: jax.Array) -> jax.Array:
    return jax.nn.sigmoid(layer(x).astype(jnp.float32))
