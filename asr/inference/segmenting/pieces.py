"""Cuts each sentence out of the recording, checks its text against what was heard there, and says what is left out."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from asr.decoding.alignment import Word
from asr.inference.segmenting.matching import UNWRITTEN, match
from asr.inference.segmenting.options import Limits
from asr.inference.segmenting.sentences import Sentence, TextWord, as_written, letters
from asr.text.normalizer import join_words

# Seconds.
_PADDING = 0.6  # The most that a piece takes of the pause on each side.
_LEAST_PADDING = 0.1  # What `max_duration` leaves room for.
_NO_PAUSE = 0.1  # Two sentences that are closer make one piece.
_CLEAR_PAUSE = 0.2  # What must part a piece from speech that is not in the text.
_CLAUSE_BONUS = 0.3  # In splitting a long sentence, a comma counts as so much more pause.
_SHORTEST_PART = 2.0
_LONG_SILENCE = 2.0  # A shorter one between pieces is not listed.

_CLAUSE_MARKS = tuple(",;:—–.!?，、；：،")
_UNREAD_WORDS = 5  # So many unheard words in a row are a passage that was skipped.
_WINDOW = 50  # Letters. A piece scores as its worst stretch of so many.
_CHANCE_LETTERS = 10  # So many, up to half of a stretch, can agree by chance. They excuse no error.
_SURE = 0.7  # The confidence that a word needs, to be written as it was heard.
_LETTERS_A_DIGIT = 15  # The most that one character of an open word may stand for.


class Piece(NamedTuple):
    offset: float
    duration: float
    text: str  # What was said, normalised.
    score: float  # From 0 to 1.
    written: str  # As the text has it.
    line: int


class LeftText(NamedTuple):
    line: int
    text: str
    reason: str
    heard: str = ""  # Where it was placed, if it was.
    score: float | None = None


class LeftAudio(NamedTuple):
    offset: float
    duration: float
    reason: str
    heard: str


@dataclasses.dataclass
class Segmentation:
    seconds: float  # The recording's length.
    pieces: list[Piece] = dataclasses.field(default_factory=list)
    left_text: list[LeftText] = dataclasses.field(default_factory=list)
    left_audio: list[LeftAudio] = dataclasses.field(default_factory=list)


def segment(
    sentences: Sequence[Sentence],
    heard: Sequence[Word],
    seconds: float,
    normalize: Callable[[str], str],
    limits: Limits,
) -> Segmentation:
    """`heard` is the model's transcript of a recording that lasts `seconds`, with times in seconds."""
    heard = [word for word in heard if letters(word.word)]
    reading = _Reading(sentences, heard, seconds)
    result = Segmentation(seconds)
    kept = np.zeros(len(heard), bool)
    reasons = ["not in the text"] * len(heard)
    for span in reading.spans(limits.max_duration):
        speech = reading.speech(span)
        outcome = _check(reading, span, normalize, limits)
        if isinstance(outcome, Piece):
            result.pieces.append(outcome)
            kept[speech.start : speech.stop] = True
        else:
            result.left_text.append(outcome)
            reasons[speech.start : speech.stop] = [outcome.reason] * len(speech)
    result.left_audio += _left_audio(reading, result.pieces, np.flatnonzero(~kept), reasons)
    return result


class _Reading:
    """A text lined up with what was heard. A span is a range of the text's words."""

    def __init__(self, sentences: Sequence[Sentence], heard: Sequence[Word], seconds: float) -> None:
        self.words = [word for sentence in sentences for word in sentence]
        self.heard = heard
        self.seconds = seconds
        self.owners = match(sentences, heard)
        self._breaks = np.cumsum([0, *map(len, sentences)]).tolist()
        self._placed = np.flatnonzero(self.owners != UNWRITTEN)
        # The text's word n was heard as _placed[_firsts[n] : _firsts[n + 1]].
        self._firsts = np.searchsorted(self.owners[self._placed], np.arange(len(self.words) + 1))

    def speech(self, span: range) -> range:
        """The heard words from the span's first to its last."""
        own = self._placed[self._firsts[span.start] : self._firsts[span.stop]]
        return range(own[0], own[-1] + 1) if len(own) else range(0)

    def transcript(self, speech: range) -> str:
        return join_words(self.heard[number].word for number in speech)

    def pause(self, number: int) -> float:
        """The seconds before a heard word, which have no end at the recording's edges."""
        if not 0 < number < len(self.heard):
            return np.inf
        return self.heard[number].start - self.heard[number - 1].end

    def length(self, speech: range) -> float:
        return self.heard[speech[-1]].end - self.heard[speech[0]].start if speech else 0.0

    def padded(self, speech: range, padding: float = _PADDING) -> tuple[float, float]:
        """Its start and end, with up to half of the pause on each side."""
        start = self.heard[speech[0]].start - min(padding, self.pause(speech.start) / 2)
        end = self.heard[speech[-1]].end + min(padding, self.pause(speech.stop) / 2)
        return round(max(start, 0.0), 3), round(min(end, self.seconds), 3)

    def spans(self, max_duration: float) -> Iterator[range]:
        """The sentences, joined where no pause parts them, and split where they last too long."""
        sentences = list(itertools.starmap(range, itertools.pairwise(self._breaks)))
        cuts = [after.start for before, after in itertools.pairwise(sentences) if not self._run_on(before, after)]
        longest = max_duration - 2 * _LEAST_PADDING
        for span in _split(range(len(self.words)), cuts):
            parts = _split(span, self._skips(span)) if self.length(self.speech(span)) > longest else [span]
            waiting = parts[::-1]
            while waiting:
                part = waiting.pop()
                cut = self._best_cut(part) if self.length(self.speech(part)) > longest else None
                if cut:
                    waiting += _split(part, [cut])[::-1]
                else:
                    yield part

    def _run_on(self, before: range, after: range) -> bool:
        first = self.speech(before)
        second = self.speech(after)
        return bool(first and second) and first.stop == second.start and self.pause(second.start) < _NO_PAUSE

    def _skips(self, span: range) -> list[int]:
        """The edges of the passages in it that were not read, or not written."""
        cuts = set()
        placed = [number for number in span if self._firsts[number] < self._firsts[number + 1]]
        for before, after in itertools.pairwise([span.start - 1, *placed, span.stop]):
            if after - before > _UNREAD_WORDS:
                cuts |= {before + 1, after}
        for number in placed[1:]:
            first = self._firsts[number]
            if self._placed[first] > self._placed[first - 1] + 1:
                cuts.add(number)
        return sorted(cuts - {span.start, span.stop})

    def _best_cut(self, span: range) -> int | None:
        """The word after the longest pause, with a preference for punctuation and for the middle."""
        speech = self.speech(span)

        def merit(number: int) -> tuple[bool, float]:
            first = self._placed[self._firsts[number]]
            shorter = min(self.length(range(speech.start, first)), self.length(range(first, speech.stop)))
            bonus = _CLAUSE_BONUS * self.words[number - 1].written.endswith(_CLAUSE_MARKS)
            return shorter >= _SHORTEST_PART, self.pause(first) + bonus + 0.2 * shorter / self.length(speech)

        placed = [number for number in span if self._firsts[number] < self._firsts[number + 1]]
        return max(placed[1:], key=merit, default=None)


def agreement(text: str, heard: str) -> float:
    """One less the rate of wrong letters in the text's worst stretch, down to 0. Both are as `letters` gives them."""
    errors = np.zeros(len(text))
    for edit in Levenshtein.editops(text, heard):
        errors[min(edit.src_pos, len(text) - 1)] += 1
    window = min(_WINDOW, len(text))
    worst = np.convolve(errors, np.ones(window), "valid").max()
    return max(0.0, 1 - float(worst) / max(window - _CHANCE_LETTERS, window / 2))


def _check(reading: _Reading, span: range, normalize: Callable[[str], str], limits: Limits) -> Piece | LeftText:
    words = reading.words[span.start : span.stop]
    speech = reading.speech(span)
    left = LeftText(words[0].line, as_written(words), "not found in the audio", reading.transcript(speech))
    checkable = letters(as_written(word for word in words if not word.is_open))
    if not checkable:
        return left._replace(reason="only numbers or symbols")
    if not speech:
        return left

    said = [_as_said(reading, number) for number in span]
    spoken = as_written(word for word in said if word)
    score = round(agreement(letters(spoken), letters(left.heard)), 3)
    left = left._replace(score=score)
    if None in said or len(checkable) < min(_CHANCE_LETTERS, len(letters(spoken)) - len(checkable)):
        return left._replace(reason="a number or symbol was not heard clearly")
    if score < limits.min_score:
        return left._replace(reason="differs from the speech")
    for edge, neighbour in (speech.start, speech.start - 1), (speech.stop, speech.stop):
        if reading.pause(edge) < _CLEAR_PAUSE and reading.owners[neighbour] == UNWRITTEN:
            return left._replace(reason="runs into speech that is not in the text")
    room = limits.max_duration - reading.length(speech)
    if room < 0:
        return left._replace(reason="too long")
    start, end = reading.padded(speech, min(_PADDING, room / 2.01))  # The times are rounded.
    return Piece(start, round(end - start, 3), normalize(spoken), score, left.text, left.line)


def _as_said(reading: _Reading, number: int) -> TextWord | None:
    """An open word is written as it was heard, or is None if that is in doubt. Any other is as the text has it."""
    word = reading.words[number]
    if not word.is_open:
        return word
    speech = reading.speech(range(number, number + 1))
    heard = reading.transcript(speech)
    is_sure = all(reading.heard[one].confidence >= _SURE for one in speech)
    is_plausible = len(letters(heard)) <= _LETTERS_A_DIGIT * len(word.written)
    if letters(heard) == letters(word.written) or (is_sure and is_plausible):
        return word._replace(written=heard)
    return None


def _left_audio(
    reading: _Reading, pieces: Sequence[Piece], unused: np.ndarray, reasons: Sequence[str]
) -> list[LeftAudio]:
    """The runs of `unused` heard words, by reason, and the long stretches in which nothing was heard."""
    left = []
    for (reason, _), run in itertools.groupby(enumerate(unused), lambda one: (reasons[one[1]], one[1] - one[0])):
        numbers = [number for _, number in run]
        speech = range(numbers[0], numbers[-1] + 1)
        start, end = reading.padded(speech)
        left.append(LeftAudio(start, round(end - start, 3), reason, reading.transcript(speech)))
    listed: list[Piece | LeftAudio] = [*pieces, *left]
    covered = sorted((one.offset, round(one.offset + one.duration, 3)) for one in listed)
    for (_, start), (end, _) in itertools.pairwise([(0.0, 0.0), *covered, (reading.seconds, 0.0)]):
        if end - start >= _LONG_SILENCE:
            left.append(LeftAudio(start, round(end - start, 3), "no speech", ""))
    return sorted(left)


def _split(span: range, cuts: Sequence[int]) -> list[range]:
    return [range(start, stop) for start, stop in itertools.pairwise([span.start, *cuts, span.stop])]
