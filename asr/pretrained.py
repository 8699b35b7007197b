"""Opens a trained speech model of any kind, and starts a run from one."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from asr import paddle
from asr.models.cells import CELLS
from asr.text import Normalizer
from asr.vocabulary import Vocabulary
from common import cluster, stored
from common.config import fields, from_json, set_field
from common.console import count, log
from common.errors import Refusal
from common.network import Weights, replace_weights
from common.settings import Given
from common.stored import StoredModel

_OUTPUT = "output.kernel", "output.bias"


def open_model(spec: str, run: ConfigDict | None = None, *, weights: bool = True) -> StoredModel:
    """`spec` is what `--model` takes. `run` is the config of a run that starts from it."""
    if paddle.is_paddle(spec):
        stand_ins = (run.data.vocab_path, run.data.mean_std_path) if run else ()
        return paddle.open_paddle(spec, *stand_ins, weights=weights)
    return (stored.open_model if weights else stored.describe_model)(spec, "asr")


def origin(config: ConfigDict) -> StoredModel | None:
    """What a run starts from, less its arrays: its own workdir if it resumes, and else the pretrained model."""

    def describe() -> Any:
        model = None
        with contextlib.suppress(Refusal):  # The workdir will say what is wrong with it.
            model = stored.describe_model(config.workdir, "asr") if stored.has_checkpoint(config.workdir) else None
        source = config.init_from_pretrained_model
        if source and not (model and model.config.init_from_pretrained_model == source):
            model = open_model(source, config, weights=False)
        return model and [model.name, model.config.to_dict(), model.assets]

    found = cluster.from_leader(describe)
    return found and StoredModel(found[0], from_json(found[1]), found[2], {})


def inherit(config: ConfigDict, given: Mapping[str, Given]) -> None:
    """Gives `config` the pretrained model's architecture and features, and a normaliser that suits its symbols."""
    symbols = Vocabulary.from_file(config.data.vocab_path, **config.tokens).symbols if config.data.vocab_path else ()
    if config.init_from_pretrained_model and (source := origin(config)):
        ours, theirs = dict(fields(config)), dict(fields(source.config))
        names = [name for name in ours if name.startswith(("model.", "features.")) and name != "model.dropout"]
        if CELLS[source.config.model.cell].gates > 1:
            names.remove("model.share_inputs")  # It means nothing to this cell.
        changed = [name for name in names if ours[name] != theirs[name]]
        if clashes := [f"  {given[n].flag}, but it has config.{n}={theirs[n]}" for n in changed if n in given]:
            headline = f"{source.name} is not the model that the flags describe."
            raise Refusal("\n".join([headline, *clashes, "  Leave those flags out: the model's own values are used."]))
        changed += [n for n in ours if n.startswith(("text.", "tokens.")) and n not in given and not symbols]
        for name in changed:
            set_field(config, name, theirs[name])
        if shown := [f"{name}={theirs[name]}" for name in changed if ours[name] != theirs[name]]:
            log.info(f"Following {source.name}: {', '.join(shown)}")
    spared = Normalizer(**config.text).sparing(symbols)
    for name in "lowercase", "keep":
        if f"text.{name}" not in given and config.text[name] != (value := getattr(spared, name)):
            log.info(f"To suit {config.data.vocab_path}: text.{name}={value!r}")
            config.text[name] = value


def transfer(source: StoredModel, weights: Weights, vocabulary: Vocabulary) -> Weights:
    """Takes everything, and moves each symbol's output weights to its place in `vocabulary`."""
    ours, theirs = _places(vocabulary), _places(Vocabulary.from_assets(source.assets))
    shared = {place: theirs[symbol] for symbol, place in ours.items() if symbol in theirs}
    arrays = dict(source.arrays)
    for name in _OUTPUT:
        arrays[name] = np.array(weights.named()[name])
        arrays[name][..., list(shared)] = source.arrays[name][..., list(shared.values())]
    log.info(f"Starting from {source.name}.")
    if ours != theirs:
        fresh, dropped = ([s for s in one if s and s not in other] for one, other in [(ours, theirs), (theirs, ours)])
        log.info(
            f"  The vocabulary differs. The blank and {count(len(shared) - 1, 'symbol')} keep their weights, "
            f"each at its new place; starting afresh: {_listed(fresh)}; dropped: {_listed(dropped)}."
        )
        if fresh and _OUTPUT[0] not in weights.params:
            raise Refusal("the output layer is frozen, so its new symbols could not be learned. Change --freeze.")
    return replace_weights(weights, arrays, source.name)


def _places(vocabulary: Vocabulary) -> dict[str | None, int]:
    return {None if n == vocabulary.blank else symbol: n for n, symbol in enumerate(vocabulary.symbols)}


def _listed(symbols: list[str]) -> str:
    return " ".join(map(repr, symbols[:30])) + (f" and {len(symbols) - 30:,} more" if symbols[30:] else "") or "none"
