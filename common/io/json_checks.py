"""Checks stored JSON as it is read, so that the code after it can rely on its fields."""

import contextlib
import inspect
import json
import math
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from common.io.errors import Refusal

MAX_DEPTH = 32  # Keel's own files and COCO's nest 5 deep, and Lhotse's cuts about 10.
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


class Invalid(ValueError):
    """What is wrong with a file's contents. Whoever opened the file adds its name."""


@contextlib.contextmanager
def checking(file: object) -> Iterator[None]:
    """Turns `Invalid` into a refusal that names `file`."""
    try:
        yield
    except Invalid as fault:
        raise Refusal(f"{file} is damaged: {fault}. Mend it, or restore it from a copy.") from fault


def parse(contents: bytes) -> dict[str, Any]:
    """The JSON object in `contents`. Anything else, or one that is nested too deep, raises Invalid."""
    data = parse_value(contents)
    if not isinstance(data, dict):
        raise Invalid("it holds no JSON object")
    return data


def parse_value(contents: str | bytes, decode: Callable[[Any], Any] = json.loads) -> Any:
    """Any JSON value, in linear time. What is not JSON, or is nested over `MAX_DEPTH` deep, raises Invalid."""
    too_deep = f"it is nested over {MAX_DEPTH} deep"
    try:
        data = decode(contents)
    except RecursionError as error:
        raise Invalid(too_deep) from error
    except ValueError as error:
        raise Invalid(f"it is not JSON ({error})") from error
    level: list[Any] = [data]
    for _ in range(MAX_DEPTH):
        level = [item for parent in level for item in children(parent) if isinstance(item, dict | list)]
        if not level:
            return data
    raise Invalid(too_deep)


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
        if like:
            for number, item in enumerate(value):
                require_like(item, like[0], f"{name}[{number}]")
    else:
        require(is_like(value, like), name, _KINDS[type(like)], value)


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


def require(holds: object, name: str, wanted: str, value: Any) -> None:
    """Raises Invalid, saying that `name` must be `wanted`, unless the condition `holds`."""
    if not holds:
        shown = json.dumps(value, default=str)
        if len(shown) > 60:
            shown = f"{shown[:60]}..."
        raise Invalid(f"{name} must be {wanted}, not {shown}")


def require_text_or_null(section: Mapping[str, Any], key: str, prefix: str = "") -> None:
    """Raises Invalid unless `section[key]` is text or null. A recipe may have written None for no path."""
    if key not in section or section[key] is not None:
        require_like(section, {key: ""}, prefix)


def _example(annotation: Any) -> Any:
    """A value of the annotated type, for `require_like`."""
    container = typing.get_origin(annotation)
    if container is None:
        return annotation()
    return {} if issubclass(container, Mapping) else [_example(typing.get_args(annotation)[0])]


def children(value: Any) -> Iterable[Any]:
    """The values of a JSON object, or the items of a list. A scalar has none."""
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else ()


def is_like(value: Any, like: Any) -> bool:
    """Whether `value` is a usable scalar of the same type as `like`."""
    if isinstance(like, bool):
        return value in (True, False)  # A recipe may have written 0 or 1.
    if isinstance(like, int):
        return type(value) is int and abs(value) < 2**31
    if isinstance(like, float):
        return is_number(value) and not math.isnan(value)
    return isinstance(value, str) and _is_unicode(value)


def is_number(value: Any) -> bool:
    return isinstance(value, float) or (type(value) is int and abs(value) < 2**63)


def _is_unicode(text: str) -> bool:
    """JSON can spell half of a surrogate pair. Those that stand for a path's undecodable bytes are fine."""
    try:
        text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return False
    return True
