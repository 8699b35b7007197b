"""Checks the fields of a workdir's or an export's files that the engine reads."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from common.config.classes import class_fields
from common.config.declarations import rules_of
from common.config.limits import holds
from common.config.values import fields
from common.io.errors import Refusal
from common.io.json_checks import (
    children,
    is_like,
    is_number,
    require,
    require_like,
    require_like_where_given,
    require_text_or_null,
)


def require_limits(config: Mapping[str, Any], prefixes: tuple[str, ...]) -> None:
    """The fields that start with any of `prefixes` must keep their declared limits."""
    rules = rules_of(config)
    for name, value in fields(config):
        if name in rules and name.startswith(prefixes):
            require(holds(rules[name], value), name, rules[name][1], value)


def check_config(config: dict[str, Any]) -> None:
    """Checks the fields of a config.json that the engine reads. Each task checks its own."""
    require_like(config, {"task": "", "model": {"name": ""}, "average": {"best": 0}})
    require(config["average"]["best"] > 0, "average.best", "above 0", config["average"]["best"])
    require_like_where_given(config, {"batch_devices": 0})
    require(config.get("batch_devices", 1) > 0, "batch_devices", "above 0", config.get("batch_devices"))
    require_like_where_given(config, {"lora": {"rank": 0, "alpha": 0.0}})
    require_limits(config, ("lora.",))
    require_text_or_null(config, "init_from_pretrained_model")
    _require_names(config)


def check_run(record: dict[str, Any]) -> None:
    """Checks the fields of a workdir's model.json that resuming reads."""
    require_like(record, {"examples": "", "total_steps": 0})
    require_like_where_given(record, {"memory": {"remat": False, "micro_batches": 0}, "kept": {}})
    start = record.get("kept", {}).get("unpaired_start", [0.0, 0])
    is_pair = isinstance(start, list) and len(start) == 2 and is_like(start[1], 0)
    require(is_pair, "kept.unpaired_start", "a share and a step", start)


def check_notes(notes: dict[str, Any]) -> None:
    """Checks the notes of a checkpoint.json or an average.json. A loss may be NaN, and so may its sums."""
    require_like_where_given(notes, {"window": {}, "metrics": {}, "owes_evaluation": False}, "notes")
    for name, total in notes.get("window", {}).items():
        require(is_number(total), f"notes.window.{name}", "a number", total)
    for name in "steps", "applied":
        steps = notes.get("window", {}).get(name, 0)
        require(steps >= 0, f"notes.window.{name}", "0 or more", steps)
    if "score" in notes:
        require(is_number(notes["score"]), "notes.score", "a number", notes["score"])
        require_like(notes, {"metrics": {}}, "notes")


@contextlib.contextmanager
def building(name: str, model: Mapping[str, Any]) -> Iterator[None]:
    """Wraps the building of a stored model, and blames its config.json for a failure.

    The fields of a user's own class can only be checked by that class, so any error from one becomes a refusal.
    """
    try:
        yield
    except Refusal as refusal:
        raise Refusal(f"the config.json of {name} can't be used: {refusal}") from refusal
    except Exception as error:
        classes = class_fields({"model": model}).values()
        if not classes:
            raise
        cause = f"{type(error).__name__}: {error}"
        raise Refusal(
            f"{', '.join(classes)} can't be made from the config.json of {name}: {cause}.\n"
            "  Use the code that it was trained with, or restore that file from a copy."
        ) from error


def _require_names(value: Any) -> None:
    """Refuses a key that is empty or has a dot, which a ConfigDict would take for the end of a section's name."""
    if isinstance(value, dict):
        for key in value:
            require(key and "." not in key, "a field's name", "a word without dots", key)
    for item in children(value):
        _require_names(item)
