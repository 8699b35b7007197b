"""The steps since the last line of the log."""

import collections
import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from common.data.plans import Plan
from common.training.step import Report

# Reading a step's report waits for that step. Staying this many behind keeps the devices' queue
# full, and still stops the host from running far ahead of them.
_LAG = 2


class Window:
    """Its `sums` go into each checkpoint, so that a resumed run logs just what an unbroken one does."""

    def __init__(
        self,
        sums: Mapping[str, float],
        on_step: Callable[[int, bool, Plan], None],
        on_loss: Callable[[float], None] = lambda _: None,
    ) -> None:
        """`on_step(step, applied, plan)` is called as each step's report arrives, and `on_loss` if it was applied."""
        self._on_loss = on_loss
        self.sums: dict[str, float] = collections.defaultdict(int, sums)
        self._on_step, self._started = on_step, time.perf_counter()
        self._running: collections.deque[tuple[int, Report, Plan]] = collections.deque()

    def add(self, step: int, report: Report, plan: Plan, data_wait: float) -> None:
        self.sums["waited"] += data_wait
        self.sums["examples"] += len(plan.items)
        self._running.append((step, report, plan))
        self._collect(leave=_LAG)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Waits for every step, and stops the clock for the work between two steps."""
        self._collect(leave=0)
        self.sums["seconds"] += time.perf_counter() - self._started
        try:
            yield
        finally:
            self._started = time.perf_counter()

    def take_line(self) -> dict[str, Any]:
        """Means over the steps that were applied, and totals of the counts. Call it while paused."""
        sums, last, self.sums = self.sums, self._last, collections.defaultdict(int)
        applied = {name: sums["applied"] - sums[f"before {name}"] for name in _averaged(last)}
        return {
            **{name: sums[name] / steps if steps else math.nan for name, steps in applied.items()},
            "learning_rate": float(last.learning_rate),
            "step_seconds": sums["seconds"] / sums["steps"],
            "data_wait_seconds": sums["waited"] / sums["steps"],
            "batch_size": sums["examples"] / sums["steps"],
            "skipped_steps": sums["steps"] - sums["applied"],
            **{name: sums[name] for name in last.counts},
        }

    def _collect(self, leave: int) -> None:
        while len(self._running) > leave:
            step, report, plan = self._running.popleft()
            self._last = report = jax.device_get(report)
            for name in _averaged(report):  # A term may join the loss midway.
                if name not in self.sums:
                    self.sums[f"before {name}"] = self.sums["applied"]
            values = {"steps": 1, **{name: int(number) for name, number in report.counts.items()}}
            for name, value in (values | ({"applied": 1, **_averaged(report)} if report.applied else {})).items():
                self.sums[name] += value
            if report.applied:
                self._on_loss(float(report.loss))
            self._on_step(step, bool(report.applied), plan)


def _averaged(report: Report) -> dict[str, float]:
    terms = {f"loss_{name}": float(value) for name, value in report.terms.items() if len(report.terms) > 1}
    return {"loss": float(report.loss), **terms, "grad_norm": float(report.grad_norm)}
