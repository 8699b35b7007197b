"""Keeps `report.html` in the workdir up to date."""

from collections.abc import Sequence
from typing import Any

from common import cluster
from common.io import storage
from common.reporting.gallery import Worst, drawing
from common.reporting.markup import Html
from common.reporting.page import run_page
from common.reporting.runs import read_run
from common.runs.workdir import REPORT
from common.task import Task


class Reporter:
    def __init__(self, task: Task, workdir: str, summary: Sequence[str], total_steps: int) -> None:
        self._task = task
        self._workdir = workdir
        self._summary = summary
        self._total_steps = total_steps
        self._exhibits: list[Html] = []  # The task's sections, from the latest evaluation.
        self._outcome: list[str] = []

    def watcher(self) -> Worst | None:
        """For one evaluation, if the task has a gallery."""
        return Worst(self._task.gallery) if self._task.gallery else None

    def keep(self, worst: Worst | None, step: int, dev_set: str) -> None:
        """Draws what the watcher found, for the next page. Every process must call it."""
        self._exhibits = worst.sections(f"Of {dev_set}, at step {step:,}.") if worst else []

    @cluster.leader_only
    def refresh(self, step: int, latest: dict[str, Any], best: dict[str, Any]) -> None:
        """`latest` are the step's metrics, and `best` has the best checkpoint's `step` and `metrics`."""
        assert self._task.scorer, "only an evaluation refreshes the report"
        headline = self._task.scorer.headline
        if "metrics" not in best:
            best = {"step": step, "metrics": latest}
        if step == self._total_steps:
            progress = f"The run has finished its {step:,} steps."
        else:
            progress = f"The run is at {step:,} of {self._total_steps:,}."
        self._outcome = [
            headline(best["metrics"]),
            f"That is the best checkpoint on the dev set, at step {best['step']:,}. {progress}",
        ]
        if best["step"] != step:
            self._outcome.append(f"At step {step:,}: {headline(latest)}")
        self.add([])

    @cluster.leader_only
    def add(self, lines: Sequence[str]) -> None:
        """Adds to the outcome. A job that has evaluated nothing leaves the last one's page, which has examples."""
        if self._outcome:
            with drawing(REPORT):
                page = run_page(read_run(self._workdir), [*self._outcome, *lines], self._summary, self._exhibits)
                storage.write_file(storage.open_path(self._workdir) / REPORT, page)
