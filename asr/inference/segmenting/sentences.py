"""Reads running prose, or one sentence a line, as sentences of words."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from asr.text import markers
from asr.text.normalizer import Normalizer, is_unspaced, split_words
from common.data.lists import read_lines
from common.io.errors import Refusal

_CLOSERS = re.escape("\"'”’»«›)]}」』）》*_")
_UNSPACED_STOPS = "。！？｡"
_STOP = re.compile(f"[.!?…؟۔।॥։።။។{_UNSPACED_STOPS}][{_CLOSERS}]*$")
_UP_TO_UNSPACED_STOP = re.compile(f".*?[{_UNSPACED_STOPS}]+[{_CLOSERS}]*|.+")
_BROKEN_WORD = re.compile(r"[^\W\d][-‐\xad]$")

# A full stop after one of these ends no sentence. Most others are told by the small letter that follows them.
_ABBREVIATION = re.compile(r"\W*(?:mr|mrs|ms|messrs|dr|st|mt|prof|capt|lt|sgt|jr|sr|mme|mlle|vs|etc)\W*", re.IGNORECASE)
_INITIALS = re.compile(r"\W*(?:[A-HJ-Z]\.|(?:[^\W\d]\.){2,})")
_ROMAN_NUMERAL = re.compile(r"\W*(?=[MDCLXVI]{2})M*(?:C[MD]|D?C{0,3})(?:X[CL]|L?X{0,3})(?:I[XV]|V?I{0,3})\W*")
_SPOKEN_PUNCTUATION = "%‰&@#§/°"
_TIMED = re.compile(r"\d:\d\d[.,]\d{3} +--> +\d")

_LINES_A_STOP = 8  # With fewer full stops than one in so many lines, the text is not prose.
_MOSTLY = 0.8  # Where so many sentences start with a small letter, case says nothing.
_FULL_LINE = 0.7  # Of the page's width.
_IDEOGRAPH_LETTERS = 3  # A Han character or a kana holds about as much speech as so many letters.
_FOLD = Normalizer(uppercase=True, markers="text")


class TextWord(NamedTuple):
    """A word of the text with its punctuation. In an unspaced script, a character."""

    written: str
    space: str  # What follows it: a space, or nothing.
    line: int
    is_open: bool = False  # Its spelling doesn't say how it is spoken, as with 1984, & or Dr.


Sentence = list[TextWord]


def read_sentences(path: Path) -> list[Sentence]:
    lines = list(read_lines(path))
    for number, line in lines:
        if _TIMED.search(line):
            raise Refusal(f"{path}:{number} is a subtitle's time. Give the text alone, without numbers and times.")
    sentences = split_sentences(lines)
    if not sentences:
        raise Refusal(f"{path} holds no words. Name the recording's text, as a plain text file.")
    return sentences


def split_sentences(lines: Sequence[tuple[int, str]]) -> list[Sentence]:
    """`lines` are numbered, and a missing number is a blank line. Markers, such as [noise] or [12], are dropped."""
    lines = [(number, markers.drop(markers.unescape(line), " ")) for number, line in lines]
    lines = [(number, line) for number, line in lines if line.strip()]
    if not lines:
        return []
    has_capitals = _starts_with_capitals(lines)
    sentences = []
    for paragraph in _paragraphs(lines):
        runs = list(_runs(paragraph))
        sentence: Sentence = []
        for run, following in itertools.zip_longest(runs, runs[1:]):
            goes_on = following is not None and has_capitals and _starts_small(following.written)
            is_abbreviation = bool(_ABBREVIATION.fullmatch(run.written))
            is_cut_short = goes_on and run.written.endswith(".") and not run.written.endswith("..")
            sentence += _words(run._replace(is_open=run.is_open or is_abbreviation or is_cut_short))
            stops = _STOP.search(run.written) and not (goes_on or is_abbreviation or _INITIALS.fullmatch(run.written))
            if stops or following is None:
                sentences.append(sentence)
                sentence = []
    return [sentence for sentence in sentences if any(letters(word.written) for word in sentence)]


def as_written(words: Iterable[TextWord]) -> str:
    return "".join(word.written + word.space for word in words).strip()


def letters(text: str) -> str:
    """The form in which a text is compared with what was heard: no case, spaces, punctuation or symbols."""
    kept = []
    for character in _FOLD(text).casefold():
        if is_unspaced(character) and unicodedata.east_asian_width(character) == "W":
            kept.append(character * _IDEOGRAPH_LETTERS)
        elif unicodedata.category(character)[0] in "LMN":
            kept.append(unicodedata.normalize("NFD", character))  # So a missed accent or Hangul vowel is one error.
    return "".join(kept)


def _starts_with_capitals(lines: Sequence[tuple[int, str]]) -> bool:
    """Whether its sentences do, so that a small letter after a stop shows that one goes on."""
    runs = [run.written for run in _runs(lines)]
    openings = runs[:1] + [following for run, following in itertools.pairwise(runs) if _STOP.search(run)]
    return sum(map(_starts_small, openings)) < _MOSTLY * len(openings)


def _paragraphs(lines: Sequence[tuple[int, str]]) -> Iterator[list[tuple[int, str]]]:
    """Joins the lines of wrapped prose. A heading, or a line of an unpunctuated text, stands alone."""
    stops = sum(bool(_STOP.search(run.written)) for run in _runs(lines))
    is_prose = stops * _LINES_A_STOP >= len(lines)
    widths = sorted(len(line.strip()) for _, line in lines)
    paragraph = []
    for (number, line), (next_number, next_line) in itertools.pairwise([*lines, (0, "")]):
        paragraph.append((number, line))
        is_full = len(line.strip()) >= _FULL_LINE * widths[len(widths) * 9 // 10]
        wraps = is_prose and next_number == number + 1 and (is_full or _starts_small(next_line))
        if not wraps:
            yield paragraph
            paragraph = []


def _runs(lines: Sequence[tuple[int, str]]) -> Iterator[TextWord]:
    """What lies between spaces, and between the sentences of an unspaced script."""
    held: list[TextWord] = []
    for number, line in lines:
        runs = []
        for spaced in line.split():
            *others, last = _UP_TO_UNSPACED_STOP.findall(spaced)
            runs += [*(TextWord(other, "", number) for other in others), TextWord(last, " ", number)]
        for before in held:
            if _BROKEN_WORD.search(before.written):  # Only the speech tells exam-ple from well-known.
                runs[0] = TextWord(before.written + runs[0].written, runs[0].space, before.line, is_open=True)
            elif is_unspaced(runs[0].written[0]) and not before.written.isascii():
                yield before._replace(space="")
            else:
                yield before
        yield from runs[:-1]
        held = runs[-1:]
    yield from held


def _words(run: TextWord) -> Iterator[TextWord]:
    parts = split_words(run.written)
    for place, part in enumerate(parts, start=1):
        is_open = (run.is_open and len(parts) == 1) or _has_number_or_symbol(part)
        yield TextWord(part, run.space if place == len(parts) else "", run.line, is_open)


def _has_number_or_symbol(word: str) -> bool:
    if _ROMAN_NUMERAL.fullmatch(word):
        return True
    categories = {unicodedata.category(character) for character in word}
    return bool(categories & {"Nd", "Nl", "No", "Sc", "Sm"} or set(word) & set(_SPOKEN_PUNCTUATION))


def _starts_small(text: str) -> bool:
    return next(filter(str.isalnum, text), "").islower()
