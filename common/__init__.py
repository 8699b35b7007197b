"""The training engine. It knows nothing of audio or images.

The names below are its public interface. Each is imported when first used, so that `--help` needs no JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from common import compat
from common.io.console import leaving_logging_alone

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from common.config.pieces import use
    from common.data.in_memory import ArrayBatches
    from common.data.plans import Plan
    from common.io.errors import BadFile, Refusal, Stopped
    from common.layers.mode import Mode
    from common.reporting.comparison import compare
    from common.task import Gallery, Losses, Scorer, Task, Term
    from common.training.fit import MakeTask, Run

_HOMES = {
    "use": "common.config.pieces",
    "ArrayBatches": "common.data.in_memory",
    "Plan": "common.data.plans",
    "BadFile": "common.io.errors",
    "Refusal": "common.io.errors",
    "Stopped": "common.io.errors",
    "Mode": "common.layers.mode",
    "Gallery": "common.task",
    "Losses": "common.task",
    "Scorer": "common.task",
    "Task": "common.task",
    "Term": "common.task",
    "Run": "common.training.fit",
    "compare": "common.reporting.comparison",
}
__all__ = [
    "ArrayBatches",
    "BadFile",
    "Gallery",
    "Losses",
    "Mode",
    "Plan",
    "Refusal",
    "Run",
    "Scorer",
    "Stopped",
    "Task",
    "Term",
    "compare",
    "fit",
    "use",
]

compat.install()


def fit(config: "ConfigDict", make_task: "MakeTask", *, allow_config_change: bool = False) -> "Run":
    """Trains a task of one's own, `make_task(config, examples)`, or resumes the run in `config.workdir`."""
    with leaving_logging_alone():
        from common.compat.old_tasks import adapting
        from common.training import fit

    return fit.fit(config, adapting(make_task), allow_config_change=allow_config_change)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        with leaving_logging_alone():
            return getattr(importlib.import_module(_HOMES[name]), name)
    return compat.old_submodule(__name__, name)
