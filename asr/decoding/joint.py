"""Joint CTC/attention beam search (Watanabe et al., 2017), for a whole batch at once, on the device.

A prefix scores ctc_weight * ln P_ctc(the text starts so) + (1 - ctc_weight) * ln P_attention(prefix). Neither part
rises as it grows, so a row is settled once its best texts have ended ahead of every prefix that is still open.
"""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from asr.decoding.options import Joint
from asr.models.attention_decoder import Carry, Speller

NEVER = -1e30  # The logarithm of 0, kept finite so that a weight of 0 cancels it.
_FEWEST_CANDIDATES = 32

Tree = TypeVar("Tree")


class Texts(NamedTuple):
    """(rows, hypotheses, ...), the best first. A place with no hypothesis scores NEVER or less."""

    tokens: jax.Array
    lengths: jax.Array
    scores: jax.Array


class _Open(NamedTuple):
    """The prefixes that have not ended, as (rows, beam, ...)."""

    texts: Texts
    carry: Carry  # Before their last symbol is read.
    last: jax.Array
    spelt: jax.Array  # ln P_attention.
    # For t from 0 to frames: ln P_ctc that the first t frames give the prefix, and end in its last symbol or a blank.
    on_symbol: jax.Array
    on_blank: jax.Array


def joint_search(
    speller: Speller,
    encoded: jax.Array,
    emissions: jax.Array,
    mask: jax.Array,
    blank: int,
    options: Joint,
    nbest: int = 1,
) -> Texts:
    """encoded is (rows, frames, width), and emissions (rows, frames, symbols). `mask` is False for padding."""
    (rows, frames, symbols), beam, weight = emissions.shape, max(options.beam, nbest), options.ctc_weight
    memory, limits = speller.remember(encoded, mask), (options.max_length * mask.sum(1)).astype(int)
    is_blank = jnp.arange(symbols) == blank
    # Padding is a certain blank, so that each row's last probabilities are carried to the last frame.
    emissions = jnp.where(mask[..., None], emissions, jnp.where(is_blank, 0, NEVER)).swapaxes(1, 2)
    blanks, choices = emissions[:, blank], min(symbols, max(2 * beam, _FEWEST_CANDIDATES))

    def grow(state: tuple[jax.Array, _Open, Texts]) -> tuple[jax.Array, _Open, Texts]:
        length, old, ended = state
        carry, logits = speller.step(memory, old.carry, old.last)
        spelt = old.spelt[..., None] + jax.nn.log_softmax(logits)
        alive, either = old.texts.scores > NEVER / 2, jnp.logaddexp(old.on_symbol, old.on_blank)
        ending = jnp.where(alive, weight * either[..., -1] + (1 - weight) * spelt[..., blank], NEVER)
        ended = _best(ended, old.texts._replace(scores=ending))

        # CTC scores only the symbols that attention likes best, as (rows, beam, choices).
        spelt, tokens = jax.lax.top_k(jnp.where(is_blank, NEVER, spelt), choices)
        heard = jax.vmap(lambda row, tokens: row[tokens])(emissions, tokens)
        repeats = (tokens == old.last[..., None])[..., None]
        entering = jnp.where(repeats, old.on_blank[:, :, None, :-1], either[:, :, None, :-1]) + heard
        scores = weight * jax.nn.logsumexp(entering, -1) + (1 - weight) * spelt
        allowed = alive[..., None] & (tokens != blank) & (length < limits)[:, None, None]
        scores, picks = jax.lax.top_k(jnp.where(allowed, scores, NEVER).reshape(rows, -1), beam)

        flat = jax.tree.map(lambda x: x.reshape(rows, beam * choices, *x.shape[3:]), (tokens, spelt, entering, heard))
        last, spelt, entering, heard = _take(flat, picks)
        written, carry = _take((old.texts.tokens, carry), picks // choices)
        texts = Texts(written.at[..., length].set(last), old.texts.lengths + 1, scores)
        return length + 1, _Open(texts, carry, last, spelt, *_forward(entering, heard, blanks)), ended

    def unsettled(state: tuple[jax.Array, _Open, Texts]) -> jax.Array:
        _, prefixes, ended = state
        return (prefixes.texts.scores[:, 0] > jnp.maximum(ended.scores[:, -1], NEVER / 2)).any()

    def no_texts(size: int) -> Texts:
        tokens = jnp.full((rows, size, int(options.max_length * frames) + 1), blank)
        return Texts(tokens, jnp.zeros((rows, size), int), jnp.full((rows, size), NEVER, jnp.float32))

    silence = jnp.broadcast_to(jnp.pad(blanks.cumsum(1), [(0, 0), (1, 0)])[:, None], (rows, beam, frames + 1))
    first = no_texts(beam)._replace(scores=no_texts(beam).scores.at[:, 0].set(0))
    start = speller.start(memory, beam), jnp.full((rows, beam), blank), jnp.zeros((rows, beam))
    empty = _Open(first, *start, jnp.full_like(silence, NEVER), silence)
    return jax.lax.while_loop(unsettled, grow, (jnp.int32(0), empty, no_texts(nbest)))[2]


def _forward(entering: jax.Array, heard: jax.Array, blanks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`on_symbol` and `on_blank` of a prefix whose last symbol may start at each frame, with `entering`."""

    def advance(state: tuple[jax.Array, jax.Array], frame: list) -> tuple[tuple, tuple]:
        (on_symbol, on_blank), (entering, heard, blank) = state, frame
        state = jnp.logaddexp(on_symbol + heard, entering), jnp.logaddexp(on_symbol, on_blank) + blank[:, None]
        state = jnp.maximum(state[0], NEVER), jnp.maximum(state[1], NEVER)
        return state, state

    never = jnp.full(entering.shape[:2], NEVER, jnp.float32)
    _, paths = jax.lax.scan(advance, (never, never), [jnp.moveaxis(x, -1, 0) for x in (entering, heard, blanks)])
    on_symbol, on_blank = (jnp.moveaxis(jnp.concatenate([never[None], path]), 0, -1) for path in paths)
    return on_symbol, on_blank


def _best(ended: Texts, more: Texts) -> Texts:
    both = jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), ended, more)
    return _take(both, jax.lax.top_k(both.scores, ended.scores.shape[1])[1])


def _take(tree: Tree, places: jax.Array) -> Tree:
    """Each row's hypotheses at `places`."""
    return jax.tree.map(lambda x: jax.vmap(lambda row, places: row[places])(x, places), tree)
