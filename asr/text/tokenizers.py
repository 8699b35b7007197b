"""Tokenisers, by name: how a normalised transcript is split into the symbols that a model writes."""

import re
from collections.abc import Container, Sequence
from typing import Any

from asr.text import subwords
from common.config.classes import find_class, load_piece
from common.config.pieces import Piece, use
from common.io.errors import choose

SENTENCEPIECE = "sentencepiece"


class Tokenizer:
    """For `config.tokens.kind = use(MyTokenizer, ...)`, subclass this and define `split`. Keel adds CTC's blank."""

    state: Any = None  # What `learn` returned. Keel stores it with the model, and sets it before any other call.

    def learn(self, texts: Sequence[str], size: int) -> Any:
        """Trains on the transcripts, and returns the result as plain JSON values. `size` is `config.tokens.size`."""
        return None

    def split(self, text: str) -> Sequence[str]:
        """The tokens of a normalised transcript."""
        raise NotImplementedError

    def spell(self, symbol: str) -> str:
        """What a symbol adds to the decoded text, with any space between words."""
        return symbol

    def symbols(self, texts: Sequence[str]) -> list[str]:
        """The model's outputs, in order. They must include every token of `texts`."""
        return sorted({token for text in texts for token in self.split(text)})

    def split_into(self, text: str, symbols: Container[str]) -> Sequence[str]:
        """`split`, for a tokeniser that can fall back on other tokens where `symbols` lacks one."""
        return self.split(text)


class FixedTokenizer(Tokenizer):
    """One that learns nothing, so that its symbols can be listed in a file."""

    longest = "one character"  # What a symbol may be, for messages.


class Characters(FixedTokenizer):
    def split(self, text: str) -> Sequence[str]:
        return text

    def symbols(self, texts: Sequence[str]) -> list[str]:
        return sorted(set().union(*texts))


class Bigraphemes(FixedTokenizer):
    """Pairs each word's letters from its start."""

    longest = "one or two characters"
    _PAIRS = re.compile(r"\S\S?|\s")

    def split(self, text: str) -> Sequence[str]:
        return self._PAIRS.findall(text)

    def symbols(self, texts: Sequence[str]) -> list[str]:
        """With every character alone too."""
        pairs = super().symbols(texts)
        return sorted(set(pairs).union(*pairs))

    def split_into(self, text: str, symbols: Container[str]) -> Sequence[str]:
        tokens: list[str] = []
        for pair in self.split(text):
            tokens += [pair] if pair in symbols else list(pair)
        return tokens


class SentencePiece(Tokenizer):
    """Its state is the model, as base64. Without one, all that is known is that each word takes a piece."""

    def learn(self, texts: Sequence[str], size: int) -> str:
        texts = [text for text in texts if text]
        return subwords.train(texts, size) if texts else ""

    def split(self, text: str) -> Sequence[str]:
        return subwords.split(self.state, text) if self.state else text.split()

    def spell(self, symbol: str) -> str:
        return symbol.replace(subwords.SPACE, " ")

    def symbols(self, texts: Sequence[str]) -> list[str]:
        return subwords.symbols(self.state) if self.state else []


TOKENIZERS: dict[str, type[Tokenizer]] = {
    "characters": Characters,
    "bigraphemes": Bigraphemes,
    SENTENCEPIECE: SentencePiece,
}


def resolve(kind: str) -> str:
    """`config.tokens.kind` as a name in `TOKENIZERS`, or as a user's piece whose class has been imported."""
    if isinstance(kind, Piece):
        return load_piece(kind, "tokens.kind", Tokenizer)
    if ":" in kind:
        return use(find_class(kind, "tokens.kind", Tokenizer))
    choose(TOKENIZERS, kind, "tokens.kind")
    return kind


def build_tokenizer(kind: str, state: Any = None) -> Tokenizer:
    kind = resolve(kind)
    tokenizer = kind() if isinstance(kind, Piece) else TOKENIZERS[kind]()
    if isinstance(kind, Piece) and type(tokenizer).split is Tokenizer.split:
        raise kind.mistake("must define `split(self, text)`, which returns the text's tokens.")
    tokenizer.state = state
    return tokenizer
