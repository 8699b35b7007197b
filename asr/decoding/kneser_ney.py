"""Estimates an n-gram model from text, with interpolated modified Kneser-Ney smoothing (Chen and Goodman, 1998)."""

import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from asr.decoding.arpa import END, NEVER, START, UNKNOWN, Arpa, Order

_START, _END = 1, 2


class _Counted(NamedTuple):
    grams: np.ndarray
    counts: np.ndarray
    contexts: np.ndarray  # Among the shorter n-grams: each one without its last word,
    suffixes: np.ndarray  # and without its first.


def estimate(sentences: Iterable[Sequence[str]], order: int) -> Arpa:
    words, stream = {UNKNOWN: 0, START: _START, END: _END}, array.array("i")
    for sentence in sentences:
        inner = (words.setdefault(word, len(words)) for word in sentence if word not in (START, END))
        stream.extend([_START, *inner, _END])
    counted = _count(np.frombuffer(stream, np.int32), len(words), order)
    orders: list[Order] = []
    shorter = np.array([1 / (len(words) - 1)])
    for level, longer in zip(counted, [*counted[1:], None], strict=True):
        counts, opens = level.counts, level.grams[:, 0] == _START
        if longer:  # A shorter n-gram is for where the longer were never seen, so it counts the words that it follows.
            counts = np.where(opens, counts, np.bincount(longer.suffixes, minlength=len(counts)))
        counts = np.where(level.grams[:, -1] == _START, 0, counts)
        discounts = _discounts(counts)[np.minimum(counts, 3)]
        totals, spared = (np.bincount(level.contexts, values, len(shorter)) for values in (counts, discounts))
        backoffs = np.where(totals > 0, spared / np.maximum(totals, 1), 1)
        shorter = (counts - discounts) / totals[level.contexts] + backoffs[level.contexts] * shorter[level.suffixes]
        if orders:
            orders[-1] = orders[-1]._replace(backoffs=np.log10(backoffs))
        orders.append(Order(level.grams, np.log10(shorter), np.zeros(len(shorter))))
    orders[0].probabilities[_START] = NEVER
    return Arpa(list(words), orders)


def _count(stream: np.ndarray, words: int, order: int) -> list[_Counted]:
    """For each length up to `order`, or that of the longest sentence."""
    nothing = np.zeros(words, int)
    counted = [_Counted(np.arange(words)[:, None], np.bincount(stream, minlength=words), nothing, nothing)]
    starts, at = np.arange(len(stream)), stream.astype(np.int64)  # `at` numbers the n-gram that starts at each word.
    for length in range(1, order):
        if not len(starts := starts[stream[starts + length - 1] != _END]):
            break
        keys = at[starts] * words + stream[starts + length]
        _, examples, numbers, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
        first = starts[examples]
        counted.append(_Counted(stream[first[:, None] + np.arange(length + 1)], counts, at[first], at[first + 1]))
        at[starts] = numbers
    return counted


def _discounts(counts: np.ndarray) -> np.ndarray:
    """For a count of 0, 1, 2, and more. A small or repetitive text can't estimate them, and gets fixed ones."""
    seen, times = np.bincount(np.minimum(counts, 5), minlength=6)[1:5], np.arange(1, 4)
    if seen.all():
        discounts = times - (times + 1) * seen[0] / (seen[0] + 2 * seen[1]) * seen[1:] / seen[:-1]
        if (discounts > 0).all():
            return np.array([0, *discounts])
    return np.array([0, 0.5, 1, 1.5])
