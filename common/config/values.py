"""A config as flat fields, and as JSON."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from ml_collections import ConfigDict

from common.config.pieces import Piece

Config: TypeAlias = Mapping[str, Any] | ConfigDict


def fields(config: Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every (dotted name, value). A piece is followed by its arguments, and a list by the pieces in it."""
    for key, value in config.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping | ConfigDict):
            yield from fields(value, f"{name}.")
            continue
        yield name, value
        if isinstance(value, Piece):
            yield from ((f"{name}.{argument}", given) for argument, given in value.arguments.items())
        elif isinstance(value, list | tuple):
            pieces = {str(number): item for number, item in enumerate(value) if isinstance(item, Piece)}
            yield from fields(pieces, f"{name}.")


def pieces_in(config: Config) -> dict[str, Piece]:
    """By their dotted names."""
    return {name: value for name, value in fields(config) if isinstance(value, Piece)}


def to_json(value: Any) -> Any:
    """A config as plain values. `json.dumps` alone would drop the arguments of its pieces."""
    if isinstance(value, Piece):
        return value.to_json()
    if isinstance(value, Mapping | ConfigDict):
        return {name: to_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    return value


def with_pieces(value: Any) -> Any:
    """Stored JSON, with each record of a piece as a `Piece`. It imports nothing."""
    if Piece.is_record(value):
        return Piece.from_json(value)
    if isinstance(value, dict):
        return {name: with_pieces(item) for name, item in value.items()}
    if isinstance(value, list):
        return [with_pieces(item) for item in value]
    return value


def from_json(value: Any) -> Any:
    """Undoes what JSON did to a config: lists become tuples again, and records pieces."""
    if Piece.is_record(value):
        return Piece.from_json(value)
    if isinstance(value, dict):
        return ConfigDict({name: from_json(item) for name, item in value.items()})
    return tuple(map(from_json, value)) if isinstance(value, list) else value
