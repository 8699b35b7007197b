"""Opens a trained speech model of any kind, and starts a run from one."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from ml_collections import ConfigDict

from asr.cli.flags import RECIPES
from asr.models import SPELLER_SIZES
from asr.models.cells import CELLS
from asr.pretrained import huggingface, paddle, validation
from asr.text.normalizer import Normalizer
from asr.text.vocabulary import Vocabulary
from common.config.classes import identity
from common.config.editing import Given
from common.config.values import fields
from common.io import storage
from common.io.console import count, log
from common.io.errors import Refusal
from common.layers.network import Weights, replace_weights
from common.runs import stored
from common.runs.origin import find_origin, follow
from common.runs.stored import StoredModel

_OUTPUT = "output.kernel", "output.bias"
_SPELLER = "speller."
_BY_SYMBOL = *_OUTPUT, *(_SPELLER + name for name in (*_OUTPUT, "embedding", "text_embedding"))


def open_model(spec: str, run: ConfigDict | None = None, *, weights: bool = True) -> StoredModel:
    """`spec` is what `--model` takes. `run` is the config of a run that starts from it."""
    if paddle.is_paddle(spec):
        stand_ins = (run.data.vocab_path, run.data.mean_std_path) if run else ()
        return paddle.open_paddle(spec, *stand_ins, weights=weights)
    if huggingface.is_huggingface(spec):
        model = huggingface.open_wav2vec2(spec, weights=weights, to_fine_tune=run is not None)
    else:
        model = (stored.open_model if weights else stored.describe_model)(spec, "asr")
    return validation.checked(model)


def model_folder(spec: str) -> storage.AnyPath | None:
    """Where the model's decoder would be stored. A model on the hub has no such place."""
    path = stored.folder_of(spec)
    return path.parent if path.is_file() else path if path.is_dir() else None


def origin(config: ConfigDict, workdirs: Sequence[str] = ()) -> StoredModel | None:
    """What a run starts from, less its arrays: its own workdir if it resumes, and else the pretrained model."""
    found = find_origin(config, lambda source: open_model(source, config, weights=False), workdirs)
    return validation.checked(found) if found else None


def inherit(config: ConfigDict, given: Mapping[str, Given]) -> None:
    """Fits `config` to the pretrained model and the vocabulary that it names. What flags have `given` stays."""
    if config.init_from_pretrained_model and (source := origin(config)):
        if (family := identity(source.config.model.name)) != identity(config.model.name):
            _change_family(config, source, given)
            log.warning(
                f"{source.name} is a {family} model, and the recipe's learning rate and augmentation are for another."
                + (f" Those of --config={RECIPES[family]} may suit it better." if family in RECIPES else "")
            )
        theirs = dict(fields(source.config))
        architecture = _architecture(source, config, given)
        spelling = [name for name in theirs if name.startswith(("text.", "tokens.")) and not config.data.vocab_path]
        if source.config.hybrid.attention and not config.hybrid.attention:
            architecture.append("hybrid.attention")
        follow(config, source.name, {name: theirs[name] for name in architecture + spelling}, given)
    if path := config.data.vocab_path:
        normalizer = Normalizer(**config.text).sparing(Vocabulary.from_file(path, **config.tokens).symbols)
        follow(config, path, dict(fields(dataclasses.asdict(normalizer), "text.")), given)


def _change_family(config: ConfigDict, source: StoredModel, given: Mapping[str, Given]) -> None:
    if flags := [one.flag for name, one in given.items() if name.startswith("model.") and name != "model.dropout"]:
        raise Refusal(f"{flags[0]} describes another kind of model than {source.name}. Leave it out.")
    with config.unlocked():
        theirs, ours = source.config.model.to_dict(), config.model.to_dict()
        del config.model
        config.model = theirs | {name: ours[name] for name in {"dropout"} & theirs.keys() & ours.keys()}


def _architecture(source: StoredModel, config: ConfigDict, given: Mapping[str, Given]) -> list[str]:
    """The fields that give its weights their meaning. It refuses flags that set them otherwise."""
    ours, theirs = dict(fields(config)), dict(fields(source.config))
    free = ["model.dropout"]
    if theirs["model.name"] == "deepspeech2" and CELLS[theirs["model.cell"]].gates > 1:
        free.append("model.share_inputs")
    names = [name for name in theirs if name.startswith(("model.", "features.")) and name not in free]
    names += [f"hybrid.{name}" for name in SPELLER_SIZES if source.config.hybrid.attention]
    if identity(theirs["model.name"]) == identity(ours["model.name"]):
        names.remove("model.name")
    if clashes := [name for name in names if name in given and ours[name] != theirs[name]]:
        lines = [f"  {given[name].flag}, but it has config.{name}={theirs[name]}" for name in clashes]
        headline = f"{source.name} is not the model that the flags describe."
        raise Refusal("\n".join([headline, *lines, "  Leave those flags out: the model's own values are used."]))
    return names


def transfer(source: StoredModel, weights: Weights, vocabulary: Vocabulary) -> Weights:
    """Takes everything, and moves each symbol's output weights to its place in `vocabulary`."""
    ours, theirs = _places(vocabulary), _places(Vocabulary.from_assets(source.assets))
    shared = {place: theirs[symbol] for symbol, place in ours.items() if symbol in theirs}
    arrays = dict(source.arrays)
    if any(name not in arrays or arrays[name].shape[-1] != len(source.assets["symbols"]) for name in _OUTPUT):
        raise Refusal(f"the last layer of {source.name} doesn't have an output for each of its symbols. Copy it again.")
    had, has = (any(name.startswith(_SPELLER) for name in names) for names in (arrays, weights.named()))
    for name in arrays.keys() & weights.named().keys() & set(_BY_SYMBOL):
        arrays[name] = np.array(weights.named()[name])
        arrays[name][..., list(shared)] = source.arrays[name][..., list(shared.values())]
    note = "" if had == has else " The attention decoder " + ("starts afresh." if has else "is dropped.")
    log.info(f"Starting from {source.name}.{note}")
    if ours != theirs:
        fresh, dropped = ([s for s in one if s and s not in other] for one, other in [(ours, theirs), (theirs, ours)])
        log.info(
            f"  The vocabulary differs. The blank and {count(len(shared) - 1, 'symbol')} keep their weights, "
            f"each at its new place; starting afresh: {_listed(fresh)}; dropped: {_listed(dropped)}."
        )
        if fresh and _OUTPUT[0] not in weights.params:
            raise Refusal("the output layer is frozen, so its new symbols could not be learned. Change --freeze.")
    return replace_weights(weights, arrays, source.name, fresh=(_SPELLER,) * (had != has))


def _places(vocabulary: Vocabulary) -> dict[str | None, int]:
    return {None if n == vocabulary.blank else symbol: n for n, symbol in enumerate(vocabulary.symbols)}


def _listed(symbols: list[str]) -> str:
    return " ".join(map(repr, symbols[:30])) + (f" and {len(symbols) - 30:,} more" if symbols[30:] else "") or "none"
