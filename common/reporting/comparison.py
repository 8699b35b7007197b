"""Compares runs: the mean and spread over seeds, each run's outcome, the fields that differ, and the curves."""

import dataclasses
import os
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from common.io import os_errors, storage
from common.io.console import count
from common.io.errors import Refusal
from common.io.files import claim_output, writing_in
from common.reporting import tables
from common.reporting.charts import Points, chart
from common.reporting.groups import Group, group_runs
from common.reporting.markup import Html, render_page
from common.reporting.runs import RATES, Run, read_run, title_of
from common.runs.workdir import REPORT


class HasWorkdir(Protocol):
    """Such as what `fit` returns."""

    @property
    def workdir(self) -> str: ...


@dataclasses.dataclass(frozen=True)
class Comparison:
    """As text, it is the tables that `python -m common.report` prints."""

    groups: list[Group]  # Of the runs that differ only by seed.
    runs: list[Run] = dataclasses.field(repr=False)
    output: Path  # The page.

    def to_json(self) -> dict[str, Any]:
        runs = [
            {"workdir": run.name, "step": run.step, "best": run.best(), "finished": run.finished} for run in self.runs
        ]
        return {
            "output": str(self.output),
            "runs": runs,
            "differences": tables.differing(self.runs),
            "groups": [group.to_json() for group in self.groups],
        }

    def __str__(self) -> str:
        paragraphs = [tables.aligned(tables.outcomes(self.runs))]
        differences = tables.differences(self.runs)
        if differences:
            paragraphs.append(tables.aligned(differences))
        means = tables.means(self.groups)
        if means:
            paragraphs.append("\n".join([tables.aligned(means), *tables.notes_on_means(self.groups)]))
        paragraphs.append(f"The curves are in {self.output}")
        return "\n\n".join(paragraphs)


def compare(
    runs: Iterable[str | os.PathLike[str] | HasWorkdir], output: str | os.PathLike[str] = "comparison.html"
) -> Comparison:
    """Writes the page `output` about `runs`, which are workdirs or what `fit` returned. A fault raises `Refusal`."""
    if isinstance(runs, str | os.PathLike):
        raise Refusal(f"compare takes a list of runs, and was given only {runs}. Put it in brackets.")
    page = Path(output).expanduser()
    if page.suffix not in (".html", ".htm"):
        raise Refusal(f"--output={output} is to be a web page. Give it a name that ends in .html.")
    with os_errors.as_refusals():
        records = [read_run(workdir) for workdir in _workdirs(runs)]
        if not records:
            raise Refusal("there are no runs to compare. Name at least one workdir.")
        claim_output(page, [f"{run.name}/{REPORT}" for run in records], "--output")
        with writing_in(page.parent, "--output"):
            page.write_bytes(comparison_page(records))
    return Comparison(group_runs(records), records, page)


def comparison_page(runs: Sequence[Run]) -> bytes:
    groups = group_runs(runs)
    return render_page(
        "comparison.html",
        title=f"Comparison of {count(len(runs), 'run')}",
        groups=tables.means(groups),
        group_notes=tables.notes_on_means(groups),
        outcomes=tables.outcomes(runs),
        differences=tables.differences(runs),
        charts=_charts(_runs_by_curve(groups), tables.metrics_of(runs)),
    )


def _workdirs(runs: Iterable[str | os.PathLike[str] | HasWorkdir]) -> list[str]:
    """Each folder once, however it is spelt, so that no run counts twice in a mean."""
    by_folder: dict[str, str] = {}
    for run in runs:
        workdir = os.fspath(run) if isinstance(run, str | os.PathLike) else run.workdir
        by_folder.setdefault(str(storage.open_path(workdir).resolve()).rstrip("/"), workdir)
    return list(by_folder.values())


def _runs_by_curve(groups: Sequence[Group]) -> dict[str, list[Run]]:
    """By its name in the legend, the runs that each curve is the mean of."""
    curves = {}
    for group in groups:
        if len(group.runs) > 1:
            curves[group.label] = group.runs
        else:
            curves |= {run.name: [run] for run in group.runs}
        curves |= {run.name: [run] for run in group.unfinished}
    return curves


def _charts(runs_by_curve: Mapping[str, Sequence[Run]], metrics: Sequence[str]) -> list[Html]:
    def curves(field: str, split: str = "train") -> dict[str, Points]:
        return {name: _mean_curve(runs, field, split) for name, runs in runs_by_curve.items()}

    return [
        *(chart(title_of(name), curves(name, "eval"), percent=name in RATES) for name in metrics),
        chart("Loss", curves("loss"), logarithmic=True),
        chart("Dev loss", curves("loss", "eval"), logarithmic=True),
        chart("Learning rate", curves("learning_rate")),
        chart("Seconds a step", curves("step_seconds"), logarithmic=True),
    ]


def _mean_curve(runs: Sequence[Run], field: str, split: str) -> Points:
    """At the steps that all of `runs` logged. Evaluations are those on the first dev set."""
    curves = []
    for run in runs:
        dev_set = run.sets[0] if split == "eval" and run.sets else ""
        curves.append(dict(run.curve(field, split, dev_set)))
    steps = [step for step in curves[0] if all(step in curve for curve in curves)]
    return [(step, statistics.fmean(curve[step] for curve in curves)) for step in steps]
