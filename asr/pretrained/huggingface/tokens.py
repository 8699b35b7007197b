"""A vocabulary in the files of `transformers`' two CTC tokenisers: wav2vec 2.0's vocab.json, or tokenizer.json."""

from typing import Any

from asr.pretrained.huggingface.family import Settings
from asr.text import subwords
from asr.text.subwords import SPACE, UNKNOWN
from asr.text.tokenizers import SENTENCEPIECE
from asr.text.vocabulary import BLANK, Vocabulary
from common.io import hub
from common.io.errors import Refusal, suggest

_PAD = "<pad>"  # Their name for the blank.
_BAR = "|"  # wav2vec 2.0's space.


def read(source: str, theirs: Settings, language: str = "") -> Vocabulary | None:
    """`theirs` is the model's config.json. None if it has no such file."""
    options = hub.read_settings(source, "tokenizer_config.json")
    tokenizer = options.get("tokenizer_class") or theirs.get("model_type")
    if str(tokenizer).lower().startswith("parakeet"):
        return _read_pieces(source, theirs)

    places = hub.read_settings(source, "vocab.json")
    if not places:
        return None
    blank = theirs.get("pad_token_id") or 0
    if _has_languages(places):
        language = language or options.get("target_lang", "")
        require_language(source, language)
        places = places[language]
        blank = places.get(_token(options, "pad_token", _PAD), blank)  # Each language may have it elsewhere.
    space = _token(options, "word_delimiter_token", _BAR)
    spaced = {" " if symbol == space else symbol: place for symbol, place in places.items()}
    size = theirs.get("vocab_size", len(places))
    return Vocabulary(_in_order(f"the vocab.json of {source}", spaced, size, blank), blank)


def require_language(source: str, language: str) -> None:
    """Refuses any but one of a multilingual model's."""
    file = hub.read_settings(source, "vocab.json")
    if not _has_languages(file):
        raise Refusal(f"{source} has no languages to choose from. Leave out :{language}.")
    if not language:
        raise Refusal(f"{source} has {len(file):,} languages. Name one after a colon, as {source}:{min(file)}.")
    if language not in file:
        raise Refusal(f"{source} has no language {language!r}. {suggest(language, file)}")


def files(name: str, vocabulary: Vocabulary, *, by_character: bool) -> dict[str, Settings]:
    """The tokeniser's files. It is wav2vec 2.0's if `by_character`, and if that can write these symbols."""
    symbols = [spelling.replace(" ", SPACE) for spelling in vocabulary.spellings]
    symbols[vocabulary.blank] = _PAD
    places = {symbol: place for place, symbol in enumerate(symbols)}
    if len(places) < len(symbols):
        raise Refusal(f"two symbols of {name} spell the same, which transformers can't hold. Use --format=onnx.")
    options = {"pad_token": _PAD, "unk_token": UNKNOWN, "clean_up_tokenization_spaces": False}

    if by_character and not any(SPACE in symbol or _BAR in symbol for symbol in places if symbol != SPACE):
        places = {symbol.replace(SPACE, _BAR): place for symbol, place in places.items()}
        options |= {"tokenizer_class": "Wav2Vec2CTCTokenizer", "bos_token": None, "eos_token": None}
        return {"vocab.json": places, "tokenizer_config.json": options}
    options["tokenizer_class"] = "ParakeetTokenizer"
    return {"tokenizer.json": _tokenizer(places, vocabulary), "tokenizer_config.json": options}


def _has_languages(file: Settings) -> bool:
    """A multilingual model's vocab.json has the symbols of each language."""
    return bool(file) and all(isinstance(places, dict) for places in file.values())


def _token(options: Settings, name: str, default: str) -> Any:
    """A special token of tokenizer_config.json, which has either its text or an object with that."""
    token = options.get(name) or default
    return token.get("content") if isinstance(token, dict) else token


def _read_pieces(source: str, theirs: Settings) -> Vocabulary | None:
    file = hub.read_settings(source, "tokenizer.json")
    if not file:
        return None
    what = f"the tokenizer.json of {source}"
    try:
        size = theirs["vocab_size"]
        blank = theirs["pad_token_id"]
        bpe = file["model"]["type"] == "BPE"
        pieces = file["model"]["vocab"]
        scores = {piece: -place for piece, place in pieces.items()} if bpe else dict(pieces)
        places = pieces if bpe else {piece: place for place, piece in enumerate(scores)}
        places = places | {token["content"]: token["id"] for token in file["added_tokens"]}
        symbols = _in_order(what, {piece: place for piece, place in places.items() if place < size}, size, blank)
        if file["pre_tokenizer"].get("prepend_scheme") == "never":  # No piece starts a word, so they are letters.
            return Vocabulary(tuple(symbol.replace(SPACE, " ") for symbol in symbols), blank)
        known = {symbol: scores.get(symbol, -size) for symbol in symbols if symbol not in (BLANK, UNKNOWN)}
        return Vocabulary(symbols, blank, SENTENCEPIECE, subwords.from_scores(known, bpe=bpe))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise Refusal(f"{what} is incomplete or damaged, at {error}. Copy it again.") from error


def _in_order(what: str, places: dict[str, Any], size: int, blank: int) -> tuple[str, ...]:
    if not all(type(place) is int and 0 <= place < size for place in [*places.values(), blank]):
        raise Refusal(f"{what} doesn't number the model's {size} outputs. Use the model's own.")
    symbols = {place: symbol for symbol, place in places.items()} | {blank: BLANK}
    return tuple(symbols.get(place, f"<{place}>") for place in range(size))


def _tokenizer(places: dict[str, int], vocabulary: Vocabulary) -> Settings:
    """A tokenizer.json that also splits text as Keel does, if the symbols are SentencePiece's or characters."""
    places = places | {UNKNOWN: places.get(UNKNOWN, len(places))}
    has_pieces = vocabulary.kind == SENTENCEPIECE
    scores, bpe = subwords.to_scores(vocabulary.model) if has_pieces else ({}, True)
    model: Settings
    if bpe:
        by_merit = sorted(places.keys() & scores.keys(), key=lambda piece: (-scores[piece], places[piece]))
        splits = [(piece[:cut], piece[cut:]) for piece in by_merit for cut in range(1, len(piece))]
        merges = [pair for pair in splits if places.keys() >= set(pair)]
        model = {"type": "BPE", "vocab": places, "merges": merges, "unk_token": UNKNOWN}
    else:
        model = {"type": "Unigram", "vocab": [[one, scores.get(one, 0.0)] for one in places], "unk_id": places[UNKNOWN]}

    spaces = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "always" if has_pieces else "never"}
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    special = [{"id": places[token], "content": token, "special": True, **plain} for token in (_PAD, UNKNOWN)]
    return {"version": "1.0", "added_tokens": special, "pre_tokenizer": spaces, "decoder": spaces, "model": model}
