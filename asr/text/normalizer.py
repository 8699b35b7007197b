"""Text normalisation: case, punctuation and Unicode forms."""

import dataclasses
import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable

from asr.text import apostrophes, markers

_JOINERS = "\u200c\u200d\u180e"  # Invisible, but part of Persian, Indic and Mongolian spelling.
_SHAPES = ("<wide>", "<narrow>", "<isolated>", "<initial>", "<medial>", "<final>")
_LIGATURES = "ﬀﬁﬂﬃﬄﬅﬆ"
_APOSTROPHES = "’‘`´"
_WORD_MARKS = "'·״"  # Spelling inside a word (don't, Catalan l·l, Hebrew acronyms); else punctuation.
_GERESH = "׳"  # Changes a Hebrew letter's sound, at the end of a word too.
_ARMENIAN_MARKS = "՛՜՞"  # Punctuation that is written inside the stressed word.
_UNSPACED = "\u3005\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"  # Han and kana.

_UNSPACED_LETTER = re.compile(f"[{_UNSPACED}\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]")  # Thai, Lao, Burmese, Khmer too.
_OPTIONAL_SPACE = re.compile(f"(?<={_UNSPACED_LETTER.pattern}) | (?={_UNSPACED_LETTER.pattern})")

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
    markers: str = "drop"
    version: int = 2

    def __call__(self, text: str) -> str:
        text = _TERMINAL_COLOUR.sub("", text)
        if self.markers != "text":
            text = markers.unescape(text)
        if self.version > 1:
            text = apostrophes.restore_letters(text)
        text = unicodedata.normalize("NFC", text.translate(_PLAIN))
        if self.markers == "keep":
            words = [markers.as_word(part) if marked else self._spell(part) for part, marked in markers.parts(text)]
            return " ".join(filter(None, words))
        return self._spell(markers.drop(text, _GAP) if self.markers == "drop" else text)

    def sparing(self, symbols: Iterable[str]) -> "Normalizer":
        """The same, but for capitals and punctuation that a model with these symbols can write."""
        letters = "".join(symbol for symbol in symbols if not is_special(symbol))
        marks = sorted({mark for mark in letters if _GAP in mark.translate(_punctuation(self.keep))} - {_GAP})
        if self.version > 1:
            marks += [one for one in (apostrophes.MODIFIER, "ẞ") if one in letters and one not in self.keep]
            letters = letters.replace("ß", "")  # It is at home among capitals.
        lowercase = self.lowercase and letters == letters.lower()
        uppercase = self.uppercase or letters.isupper()
        return dataclasses.replace(self, lowercase=lowercase, uppercase=uppercase, keep=self.keep + "".join(marks))

    def _spell(self, text: str) -> str:
        """The case, punctuation and spaces of text that is NFC."""
        language = self.language.lower().replace("_", "-").partition("-")[0]
        if self.version > 1:
            text = apostrophes.unify(text, language, self.keep)
        text = self._fold_case(text, dotless=language in ("tr", "az"))
        if self.strip_punctuation:
            text = _WORD_MARK.sub(self._word_mark, text).translate(_punctuation(self.keep))
        text = (text if text.isascii() else _GAP_IN_UNSPACED.sub("", text)).replace(_GAP, " ")
        if not text.isascii():
            text = unicodedata.normalize("NFC", _LOOSE_JOINERS.sub("", text))
        return " ".join(text.split())

    def _fold_case(self, text: str, dotless: bool) -> str:
        if self.uppercase:
            text = text.replace("i", "İ") if dotless else text
            if self.version == 1:
                return text.upper()
            capitals = text.replace("ß", "ẞ").upper()  # upper() alone would make one word of Maße and Masse.
            return capitals if "ẞ" in self.keep else capitals.replace("ẞ", "ß")
        if self.lowercase:
            text = text.replace("I", "ı") if dotless else text
            # Not casefold(), which spells ß as ss. And lower() alone leaves a second dot on İ.
            return text.replace("İ", "i").lower()
        return text

    def _word_mark(self, found: re.Match[str]) -> str:
        return found[0] if apostrophes.is_inside_word(found) or found[0] in self.keep else _GAP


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
        starts = [0]
        for place, character in enumerate("" if markers.is_marker(run) else run[1:], start=1):
            if (is_unspaced(character) or is_unspaced(run[starts[-1]])) and unicodedata.category(character)[0] != "M":
                starts.append(place)
        words += [run[start:end] for start, end in itertools.pairwise([*starts, len(run)])]
    return words


def without_optional_spaces(text: str) -> str:
    """Without those beside a letter of an unspaced script, which writers put in or leave out as they like."""
    return text if text.isascii() else _OPTIONAL_SPACE.sub("", text)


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
