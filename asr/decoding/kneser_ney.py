"""Estimates an n-gram model from text, with interpolated modified Kneser-Ney smoothing (Chen and Goodman, 1998)."""

import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from asr.decoding.arpa import END, NEVER, START, UNKNOWN, Arpa, Order

# The special words' numbers.
_UNKNOWN = 0
_START = 1
_END = 2


class _Counted(NamedTuple):
    """The distinct n-grams of one length."""

    grams: np.ndarray  # (count, n) word numbers.
    counts: np.ndarray
    contexts: np.ndarray  # The index among the shorter n-grams of each one without its last word.
    suffixes: np.ndarray  # The same, without its first word.


def estimate(sentences: Iterable[Sequence[str]], order: int) -> Arpa:
    words = {UNKNOWN: _UNKNOWN, START: _START, END: _END}
    stream = array.array("i")
    for sentence in sentences:
        numbers = [words.setdefault(word, len(words)) for word in sentence if word not in (START, END)]
        stream.extend([_START, *numbers, _END])
    levels = _count(np.frombuffer(stream, np.int32), len(words), order)

    orders: list[Order] = []
    lower = np.array([1 / (len(words) - 1)])  # The order below's probabilities. Below unigrams they are uniform.
    for level, longer in zip(levels, [*levels[1:], None], strict=True):
        counts = _adjusted_counts(level, longer)
        discounts = _discounts(counts)[np.minimum(counts, 3)]
        totals = np.bincount(level.contexts, counts, len(lower))
        discounted = np.bincount(level.contexts, discounts, len(lower))
        backoffs = np.where(totals > 0, discounted / np.maximum(totals, 1), 1)
        probabilities = (counts - discounts) / totals[level.contexts] + backoffs[level.contexts] * lower[level.suffixes]
        if orders:
            orders[-1] = orders[-1]._replace(backoffs=np.log10(backoffs))
        orders.append(Order(level.grams, np.log10(probabilities), np.zeros(len(probabilities))))
        lower = probabilities
    orders[0].probabilities[_START] = NEVER
    return Arpa(list(words), orders)


def _count(stream: np.ndarray, words: int, order: int) -> list[_Counted]:
    """For each length up to `order`, or that of the longest sentence. `stream` is all the sentences' word numbers."""
    empty_context = np.zeros(words, int)
    levels = [_Counted(np.arange(words)[:, None], np.bincount(stream, minlength=words), empty_context, empty_context)]
    starts = np.arange(len(stream))
    gram_at = stream.astype(np.int64)  # The index in the last level of the n-gram that starts at each word.
    for length in range(1, order):
        starts = starts[stream[starts + length - 1] != _END]
        if not len(starts):
            break
        keys = gram_at[starts] * words + stream[starts + length]
        _, examples, indices, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
        first = starts[examples]
        grams = stream[first[:, None] + np.arange(length + 1)]
        levels.append(_Counted(grams, counts, contexts=gram_at[first], suffixes=gram_at[first + 1]))
        gram_at[starts] = indices
    return levels


def _adjusted_counts(level: _Counted, longer: _Counted | None) -> np.ndarray:
    """Below the highest order these are continuation counts: how many distinct words an n-gram follows."""
    counts = level.counts
    if longer:
        opens_sentence = level.grams[:, 0] == _START  # Such an n-gram follows none.
        counts = np.where(opens_sentence, counts, np.bincount(longer.suffixes, minlength=len(counts)))
    return np.where(level.grams[:, -1] == _START, 0, counts)


def _discounts(counts: np.ndarray) -> np.ndarray:
    """For a count of 0, 1, 2, and more. A small or repetitive text can't estimate them, and gets fixed ones."""
    n = np.bincount(np.minimum(counts, 5), minlength=6)[1:5]  # How many n-grams were seen 1, 2, 3 and 4 times.
    if n.all():
        times = np.arange(1, 4)
        discounts = times - (times + 1) * n[0] / (n[0] + 2 * n[1]) * n[1:] / n[:-1]
        if (discounts > 0).all():
            return np.array([0, *discounts])
    return np.array([0, 0.5, 1, 1.5])
