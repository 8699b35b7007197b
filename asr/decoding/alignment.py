"""Forced alignment: the times of the words of a known text, from the likeliest CTC path through its tokens."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numba
import numpy as np

from asr.text.normalizer import split_words
from asr.text.vocabulary import Vocabulary
from common.io import numba_cache

numba_cache.make_optional()

_MOST_CELLS = 2**27  # Beyond so many (frame, state) pairs, only a band of states around the best is kept.
_NARROWEST = 512  # The fewest states in that band.


class Word(NamedTuple):
    word: str
    start: float  # In frames, until `timed` makes them seconds.
    end: float
    confidence: float  # The least, over its tokens, of the highest probability that the token had.

    def timed(self, seconds: float, first_frame: int = 0) -> "Word":
        """`seconds` is the duration of a frame."""
        start = round((first_frame + self.start) * seconds, 3)
        end = round((first_frame + self.end) * seconds, 3)
        return Word(self.word, start, end, round(self.confidence, 4))

    def until(self, seconds: float) -> "Word":
        """With no time after `seconds`."""
        return self._replace(start=min(self.start, round(seconds, 3)), end=min(self.end, round(seconds, 3)))


def align_tokens(emissions: np.ndarray, tokens: Sequence[int], blank: int) -> np.ndarray:
    """For each frame, the index in `tokens` of the one that is on it, or -1 for a blank.

    There must be enough frames.
    """
    states = np.full(2 * len(tokens) + 1, blank)  # CTC's: a blank before, between and after the tokens.
    states[1::2] = tokens
    may_skip = np.concatenate([[False, False], states[2:] != states[:-2]])[: len(states)]

    # A path must spend a frame on each token, and on the blank between two equal ones.
    is_needed = np.ones(len(states), int)
    is_needed[2:-1:2] = ~may_skip[3::2]
    is_needed[[0, -1]] = 0
    frames_needed = is_needed.sum() - np.cumsum(is_needed)  # After each state's own.

    band = min(len(states), max(_MOST_CELLS // max(len(emissions), 1), _NARROWEST))
    finite = np.nan_to_num(np.asarray(emissions, np.float32, order="C"), nan=-1e4, neginf=-1e4)
    path = _viterbi(finite, states, may_skip, frames_needed, band)
    return np.where(path % 2, path // 2, -1)


def align_words(
    emissions: np.ndarray, tokens: Sequence[int], vocabulary: Vocabulary, columns: np.ndarray | None = None
) -> list[Word]:
    """If `emissions` has only some of the symbols, `columns` gives each symbol's column in it."""
    if columns is None:
        columns = np.arange(len(vocabulary))
    labels = columns[np.array(tokens, int)]
    token_at = align_tokens(emissions, labels.tolist(), columns[vocabulary.blank])
    frames = np.flatnonzero(token_at >= 0)
    edges = np.searchsorted(token_at[frames], np.arange(len(tokens) + 1))  # Token n has frames[edges[n]:edges[n + 1]].
    peaks = np.exp(np.maximum.reduceat(emissions[frames, labels[token_at[frames]]], edges[:-1]))

    spellings = [vocabulary.spellings[token] for token in tokens]
    token_of_letter = (n for n, spelling in enumerate(spellings) for letter in spelling if not letter.isspace())
    words = []
    for word in split_words("".join(spellings)):
        own_tokens = list(itertools.islice(token_of_letter, len(word)))
        start = frames[edges[own_tokens[0]]]
        end = frames[edges[own_tokens[-1] + 1] - 1] + 1
        words.append(Word(word, int(start), int(end), float(peaks[own_tokens].min())))
    return words


@numba.njit(cache=True, nogil=True)
def _viterbi(
    emissions: np.ndarray, states: np.ndarray, may_skip: np.ndarray, frames_needed: np.ndarray, band: int
) -> np.ndarray:
    """The state at each frame. Each frame scores only `band` states, around the best of the frame before."""
    frames = len(emissions)
    backpointers = np.zeros((frames, band), np.int8)  # How many states back the path was, a frame earlier.
    band_starts = np.zeros(frames, np.int64)
    scores = np.full(len(states), -np.inf)
    scores[0] = 0
    start = 0
    best = 0
    for frame in range(frames):
        previous_start = start
        start = min(max(start, best - band // 2), len(states) - band)
        band_starts[frame] = start
        best_score = -np.inf
        for state in range(start + band - 1, start - 1, -1):  # Downwards, so that the earlier scores are still there.
            step = 0
            for back in range(1, 3 if may_skip[state] else 2):
                if state - back >= previous_start and scores[state - back] > scores[state - step]:
                    step = back
            backpointers[frame, state - start] = step
            can_finish = frames_needed[state] < frames - frame
            scores[state] = scores[state - step] + emissions[frame, states[state]] if can_finish else -np.inf
            if scores[state] > best_score:
                best = state
                best_score = scores[state]

    path = np.zeros(frames, np.int64)
    for frame in range(frames - 1, -1, -1):
        path[frame] = best
        best -= backpointers[frame, best - band_starts[frame]]
    return path
