"""The steps since the last line of the log."""

import collections
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax

from common.step import Report
from common.task import Plan

# Reading a step's report waits for that step. Staying this many behind keeps the devices' queue
# full, and still stops the host from running far ahead of them.
_LAG = 2


class Window:
    def __init__(self, on_step: Callable[[int, bool, Plan], None]) -> None:
        """`on_step(step, applied, plan)` is called as each step's report arrives."""
        self._on_step = on_step
        self._running: collections.deque[tuple[int, Report, Plan]] = collections.deque()
        self.restart()

    def restart(self) -> None:
        self._reports: list[Report] = []
        self._started, self._waited = time.perf_counter(), 0.0

    def add(self, step: int, report: Report, plan: Plan, data_wait: float) -> None:
        self._waited += data_wait
        self._running.append((step, report, plan))
        self._collect(leave=_LAG)

    def close(self) -> dict[str, Any]:
        """Waits for every step, and returns their means; counts are sums."""
        self._collect(leave=0)
        reports = self._reports
        applied = [report for report in reports if report.applied]

        def mean(value: Callable[[Report], Any]) -> float:
            return statistics.fmean(float(value(report)) for report in applied) if applied else float("nan")

        last = reports[-1]
        terms = last.terms if len(last.terms) > 1 else {}
        return {
            "loss": mean(lambda report: report.loss),
            **{f"loss_{name}": mean(lambda report, name=name: report.terms[name]) for name in terms},  # type: ignore[misc]
            "learning_rate": float(last.learning_rate),
            "grad_norm": mean(lambda report: report.grad_norm),
            "step_seconds": (time.perf_counter() - self._started) / len(reports),
            "data_wait_seconds": self._waited / len(reports),
            "skipped_steps": len(reports) - len(applied),
            **{name: sum(int(report.counts[name]) for report in reports) for name in last.counts},
        }

    def _collect(self, leave: int) -> None:
        while len(self._running) > leave:
            step, report, plan = self._running.popleft()
            self._reports.append(jax.device_get(report))
            self._on_step(step, bool(self._reports[-1].applied), plan)
