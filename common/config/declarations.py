"""How a field is declared. The declarations themselves are in `configs/fields/`, one file for each task.

Defaults, limits, `--help`, the manual's reference, upgrades, exports and the rule for resuming all come from them.
"""

import dataclasses
import enum
import functools
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from ml_collections import ConfigDict

from common.config.limits import Rule
from common.config.values import Config

PACKAGED = Path(__file__).parents[2] / "configs"
ENGINE = "engine"  # The file of the fields that every task has.


class Change(enum.Enum):
    """What a new value means for a run that resumes. The last three need --allow_config_change."""

    FREE = "free"
    SCORING = "free; checkpoints are scored again"
    STEPS = "changes the steps to come"
    DATA = "changes the data"
    MODEL = "changes the model"

    @property
    def is_free(self) -> bool:
        return self in (Change.FREE, Change.SCORING)


class Code(enum.Enum):
    """When the piece that a field may hold is needed."""

    TRAINING = enum.auto()  # A function. It is never imported from a stored config.
    INFERENCE = enum.auto()  # A class. Opening the model imports it.


@dataclasses.dataclass(frozen=True)
class Field:
    default: Any  # It also gives the type.
    help: str
    limits: Rule | None = None
    _: dataclasses.KW_ONLY
    before: Any = None  # Does what runs older than the field did. None if the first release had it.
    change: Change | None = None  # By default, its section's.
    private: bool = False  # It names the user's files or accounts, so an export has it empty.
    code: Code | None = None


@dataclasses.dataclass(frozen=True)
class Section:
    help: str
    change: Change = Change.MODEL  # Also of the fields that a user's recipe adds to it.


Declarations = Mapping[str, Field | Section]  # By dotted name.


class OpenSection(ConfigDict):
    """One whose names the user chooses, so that locking the config leaves it open."""

    def lock(self) -> Self:
        return self


def tasks() -> list[str]:
    return sorted(path.stem for path in (PACKAGED / "fields").glob("*.py") if path.stem not in ("__init__", ENGINE))


def own_declarations(task: str) -> Declarations:
    return _read(task).get("FIELDS", {})


def model_families(task: str) -> Mapping[str, Declarations]:
    """By `model.name`, the fields that only that model has."""
    return _read(task).get("MODELS", {})


def declared(task: str, family: str = "") -> dict[str, Field | Section]:
    """The engine's, the task's and the model's. A task of one's own has only the engine's."""
    return {**own_declarations(ENGINE), **own_declarations(task), **model_families(task).get(family, {})}


def declarations_of(config: Config) -> dict[str, Field | Section]:
    model = config.get("model")
    family = model.get("name") if isinstance(model, Mapping | ConfigDict) else ""
    return declared(str(config.get("task")), str(family))


def fields_of(config: Config) -> dict[str, Field]:
    return {name: one for name, one in declarations_of(config).items() if isinstance(one, Field)}


def rules_of(config: Config) -> dict[str, Rule]:
    return {name: field.limits for name, field in fields_of(config).items() if field.limits}


def change_of(name: str, declarations: Declarations) -> Change:
    """That of the field, or else of the nearest section around it."""
    while name:
        declaration = declarations.get(name)
        if declaration and declaration.change:
            return declaration.change
        name = name.rpartition(".")[0]
    return Change.MODEL


def defaults(declarations: Declarations) -> ConfigDict:
    config = ConfigDict()
    # A type-safe section would refuse a name in place of a piece, or a plain dict in place of an `OpenSection`.
    # `recipes.settle` checks the types of these sections' fields instead.
    for_pieces = [name for name, one in declarations.items() if isinstance(one, Field) and one.code]
    lenient = {name.split(".")[-2] for name in for_pieces}
    for name, declaration in declarations.items():
        if isinstance(declaration, Field):
            *sections, leaf = name.split(".")
            section = config
            for part in sections:
                if part not in section:
                    section[part] = ConfigDict(type_safe=part not in lenient)
                section = section[part]
            section[leaf] = OpenSection() if declaration.default == {} else declaration.default
    return config


@functools.cache
def _read(task: str) -> dict[str, Any]:
    """By path, since a user's own `configs` package may hide Keel's."""
    if task not in (ENGINE, *tasks()):
        return {}
    return runpy.run_path(str(PACKAGED / "fields" / f"{task}.py"))
