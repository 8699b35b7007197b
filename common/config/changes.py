"""Compares two configs, and says what the differences mean for a run that resumes."""

import json
from collections.abc import Collection
from typing import Any

from ml_collections import ConfigDict

from common.config.classes import class_fields, identity
from common.config.declarations import Change, Declarations, change_of, declarations_of
from common.config.pieces import Piece
from common.config.values import Config, fields, pieces_in

RECORDS = "versions", "git"  # Sections of a config.json that say how the run was made, and are no settings.
SOURCE = "(source)"  # After a piece's name, for the hash of its source.


def settings(config: Config) -> dict[str, Any]:
    """The values to compare, by dotted name. A piece gives its name, its arguments and the hash of its source."""
    values = {name: _comparable(value) for name, value in fields(config) if name.split(".")[0] not in RECORDS}
    values |= {name: identity(value) for name, value in class_fields(config).items()}
    return values | {f"{name}.{SOURCE}": piece.sha256[:12] for name, piece in pieces_in(config).items()}


def differences(old: Config, new: Config) -> dict[str, str]:
    """For each field that differs, a line that shows how. One that only one config has counts if it is a piece's."""
    before = {name: json.dumps(value, default=str) for name, value in settings(old).items()}
    after = {name: json.dumps(value, default=str) for name, value in settings(new).items()}
    of_pieces = tuple(f"{name}." for name in pieces_in(old) | pieces_in(new))
    lines = {}
    for name in after | before:
        in_both = name in before and name in after
        if before.get(name) != after.get(name) and (in_both or f"{name}.".startswith(of_pieces)):
            lines[name] = f"  config.{name}: {before.get(name, 'none')} -> {after.get(name, 'none')}"
    return lines


def training_changes(old: Config, new: ConfigDict) -> dict[str, str]:
    """The differences that make another experiment. The length and the examples are checked apart."""
    return _of_kinds(old, new, [Change.STEPS, Change.DATA, Change.MODEL])


def model_changes(old: Config, new: ConfigDict) -> list[str]:
    """The differences that may change what a checkpoint's weights mean, such as those of the features."""
    return list(_of_kinds(old, new, [Change.MODEL]).values())


def changes_scoring(old: Config, new: ConfigDict) -> bool:
    """Whether the same model may get another dev score."""
    return bool(_of_kinds(old, new, [Change.SCORING, Change.DATA]))


def as_trained(trained: dict[str, Any], latest: dict[str, Any]) -> dict[str, Any]:
    """The config that a checkpoint was `trained` with, but with the `latest` values of the free fields."""
    return _merged(trained, latest, declarations_of(latest), "")


def _merged(trained: dict[str, Any], latest: dict[str, Any], declarations: Declarations, prefix: str) -> dict[str, Any]:
    merged = dict(trained)
    for name, value in latest.items():
        if isinstance(value, dict) and isinstance(trained.get(name), dict):
            merged[name] = _merged(trained[name], value, declarations, f"{prefix}{name}.")
        elif change_of(f"{prefix}{name}", declarations).is_free:
            merged[name] = value
    return merged


def _of_kinds(old: Config, new: ConfigDict, kinds: Collection[Change]) -> dict[str, str]:
    declarations = declarations_of(new)
    return {name: line for name, line in differences(old, new).items() if change_of(name, declarations) in kinds}


def _comparable(value: Any) -> Any:
    if isinstance(value, Piece):
        return identity(value)
    if isinstance(value, list | tuple):
        return [_comparable(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
