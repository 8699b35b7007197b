"""Changes a config's fields by their dotted names, reading text as the type that a field has.

ml_collections' own config flag can't name a misspelt field's neighbour or read a bare `a,b` list.
"""

import ast
import contextlib
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ml_collections import ConfigDict, FieldReference

from common.config.limits import Rule, holds
from common.config.pieces import Piece
from common.config.values import fields
from common.io.errors import Refusal, suggest

_BOOLEANS = dict.fromkeys(["true", "t", "yes", "y", "on", "1"], True)
_BOOLEANS |= dict.fromkeys(["false", "f", "no", "n", "off", "0"], False)
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", tuple: "a list, such as 1,2"}


class Given(NamedTuple):
    """A field that the user has set over the recipe's value, by a flag or from Python."""

    flag: str  # As it was typed.
    value: Any


class _Undecided(FieldReference):
    """A field that notices any assignment, even of the value that it has."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.is_decided = False

    def set(self, value: Any, type_safe: bool = True) -> None:
        super().set(value, type_safe)
        self.is_decided = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)  # A copy would otherwise lose `is_decided`.


def leave_undecided(config: ConfigDict, names: Iterable[str]) -> None:
    """Leaves these fields for the task to choose, unless they are assigned first. They keep their values till then."""
    for name in names:
        place, _, leaf = name.rpartition(".")
        section = config[place] if place else config
        value = section[leaf]
        with section.unlocked():
            del section[leaf]
            section[leaf] = _Undecided(value)


def undecided(config: ConfigDict, prefix: str = "") -> list[str]:
    """The dotted names of the fields that are still so."""
    names = []
    for name, value in config.items(preserve_field_references=True):
        if isinstance(value, ConfigDict):
            names += undecided(value, f"{prefix}{name}.")
        elif isinstance(value, _Undecided) and not value.is_decided:
            names.append(f"{prefix}{name}")
    return names


def set_field(config: ConfigDict, name: str, value: Any) -> None:
    """Sets a dotted field, or an argument of a piece. Text is read as the type that it already has."""
    known = dict(fields(config))
    for place, piece in list(known.items()):
        if isinstance(piece, Piece):
            known = {f"{place}.{argument}": default for argument, default in piece.defaults.items()} | known
    if name not in known:
        raise Refusal(f"there is no field config.{name}. {nearest_field(name, list(known))}")
    place, _, leaf = name.rpartition(".")
    parent = known[place] if place in known else config[place] if place else config
    if isinstance(value, str) and not isinstance(value, Piece):
        like = _widened(known[name], value) if isinstance(parent, Piece) else known[name]
        value = parse_as(value, like, f"config.{name}")
    if isinstance(value, list):
        value = tuple(value)
    if isinstance(parent, Piece):
        parent.arguments[leaf] = value
    elif isinstance(parent, tuple):
        set_field(config, place, [value if str(number) == leaf else item for number, item in enumerate(parent)])
    else:
        with parent.ignore_type() if isinstance(known[name], Piece) else contextlib.nullcontext():
            parent[leaf] = value


def parse_as(text: str, like: Any, name: str) -> Any:
    """`text` as a value of the type of `like`, for the field or flag `name`."""
    try:
        return _parse(text, like)
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise Refusal(f"{name} takes {_describe(like)}, not {text!r}.") from error


def require(config: ConfigDict, rules: Mapping[str, Rule]) -> None:
    """Refuses the first field that breaks its rule."""
    values = dict(fields(config))
    for name, rule in rules.items():
        if name in values and not holds(rule, values[name]):
            raise Refusal(f"config.{name} must be {rule[1]}, not {values[name]!r}.")


def nearest_field(name: str, known: list[str]) -> str:
    if inside := [field for field in known if field.startswith(f"{name}.")]:
        return f"It is a section, with {', '.join(inside)}."
    # The right name in the wrong section is a likelier slip than a name that is spelt alike.
    leaf = name.rpartition(".")[2]
    candidates = [field for field in known if field.rpartition(".")[2] == leaf] or known
    if len(candidates) == 1:
        return f"Did you mean config.{candidates[0]}?"
    return suggest(name, candidates).replace("mean ", "mean config.")


def _widened(argument: Any, text: str) -> Any:
    """A piece's argument has no declared type, and `gain=2` may well take 2.5."""
    if type(argument) is int and not text.lstrip("-").isdecimal():
        return float(argument)
    return tuple(argument) if isinstance(argument, list) else argument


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
