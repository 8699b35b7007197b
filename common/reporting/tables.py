"""The tables of a comparison, which its page and its text share. Each is a header, followed by its rows."""

import statistics
from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len

from common.reporting.groups import Group, as_text, differing_names
from common.reporting.runs import TRAIN_LOSS, Run, shown, title_of

Table = list[list[str]]


def metrics_of(runs: Sequence[Run]) -> list[str]:
    return list(dict.fromkeys(name for run in runs for name in run.metrics))


def outcomes(runs: Sequence[Run]) -> Table:
    """A row for each run, with the scores of its best checkpoint."""
    metrics = metrics_of(runs)
    table = [["run", "steps", "dev set", "best step", *map(title_of, metrics), "s/step"]]
    for run in runs:
        best = run.best()
        seconds = [value for _, value in run.curve("step_seconds")]
        table.append(
            [
                run.name,
                f"{run.step:,} of {run.total_steps:,}",
                best.get("set", ""),
                f"{best['step']:,}" if best else "",
                *(shown(name, best.get(name)) for name in metrics),
                f"{statistics.median(seconds):.3g}" if seconds else "",
            ]
        )
    return table


def differing(runs: Sequence[Run]) -> dict[str, list[Any]]:
    """Each run's value of the fields that they don't all share. None where a run has no such field."""
    names = differing_names([run.config for run in runs])
    return {name: [run.config.get(name) for run in runs] for name in names if name != "workdir"}


def differences(runs: Sequence[Run]) -> Table:
    """A row for each field that differs, or for each run where that is narrower. Empty if none differs."""
    rows = [[name, *map(as_text, values)] for name, values in differing(runs).items()]
    if not rows:
        return []
    names = [run.name for run in runs]
    if len(runs) > max(len(rows), 2):
        return [list(row) for row in zip(["run", *names], *rows, strict=True)]
    return [["field", *names], *rows]


def means(groups: Sequence[Group]) -> Table:
    """A row for each group. Empty if each has only one run, since `outcomes` then says it all."""
    if all(len(group.runs) + len(group.unfinished) == 1 for group in groups):
        return []
    metrics = list(dict.fromkeys(name for group in groups for name in _shown_metrics(group)))
    table = [[*groups[0].settings, "n", "seeds", *map(title_of, metrics)]]
    for group in groups:
        table.append(
            [
                *map(as_text, group.settings.values()),
                str(len(group.runs)),
                ", ".join(map(str, group.seeds)),
                *(_mean_and_spread(group, name) for name in metrics),
            ]
        )
    return table


def notes_on_means(groups: Sequence[Group]) -> list[str]:
    notes = ["Each score is the mean ± the sample standard deviation of n finished runs."]
    if any(run.average_metrics for group in groups for run in group.runs):
        notes.append("Where a run's model is the mean of its best checkpoints, the score is that model's.")
    for group in groups:
        for run in group.unfinished:
            notes.append(f"Left out, since it has not finished: {run.name}, at step {run.step:,}.")
        if len(set(group.seeds)) < len(group.seeds):
            notes.append(f"A seed is repeated in {group.label}, so its spread is not that of {len(group.runs)} seeds.")
    return notes


def aligned(table: Table) -> str:
    """For a terminal, where a character may take two columns."""
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    lines = []
    for row in table:
        cells = [cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def _shown_metrics(group: Group) -> list[str]:
    """A task with no other metric is compared by its losses."""
    return metrics_of(group.runs) or [name for name in ("loss", TRAIN_LOSS) if name in group.metrics]


def _mean_and_spread(group: Group, metric: str) -> str:
    summary = group.metrics.get(metric)
    if summary is None:
        return ""
    text = shown(metric, summary.mean)
    if summary.std is not None:
        text += f" ± {shown(metric, summary.std)}"
    if summary.n < len(group.runs):
        text += f" (n = {summary.n})"
    return text
