"""Opens a trained speech model in any format, and starts a run from one."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from asr.models import DECODER_SIZES, MODELS
from asr.models.cells import CELLS
from asr.pretrained import huggingface, paddle, validation
from asr.pretrained.recipes import RECIPES
from asr.text.normalizer import Normalizer
from asr.text.vocabulary import Vocabulary
from common.config.classes import identity
from common.config.editing import Given
from common.config.pieces import Piece
from common.config.values import fields, to_json
from common.io import storage
from common.io.console import count, log
from common.io.errors import Refusal
from common.layers.network import Weights, replace_weights
from common.runs import stored
from common.runs.origin import find_origin, follow
from common.runs.stored import StoredModel

_OUTPUT = ("output.kernel", "output.bias")
_DECODER = "speller."  # How the names of the attention decoder's weights start.
# The weights whose last axis is the symbols.
_BY_SYMBOL = {*_OUTPUT, *(_DECODER + name for name in (*_OUTPUT, "embedding", "text_embedding"))}


class Format(NamedTuple):
    recognises: Callable[[str], bool]
    # (spec, `config.data` of the run that starts from it or None, whether to read the weights)
    read: Callable[[str, ConfigDict | None, bool], StoredModel]


def _read_paddle(spec: str, data: ConfigDict | None, weights: bool) -> StoredModel:
    if data is None:
        return paddle.open_paddle(spec, weights=weights)
    return paddle.open_paddle(spec, data.vocab_path, data.mean_std_path, weights=weights)


def _read_huggingface(spec: str, data: ConfigDict | None, weights: bool) -> StoredModel:
    return huggingface.open_pretrained(spec, weights=weights, to_fine_tune=data is not None)


def _read_keel(spec: str, data: ConfigDict | None, weights: bool) -> StoredModel:
    return stored.open_model(spec, "asr") if weights else stored.describe_model(spec, "asr")


# The first that recognises a model reads it. Keel's takes what is left, and says what is wrong with it.
FORMATS = {
    "paddle": Format(paddle.is_paddle, _read_paddle),
    "huggingface": Format(huggingface.is_huggingface, _read_huggingface),
    "keel": Format(lambda spec: True, _read_keel),
}


def open_model(spec: str, run: ConfigDict | None = None, *, weights: bool = True) -> StoredModel:
    """`spec` is what `--model` takes. `run` is the config of a run that starts from it."""
    return validation.checked(_read(spec, run.data if run else None, weights))


def _read(spec: str, data: ConfigDict | None, weights: bool) -> StoredModel:
    found = next(one for one in FORMATS.values() if one.recognises(spec))
    return found.read(spec, data, weights)


def vocabulary_of(model: StoredModel) -> Vocabulary:
    """It imports the model's tokeniser, if that is a user's own."""
    return Vocabulary.from_assets(model.assets, model.config.tokens.kind)


def model_folder(spec: str) -> storage.AnyPath | None:
    """Where the model's decoder would be stored. Each language has its own place, and a model on the hub none."""
    path = stored.folder_of(spec)
    if path.is_file():
        return path.parent
    if not path.is_dir():
        return None
    language = huggingface.language_of(spec)
    return path / language if language else path


def origin(config: ConfigDict, workdirs: Sequence[str] = ()) -> StoredModel | None:
    """What a run starts from, less its arrays: its own workdir if it resumes, and else the pretrained model."""
    found = find_origin(config, lambda source: _read(source, config.data, weights=False), workdirs)
    return validation.checked(found) if found else None


def inherit(config: ConfigDict, given: Mapping[str, Given]) -> None:
    """Fits `config` to the pretrained model and the vocabulary that it names. What flags have `given` stays."""
    follow_source(config, given, origin(config) if config.init_from_pretrained_model else None)


def follow_source(config: ConfigDict, given: Mapping[str, Given], source: StoredModel | None) -> None:
    """`inherit`, for a caller that has found the pretrained model's `origin`."""
    vocab_path = config.data.vocab_path
    if source:
        if identity(source.config.model.name) != identity(config.model.name):
            _change_family(config, source, given)
        names = _architecture(source, config, given)
        if source.config.hybrid.attention and not config.hybrid.attention:
            names.append("hybrid.attention")
        theirs = dict(fields(source.config))
        if not vocab_path:
            has_own_tokenizer = ":" in config.tokens.kind
            sections = ("text.",) if has_own_tokenizer else ("text.", "tokens.")
            names += [name for name in theirs if name.startswith(sections)]
        follow(config, source.name, {name: theirs[name] for name in names}, given)
        _follow_arguments(config.model.name, source)
    if vocab_path:
        symbols = Vocabulary.from_file(vocab_path, **config.tokens).symbols
        normalizer = Normalizer(**config.text).sparing(symbols)
        follow(config, vocab_path, dict(fields(dataclasses.asdict(normalizer), "text.")), given)


def _change_family(config: ConfigDict, source: StoredModel, given: Mapping[str, Given]) -> None:
    """Replaces `config.model` with the source's, but keeps the recipe's dropout."""
    flags = [one.flag for name, one in given.items() if name.startswith("model.") and name != "model.dropout"]
    if flags:
        raise Refusal(f"{flags[0]} describes another kind of model than {source.name}. Leave it out.")
    model = source.config.model.to_dict()
    if "dropout" in model and "dropout" in config.model:
        model["dropout"] = config.model.dropout
    with config.unlocked():
        del config.model
        config.model = model
    family = identity(source.config.model.name)
    warning = f"{source.name} is a {family} model, and the recipe's learning rate and augmentation are for another."
    if family in RECIPES:
        warning += f" Those of --config={RECIPES[family]} may suit it better."
    log.warning(warning)


def _architecture(source: StoredModel, config: ConfigDict, given: Mapping[str, Given]) -> list[str]:
    """The fields that give the source's weights their meaning. It refuses flags that set them otherwise."""
    ours = dict(fields(config))
    theirs = dict(fields(source.config))
    free = {"model.name", "model.dropout", "model.name.dropout", "model.chunk_frames", "model.full_context"}
    if theirs["model.name"] in MODELS and "model.cell" in theirs and CELLS[theirs["model.cell"]].gates > 1:
        free.add("model.share_inputs")  # Only a simple RNN reads it.
    names = [name for name in theirs if name.startswith(("model.", "features.")) and name not in free]
    if source.config.hybrid.attention:
        names += [f"hybrid.{name}" for name in DECODER_SIZES]
    clashes = [name for name in names if name in given and to_json(ours.get(name)) != to_json(theirs[name])]
    if clashes:
        lines = [f"  {given[name].flag}, but it has config.{name}={theirs[name]}" for name in clashes]
        headline = f"{source.name} is not the model that the flags describe."
        raise Refusal("\n".join([headline, *lines, "  Leave those flags out: the model's own values are used."]))
    return [name for name in names if not name.startswith("model.name.")]


def _follow_arguments(ours: str, source: StoredModel) -> None:
    """A user's own class is made with the arguments that the source's was, bar its dropout."""
    theirs = source.config.model.name
    if not (isinstance(ours, Piece) and isinstance(theirs, Piece)):
        return
    changes = {}
    for name, value in theirs.arguments.items():
        if name not in ours.arguments or (name != "dropout" and to_json(ours.arguments[name]) != to_json(value)):
            changes[name] = value
    if changes:
        ours.arguments.update(changes)
        log.info(f"Following {source.name}: model.name={ours!r}")


def transfer(source: StoredModel, weights: Weights, vocabulary: Vocabulary) -> Weights:
    """Takes every weight of `source`, and moves each symbol's to its place in `vocabulary`."""
    ours = _places(vocabulary.symbols, vocabulary.blank)
    theirs = _places(source.assets["symbols"], source.assets["blank"])
    shared = {place: theirs[symbol] for symbol, place in ours.items() if symbol in theirs}
    arrays = dict(source.arrays)
    fresh_weights = weights.named()
    _require_output_layer(source, fresh_weights, same_symbols=ours == theirs)
    for name in arrays.keys() & fresh_weights.keys() & _BY_SYMBOL:
        arrays[name] = np.array(fresh_weights[name])
        arrays[name][..., list(shared)] = source.arrays[name][..., list(shared.values())]

    had_decoder = any(name.startswith(_DECODER) for name in arrays)
    has_decoder = any(name.startswith(_DECODER) for name in fresh_weights)
    note = ""
    if had_decoder != has_decoder:
        note = " The attention decoder starts afresh." if has_decoder else " The attention decoder is dropped."
    log.info(f"Starting from {source.name}.{note}")
    if ours != theirs:
        new = [symbol for symbol in ours if symbol and symbol not in theirs]
        dropped = [symbol for symbol in theirs if symbol and symbol not in ours]
        log.info(
            f"  The vocabulary differs. The blank and {count(len(shared) - 1, 'symbol')} keep their weights, "
            f"each at its new place; starting afresh: {_listed(new)}; dropped: {_listed(dropped)}."
        )
        if new and _OUTPUT[0] not in weights.params:
            raise Refusal("the output layer is frozen, so its new symbols could not be learned. Change --freeze.")
    return replace_weights(weights, arrays, source.name, fresh=(_DECODER,) if note else ())


def _require_output_layer(source: StoredModel, weights: Mapping[str, Any], same_symbols: bool) -> None:
    if _OUTPUT[0] not in weights and not same_symbols:  # A user's model may call its last layer anything.
        raise Refusal(
            f"{source.name} has other symbols than this run, and its last layer is not `self.output`, so Keel can't "
            "move their weights. Fine-tune it on text that it can spell."
        )
    for name in weights.keys() & set(_OUTPUT):
        if name not in source.arrays or source.arrays[name].shape[-1] != len(source.assets["symbols"]):
            raise Refusal(
                f"the last layer of {source.name} doesn't have an output for each of its symbols. Copy it again."
            )


def _places(symbols: Sequence[str], blank: int) -> dict[str | None, int]:
    """Each symbol's index, with the blank under None."""
    return {None if index == blank else symbol: index for index, symbol in enumerate(symbols)}


def _listed(symbols: list[str]) -> str:
    if not symbols:
        return "none"
    shown = " ".join(map(repr, symbols[:30]))
    return f"{shown} and {len(symbols) - 30:,} more" if len(symbols) > 30 else shown
