"""Beam search, which writes no unknown word, and no word twice unless it is a stop word."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from common import Mode, PaddedBatches, Rows, Trained
from examples.paper_writer.data import Paper
from examples.paper_writer.model import Source, State, Writer
from examples.paper_writer.vocabulary import END, UNKNOWN, Vocabulary

STOP_WORDS = """
a an and are as at be been but by can for from had has have in is it its may no not of on or our than that the their
there these this to was we were which with . , ; : ( ) % ' -
"""
_BATCH_SIZE = 10  # A batch runs until its longest text ends.


class Search(NamedTuple):
    beam: int
    min_words: int
    max_words: int


class _Beam(NamedTuple):
    """One paper's hypotheses, best first. One that has ended keeps its place for as long as it ranks."""

    step: jax.Array
    ids: jax.Array  # (beam, max_words + 2): END to start, the words, and END from there on.
    scores: jax.Array  # (beam,): log probabilities.
    ended: jax.Array
    state: State


def write(trained: Trained, papers: list[Paper], search: Search) -> list[list[str]]:
    """The text that the model writes from each paper's title and terms. Batches with no seed keep their order."""
    vocabulary = Vocabulary(trained.assets["words"])
    stop_ids = vocabulary.ids(STOP_WORDS.split() + STOP_WORDS.title().split())

    def infer(model: Writer, rows: Rows, mode: Mode) -> Rows:
        search_one = functools.partial(beam_search, model, stop_ids, search, mode)
        return {"ids": jax.vmap(search_one)(*model.encode(rows["title"], rows["terms"], mode))}

    outputs = trained.predict(infer, PaddedBatches(papers, vocabulary.encode, _BATCH_SIZE * trained.devices))
    return [vocabulary.decode(output["ids"], paper) for paper, output in outputs]


def beam_search(
    model: Writer, stop_ids: np.ndarray, search: Search, mode: Mode, source: Source, state: State
) -> jax.Array:
    """For one row: the ids with the best mean log probability, counting their END, and padded with END."""
    source, state = jax.tree.map(lambda x: jnp.broadcast_to(x, (search.beam, *x.shape)), (source, state))

    def extend(beam: _Beam) -> _Beam:
        prediction, state = model.decode(source, beam.state, beam.ids[:, beam.step, None], mode)
        log_probs = jnp.log(prediction.distribution()[:, 0])
        is_end = jnp.arange(log_probs.shape[1]) == END
        is_used = jax.vmap(lambda ids: jnp.zeros_like(is_end).at[ids].set(True))(beam.ids)
        is_banned = is_used.at[:, stop_ids].set(False).at[:, UNKNOWN].set(True)
        is_banned = jnp.where(is_end, beam.step < search.min_words, is_banned)
        is_banned = jnp.where(beam.step == search.max_words, ~is_end, is_banned)
        log_probs = jnp.where(is_banned, -jnp.inf, log_probs)
        log_probs = jnp.where(beam.ended[:, None], jnp.where(is_end, 0, -jnp.inf), log_probs)

        scores = beam.scores[:, None] + log_probs
        lengths = (beam.ids != END).sum(-1, keepdims=True) + 1
        _, best = jax.lax.top_k((scores / lengths).ravel(), search.beam)
        parents, words = jnp.divmod(best, scores.shape[1])
        scores = scores[parents, words]
        ids = beam.ids[parents].at[:, beam.step + 1].set(words)
        ended = (words == END) | (scores == -jnp.inf)
        return _Beam(beam.step + 1, ids, scores, ended, jax.tree.map(lambda x: x[parents], state))

    is_spare = jnp.arange(search.beam) > 0
    ids = jnp.full((search.beam, search.max_words + 2), END)
    first = _Beam(jnp.int32(0), ids, jnp.where(is_spare, -jnp.inf, jnp.float32(0)), is_spare, state)
    return jax.lax.while_loop(lambda beam: ~beam.ended.all(), extend, first).ids[0, 1:]
