"""The symbols that a model writes transcripts in."""

import dataclasses
import functools
import operator
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from asr.text import subwords as pieces
from common.data.lists import read_lines
from common.io.errors import Refusal

BLANK, PIECES = "<blank>", "sentencepiece"

_BLANK_NAMES = {BLANK, "<blk>", "<eps>", "<pad>"}

# How each kind of token splits a text. Bi-graphemes pair a word's letters from its start. Until SentencePiece
# has been trained, all that is known is that each word takes a piece.
SPLITS: dict[str, Callable[[str], Sequence[str]]] = {
    "characters": str,
    "bigraphemes": re.compile(r"\S\S?|\s").findall,
    PIECES: str.split,
}


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """A model's outputs, in order. `symbols[blank]` is only a placeholder for CTC's blank."""

    symbols: tuple[str, ...]
    blank: int = 0
    kind: str = "characters"
    model: str = dataclasses.field(default="", repr=False)  # SentencePiece's.

    @classmethod
    def from_texts(
        cls, texts: Iterable[str], kind: str = "characters", blank_last: bool = False, size: int = 256
    ) -> Self:
        """The tokens of `texts` in code point order, with every character alone too. Or at most `size` pieces."""
        if kind == PIECES and (texts := [text for text in texts if text]):
            return cls._from_pieces(pieces.train(texts, size), blank_last)
        tokens: set[str] = set()
        for text in texts:
            tokens.update(SPLITS[kind](text))
        return cls._with_blank(sorted(tokens.union(*tokens)), kind, blank_last)

    @classmethod
    def from_file(cls, path: str | Path, kind: str = "characters", blank_last: bool = False, size: int = 0) -> Self:
        """One symbol a line, in order, where a line may place the blank. Or a SentencePiece model, of any `size`."""
        if kind == PIECES:
            return cls._from_pieces(pieces.read(Path(path).expanduser()), blank_last)
        if str(path).endswith(".model"):
            raise Refusal(f"{path} looks like a SentencePiece model. Add --config.tokens.kind={PIECES}.")
        lines: dict[str, int] = {}
        wanted = "one character" if kind == "characters" else "one or two characters"
        for number, line in read_lines(Path(path).expanduser(), keep_spaces=True):
            symbol = unicodedata.normalize("NFC", line.strip()) or (" " if " " in line else line)
            symbol = BLANK if symbol in _BLANK_NAMES else " " if symbol == "<space>" else symbol
            if symbol in lines:
                raise Refusal(f"{path}:{number} repeats {symbol!r} from line {lines[symbol]}. Remove one.")
            if len(SPLITS[kind](symbol)) > 1 and not re.fullmatch(r"<\S+>", symbol):
                raise Refusal(f"{path}:{number} holds {symbol[:40]!r}. Put {wanted} on each line.")
            lines[symbol] = number
        if not lines.keys() - {BLANK}:
            raise Refusal(f"{path} holds no symbols. Put {wanted} on each line.")
        return cls._with_blank(list(lines), kind, blank_last)

    @classmethod
    def _from_pieces(cls, model: str, blank_last: bool) -> Self:
        return dataclasses.replace(cls._with_blank(pieces.symbols(model), PIECES, blank_last), model=model)

    @classmethod
    def _with_blank(cls, symbols: list[str], kind: str, last: bool) -> Self:
        if BLANK not in symbols:
            symbols.insert(len(symbols) if last else 0, BLANK)
        return cls(tuple(symbols), symbols.index(BLANK), kind)

    @classmethod
    def from_assets(cls, assets: Mapping[str, Any]) -> Self:
        return cls(tuple(assets["symbols"]), assets["blank"], assets["tokens"], assets.get(PIECES, ""))

    def assets(self) -> dict[str, Any]:
        model = {PIECES: self.model} if self.model else {}
        return {"symbols": list(self.symbols), "blank": self.blank, "tokens": self.kind, **model}

    def __len__(self) -> int:
        return len(self.symbols)

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return {symbol: index for index, symbol in enumerate(self.symbols) if index != self.blank}

    @functools.cached_property
    def spellings(self) -> list[str]:
        """What each output adds to a text."""
        written = [symbol.replace(pieces.SPACE, " ") if self.model else symbol for symbol in self.symbols]
        written[self.blank] = ""
        return written

    def split(self, text: str) -> Sequence[str]:
        """The tokens of `text`. A pair that the vocabulary lacks is spelt out."""
        if self.kind == "characters":
            return text
        if self.model:
            return pieces.split(self.model, text)
        return [part for token in SPLITS[self.kind](text) for part in ([token] if token in self._ids else token)]

    def encode(self, text: str) -> list[int]:
        """The ids of `text`'s tokens, leaving out any that are `unknown`."""
        return [self._ids[token] for token in self.split(text) if token in self._ids]

    def unknown(self, text: str) -> set[str]:
        return {character for token in set(self.split(text)).difference(self._ids) for character in token}

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without blanks. Merging repeated frames is the decoder's job."""
        return "".join(self.spellings[index] for index in ids)


def frames_needed(labels: Sequence[object]) -> int:
    """The fewest frames that CTC can align `labels` to: one each, and a blank between equal neighbours."""
    return len(labels) + sum(map(operator.eq, labels, labels[1:]))
