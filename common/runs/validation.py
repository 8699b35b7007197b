"""Checks the JSON of a workdir or an export as it is read, so that the code after it can rely on its fields."""

import contextlib
import inspect
import json
import math
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from common.config.classes import users_classes
from common.config.values import Rule, fields
from common.io.errors import Refusal

MAX_DEPTH = 32  # Keel's own files nest 5 deep.

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


class Invalid(ValueError):
    """What is wrong with a file's contents. Whoever opened the file adds its name."""


@contextlib.contextmanager
def checking(file: object) -> Iterator[None]:
    try:
        yield
    except Invalid as fault:
        raise Refusal(f"{file} is damaged: {fault}. Mend it, or restore it from a copy.") from fault


def parse(contents: bytes) -> dict[str, Any]:
    too_deep = f"it is nested over {MAX_DEPTH} deep"
    try:
        data = json.loads(contents)
    except RecursionError as error:
        raise Invalid(too_deep) from error
    except ValueError as error:
        raise Invalid(f"it is not JSON ({error})") from error
    if not isinstance(data, dict):
        raise Invalid("it holds no JSON object")
    level: list[Any] = [data]
    for _ in range(MAX_DEPTH):
        level = [item for parent in level for item in _items(parent) if isinstance(item, dict | list)]
    if level:
        raise Invalid(too_deep)
    return data


def require_like(value: Any, like: Any, name: str = "") -> None:
    """Raises Invalid unless `value` has the type of the example `like`.

    A dictionary must have at least the example's keys, and a list's items must be like the example's first.
    """
    if isinstance(like, Mapping):
        require(isinstance(value, Mapping), name, "a JSON object", value)
        for key, example in like.items():
            inner = f"{name}.{key}" if name else key
            if key not in value:
                raise Invalid(f"it has no {inner}")
            require_like(value[key], example, inner)
    elif isinstance(like, list | tuple):
        require(isinstance(value, list | tuple), name, "a list", value)
        for number, item in enumerate(value if like else ()):
            require_like(item, like[0], f"{name}[{number}]")
    else:
        require(_is_like(value, like), name, _KINDS[type(like)], value)


def require_like_where_given(value: Mapping[str, Any], like: Mapping[str, Any], name: str = "") -> None:
    """`require_like` for keys that may be missing."""
    require_like(value, {key: example for key, example in like.items() if key in value}, name)


def require_arguments(section: Any, callee: Callable[..., Any], name: str, supplied: Sequence[str] = ()) -> None:
    """For a section whose fields become keyword arguments: they must fit `callee`'s signature and its annotations.

    The caller gives those that are `supplied`.
    """
    require_like(section, {}, name)
    parameters = inspect.signature(callee).parameters.values()
    named = {one.name: one for one in parameters if one.kind != one.VAR_KEYWORD}
    takes_others = len(named) < len(parameters)
    for key in section:
        if key in supplied or not (key in named or takes_others):
            raise Invalid(f"it has {name}.{key}, which this Keel doesn't know")
    for key, parameter in named.items():
        if key not in supplied and (key in section or parameter.default is parameter.empty):
            require_like(section, {key: _example(parameter.annotation)}, name)


def require_rules(config: Mapping[str, Any], rules: Mapping[str, Rule], prefixes: tuple[str, ...]) -> None:
    """The fields that start with any of `prefixes` must keep the limits that training set them."""
    for name, value in fields(config):
        if name in rules and name.startswith(prefixes):
            holds, wanted = rules[name]
            try:
                fine = holds(value)
            except (TypeError, ValueError):
                fine = False
            require(fine, name, wanted, value)


def require(holds: object, name: str, wanted: str, value: Any) -> None:
    if not holds:
        shown = json.dumps(value, default=str)
        raise Invalid(f"{name} must be {wanted}, not {shown[:60]}{'...' if shown[60:] else ''}")


def check_config(config: dict[str, Any]) -> None:
    """The fields of a config.json that the engine reads. Each task checks its own."""
    require_like(config, {"task": "", "model": {"name": ""}, "average": {"best": 0}})
    require(config["average"]["best"] > 0, "average.best", "above 0", config["average"]["best"])
    require_like_where_given(config, {"batch_devices": 0})
    require(config.get("batch_devices", 1) > 0, "batch_devices", "above 0", config.get("batch_devices"))
    require_text_or_null(config, "init_from_pretrained_model")
    _require_names(config)


def require_text_or_null(section: Mapping[str, Any], key: str, prefix: str = "") -> None:
    """A recipe may have written None for no path."""
    if key not in section or section[key] is not None:
        require_like(section, {key: ""}, prefix)


def check_run(record: dict[str, Any]) -> None:
    """The fields of a workdir's model.json that resuming reads."""
    require_like(record, {"examples": "", "total_steps": 0})
    require_like_where_given(record, {"memory": {"remat": False, "micro_batches": 0}, "kept": {}})
    start = record.get("kept", {}).get("unpaired_start", [0.0, 0])
    is_pair = isinstance(start, list) and len(start) == 2 and _is_like(start[1], 0)
    require(is_pair, "kept.unpaired_start", "a share and a step", start)


def check_notes(notes: dict[str, Any]) -> None:
    """Of a checkpoint.json, or an average.json. A loss may be NaN, and so may what is summed from it."""
    require_like_where_given(notes, {"window": {}, "metrics": {}, "owes_evaluation": False}, "notes")
    for name, total in notes.get("window", {}).items():
        require(_is_number(total), f"notes.window.{name}", "a number", total)
    for name in "steps", "applied":
        steps = notes.get("window", {}).get(name, 0)
        require(steps >= 0, f"notes.window.{name}", "0 or more", steps)
    if "score" in notes:
        require(_is_number(notes["score"]), "notes.score", "a number", notes["score"])
        require_like(notes, {"metrics": {}}, "notes")


@contextlib.contextmanager
def building(name: str, model: Mapping[str, Any]) -> Iterator[None]:
    """Around making a stored model. The fields of a user's own class can only be checked by that class."""
    try:
        yield
    except Refusal as refusal:
        raise Refusal(f"the config.json of {name} can't be used: {refusal}") from refusal
    except Exception as error:
        classes = users_classes(model).values()
        if not classes:
            raise
        cause = f"{type(error).__name__}: {error}"
        raise Refusal(
            f"{', '.join(classes)} can't be made from the config.json of {name}: {cause}.\n"
            "  Use the code that it was trained with, or restore that file from a copy."
        ) from error


def _example(annotation: Any) -> Any:
    container = typing.get_origin(annotation)
    if container is None:
        return annotation()
    return {} if issubclass(container, Mapping) else [_example(typing.get_args(annotation)[0])]


def _require_names(value: Any) -> None:
    """A ConfigDict takes a dot for a section's end."""
    for key in value if isinstance(value, dict) else ():
        require(key and "." not in key, "a field's name", "a word without dots", key)
    for item in _items(value):
        _require_names(item)


def _items(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else ()


def _is_like(value: Any, like: Any) -> bool:
    if isinstance(like, bool):
        return value in (True, False)  # A recipe may have written 0 or 1.
    if isinstance(like, int):
        return type(value) is int and abs(value) < 2**31
    if isinstance(like, float):
        return _is_number(value) and not math.isnan(value)
    return isinstance(value, str) and _is_unicode(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or (type(value) is int and abs(value) < 2**63)


def _is_unicode(text: str) -> bool:
    """JSON can spell half of a surrogate pair. Those that stand for a path's undecodable bytes are fine."""
    try:
        text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return False
    return True
