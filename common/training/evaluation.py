"""Scores a set, counting each example exactly once."""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from common import cluster
from common.data.batches import Batch, Loaded, stream
from common.data.plans import Batches, Row
from common.hardware import sharding
from common.hardware.devices import Hardware
from common.io.errors import BadFile
from common.layers.mode import Mode
from common.layers.network import Network, Weights
from common.reporting.gallery import Worst
from common.task import Rows, Scorer, Sums

_SAMPLES = 3


class Evaluation(NamedTuple):
    metrics: dict[str, Any]
    samples: list[str]  # A few examples from across the set, with their predictions.
    broken: list[BadFile]


class Evaluator:
    """Keeps its compiled shapes from one evaluation to the next."""

    def __init__(
        self, network: Network, scorer: Scorer, hardware: Hardware, keep: Callable[[Any, Row], None] | None = None
    ) -> None:
        """`keep(item, output)` is shown each example's outputs."""

        def infer(weights: Weights, batch: Batch) -> Rows:
            rows, real, _ = jax.tree.map(lambda x: x[0], batch)
            return scorer.infer(network.bind(weights), rows, Mode(dtype=hardware.dtype, real=real))

        self._scorer, self._devices, self._keep = scorer, hardware.devices, keep
        self._infer = sharding.parallel_rows(infer, hardware.devices)

    def compile(self, weights: Weights, batch: Batch) -> Any:
        return self._infer.lower(weights, batch).compile()  # type: ignore[attr-defined]

    def __call__(
        self,
        weights: Weights,
        batches: Batches,
        after_batch: Callable[[], None] = lambda: None,
        worst: Worst | None = None,
    ) -> Evaluation:
        with stream(batches, range(len(batches)), self._devices) as loader:
            return self.score(weights, loader, after_batch, worst)

    def score(
        self,
        weights: Weights,
        loader: Iterable[Loaded],
        after_batch: Callable[[], None] = lambda: None,
        worst: Worst | None = None,
    ) -> Evaluation:
        """The same, for batches that the caller loads."""
        weights = sharding.replicate(weights, self._devices)
        totals: Sums = collections.defaultdict(int)
        lines, broken = [], []
        for loaded, outputs in self._outputs(weights, loader):
            broken += loaded.broken
            for sums, line in self._scores(loaded, outputs, worst):
                lines.append(line)
                for name, value in sums.items():
                    totals[name] += value
            after_batch()
        totals, broken = _pooled(totals, broken)
        if worst:
            worst.totals = totals
        lines = [line for line in lines if line]
        picks = sorted({(2 * n + 1) * len(lines) // (2 * _SAMPLES) for n in range(_SAMPLES)}) if lines else []
        return Evaluation(self._scorer.metrics(totals), [lines[pick] for pick in picks], broken)

    def _outputs(self, weights: Weights, loader: Iterable[Loaded]) -> Iterator[tuple[Loaded, Rows]]:
        """Runs one batch ahead, so that the devices work while the host scores."""
        running: collections.deque[tuple[Loaded, Rows]] = collections.deque()
        for loaded in loader:
            running.append((loaded, self._infer(weights, loaded.placed)))
            if len(running) > 1:
                yield running.popleft()
        yield from running

    def _scores(self, loaded: Loaded, outputs: Rows, worst: Worst | None) -> Iterator[tuple[Sums, str]]:
        on_host = jax.device_get(outputs)
        for (device, _, position), number in np.ndenumerate(loaded.batch.row_numbers):
            if number < len(loaded.plan.items):
                row = {name: array[device, 0, position] for name, array in loaded.batch.rows.items()}
                output = {name: array[device, position] for name, array in on_host.items()}
                read = loaded.batch.real[device, 0, position]
                if read and self._keep:
                    self._keep(loaded.plan.items[number], output)
                sums, line = self._scorer.score(loaded.plan.items[number], row, output if read else None)
                if read and worst:
                    worst.see(loaded.plan.items[number], row, output, sums)
                yield sums, line


def _pooled(totals: Sums, broken: list[BadFile]) -> tuple[Sums, list[BadFile]]:
    """Over the processes, each of which has scored its own rows."""
    plain = {name: np.asarray(value).tolist() for name, value in totals.items()}
    totals, every = collections.defaultdict(int), cluster.gather((plain, [fault.args for fault in broken]))
    for sums, _ in every:
        for name, value in sums.items():
            totals[name] += np.array(value) if isinstance(value, list) else value
    return totals, [BadFile(*fault) for _, faults in every for fault in faults]
