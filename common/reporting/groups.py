"""Groups the runs that differ only by seed, and gives the mean and the spread of their results."""

import dataclasses
import itertools
import json
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from common.config.changes import RECORDS, SOURCE
from common.config.declarations import Change, change_of, declared
from common.reporting.runs import Run

Settings = dict[str, Any]  # By dotted name.

STEPS = "steps"  # The run's length, unless that is set in epochs.
TASK = "(task)"  # A user's own class of Task, with a hash of its source.
EXAMPLES = "data.(examples)"  # The digest of its examples, since a corpus may change under one name.

_NO_SETTINGS = "seed", "batch_devices", *RECORDS
_FREE_BUT_CHANGES_RESULTS = ("average.best",)
_ABSENT = object()


class Summary(NamedTuple):
    """Of one metric, over the finished runs of a group that have a finite value of it."""

    mean: float
    std: float | None  # The sample standard deviation, which divides by n - 1. None for a single run.
    n: int


@dataclasses.dataclass(frozen=True)
class Group:
    """Runs of one experiment."""

    settings: Settings  # Those that tell it from the other groups. None for one that it lacks.
    runs: list[Run] = dataclasses.field(repr=False)  # The finished ones.
    unfinished: list[Run] = dataclasses.field(repr=False)  # They are no part of `metrics`.
    metrics: dict[str, Summary]

    @property
    def label(self) -> str:
        given = [f"{name}={as_text(value)}" for name, value in self.settings.items() if value is not None]
        if given:
            return ", ".join(given)
        return f"without {next(iter(self.settings))}" if self.settings else "all runs"

    @property
    def seeds(self) -> list[int]:
        """Of the finished runs."""
        return [run.config.get("seed", 0) for run in self.runs]

    def to_json(self) -> dict[str, Any]:
        return {
            "label": self.label,
            "settings": self.settings,
            "workdirs": [run.name for run in self.runs],
            "seeds": self.seeds,
            "unfinished": [run.name for run in self.unfinished],
            "metrics": {name: summary._asdict() for name, summary in self.metrics.items()},
        }


def group_runs(runs: Iterable[Run]) -> list[Group]:
    """In the order of their first runs."""
    experiments: list[Settings] = []
    members: list[list[Run]] = []
    for run in runs:
        experiment = _experiment(run)
        if experiment not in experiments:
            experiments.append(experiment)
            members.append([])
        members[experiments.index(experiment)].append(run)

    names = [name for name in differing_names(experiments) if not _is_implied(name, experiments)]
    groups = []
    for experiment, own in zip(experiments, members, strict=True):
        finished = [run for run in own if run.finished]
        unfinished = [run for run in own if not run.finished]
        groups.append(Group({name: experiment.get(name) for name in names}, finished, unfinished, _summaries(finished)))
    return groups


def differing_names(configs: Sequence[Mapping[str, Any]]) -> list[str]:
    """Of the fields whose values aren't all equal, or that some of `configs` lack."""
    names = []
    for name in dict.fromkeys(itertools.chain(*configs)):
        values = [config.get(name, _ABSENT) for config in configs]
        if values.count(values[0]) < len(values):
            names.append(name)
    return names


def as_text(value: Any) -> str:
    """A setting's value, for a table."""
    return "-" if value is None else json.dumps(value, ensure_ascii=False)


def _experiment(run: Run) -> Settings:
    """All that decides a run's results, apart from its seed."""
    declarations = declared(str(run.config.get("task")), str(run.config.get("model.name")))
    experiment = {}
    for name, value in run.config.items():
        is_free = change_of(name, declarations) is Change.FREE and name not in _FREE_BUT_CHANGES_RESULTS
        if not is_free and name.split(".")[0] not in _NO_SETTINGS:
            experiment[name] = value
    if run.config.get("total_step") or run.total_steps == run.config.get("min_step"):
        experiment[STEPS] = run.total_steps
    else:  # An epoch's steps may depend on the seed.
        experiment["num_epoch"] = run.config.get("num_epoch")
    if run.model.get("task_class"):
        experiment[TASK] = run.model["task_class"]
    return experiment | {EXAMPLES: str(run.model.get("examples"))[:12]}


def _is_implied(name: str, experiments: Sequence[Settings]) -> bool:
    """Whether it would add nothing to a label: another piece has another hash, and other data another digest."""
    all_names = set(itertools.chain(*experiments))
    if name == EXAMPLES:
        causes = [other for other in all_names if other.startswith("data.") and other != EXAMPLES]
    elif name.endswith(f".{SOURCE}"):
        causes = [name.removesuffix(f".{SOURCE}")]
    elif f"{name}.0" in all_names:  # A list of pieces, each of which also has its own name.
        causes = [other for other in all_names if other.rpartition(".")[0] == name]
    else:
        return False
    for one, other in itertools.combinations(experiments, 2):
        if one.get(name) != other.get(name) and all(one.get(cause) == other.get(cause) for cause in causes):
            return False
    return True


def _summaries(runs: Sequence[Run]) -> dict[str, Summary]:
    by_metric: dict[str, list[float]] = {}
    for run in runs:
        for name, value in run.results().items():
            by_metric.setdefault(name, []).append(float(value))
    summaries = {}
    for name, values in by_metric.items():
        std = statistics.stdev(values) if len(values) > 1 else None
        summaries[name] = Summary(statistics.fmean(values), std, len(values))
    return summaries
