"""Text normalisation: case, punctuation and Unicode forms."""

import dataclasses
import functools
import re
import unicodedata
from collections.abc import Callable, Iterable

_JOINERS = "\u200c\u200d\u180e"  # Invisible, but part of Persian, Indic and Mongolian spelling.
_SHAPES = ("<wide>", "<narrow>", "<isolated>", "<initial>", "<medial>", "<final>")
_LIGATURES = "ﬀﬁﬂﬃﬄﬅﬆ"
_APOSTROPHES = "’‘`´"
_WORD_MARKS = "'·״"  # Spelling inside a word (don't, Catalan l·l, Hebrew acronyms); else punctuation.
_GERESH = "׳"  # Changes a Hebrew letter's sound, at the end of a word too.
_ARMENIAN_MARKS = "՛՜՞"  # Punctuation that is written inside the stressed word.
_UNSPACED = "\u3005\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"  # Han and kana.

_UNSPACED_LETTER = re.compile(f"[{_UNSPACED}\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]")  # Thai, Lao, Burmese, Khmer too.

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
    uppercase: bool = False

    def __call__(self, text: str) -> str:
        text = unicodedata.normalize("NFC", _TERMINAL_COLOUR.sub("", text).translate(_PLAIN))
        dotless = self.language.lower().replace("_", "-").partition("-")[0] in ("tr", "az")
        if self.uppercase:
            text = (text.replace("i", "İ") if dotless else text).upper()
        elif self.lowercase:
            text = text.replace("I", "ı") if dotless else text
            # Not casefold(), which spells ß as ss. And lower() alone leaves a second dot on İ.
            text = text.replace("İ", "i").lower()
        if self.strip_punctuation:
            text = _WORD_MARK.sub(self._word_mark, text).translate(_punctuation(self.keep))
            text = (text if text.isascii() else _GAP_IN_UNSPACED.sub("", text)).replace(_GAP, " ")
        if not text.isascii():
            text = unicodedata.normalize("NFC", _LOOSE_JOINERS.sub("", text))
        return " ".join(text.split())

    def sparing(self, symbols: Iterable[str]) -> "Normalizer":
        """The same, but for capitals and punctuation that a model with these symbols can write."""
        letters = "".join(symbol for symbol in symbols if not is_special(symbol))
        marks = sorted({mark for mark in letters if _GAP in mark.translate(_punctuation(self.keep))} - {_GAP})
        lowercase = self.lowercase and letters == letters.lower()
        uppercase = self.uppercase or letters.isupper()
        return dataclasses.replace(self, lowercase=lowercase, uppercase=uppercase, keep=self.keep + "".join(marks))

    def _word_mark(self, found: re.Match[str]) -> str:
        text = found.string
        at = found.start()
        inside = at > 0 and unicodedata.category(text[at - 1])[0] in "LMN" and text[at + 1 : at + 2].isalpha()
        return found[0] if inside or found[0] in self.keep else _GAP


def is_special(symbol: str) -> bool:
    """Whether it is a marker, such as <unk> or [PAD], and no spelling."""
    return bool(re.fullmatch(r"<\S+>|\[\S+]", symbol))


def is_unspaced(character: str) -> bool:
    """Whether it is of a script that writes no spaces between words."""
    return bool(_UNSPACED_LETTER.match(character))


def split_words(text: str) -> list[str]:
    """At spaces. In an unspaced script, each character with its marks stands for a word."""
    if text.isascii():
        return text.split()
    words = []
    for run in text.split():
        words.append(run[0])
        for character in run[1:]:
            if (is_unspaced(character) or is_unspaced(words[-1][0])) and unicodedata.category(character)[0] != "M":
                words.append("")
            words[-1] += character
    return words


def join_words(words: Iterable[str]) -> str:
    """With a space between them, unless both are of an unspaced script."""
    parts: list[str] = []
    for word in filter(None, words):
        if parts and not (is_unspaced(parts[-1][-1]) and is_unspaced(word[0])):
            parts.append(" ")
        parts.append(word)
    return "".join(parts)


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
