"""When each word of a known text was said: the likeliest CTC path through its tokens."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numba
import numpy as np

from asr.text.normalizer import split_words
from asr.text.vocabulary import Vocabulary
from common.io import numba_cache

numba_cache.make_optional()

_MOST_CELLS, _NARROWEST = 2**27, 512  # Beyond so many (frame, state) pairs, only a band around the best is kept.


class Word(NamedTuple):
    word: str
    start: float  # In frames, until `timed` makes them seconds.
    end: float
    confidence: float  # The least, over its tokens, of the highest probability that the token had.

    def timed(self, seconds: float, first_frame: int = 0) -> "Word":
        start, end = (round((first_frame + frame) * seconds, 3) for frame in (self.start, self.end))
        return Word(self.word, start, end, round(self.confidence, 4))


def align_tokens(emissions: np.ndarray, tokens: Sequence[int], blank: int) -> np.ndarray:
    """For each frame, the place in `tokens` of the one that is on it, or -1. There must be enough frames."""
    states = np.full(2 * len(tokens) + 1, blank)
    states[1::2] = tokens
    may_skip = np.concatenate([[False, False], states[2:] != states[:-2]])[: len(states)]
    # The frames that each state still needs after its own: one a token, and one for a blank between equal ones.
    is_needed = np.ones(len(states), int)
    is_needed[0], is_needed[2:-1:2], is_needed[-1] = 0, ~may_skip[3::2], 0
    needs = is_needed.sum() - np.cumsum(is_needed)
    band = min(len(states), max(_MOST_CELLS // max(len(emissions), 1), _NARROWEST))
    finite = np.nan_to_num(np.asarray(emissions, np.float32, order="C"), nan=-1e4, neginf=-1e4)
    path = _viterbi(finite, states, may_skip, needs, band)
    return np.where(path % 2, path // 2, -1)


def align_words(
    emissions: np.ndarray, tokens: Sequence[int], vocabulary: Vocabulary, columns: np.ndarray | None = None
) -> list[Word]:
    """`columns` has each symbol's, if the emissions are of only some."""
    columns = np.arange(len(vocabulary)) if columns is None else columns
    labels = columns[np.array(tokens, int)]
    places = align_tokens(emissions, labels.tolist(), columns[vocabulary.blank])
    frames = np.flatnonzero(places >= 0)
    edges = np.searchsorted(places[frames], np.arange(len(tokens) + 1))
    peaks = np.exp(np.maximum.reduceat(emissions[frames, labels[places[frames]]], edges[:-1]))
    spelt = [vocabulary.spellings[token] for token in tokens]
    owners = (place for place, letters in enumerate(spelt) for letter in letters if not letter.isspace())
    words = []
    for word in split_words("".join(spelt)):
        own = list(itertools.islice(owners, len(word)))
        start, end = frames[edges[own[0]]], frames[edges[own[-1] + 1] - 1] + 1
        words.append(Word(word, int(start), int(end), float(peaks[own].min())))
    return words


@numba.njit(cache=True, nogil=True)
def _viterbi(
    emissions: np.ndarray, states: np.ndarray, may_skip: np.ndarray, needs: np.ndarray, band: int
) -> np.ndarray:
    frames = len(emissions)
    steps, lows = np.zeros((frames, band), np.int8), np.zeros(frames, np.int64)
    scores, low, best = np.full(len(states), -np.inf), 0, 0
    scores[0] = 0
    for frame in range(frames):
        before, low = low, min(max(low, best - band // 2), len(states) - band)
        lows[frame], highest = low, -np.inf
        for state in range(low + band - 1, low - 1, -1):  # Downwards, so that the earlier scores are still there.
            step = 0
            for back in range(1, 3 if may_skip[state] else 2):
                if state - back >= before and scores[state - back] > scores[state - step]:
                    step = back
            steps[frame, state - low] = step
            in_time = needs[state] < frames - frame
            scores[state] = scores[state - step] + emissions[frame, states[state]] if in_time else -np.inf
            if scores[state] > highest:
                best, highest = state, scores[state]
    path = np.zeros(frames, np.int64)
    for frame in range(frames - 1, -1, -1):
        path[frame] = best
        best -= steps[frame, best - lows[frame]]
    return path
