"""Adds up the steps' reports between two lines of the training log."""

import collections
import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from common.data.plans import Plan
from common.task import Sums
from common.training.step import Report

# Reading a step's report waits for that step. Staying this many behind keeps the devices' queue
# full, and still stops the host from running far ahead of them.
_LAG = 2


class LogInterval:
    """The steps since the last line of the log.

    Its `sums` go into each checkpoint, so that a resumed run logs just what an unbroken one does.
    """

    def __init__(
        self,
        sums: Mapping[str, float],
        on_step: Callable[[int, bool, Plan], None],
        on_loss: Callable[[float], None] = lambda _: None,
    ) -> None:
        """`on_step(step, applied, plan)` is called as each step's report arrives, and `on_loss` if it was applied."""
        self._on_loss = on_loss
        self.sums: dict[str, float] = collections.defaultdict(int, sums)
        self._on_step = on_step
        self._started = time.perf_counter()
        self._running: collections.deque[tuple[int, Report, Plan]] = collections.deque()
        self._last: Report | None = None  # The latest report that has been read.

    def add(self, step: int, report: Report, plan: Plan, data_wait: float) -> None:
        """Takes a step that has been dispatched. `data_wait` is the seconds that it waited for its batch."""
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

    def take_line(self, shown: Callable[[Sums], Mapping[str, Any]] = dict) -> dict[str, Any]:
        """The log's next line, which starts a new interval. Call it while paused.

        It has means over the steps that were applied, and what is `shown` of the counts' totals.
        """
        last = self._last
        assert last is not None, "a line needs a step"
        sums = self.sums
        self.sums = collections.defaultdict(int)
        means = {}
        for name in _averaged(last):
            steps = sums["applied"] - sums[f"before {name}"]
            means[name] = sums[name] / steps if steps else math.nan
        counts: Sums = {}
        for name, count in last.counts.items():
            counts[name] = np.array([sums[key] for key in _entries(name, count)]) if count.ndim else sums[name]
        return {
            **means,
            "learning_rate": float(last.learning_rate),
            "step_seconds": sums["seconds"] / sums["steps"],
            "data_wait_seconds": sums["waited"] / sums["steps"],
            "batch_size": sums["examples"] / sums["steps"],
            "skipped_steps": sums["steps"] - sums["applied"],
            **shown(counts),
        }

    def _collect(self, leave: int) -> None:
        """Waits for all but the latest `leave` steps, and adds their reports to the sums."""
        while len(self._running) > leave:
            step, report, plan = self._running.popleft()
            report = jax.device_get(report)
            self._last = report
            averaged = _averaged(report)
            for name in averaged:  # A term may join the loss midway.
                if name not in self.sums:
                    self.sums[f"before {name}"] = self.sums["applied"]
            values: dict[str, float] = {"steps": 1}
            for name, count in report.counts.items():
                values |= _entries(name, count)
            if report.applied:
                values |= {"applied": 1, **averaged}
            for name, value in values.items():
                self.sums[name] += value
            if report.applied:
                self._on_loss(float(report.loss))
            self._on_step(step, bool(report.applied), plan)


def _entries(name: str, count: Any) -> dict[str, int]:
    """A count as plain numbers by name, which is how a checkpoint stores the sums."""
    if not count.ndim:
        return {name: int(count)}
    return {f"{name} {place}": int(number) for place, number in enumerate(count)}


def _averaged(report: Report) -> dict[str, float]:
    """The values that are logged as means. A loss with one term needs no `loss_<term>`."""
    terms = {}
    if len(report.terms) > 1:
        terms = {f"loss_{name}": float(value) for name, value in report.terms.items()}
    return {"loss": float(report.loss), **terms, "grad_norm": float(report.grad_norm)}
