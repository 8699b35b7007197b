"""The training engine. It knows nothing of audio or images.

The names below are its public interface. Each is imported when first used, so that `--help` needs no JAX.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from common import compat
from common.io.console import leaving_logging_alone

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from common.config.pieces import use
    from common.data.examples import ExampleIndex
    from common.data.findings import Finding, Findings
    from common.data.in_memory import ArrayBatches, PaddedBatches
    from common.data.lists import read_lines
    from common.data.plans import Batches, Plan, Row
    from common.io.errors import BadFile, Refusal, Stopped, require_extra
    from common.layers.mode import Mode
    from common.reporting.comparison import compare
    from common.reporting.markup import Html, picture, tag
    from common.task import Gallery, Losses, Rows, Scorer, Sums, Task, Term
    from common.training.evaluation.trained import Build, Trained
    from common.training.fit import MakeTask, Run

_HOMES = {
    "use": "common.config.pieces",
    "ExampleIndex": "common.data.examples",
    "Finding": "common.data.findings",
    "Findings": "common.data.findings",
    "ArrayBatches": "common.data.in_memory",
    "PaddedBatches": "common.data.in_memory",
    "read_lines": "common.data.lists",
    "Batches": "common.data.plans",
    "Plan": "common.data.plans",
    "Row": "common.data.plans",
    "BadFile": "common.io.errors",
    "Refusal": "common.io.errors",
    "Stopped": "common.io.errors",
    "require_extra": "common.io.errors",
    "Mode": "common.layers.mode",
    "Gallery": "common.task",
    "Losses": "common.task",
    "Rows": "common.task",
    "Scorer": "common.task",
    "Sums": "common.task",
    "Task": "common.task",
    "Term": "common.task",
    "Run": "common.training.fit",
    "Trained": "common.training.evaluation.trained",
    "compare": "common.reporting.comparison",
    "Html": "common.reporting.markup",
    "picture": "common.reporting.markup",
    "tag": "common.reporting.markup",
}
__all__ = [
    "ArrayBatches",
    "BadFile",
    "Batches",
    "ExampleIndex",
    "Finding",
    "Findings",
    "Gallery",
    "Html",
    "Losses",
    "Mode",
    "PaddedBatches",
    "Plan",
    "Refusal",
    "Row",
    "Rows",
    "Run",
    "Scorer",
    "Stopped",
    "Sums",
    "Task",
    "Term",
    "Trained",
    "compare",
    "fit",
    "load",
    "picture",
    "read_lines",
    "require_extra",
    "tag",
    "use",
]

compat.install()


def fit(config: "ConfigDict", make_task: "MakeTask", *, allow_config_change: bool = False) -> "Run":
    """Trains a task of one's own, `make_task(config, examples)`, or resumes the run in `config.workdir`."""
    with leaving_logging_alone():
        from common.compat.old_tasks import adapting
        from common.training import fit

    return fit.fit(config, adapting(make_task), allow_config_change=allow_config_change)


def load(path: str | os.PathLike[str], task: str, build: "Build") -> "Trained":
    """Opens a model of a task of one's own, on JAX's first device. `path` is what `--model` takes.

    `task` is the run's `config.task`, and `build(config, assets, rngs)` makes the module that it trained.
    """
    from common.io import os_errors

    with leaving_logging_alone(), os_errors.as_refusals():
        from common.hardware.devices import as_found
        from common.training.evaluation.trained import Trained

        return Trained(os.fspath(path), task, build, as_found())


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        with leaving_logging_alone():
            return getattr(importlib.import_module(_HOMES[name]), name)
    return compat.old_submodule(__name__, name)
