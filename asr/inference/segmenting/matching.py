"""Finds a text in what a model heard, letter by letter, where either may have long passages that the other lacks.

The two are split at stretches that they clearly share, until each block is small. A block is aligned exactly, by an
edit distance with a second state that skips any amount of either. So no table grows with the recording.
"""

import array
import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numba
import numpy as np

from asr.decoding.alignment import Word
from asr.inference.segmenting.sentences import Sentence, letters
from common.io import numba_cache

numba_cache.make_optional()

UNWRITTEN = -1

_BREAK = -1  # In the text's codes: between two sentences.
_OPEN = -2  # An open word, which stands for any letters.

# A letter that matches earns 1, and a wrong, missing or extra one costs 1. On that scale, these cost:
_OPEN_LETTER = 0.1  # Each letter that an open word stands for.
_SKIP_AT_BREAK = 0.5  # Starting or ending a skip between two sentences.
_SKIP_IN_SENTENCE = 6.0
_CUT_IN_WORD = 6.0  # A break or a skip inside a word that was heard.
_CUT_WITHOUT_PAUSE = 3.0  # Between two words. It falls to nothing at `_FULL_PAUSE` seconds.
_FULL_PAUSE = 0.4

_SIDE = 2048  # A block has at most its square of cells, at a byte each.
_SEED = 10  # Letters.
_PAIRS_A_LETTER = 4  # Limits the seeds of a text that repeats itself.
_NEAR = 8  # An anchor needs so many seeds on each side that keep in step with it, to `_SLACK` letters.
_SLACK = 10
_FAR = 100

_BOTH, _TEXT, _HEARD, _SWITCH = range(4)  # What a move takes a letter from, or a change of state.


class _Block(NamedTuple):
    text: range
    heard: range


def match(sentences: Sequence[Sentence], heard: Sequence[Word]) -> np.ndarray:
    """For each word that was heard, the number of the text's word that it belongs to, or `UNWRITTEN`.

    The text's words are numbered through all the sentences, and the numbers never go down.
    """
    text, word_at = _text_codes(sentences)
    spellings = [letters(word.word) for word in heard]
    speech = np.fromiter(map(ord, "".join(spellings)), np.int32)
    if not len(speech):
        return np.full(len(heard), UNWRITTEN)
    starts = np.cumsum([0, *map(len, spellings)])
    pauses = np.array([word.start for word in heard[1:]]) - np.array([word.end for word in heard[:-1]])
    cut_costs = np.full(len(speech) + 1, _CUT_IN_WORD)
    cut_costs[starts[1:-1]] = _CUT_WITHOUT_PAUSE * np.clip(1 - pauses / _FULL_PAUSE, 0, 1)
    cut_costs[[0, -1]] = 0

    owners = np.full(len(speech), UNWRITTEN)
    whole = _Block(range(len(text)), range(len(speech)))
    for block in _blocks(whole, *_anchors(text, speech)):
        rows = _ends(block.text, max(_SIDE, _SIDE**2 // len(block.heard)))
        columns = _ends(block.heard, _SIDE**2 // len(rows))
        places = _align(text[rows], speech[columns], cut_costs[np.append(columns, block.heard.stop)])
        owners[columns] = np.where(places >= 0, word_at[rows[places]], UNWRITTEN)
    middles = (starts[:-1] + starts[1:]) // 2
    return owners[np.minimum(middles, len(speech) - 1)]


def _text_codes(sentences: Sequence[Sentence]) -> tuple[np.ndarray, np.ndarray]:
    """A code for each letter, break and open word, and the number of the word at each. A break has the next word's."""
    codes = array.array("i")
    word_at = array.array("i")
    number = 0
    for sentence in sentences:
        codes.append(_BREAK)
        word_at.append(number)
        for word in sentence:
            own = [_OPEN] if word.is_open else list(map(ord, letters(word.written)))
            codes.extend(own)
            word_at.extend([number] * len(own))
            number += 1
    return np.array([*codes, _BREAK], np.int32), np.array([*word_at, UNWRITTEN], np.int32)


def _anchors(text: np.ndarray, speech: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Places that surely match, in order, as rows of (in the text, in the speech). And the drift around each."""
    is_letter = np.flatnonzero(text >= 0)
    chain = _longest_chain(_shared_seeds(text[is_letter], speech))
    lags = chain[:, 0] - chain[:, 1]
    numbers = np.arange(len(chain))

    def drift(reach: int) -> np.ndarray:
        earlier = lags.take(numbers - reach, mode="clip")
        later = lags.take(numbers + reach, mode="clip")
        return np.abs(earlier - lags) + np.abs(later - lags)

    is_sure = (drift(_NEAR) <= _SLACK) & (numbers >= _NEAR) & (numbers < len(chain) - _NEAR)
    chain[:, 0] = is_letter[chain[:, 0]]
    return chain[is_sure], drift(_FAR)[is_sure]


def _shared_seeds(text: np.ndarray, speech: np.ndarray) -> np.ndarray:
    """Rows of two places where the same `_SEED` letters start. If there are too many, the commonest are left out."""
    text_seeds = _hashes(text)
    order = np.argsort(text_seeds, kind="stable")
    seeds = _hashes(speech)
    firsts = np.searchsorted(text_seeds[order], seeds)
    counts = np.searchsorted(text_seeds[order], seeds, "right") - firsts
    rarest_first = np.lexsort([seeds, counts])
    too_many = np.cumsum(counts[rarest_first]) > _PAIRS_A_LETTER * len(speech)
    counts[rarest_first[too_many]] = 0

    in_speech = np.repeat(np.arange(len(seeds)), counts)
    # Backwards through each seed's places, so that a rising chain can't take two of them.
    still_to_come = np.cumsum(counts)[in_speech] - np.arange(len(in_speech)) - 1
    return np.stack([order[firsts[in_speech] + still_to_come], in_speech], 1)


def _hashes(codes: np.ndarray) -> np.ndarray:
    hashes = np.zeros(max(len(codes) - _SEED + 1, 0), np.int64)
    for place in range(_SEED):
        hashes = hashes * 1_000_003 + codes[place : place + len(hashes)]
    return hashes


def _longest_chain(pairs: np.ndarray) -> np.ndarray:
    """The most rows whose first column rises, by patience sorting."""
    tops: list[int] = []
    top_rows = [-1]
    previous = np.zeros(len(pairs), np.int64)
    for row, place in enumerate(map(int, pairs[:, 0])):
        pile = bisect.bisect_left(tops, place)
        previous[row] = top_rows[pile]
        tops[pile : pile + 1] = [place]
        top_rows[pile + 1 : pile + 2] = [row]
    rows = np.zeros(len(tops), np.int64)
    row = top_rows[-1]
    for pile in reversed(range(len(tops))):
        rows[pile] = row
        row = previous[row]
    return pairs[rows]


def _blocks(block: _Block, anchors: np.ndarray, drifts: np.ndarray) -> Iterator[_Block]:
    """Splits a large block at the steadiest of its middle anchors. Near a retake or a skip they are less so."""
    if len(block.text) * len(block.heard) <= _SIDE**2 or not len(anchors):
        yield block
        return
    quarter = len(anchors) // 4
    best = quarter + int(drifts[quarter : len(anchors) - quarter].argmin())
    in_text, in_speech = anchors[best]
    before = _Block(range(block.text.start, in_text), range(block.heard.start, in_speech))
    after = _Block(range(in_text, block.text.stop), range(in_speech, block.heard.stop))
    yield from _blocks(before, anchors[:best], drifts[:best])
    yield from _blocks(after, anchors[best + 1 :], drifts[best + 1 :])


def _ends(places: range, most: int) -> np.ndarray:
    """All, or else the first and the last. A large block has no anchor, so nothing in its middle matches."""
    if len(places) <= most:
        return np.array(places)
    return np.array([*places[: most // 2], *places[-most // 2 :]])


@numba.njit(cache=True, nogil=True)
def _align(text: np.ndarray, speech: np.ndarray, cut_costs: np.ndarray) -> np.ndarray:
    """For each letter of the speech, its place in the text on the best path, or -1 where the path skips it.

    The path starts and ends in the state of reading. `cut_costs[n]` is for a break or a skip before letter n.
    """
    moves = np.zeros((len(text) + 1, len(speech) + 1), np.uint8)  # Two bits for reading, then two for skipping.
    reading = np.full(len(speech) + 1, -np.inf)
    skipping = np.full(len(speech) + 1, -np.inf)
    reading[0] = 0
    for row in range(len(text) + 1):
        code = text[row - 1] if row else 0
        switch_cost = _SKIP_AT_BREAK if code == _BREAK else _SKIP_IN_SENTENCE
        extra_cost = _OPEN_LETTER if code == _OPEN else 1.0
        diagonal = -np.inf
        for column in range(len(speech) + 1):
            read = reading[column]
            read_move = _TEXT
            if code == _BREAK:
                read -= cut_costs[column]
            elif code > 0:
                read -= 1
            skip = skipping[column]
            skip_move = _TEXT
            if column:
                paired = diagonal + (1 if code == speech[column - 1] else -1)
                if code > 0 and paired >= read:
                    read = paired
                    read_move = _BOTH
                if reading[column - 1] - extra_cost > read:
                    read = reading[column - 1] - extra_cost
                    read_move = _HEARD
                if skipping[column - 1] > skip:
                    skip = skipping[column - 1]
                    skip_move = _HEARD
            switch = switch_cost + cut_costs[column]
            if skip - switch > read:
                read = skip - switch
                read_move = _SWITCH
            elif read - switch > skip:
                skip = read - switch
                skip_move = _SWITCH
            diagonal = reading[column]
            reading[column] = read
            skipping[column] = skip
            moves[row, column] = read_move | skip_move << 2
    return _trace(moves)


@numba.njit(cache=True, nogil=True)
def _trace(moves: np.ndarray) -> np.ndarray:
    row = moves.shape[0] - 1
    column = moves.shape[1] - 1
    places = np.full(column, -1)
    is_reading = True
    while column:
        move = moves[row, column] & 3 if is_reading else moves[row, column] >> 2
        if move == _SWITCH:
            is_reading = not is_reading
            continue
        if move != _TEXT:
            column -= 1
            if is_reading:
                places[column] = max(row - 1, 0)
        if move != _HEARD:
            row -= 1
    return places
