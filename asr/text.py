"""Transcripts: one spelling for each, and the symbols that a model writes them in."""

import dataclasses
import functools
import itertools
import operator
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Self

from common.errors import Refusal
from common.lists import read_lines

BLANK = "<blank>"

_BLANK_NAMES = {BLANK, "<blk>", "<eps>", "<pad>"}
_JOINERS = "\u200c\u200d\u180e"  # Invisible, but part of Persian, Indic and Mongolian spelling.
_SHAPES = ("<wide>", "<narrow>", "<isolated>", "<initial>", "<medial>", "<final>")
_LIGATURES = "ﬀﬁﬂﬃﬄﬅﬆ"
_APOSTROPHES = "’‘`´"
_WORD_MARKS = "'·״"  # Spelling inside a word (don't, Catalan l·l, Hebrew acronyms); else punctuation.
_GERESH = "׳"  # Changes a Hebrew letter's sound, at the end of a word too.
_ARMENIAN_MARKS = "՛՜՞"  # Punctuation that is written inside the stressed word.
_UNSPACED = "\u3005\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"  # Han and kana.

_GAP = "\0"  # Stands where punctuation was, until its neighbours decide whether that is a space.
_GAP_IN_UNSPACED = re.compile(f"(?<=[{_UNSPACED}]){_GAP}+(?=[{_UNSPACED}])")
_TERMINAL_COLOUR = re.compile(r"\x1b\[[\d;]*m")  # In transcripts that a program printed.
_WORD_MARK = re.compile(f"[{_WORD_MARKS}]")
_LOOSE_JOINERS = re.compile(f"(?<![^ ])[{_JOINERS}]+")


@dataclasses.dataclass(frozen=True)
class Normalizer:
    """Gives transcripts that differ only in how they were typed one spelling. Fields as in `config.text`.

    The result is NFC, with plain forms for full-width letters and ligatures. It is not NFKC,
    which would split Thai vowels and turn 10² into 102.
    """

    lowercase: bool = True
    strip_punctuation: bool = True
    keep: str = ""
    language: str = ""

    def __call__(self, text: str) -> str:
        text = unicodedata.normalize("NFC", _TERMINAL_COLOUR.sub("", text).translate(_PLAIN))
        if self.lowercase:
            if self.language.lower().replace("_", "-").partition("-")[0] in ("tr", "az"):
                text = text.replace("I", "ı")
            # Not casefold(), which spells ß as ss. And lower() alone leaves a second dot on İ.
            text = text.replace("İ", "i").lower()
        if self.strip_punctuation:
            text = _WORD_MARK.sub(self._word_mark, text).translate(_punctuation(self.keep))
            text = (text if text.isascii() else _GAP_IN_UNSPACED.sub("", text)).replace(_GAP, " ")
        if not text.isascii():
            text = unicodedata.normalize("NFC", _LOOSE_JOINERS.sub("", text))
        return " ".join(text.split())

    def _word_mark(self, found: re.Match[str]) -> str:
        text, at = found.string, found.start()
        inside = at > 0 and unicodedata.category(text[at - 1])[0] in "LMN" and text[at + 1 : at + 2].isalpha()
        return found[0] if inside or found[0] in self.keep else _GAP


class _Translation(dict[int, str]):
    """A table for `str.translate` that asks `rule` about each character the first time it occurs."""

    def __init__(self, rule: Callable[[str], str]) -> None:
        self._rule = rule

    def __missing__(self, code: int) -> str:
        self[code] = self._rule(chr(code))
        return self[code]


def _plain(character: str) -> str:
    category = unicodedata.category(character)
    if character.isspace() or category == "Cc":
        return " "
    if category in ("Cf", "Cs") and character not in _JOINERS:
        return ""
    if character in _LIGATURES or unicodedata.decomposition(character).startswith(_SHAPES):
        return "".join(map(_plain, unicodedata.normalize("NFKC", character)))
    return "'" if unicodedata.normalize("NFC", character) in _APOSTROPHES else character


_PLAIN = _Translation(_plain)


@functools.cache
def _punctuation(keep: str) -> _Translation:
    def rule(character: str) -> str:
        if character in keep + _WORD_MARKS + _GERESH or unicodedata.category(character)[0] != "P":
            return character
        return "" if character in _ARMENIAN_MARKS else _GAP

    return _Translation(rule)


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """A model's outputs, in order. `symbols[blank]` is only a placeholder for CTC's blank."""

    symbols: tuple[str, ...]
    blank: int = 0

    @classmethod
    def from_texts(cls, texts: Iterable[str]) -> Self:
        """The blank, then the characters of `texts` in code point order."""
        return cls((BLANK, *sorted(set(itertools.chain.from_iterable(texts)))))

    @classmethod
    def from_file(cls, path: str | Path) -> Self:
        """One symbol a line, in order. The blank comes first unless a line places it."""
        lines: dict[str, int] = {}
        for number, line in read_lines(Path(path), keep_spaces=True):
            symbol = unicodedata.normalize("NFC", line.strip()) or " "
            symbol = BLANK if symbol in _BLANK_NAMES else " " if symbol == "<space>" else symbol
            if symbol in lines:
                raise Refusal(f"{path}:{number} repeats {symbol!r} from line {lines[symbol]}. Remove one.")
            if len(symbol) > 1 and not re.fullmatch(r"<\S+>", symbol):
                raise Refusal(f"{path}:{number} holds {symbol[:40]!r}. Put one character on each line.")
            lines[symbol] = number
        if not lines.keys() - {BLANK}:
            raise Refusal(f"{path} holds no symbols. Put one character on each line.")
        symbols = tuple(lines) if BLANK in lines else (BLANK, *lines)
        return cls(symbols, symbols.index(BLANK))

    def __len__(self) -> int:
        return len(self.symbols)

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return {symbol: index for index, symbol in enumerate(self.symbols) if index != self.blank}

    def encode(self, text: str) -> list[int]:
        """The ids of `text`'s characters, leaving out any that are `unknown`."""
        return [self._ids[character] for character in text if character in self._ids]

    def unknown(self, text: str) -> set[str]:
        return set(text).difference(self._ids)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without blanks. Merging repeated frames is the decoder's job."""
        return "".join(self.symbols[index] for index in ids if index != self.blank)


def frames_needed(labels: Sequence[object]) -> int:
    """The fewest frames that CTC can align `labels` to: one each, and a blank between equal neighbours."""
    return len(labels) + sum(map(operator.eq, labels, labels[1:]))
