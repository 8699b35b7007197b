"""Joint CTC/attention beam search (Watanabe et al., 2017), for a whole batch at once, on the device.

A prefix scores ctc_weight * ln P_ctc(the text starts so) + (1 - ctc_weight) * ln P_attention(prefix). Neither part
rises as it grows, so a row is settled once its best texts have ended ahead of every prefix that is still open.
"""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from asr.decoding.options import Joint
from asr.models.attention_decoder import AttentionDecoder, Carry

NEVER = -1e30  # The logarithm of 0, kept finite so that a weight of 0 cancels it.
_FEWEST_CANDIDATES = 32

Tree = TypeVar("Tree")


class Texts(NamedTuple):
    """(rows, hypotheses, ...), the best first. A place with no hypothesis scores NEVER or less."""

    tokens: jax.Array
    lengths: jax.Array
    scores: jax.Array


class _Prefixes(NamedTuple):
    """Those that have not ended, as (rows, beam, ...)."""

    texts: Texts
    carry: Carry  # The attention decoder's state, before it reads their last symbol.
    last: jax.Array  # That symbol.
    attention: jax.Array  # ln P_attention.
    # For t from 0 to frames: ln P_ctc that the first t frames give the prefix, and end in its last symbol or a blank.
    on_symbol: jax.Array
    on_blank: jax.Array


class _State(NamedTuple):
    length: jax.Array  # Of every open prefix.
    prefixes: _Prefixes
    ended: Texts


def joint_search(
    speller: AttentionDecoder,
    encoded: jax.Array,
    emissions: jax.Array,
    mask: jax.Array,
    blank: int,
    options: Joint,
    nbest: int = 1,
) -> Texts:
    """`speller` is the attention decoder, for which the blank stands for the start and the end of a text.

    `encoded` is (rows, frames, width), and `emissions` (rows, frames, symbols). `mask` is False for padding.
    """
    rows, frames, symbols = emissions.shape
    beam = max(options.beam, nbest)
    candidates = min(symbols, max(2 * beam, _FEWEST_CANDIDATES))
    weight = options.ctc_weight
    memory = speller.remember(encoded, mask)
    max_lengths = (options.max_length * mask.sum(1)).astype(int)
    is_blank = jnp.arange(symbols) == blank
    # Padding is a certain blank, so that each row's last probabilities are carried to the last frame.
    emissions = jnp.where(mask[..., None], emissions, jnp.where(is_blank, 0, NEVER)).swapaxes(1, 2)
    blanks = emissions[:, blank]

    def extend(state: _State) -> _State:
        """Each prefix may end, or grow by one symbol."""
        length, old, ended = state
        carry, logits = speller.step(memory, old.carry, old.last)
        attention = old.attention[..., None] + jax.nn.log_softmax(logits)
        alive = old.texts.scores > NEVER / 2
        on_either = jnp.logaddexp(old.on_symbol, old.on_blank)
        end_scores = jnp.where(alive, weight * on_either[..., -1] + (1 - weight) * attention[..., blank], NEVER)
        ended = _best(ended, old.texts._replace(scores=end_scores))

        # CTC scores only the symbols that attention likes best, as (rows, beam, candidates).
        attention, tokens = jax.lax.top_k(jnp.where(is_blank, NEVER, attention), candidates)
        emitted = jax.vmap(lambda row, tokens: row[tokens])(emissions, tokens)
        repeats = (tokens == old.last[..., None])[..., None]  # A repeated symbol must follow a blank.
        entering = jnp.where(repeats, old.on_blank[:, :, None, :-1], on_either[:, :, None, :-1]) + emitted
        scores = weight * jax.nn.logsumexp(entering, -1) + (1 - weight) * attention
        allowed = alive[..., None] & (tokens != blank) & (length < max_lengths)[:, None, None]
        scores, picks = jax.lax.top_k(jnp.where(allowed, scores, NEVER).reshape(rows, -1), beam)

        def flatten(x: jax.Array) -> jax.Array:
            return x.reshape(rows, beam * candidates, *x.shape[3:])

        last, attention, entering, emitted = _take(jax.tree.map(flatten, (tokens, attention, entering, emitted)), picks)
        parent_tokens, carry = _take((old.texts.tokens, carry), picks // candidates)
        texts = Texts(parent_tokens.at[..., length].set(last), old.texts.lengths + 1, scores)
        on_symbol, on_blank = _ctc_forward(entering, emitted, blanks)
        return _State(length + 1, _Prefixes(texts, carry, last, attention, on_symbol, on_blank), ended)

    def is_unsettled(state: _State) -> jax.Array:
        best_open = state.prefixes.texts.scores[:, 0]
        worst_ended = state.ended.scores[:, -1]
        return (best_open > jnp.maximum(worst_ended, NEVER / 2)).any()

    def no_texts(size: int) -> Texts:
        tokens = jnp.full((rows, size, int(options.max_length * frames) + 1), blank)
        return Texts(tokens, jnp.zeros((rows, size), int), jnp.full((rows, size), NEVER, jnp.float32))

    # The beam starts with one live prefix, the empty one.
    texts = no_texts(beam)
    only_blanks = jnp.broadcast_to(jnp.pad(blanks.cumsum(1), [(0, 0), (1, 0)])[:, None], (rows, beam, frames + 1))
    first = _Prefixes(
        texts=texts._replace(scores=texts.scores.at[:, 0].set(0)),
        carry=speller.start(memory, beam),
        last=jnp.full((rows, beam), blank),
        attention=jnp.zeros((rows, beam)),
        on_symbol=jnp.full_like(only_blanks, NEVER),
        on_blank=only_blanks,
    )
    return jax.lax.while_loop(is_unsettled, extend, _State(jnp.int32(0), first, no_texts(nbest))).ended


def _ctc_forward(entering: jax.Array, emitted: jax.Array, blanks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`on_symbol` and `on_blank` of the new prefixes, as (rows, beam, frames + 1).

    `entering` is ln P that the last symbol starts at each frame, and `emitted` is that symbol's emissions. Both are
    (rows, beam, frames). `blanks` is (rows, frames).
    """

    def advance(state: tuple[jax.Array, jax.Array], frame: list) -> tuple[tuple, tuple]:
        was_on_symbol, was_on_blank = state
        entering, emitted, blank = frame
        on_symbol = jnp.logaddexp(was_on_symbol + emitted, entering)
        on_blank = jnp.logaddexp(was_on_symbol, was_on_blank) + blank[:, None]
        state = jnp.maximum(on_symbol, NEVER), jnp.maximum(on_blank, NEVER)
        return state, state

    never = jnp.full(entering.shape[:2], NEVER, jnp.float32)
    by_frame = [jnp.moveaxis(x, -1, 0) for x in (entering, emitted, blanks)]
    _, paths = jax.lax.scan(advance, (never, never), by_frame)
    on_symbol, on_blank = (jnp.moveaxis(jnp.concatenate([never[None], path]), 0, -1) for path in paths)
    return on_symbol, on_blank


def _best(ended: Texts, more: Texts) -> Texts:
    """The best of both, as many as `ended` has."""
    both = jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), ended, more)
    _, places = jax.lax.top_k(both.scores, ended.scores.shape[1])
    return _take(both, places)


def _take(tree: Tree, places: jax.Array) -> Tree:
    """Each row's hypotheses at `places`."""
    return jax.tree.map(lambda x: jax.vmap(lambda row, places: row[places])(x, places), tree)
