"""Loads a recipe, changes its fields from text, and compares two configs.

ml_collections' own config flag can't name a misspelt field's neighbour, fall back to a packaged
recipe or read a bare `a,b` list, so fields are set here.
"""

import ast
import importlib
import inspect
import json
import math
import runpy
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from common.config.classes import CLASS_FIELDS, class_name, identity
from common.config.upgrades import upgraded
from common.io.errors import Refusal, suggest

PACKAGED = Path(__file__).parents[2] / "configs"

Rule = tuple[Callable[[Any], bool], str]
POSITIVE: Rule = (lambda value: value > 0, "above 0")
NOT_NEGATIVE: Rule = (lambda value: value >= 0, "0 or more")
SHARE: Rule = (lambda value: 0 <= value <= 1, "from 0 to 1")
BELOW_ONE: Rule = (lambda value: 0 <= value < 1, "at least 0 and below 1")

MOST_LAYERS, MOST_WIDTH = 1000, 1_000_000  # Far above any published model's. A typo would fill the memory.

_BOOLEANS = dict.fromkeys(["true", "t", "yes", "y", "on", "1"], True)
_BOOLEANS |= dict.fromkeys(["false", "f", "no", "n", "off", "0"], False)
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", tuple: "a list, such as 1,2"}


def up_to(most: float) -> Rule:
    return lambda value: 0 < value <= most, f"above 0 and at most {most:,}"


def zero_to(most: float) -> Rule:
    return lambda value: 0 <= value <= most, f"0 or more and at most {most:,}"


def load_recipe(spec: str) -> ConfigDict:
    """The config of `FILE[:variant]`. A `configs/NAME.py` that isn't on disk is the packaged one."""
    file, marker, variant = spec.rpartition(".py:")
    path, variant = (Path(f"{file}.py"), variant) if marker else (Path(spec), "")
    if not path.is_file() and path.parent == Path("configs"):
        path = PACKAGED / path.name
    if not path.is_file():
        known = [f"configs/{p.name}" for p in PACKAGED.glob("*.py") if p.stem not in ("__init__", "base")]
        raise Refusal(f"there is no recipe {spec}. {suggest(spec, known)}")
    try:
        # The user's own configs/ may be a package, which would hide the recipes that theirs derive from.
        if str(PACKAGED) not in (folders := importlib.import_module("configs").__path__):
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
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        where = f"{path}:{lines[-1]}" if lines else path
        raise Refusal(f"{where}: {type(error).__name__}: {_one_line(error)}") from error
    if not isinstance(config, ConfigDict) or "task" not in config:
        raise Refusal(f"{path}: get_config() must return a ConfigDict derived from a recipe in configs/.")
    with config.ignore_type():
        for field in set(CLASS_FIELDS) & set(config.get("model", ())):
            config.model[field] = class_name(config.model[field], path)
    _add_missing(config, upgraded(config.to_dict()))
    config.workdir = config.workdir or str(Path("runs", "-".join(filter(None, [path.stem, variant]))))
    return config.lock()


def fields(config: Mapping[str, Any] | ConfigDict, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every (dotted name, value)."""
    for name, value in config.items():
        if isinstance(value, Mapping | ConfigDict):
            yield from fields(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def set_field(config: ConfigDict, name: str, value: Any) -> None:
    """Sets a dotted field. Text is read as the type that the field already has."""
    known = dict(fields(config))
    if name not in known:
        raise Refusal(f"there is no field config.{name}. {_nearest_field(name, list(known))}")
    if isinstance(value, str):
        value = parse_as(value, known[name], f"config.{name}")
    *sections, leaf = name.split(".")
    for section in sections:
        config = config[section]
    config[leaf] = tuple(value) if isinstance(value, list) else value


def parse_as(text: str, like: Any, name: str) -> Any:
    """`text` as a value of the type of `like`, for the field or flag `name`."""
    try:
        return _parse(text, like)
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise Refusal(f"{name} takes {_describe(like)}, not {text!r}.") from error


def require(config: ConfigDict, rules: Mapping[str, Rule]) -> None:
    """Refuses the first field that breaks its rule."""
    values = dict(fields(config))
    for name, (holds, wanted) in rules.items():
        try:
            fine = name not in values or holds(values[name])
        except (TypeError, ValueError):
            fine = False
        if not fine:
            raise Refusal(f"config.{name} must be {wanted}, not {values[name]!r}.")


def differences(old: Mapping[str, Any] | ConfigDict, new: ConfigDict) -> dict[str, str]:
    """For each field that both have and that differs, a line that shows how."""

    def texts(config: Mapping[str, Any] | ConfigDict) -> dict[str, str]:
        values = dict(fields(config))
        for field in CLASS_FIELDS:
            if isinstance(values.get(f"model.{field}"), str):
                values[f"model.{field}"] = identity(values[f"model.{field}"])
        return {name: json.dumps(x, default=str) for name, x in values.items()}

    before, after = texts(old), texts(new)
    changed = [name for name in after if name in before and before[name] != after[name]]
    return {name: f"  config.{name}: {before[name]} -> {after[name]}" for name in changed}


def from_json(value: Any) -> Any:
    """Undoes what JSON did to a config: lists become tuples again."""
    if isinstance(value, dict):
        return ConfigDict({name: from_json(item) for name, item in value.items()})
    return tuple(map(from_json, value)) if isinstance(value, list) else value


def _add_missing(config: ConfigDict, whole: dict[str, Any]) -> None:
    """For a recipe that was copied from one of Keel's before that had all its fields."""
    with config.unlocked():
        for name, value in whole.items():
            if name not in config:
                config[name] = from_json(value)
            elif isinstance(config[name], ConfigDict):
                _add_missing(config[name], value)


def _one_line(error: Exception) -> str:
    """ml_collections' message for a misspelt field runs over several, with the newlines escaped."""
    return " ".join(str(error).replace("\\n", " ").split())


def _nearest_field(name: str, known: list[str]) -> str:
    if inside := [field for field in known if field.startswith(f"{name}.")]:
        return f"It is a section, with {', '.join(inside)}."
    # The right name in the wrong section is a likelier slip than a name that is spelt alike.
    leaf = name.rpartition(".")[2]
    candidates = [field for field in known if field.rpartition(".")[2] == leaf] or known
    if len(candidates) == 1:
        return f"Did you mean config.{candidates[0]}?"
    return suggest(name, candidates).replace("mean ", "mean config.")


def _describe(example: Any) -> str:
    if isinstance(example, tuple) and example:
        return f"a list, such as {str(example).replace(' ', '')!r}"
    return _KINDS.get(type(example), "text")


def _parse(text: str, like: Any) -> Any:
    if isinstance(like, str):
        return text
    if isinstance(like, bool):
        return _BOOLEANS[text.lower()]
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        value = tuple(part.strip() for part in text.split(",") if text) if isinstance(like, tuple) else text
    if isinstance(like, tuple) and not isinstance(value, tuple | list):
        value = (value,)
    return _conform(value, like)


def _conform(value: Any, like: Any) -> Any:
    """`value` in the shape of `like`: an int may stand for a float, and a whole float for an int."""
    if isinstance(like, tuple):
        if not isinstance(value, tuple | list):
            raise TypeError(value)
        return tuple(_conform(item, like[0]) if like else item for item in value)
    if isinstance(like, int | float):
        if not math.isfinite(value) or (isinstance(like, int) and value != int(value)):
            raise ValueError(value)
        return type(like)(value)
    return value
