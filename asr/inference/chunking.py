"""Chunked inference, in bounded memory: audio runs in overlapping windows, and is decoded from pause to pause."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import scipy.ndimage

from asr.decoding import greedy
from asr.decoding.alignment import align_words
from asr.text.vocabulary import Vocabulary


def stitched(
    blocks: Iterable[np.ndarray],
    emit: Callable[[np.ndarray], np.ndarray],
    window: int,
    hop: int,
    blank: int,
    symbols: int | None = None,
) -> Iterator[np.ndarray]:
    """The emissions of blocks of samples, in parts, with each frame once. `window` is in frames of `hop` samples.

    Up to two windows' worth is run whole. Beyond that they overlap by a third. Columns after the first `symbols`
    are only carried along.
    """
    overlap = window // 3
    tail = None
    for samples, last in _windows(blocks, window * hop, (window - overlap) * hop):
        emissions = emit(samples)
        if tail is not None:
            cut = best_join(tail[:, :symbols], emissions[: len(tail), :symbols], blank)
            emissions = np.concatenate([tail[:cut], emissions[cut:]])
        tail = emissions[window - overlap :]
        yield emissions if last else emissions[: window - overlap]


def best_join(earlier: np.ndarray, later: np.ndarray, blank: int) -> int:
    """The frame at which to go over from one window's view of their overlap to the other's.

    Two windows may time a token differently, and a join between the two times would lose or double it. So it goes
    where both have just written the same token and will write the same next, and then as far as may be from any.
    """
    frames = min(len(earlier), len(later))
    first = earlier[:frames].argmax(-1)
    second = later[:frames].argmax(-1)
    same_previous = _latest(first, blank) == _latest(second, blank)
    same_next = (_latest(first[::-1], blank) == _latest(second[::-1], blank))[::-1]
    agreement = np.sum([same_previous, same_next, first == second], 0)
    both_blank = (first == blank) & (second == blank)
    distance_from_tokens = scipy.ndimage.distance_transform_cdt(np.pad(both_blank, 1))[1:-1]
    merit = agreement * frames + distance_from_tokens
    edge = frames // 4  # Each window lacks context near its own end.
    return edge + int(merit[edge : frames - edge].argmax())


def between_pauses(parts: Iterable[np.ndarray], most: int, vocabulary: Vocabulary) -> Iterator[np.ndarray]:
    """The same frames, in pieces of up to `most` that end in the longest gap between two words."""
    held = np.zeros((0, len(vocabulary)), np.float32)
    for part in parts:
        held = np.concatenate([held, part]) if len(held) else part
        while len(held) > most:
            emissions = held[:most, : len(vocabulary)]
            words = align_words(emissions, greedy(emissions.argmax(-1), vocabulary.blank), vocabulary)
            gaps = [(one.end, other.start) for one, other in itertools.pairwise(words)]
            late_gaps = [(start, end) for start, end in gaps if end > most // 2]
            after_last_word = (words[-1].end if words else most, most)
            start, end = max(late_gaps, key=lambda gap: gap[1] - gap[0], default=after_last_word)
            cut = int(start + end) // 2
            yield held[:cut]
            held = held[cut:]
    yield held


def _windows(blocks: Iterable[np.ndarray], size: int, step: int) -> Iterator[tuple[np.ndarray, bool]]:
    """Each window, and whether it is the last. That one takes what is left, so that it is never short."""
    held = np.zeros(0, np.float32)
    enough = 2 * size
    for block in blocks:
        held = np.concatenate([held, block])
        while len(held) > enough:
            yield held[:size], False
            held = held[step:]
            enough = size + step
    yield held, True


def _latest(best: np.ndarray, blank: int) -> np.ndarray:
    """At each frame, the last token up to it."""
    return best[np.maximum.accumulate(np.where(best != blank, np.arange(len(best)), 0))]
