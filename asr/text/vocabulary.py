"""The symbols that a model writes transcripts in."""

import dataclasses
import functools
import json
import operator
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from asr.text import subwords
from asr.text.markers import is_marker, parts, split_around
from asr.text.normalizer import is_special
from asr.text.tokenizers import SENTENCEPIECE, FixedTokenizer, SentencePiece, Tokenizer, build_tokenizer, resolve
from common.config.pieces import Piece, shown
from common.data.lists import read_lines
from common.io.errors import Refusal

BLANK = "<blank>"
OWN = "own"  # In model.json, for a user's tokeniser. Only config.json names code, since only that is vetted.
OWN_STATE = "tokenizer_state"

_BLANK_NAMES = {BLANK, "<blk>", "<eps>", "<pad>"}


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """A model's outputs, in order. `symbols[blank]` is only a placeholder for CTC's blank."""

    symbols: tuple[str, ...]
    blank: int = 0
    kind: str = "characters"  # As `config.tokens.kind`.
    model: Any = dataclasses.field(default="", repr=False)  # The tokeniser's state.
    markers: bool = False  # Whether a marker, such as [noise], is one symbol, which the tokeniser never sees.

    @classmethod
    def from_texts(
        cls,
        texts: Iterable[str],
        kind: str = "characters",
        blank_last: bool = False,
        size: int = 256,
        markers: bool = False,
    ) -> Self:
        """Trains the tokeniser on `texts`, and takes its symbols."""
        texts = list(texts)
        found = []
        if markers:
            split = [part for text in texts for part in parts(text)]
            texts = [part for part, marked in split if not marked]
            found = sorted({part for part, marked in split if marked})
        kind = resolve(kind)
        tokenizer = build_tokenizer(kind)
        state = tokenizer.learn(texts, size)
        if isinstance(kind, Piece):
            tokenizer.state = _as_stored(kind, state)
            _check_own_tokenizer(kind, tokenizer, texts)
        else:
            tokenizer.state = state or ""
        return cls._with_blank([*tokenizer.symbols(texts), *found], kind, blank_last, tokenizer.state, markers)

    @classmethod
    def from_file(
        cls, path: str | Path, kind: str = "characters", blank_last: bool = False, size: int = 0, markers: bool = False
    ) -> Self:
        """One symbol a line, in order, where a line may place the blank. Or a SentencePiece model, of any `size`."""
        tokenizer = build_tokenizer(kind)
        if isinstance(tokenizer, SentencePiece):
            tokenizer.state = subwords.read(Path(path).expanduser())
            return cls._with_blank(tokenizer.symbols([]), kind, blank_last, tokenizer.state, markers)
        if not isinstance(tokenizer, FixedTokenizer):
            raise Refusal(f"{shown(kind)} chooses its own symbols. Leave out --vocab_path, or read it in `learn`.")
        if str(path).endswith(".model"):
            raise Refusal(f"{path} looks like a SentencePiece model. Add --config.tokens.kind={SENTENCEPIECE}.")
        return cls._with_blank(_read_symbols(path, tokenizer), kind, blank_last, "", markers)

    @classmethod
    def _with_blank(cls, symbols: Sequence[str], kind: str, blank_last: bool, state: Any, markers: bool) -> Self:
        symbols = list(symbols)
        if BLANK not in symbols:
            symbols.insert(len(symbols) if blank_last else 0, BLANK)
        return cls(tuple(symbols), symbols.index(BLANK), kind, state, markers)

    @classmethod
    def from_assets(cls, assets: Mapping[str, Any], kind: str = "") -> Self:
        """`kind` is the model's `config.tokens.kind`, which only a user's tokeniser needs."""
        symbols = tuple(assets["symbols"])
        markers = bool(assets.get("markers"))
        if assets["tokens"] == OWN:
            return cls(symbols, assets["blank"], resolve(kind), assets.get(OWN_STATE), markers)
        return cls(symbols, assets["blank"], assets["tokens"], assets.get(SENTENCEPIECE, ""), markers)

    def assets(self) -> dict[str, Any]:
        """What model.json stores."""
        assets = {"symbols": list(self.symbols), "blank": self.blank}
        if self.markers:
            assets["markers"] = True
        if isinstance(self.kind, Piece):
            return assets | {"tokens": OWN, OWN_STATE: self.model}
        if self.model:
            return assets | {"tokens": self.kind, SENTENCEPIECE: self.model}
        return assets | {"tokens": self.kind}

    def __len__(self) -> int:
        return len(self.symbols)

    def __reduce__(self) -> tuple:
        """A loader worker makes its own tokeniser, which may hold objects that can't be pickled."""
        return type(self), (self.symbols, self.blank, self.kind, self.model, self.markers)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return build_tokenizer(self.kind, self.model)

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return {symbol: index for index, symbol in enumerate(self.symbols) if index != self.blank}

    @functools.cached_property
    def spellings(self) -> list[str]:
        """What each output adds to a text."""
        return ["" if index == self.blank else self._spell(symbol) for index, symbol in enumerate(self.symbols)]

    def _spell(self, symbol: str) -> str:
        if not (self.markers and is_marker(symbol)):
            return self.tokenizer.spell(symbol)
        return symbol if " " in self._ids else f" {symbol}"  # Subwords bring the space before them.

    def split(self, text: str) -> Sequence[str]:
        """The tokens of `text`."""
        if self.markers:
            return split_around(lambda part: self.tokenizer.split_into(part, self._ids), text)
        return self.tokenizer.split_into(text, self._ids)

    def encode(self, text: str) -> list[int]:
        """The ids of `text`'s tokens, leaving out any that are `unknown`."""
        return [self._ids[token] for token in self.split(text) if token in self._ids]

    def unknown(self, text: str) -> set[str]:
        """The characters of those tokens of `text` that are not among the symbols. A marker stays whole."""
        tokens = set(self.split(text)).difference(self._ids)
        whole = set(filter(is_marker, tokens)) if self.markers else set()
        return whole.union(*(tokens - whole))

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without blanks. Merging repeated frames is the decoder's job."""
        return "".join(self.spellings[index] for index in ids)


def frames_needed(labels: Sequence[object]) -> int:
    """The fewest frames that CTC can align `labels` to: one each, and a blank between equal neighbours."""
    return len(labels) + sum(map(operator.eq, labels, labels[1:]))


def _read_symbols(path: str | Path, tokenizer: FixedTokenizer) -> list[str]:
    line_numbers: dict[str, int] = {}
    for number, line in read_lines(Path(path).expanduser(), keep_spaces=True):
        symbol = _symbol_on(line)
        if symbol in line_numbers:
            raise Refusal(f"{path}:{number} repeats {symbol!r} from line {line_numbers[symbol]}. Remove one.")
        if len(tokenizer.split(symbol)) > 1 and not (is_special(symbol) or is_marker(symbol)):
            raise Refusal(f"{path}:{number} holds {symbol[:40]!r}. Put {tokenizer.longest} on each line.")
        line_numbers[symbol] = number
    if not line_numbers.keys() - {BLANK}:
        raise Refusal(f"{path} holds no symbols. Put {tokenizer.longest} on each line.")
    return list(line_numbers)


def _symbol_on(line: str) -> str:
    symbol = unicodedata.normalize("NFC", line.strip())
    if not symbol:
        return " " if " " in line else line
    if symbol in _BLANK_NAMES:
        return BLANK
    return " " if symbol == "<space>" else symbol


def _as_stored(piece: Piece, state: Any) -> Any:
    """Training must see the state just as a model that is opened later will."""
    try:
        return json.loads(json.dumps(state))
    except (TypeError, ValueError) as error:
        raise piece.mistake(f"must return plain JSON values from `learn`: {error}.") from error


def _check_own_tokenizer(piece: Piece, tokenizer: Tokenizer, texts: Sequence[str]) -> None:
    """Either fault would otherwise show only as a model that never scores well."""
    splits = []
    for text in texts:
        tokens = tokenizer.split(text)
        if not (isinstance(tokens, Sequence) and all(isinstance(token, str) and token for token in tokens)):
            raise piece.mistake(f"split {text!r:.60} into {tokens!r:.60}. Return a list of strings, none empty.")
        splits.append(tokens)
    listed = tokenizer.symbols(texts)
    symbols = set(listed)
    if len(symbols) < len(listed):
        raise piece.mistake("lists a symbol twice in `symbols`.")
    garbled = []
    for text, tokens in zip(texts, splits, strict=True):
        missing = set(tokens) - symbols
        if missing:
            raise piece.mistake(f"splits {text!r:.60} into the token {min(missing)!r}, which `symbols` lacks.")
        spelt = "".join(map(tokenizer.spell, tokens))
        if spelt.split() != text.split():
            garbled.append((text, spelt))
    if 2 * len(garbled) > len(texts):  # A few may have rare words that it replaces on purpose.
        text, spelt = garbled[0]
        raise piece.mistake(
            f"turns {text!r:.60} into tokens that spell {spelt!r:.60}. "
            "Keep the spaces among the tokens, or define `spell(self, symbol)` to put them back."
        )
