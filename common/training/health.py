"""Watches a run for divergence and collapse, which no check before step 1 can find."""

import collections
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from common.data.plans import Plan
from common.hardware import sharding
from common.io.console import log
from common.io.errors import Refusal
from common.layers.network import Arrays

# Far beyond a run that merely learns badly. Adam moves a weight by about the learning rate a step.
_LARGEST_WEIGHT = 1e6
_LOSS_GROWTH = 1e4  # Over the first step's loss.
_DIVERGED_STEPS = 2  # At the end of a run. One alone may be the fault of its batch.
_ADVICE = "Lower --learning_rate, or try --config.precision=float32."


class Health:
    """Follows each step and evaluation, and raises a refusal once the run has diverged."""

    def __init__(self, max_skipped_steps: int) -> None:
        self._max_skipped = max_skipped_steps
        self._collapsed: collections.Counter[str] = collections.Counter()  # Times in a row, by who says so.
        self._skipped = 0  # Steps in a row that were not finite.
        self._diverged = 0  # Steps in a row that were not finite, or whose loss had exploded.
        self._first_loss: float | None = None

    def to_json(self) -> dict[str, Any]:
        """The state to store in a checkpoint, so that a resumed run is judged as an unbroken one is."""
        streaks: dict[str, Any] = {"skipped": self._skipped, "diverged": self._diverged}
        return streaks if self._first_loss is None else streaks | {"first_loss": self._first_loss}

    def restore(self, stored: Mapping[str, Any]) -> None:
        self._first_loss = stored.get("first_loss")
        self._skipped = stored.get("skipped", 0)
        self._diverged = stored.get("diverged", 0)

    def observe_step(self, step: int, applied: bool, plan: Plan) -> None:
        """Warns of a step that was skipped, and ends the run after `max_skipped_steps` in a row."""
        self._skipped = 0 if applied else self._skipped + 1
        if not applied:
            self._diverged += 1
            files = ", ".join(item.file for item in plan.items)
            log.warning(f"step {step:,} was not applied: its loss or gradient is not finite. Examples: {files}")
        if self._skipped >= self._max_skipped:
            raise Refusal(
                f"{self._skipped} steps in a row were not finite, up to step {step:,}. Saved checkpoints are intact.\n"
                f"  The run has most likely diverged. {_ADVICE}"
            )

    def observe_loss(self, loss: float) -> None:
        """Takes the loss of a step that was applied."""
        if self._first_loss is None:
            self._first_loss = loss
        exploded = loss > _LOSS_GROWTH * max(abs(self._first_loss), 1)
        self._diverged = self._diverged + 1 if exploded else 0

    @property
    def diverging(self) -> bool:
        """Whether the latest step was not finite or its loss had exploded, so that the weights may be beyond use."""
        return self._diverged > 0

    def check_weights(self, step: int, params: Arrays) -> None:
        """Ends the run if a weight is huge or NaN. Of sharded weights, each process checks its own part."""
        for name, array in params.items():
            largest = float(np.abs(sharding.local_values(array)).max(initial=0))
            if not largest <= _LARGEST_WEIGHT:  # NaN fails too.
                raise _diverged(step, f"{name} has reached {largest:.2g}")

    def check_last_steps(self, step: int) -> None:
        """Refuses a run whose last steps diverged, which may be fewer than `max_skipped_steps`."""
        if self._skipped >= min(step, _DIVERGED_STEPS):
            raise _diverged(step, f"no step was finite from step {step - self._skipped + 1:,} on")
        if self._diverged >= _DIVERGED_STEPS:
            raise _diverged(step, f"its loss is over {_LOSS_GROWTH:,.0f} times the first step's")

    def check_last_scores(self, step: int, metrics: Mapping[str, Any], goal: str) -> None:
        """Refuses a run whose final dev loss or `goal` metric is not finite."""
        for name in goal, "loss":
            if isinstance(metrics.get(name), float) and not math.isfinite(metrics[name]):
                raise _diverged(step, f"its dev {name} is {metrics[name]}")

    def observe_evaluation(self, collapse: str, last: bool) -> None:
        """`collapse` is the scorer's warning if the model gives one answer for every input, and otherwise ""."""
        self._warn_if_lasting("evaluation", collapse, last)

    def observe_line(self, warning: str, last: bool) -> None:
        """The same for the task's warning about a line of the training log."""
        self._warn_if_lasting("line", warning, last)

    def _warn_if_lasting(self, source: str, warning: str, last: bool) -> None:
        """One is normal early on. It warns after two in a row, or at the `last`."""
        self._collapsed[source] = self._collapsed[source] + 1 if warning else 0
        if warning and (last or self._collapsed[source] == 2):
            log.warning(warning)


def _diverged(step: int, sign: str) -> Refusal:
    return Refusal(f"the run diverged by step {step:,}: {sign}. Any earlier checkpoints are intact.\n  {_ADVICE}")
