"""Lets a workdir or a recipe open that was written before some of today's fields existed."""

import copy
from typing import Any

from common.config.declarations import fields_of
from common.config.values import to_json, with_pieces


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """The contents of a config.json, with each field that it lacks at the value that it had before."""
    config = copy.deepcopy(with_pieces(stored))
    for name, field in fields_of(config).items():
        if field.before is not None:
            _add(config, name.split("."), to_json(field.before))
    return config


def _add(section: Any, path: list[str], value: Any) -> None:
    if not isinstance(section, dict):  # It is damaged, which validation will say.
        return
    if len(path) == 1:
        section.setdefault(path[0], value)
    else:
        _add(section.setdefault(path[0], {}), path[1:], value)
