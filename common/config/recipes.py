"""Loads a recipe, and makes a config ready for a run, whether flags or a program have changed it."""

import copy
import difflib
import importlib
import inspect
import os
import runpy
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from common.config import classes, trust
from common.config.changes import differences
from common.config.declarations import PACKAGED, Code, OpenSection, declarations_of, defaults, fields_of, rules_of
from common.config.editing import Given, require
from common.config.pieces import Piece, require_recordable, use
from common.config.upgrades import upgraded
from common.config.values import fields, from_json, pieces_in
from common.io.console import log
from common.io.errors import Refusal, suggest

LENGTHS = "total_step", "num_epoch"

_TYPES: dict[type, tuple[Any, str]] = {
    bool: (bool, "True or False"),
    int: (int, "a whole number"),
    float: (int | float, "a number"),
    str: (str, "text"),
    tuple: (tuple | list, "a list"),
}


def load_recipe(spec: str) -> ConfigDict:
    """The config of `FILE[:variant]`. A `configs/NAME.py` that isn't on disk is the packaged one."""
    path, variant = _split(spec)
    if not path.is_file() and path.parent == Path("configs"):
        path = PACKAGED / path.name
    if not path.is_file():
        raise Refusal(f"there is no recipe {spec}. {suggest(spec, packaged_recipes())}")
    config = _run(path, variant)
    _complete(config, path)
    config.workdir = config.workdir or _default_workdir(spec)
    return config.lock()


def packaged_recipes() -> list[str]:
    return sorted(f"configs/{path.name}" for path in PACKAGED.glob("*.py") if path.stem not in ("__init__", "base"))


def edited(config: ConfigDict) -> dict[str, Given]:
    """The fields that differ from those of the packaged recipe that `config` derives from."""
    path, variant = _split(config.recipe)
    if str(path) not in packaged_recipes():
        return {}
    values = dict(fields(config))
    changed = differences(_run(PACKAGED / path.name, variant), config)
    return {name: Given(f"config.{name}={values[name]!r}", values[name]) for name in changed if name in values}


def from_program(config: ConfigDict, task: str = "") -> tuple[ConfigDict, dict[str, Given]]:
    """A checked copy of the config that a program passes to `fit`, and its edits, which count as flags would."""
    if not isinstance(config, ConfigDict) or "task" not in config:
        raise Refusal("`fit` takes a ConfigDict derived from a recipe in configs/, such as ds2.get_config().")
    if task and config.task != task:
        raise Refusal(f"this config is for {config.task or 'no task'}, not {task}.")
    config = copy.deepcopy(config)
    _paths_to_text(config)
    if not config.is_locked:
        _refuse_near_misses(config)
    _name_own_task(config)
    _complete(config, Path())
    given = edited(config)
    config.workdir = config.workdir or _default_workdir(config.recipe or config.task)
    if any(config[name] for name in LENGTHS if name in given):
        config.update({name: 0 for name in (*LENGTHS, "min_step") if name not in given})
    settle(config.lock(), given)
    return config, given


def settle(config: ConfigDict, given: Mapping[str, Given]) -> None:
    """The last step in making a run's config. It refuses one that can't be run."""
    _make_pieces(config)
    _require_types(config)
    require(config, rules_of(config))
    for piece in pieces_in(config).values():
        require_recordable(piece)
    trust.vouch_for(config)
    if not (config.total_step or config.num_epoch):
        raise Refusal("the run has no length. Give --total_step or --num_epoch a value above 0.")
    if config.total_step and config.num_epoch and "num_epoch" in given:
        log.warning("--total_step sets the length, so --num_epoch has no effect.")
    if config.micro_batches > config.batch_size:
        raise Refusal(f"config.micro_batches must be at most the batch size, {config.batch_size}.")


def _paths_to_text(config: ConfigDict) -> None:
    """A program may give a list of `Path`s, as for the manifests."""
    for name, value in list(fields(config)):
        if isinstance(value, tuple) and any(isinstance(item, os.PathLike) for item in value):
            texts = tuple(os.fspath(item) if isinstance(item, os.PathLike) else item for item in value)
            config.update_from_flattened_dict({name: texts})


def _name_own_task(config: ConfigDict) -> None:
    """A stored config must name its task and its model."""
    config.task = config.task or "own"
    with config.unlocked():
        if "model" not in config:
            config.model = {}
        if "name" not in config.model:
            config.model.name = config.task


def _split(spec: str) -> tuple[Path, str]:
    file, marker, variant = spec.rpartition(".py:")
    return (Path(f"{file}.py"), variant) if marker else (Path(spec), "")


def _default_workdir(spec: str) -> str:
    path, variant = _split(spec)
    return str(Path("runs", "-".join(filter(None, [path.stem, variant]))))


def _run(path: Path, variant: str) -> ConfigDict:
    try:
        # The user's own configs/ may be a package, which would hide the recipes that theirs derive from.
        folders = importlib.import_module("configs").__path__
        if str(PACKAGED) not in folders:
            folders.append(str(PACKAGED))
        get_config = runpy.run_path(str(path)).get("get_config")
        if get_config is None:
            raise Refusal(f"{path} is not a recipe: it has no get_config(). See configs/ds2.py for one.")
        if variant and not inspect.signature(get_config).parameters:
            raise Refusal(f"{path} has no variants. Leave out :{variant}.")
        config = get_config(variant) if variant else get_config()
    except Refusal:
        raise
    except Exception as error:  # The user's own code: point at their line, without our frames.
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"{path}:{lines[-1]}" if lines else path
        # ml_collections' message for a misspelt field runs over several lines, with the newlines escaped.
        cause = " ".join(str(error).replace("\\n", " ").split())
        raise Refusal(f"{where}: {type(error).__name__}: {cause}") from error
    if not isinstance(config, ConfigDict) or "task" not in config:
        raise Refusal(f"{path}: get_config() must return a ConfigDict derived from a recipe in configs/.")
    return config


def _complete(config: ConfigDict, recipe: Path) -> None:
    with config.ignore_type():
        for field in {"name", "backbone"} & set(config.get("model", ())):
            name = classes.class_name(config.model[field], recipe)
            if name is not config.model[field]:  # An assignment would decide a field that is left undecided.
                config.model[field] = name
    _refuse_misspelt(config)
    _add_missing(config, upgraded(config.to_dict()))
    usual = defaults(declarations_of(config)).to_dict()
    usual.pop("model", None)  # Its fields are the arguments of whichever class it names.
    _add_missing(config, usual)
    _make_pieces(config)


def _add_missing(config: ConfigDict, whole: dict[str, Any]) -> None:
    """For a section that was assigned in part, or a recipe that was copied before Keel's had all its fields."""
    with config.unlocked():
        for name, value in whole.items():
            if name not in config:
                config[name] = from_json(value)
            elif isinstance(config[name], ConfigDict):
                _add_missing(config[name], value)


def _make_pieces(config: ConfigDict) -> None:
    """A term, a transform or an optimiser may also be given as a bare function, or as `FILE.py:function`."""
    for name, field in fields_of(config).items():
        section, _, leaf = name.rpartition(".")
        if field.code is not Code.TRAINING or leaf not in config.get(section, ()):
            continue
        value = config[name]
        if isinstance(value, ConfigDict):
            value = OpenSection({key: _weighted(_own(item, f"{name}.{key}")) for key, item in value.items()})
        elif isinstance(value, tuple | list):
            value = tuple(_own(item, name) for item in value)
        else:
            value = _as_piece(value, name)
        with config[section].ignore_type():
            config[section][leaf] = value


def _own(value: Any, field: str) -> Piece:
    piece = _as_piece(value, field)
    if not isinstance(piece, Piece):
        raise Refusal(f"config.{field} holds {value!r}, which is no function. Give it `use(function)`.")
    return piece


def _as_piece(value: Any, field: str) -> str:
    """Or the name of one of Keel's own, as it is."""
    if isinstance(value, Piece) or (isinstance(value, str) and ":" not in value):
        return value
    if isinstance(value, str):
        source, _, attribute = value.rpartition(":")
        module = classes.import_source(source, field)
        if not hasattr(module, attribute):
            raise Refusal(f"config.{field} names {attribute}, which {source} lacks. {suggest(attribute, dir(module))}")
        value = getattr(module, attribute)
    return use(value)


def _weighted(term: Piece) -> Piece:
    """So that a flag can set the weight of any term."""
    if "weight" not in term.arguments:
        return use(term, weight=term.defaults.get("weight", 1.0))
    return term


def _require_types(config: ConfigDict) -> None:
    """A ConfigDict checks them as they are assigned, but not in the sections that can hold a piece."""
    values = dict(fields(config))
    for name, field in fields_of(config).items():
        section = name.rpartition(".")[0]
        if field.code or not section or name not in values or config[section].is_type_safe:
            continue
        kinds, words = _TYPES[type(field.default)]
        if not isinstance(values[name], kinds):
            raise Refusal(f"config.{name} must be {words}, not {values[name]!r:.60}.")


def _refuse_misspelt(config: ConfigDict) -> None:
    """A locked config refuses a misspelt field, but not inside a section that is assigned whole."""
    present = {name for name, _ in fields(config)}
    missing = [name for name, field in fields_of(config).items() if name not in present and field.default != {}]
    _refuse_names_like(config, missing, likeness=0.75)


def _refuse_near_misses(config: ConfigDict) -> None:
    """A config that is left unlocked, for the fields of a user's own task, takes a misspelt one too."""
    _refuse_names_like(config, list(fields_of(config)), likeness=0.9)


def _refuse_names_like(config: ConfigDict, declared: list[str], likeness: float) -> None:
    for name in sorted(dict(fields(config)).keys() - fields_of(config).keys()):
        section, dot, leaf = name.rpartition(".")
        siblings = [one.rpartition(".")[2] for one in declared if one.rpartition(".")[0] == section]
        near = difflib.get_close_matches(leaf, siblings, n=1, cutoff=likeness)
        if near:
            raise Refusal(f"there is no field config.{name}. Did you mean config.{section}{dot}{near[0]}?")
