"""Opens the trained model that `--model` names."""

import hashlib
from typing import Any, NamedTuple

import safetensors.numpy
from ml_collections import ConfigDict

from common.config import changes
from common.config.changes import differences
from common.config.declarations import ENGINE, defaults, own_declarations
from common.config.values import from_json
from common.io import storage
from common.io.console import log
from common.io.errors import Refusal
from common.layers import lora
from common.layers.network import Arrays, Network, Weights, replace_weights
from common.runs import averaging, workdir
from common.runs.checkpoint import Checkpoints, Damaged


class StoredModel(NamedTuple):
    """A trained model as it was read from a workdir or an export."""

    name: str  # As D:STEP.
    config: ConfigDict
    assets: dict[str, Any]
    arrays: Arrays

    def weights(self, network: Network) -> Weights:
        """The stored arrays as weights for `network`, which they must fit."""
        return replace_weights(network.shapes, self.arrays, self.name)

    def require_same(self, config: ConfigDict, *prefixes: str) -> None:
        """Refuses to fine-tune under settings that would change what the weights mean."""
        changed = differences(self.config, config)
        lines = [line for name, line in changed.items() if name.startswith(prefixes)]
        if lines:
            headline = f"{self.name} was trained with other settings than this run has."
            raise Refusal("\n".join([headline, *lines, "  Use its recipe, or set those fields to its values."]))


def is_workdir(spec: str) -> bool:
    """Whether `spec`, a value of `--model`, names a workdir or an export."""
    return (_split(spec)[0] / workdir.MODEL).is_file()


def folder_of(spec: str) -> storage.AnyPath:
    """The folder that `spec` names, without a suffix such as `:best`."""
    return _split(spec)[0]


def has_checkpoint(folder: str) -> bool:
    return bool(Checkpoints(storage.open_path(folder)).steps())


def describe_model(spec: str, task: str) -> StoredModel:
    """The model of a workdir or an export, without its arrays. It touches no device.

    The config is that of the checkpoint that `spec` names.
    """
    model = describe_run(spec, task)
    path, choice = _split(spec)
    checkpoints = Checkpoints(path)
    steps = _choices(checkpoints).get(choice) or checkpoints.by_merit()
    return _as_trained(model, checkpoints, steps[0]) if steps else model


def describe_run(spec: str, task: str) -> StoredModel:
    """Like `describe_model`, but with the run's latest config, which is the one that it resumes with."""
    path, _ = _split(spec)
    if not (path / workdir.MODEL).is_file():
        cause = f"it has no {workdir.MODEL}" if path.exists() else "there is no such folder"
        raise Refusal(f"{path} is not a Keel model: {cause}. Name the --workdir of a training run, or an export.")
    assets = workdir.read_model_file(path)["assets"]
    config = from_json(workdir.read_config(path / workdir.CONFIG, path))
    if config.task != task:
        raise Refusal(f"{path} is a model for {config.task}, not {task}. Use the {config.task} commands.")
    return StoredModel(str(path), config, assets, {})


def open_model(spec: str, task: str) -> StoredModel:
    """Reads the model that `spec` names, which must be one for `task`.

    In a workdir `D`, `D:best`, `D:last` and `D:STEP` are checkpoints, and `D:average` is the mean of the best ones.
    `D` alone is `D:average` where that did as well on dev, and otherwise `D:best`.
    Any adapters are merged, so that it is an ordinary model.
    """
    model = describe_run(spec, task)
    path, choice = _split(spec)
    if is_export(path):
        if choice:
            raise Refusal(f"{path} is an export, which has one set of weights. Leave out :{choice}.")
        return model._replace(arrays=read_weights(path))
    checkpoints = Checkpoints(path)
    if not checkpoints.steps():
        raise Refusal(f"{path} has no checkpoint yet. Let its training run for longer.")
    best = model.config.average.best
    if choice == "average":
        averaged = checkpoints.scored()[:best]
        if len(averaged) < 2:
            raise Refusal(f"{path} keeps only one best checkpoint to average. Train with --config.average.best=5.")
        model = model._replace(name=f"{path}:average", arrays=averaging.mean_of(checkpoints, averaged))
        return _merged(_as_trained(model, checkpoints, averaged[0]), checkpoints, averaged[0])
    if not choice and averaging.winning_steps(path, best):
        try:
            return open_model(f"{path}:average", task)
        except Damaged as fault:
            log.warning(f"{fault} Using one checkpoint, and not the mean of the best.")
    choice = choice or "best"
    known = _choices(checkpoints)
    if choice not in known:
        raise Refusal(f"{path} has no checkpoint {choice!r}. Choose from: {', '.join(known)}.")
    checkpoint = checkpoints.first_whole(known[choice], ["weights"])
    model = model._replace(name=f"{path}:{checkpoint.step}", arrays=checkpoint.items["weights"])
    return _merged(_as_trained(model, checkpoints, checkpoint.step), checkpoints, checkpoint.step)


def _merged(model: StoredModel, checkpoints: Checkpoints, step: int) -> StoredModel:
    """`model` with the frozen weights that `step` was trained on, and with no adapters in its arrays or config."""
    config = model.config
    if not config.lora.rank:
        return model
    arrays = checkpoints.read_base(step) | model.arrays
    if not arrays.keys() - model.arrays.keys():
        raise Refusal(f"{model.name} has no adapters, though its config.json says so. Restore that from a copy.")
    lora.merge(arrays, config.lora.alpha / config.lora.rank)
    config.lora = defaults(own_declarations(ENGINE)).lora
    return model._replace(arrays=arrays)


def _choices(checkpoints: Checkpoints) -> dict[str, list[int]]:
    """The steps to try for each name of a checkpoint."""
    steps = checkpoints.steps()
    return {"best": checkpoints.by_merit(), "last": steps[::-1]} | {str(step): [step] for step in steps}


def _as_trained(model: StoredModel, checkpoints: Checkpoints, step: int) -> StoredModel:
    """`model` with the config that the checkpoint was trained with, if the run has gone on with another."""
    own = checkpoints.own_config(step)
    if own is None:
        return model
    trained = workdir.read_config(own, checkpoints.folder.parent)
    return model._replace(config=from_json(changes.as_trained(trained, model.config.to_dict())))


def _split(spec: str) -> tuple[storage.AnyPath, str]:
    """Splits `D:best` into the folder and the name of the checkpoint, which is "" if there is none."""
    folder, colon, choice = spec.rpartition(":")
    if not colon or "/" in choice or storage.open_path(spec).exists():
        folder = spec
        choice = ""
    return storage.open_path(folder), choice


def is_export(folder: storage.AnyPath) -> bool:
    return (folder / workdir.MODEL).is_file() and "weights_sha256" in workdir.read_model_file(folder)


def read_weights(folder: storage.AnyPath) -> Arrays:
    """An export's arrays, verified against the hash in its model.json."""
    try:
        contents = (folder / workdir.WEIGHTS).read_bytes()
    except OSError as error:
        raise Refusal(
            f"can't read {folder / workdir.WEIGHTS}: {error.strerror}. Copy or export the model again."
        ) from error
    if hashlib.sha256(contents).hexdigest() != workdir.read_json(folder / workdir.MODEL)["weights_sha256"]:
        raise Refusal(f"{folder / workdir.WEIGHTS} is damaged, or is another model's. Copy or export the model again.")
    try:
        return safetensors.numpy.load(contents)
    except (safetensors.SafetensorError, KeyError, TypeError) as error:  # The last two: a type that NumPy lacks.
        raise Refusal(
            f"can't read {folder / workdir.WEIGHTS} as safetensors: {error}. Export the model again."
        ) from error
