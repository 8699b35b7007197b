"""Scores a set, counting each example exactly once."""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from common import cluster
from common.data import workers
from common.data.batches import Batch, Loaded, lagging, stream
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
    """The result of scoring one set."""

    metrics: dict[str, Any]
    samples: list[str]  # A few examples from across the set, with their predictions.
    broken: list[BadFile]


class Evaluator:
    """Runs a model over a set and scores it. It keeps its compiled steps from one evaluation to the next."""

    def __init__(
        self,
        network: Network,
        scorer: Scorer,
        hardware: Hardware,
        keep: Callable[[Any, Row], None] | None = None,
        shards: sharding.Shards | None = None,
    ) -> None:
        """`keep(item, output)` is called with each example's outputs. With `shards`, the weights are kept sharded."""

        def infer(weights: Weights, batch: Batch) -> Rows:
            rows, real, _ = jax.tree.map(lambda x: x[0], batch)
            return scorer.infer(network.bind(weights), rows, Mode(dtype=hardware.dtype, real=real))

        self._scorer = scorer
        self._devices = hardware.devices
        self._keep = keep
        self._shards = shards
        self._shapes = network.shapes
        if shards:
            self._infer = shards.parallel_rows(infer, network.shapes)
        else:
            self._infer = sharding.parallel_rows(infer, hardware.devices)

    def compile(self, weights: Weights, batch: Batch) -> Any:
        """The inference step, compiled for this batch's shape."""
        if self._shards:
            weights = jax.tree.map(
                lambda x, placed: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed),
                weights,
                self._shards.of(weights),
            )
        return self._infer.lower(weights, batch).compile()  # type: ignore[attr-defined]

    def __call__(
        self,
        weights: Weights,
        batches: Batches,
        after_batch: Callable[[], None] = lambda: None,
        worst: Worst | None = None,
        use_workers: bool = False,
    ) -> Evaluation:
        """Loads and scores `batches`. `worst` collects the worst examples for the report.

        With `use_workers`, as many processes read as suit the devices.
        """
        count = workers.suitable_count(sharding.local(self._devices), cluster.neighbours()) if use_workers else 0
        with stream(batches, range(len(batches)), self._devices, workers=count) as loader:
            return self.score(weights, loader, after_batch, worst)

    def score(
        self,
        weights: Weights,
        loader: Iterable[Loaded],
        after_batch: Callable[[], None] = lambda: None,
        worst: Worst | None = None,
    ) -> Evaluation:
        """Scores batches that the caller loads."""
        if self._shards:
            weights = sharding.place(weights, self._shards.of(self._shapes))
        else:
            weights = sharding.share(weights, self._devices)
        totals: Sums = collections.defaultdict(int)
        lines = []
        broken = []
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
        samples = _evenly_spaced([line for line in lines if line])
        return Evaluation(self._scorer.metrics(totals), samples, broken)

    def _outputs(self, weights: Weights, loader: Iterable[Loaded]) -> Iterator[tuple[Loaded, Rows]]:
        """Runs one batch ahead, so that the devices work while the host scores."""
        return lagging((loaded, self._infer(weights, loaded.placed)) for loaded in loader)

    def _scores(self, loaded: Loaded, outputs: Rows, worst: Worst | None) -> Iterator[tuple[Sums, str]]:
        """The sums and the printed line of each of this process's examples in the batch."""
        on_host = jax.device_get(outputs)
        for (device, _, position), number in np.ndenumerate(loaded.batch.row_numbers):
            if number >= len(loaded.plan.items):  # Padding.
                continue
            item = loaded.plan.items[number]
            row = {name: array[device, 0, position] for name, array in loaded.batch.rows.items()}
            output = {name: array[device, position] for name, array in on_host.items()}
            was_read = loaded.batch.real[device, 0, position]
            if was_read and self._keep:
                self._keep(item, output)
            sums, line = self._scorer.score(item, row, output if was_read else None)
            if was_read and worst:
                worst.see(item, row, output, sums)
            yield sums, line


def _evenly_spaced(lines: list[str]) -> list[str]:
    """The middle line of each of `_SAMPLES` equal parts."""
    if not lines:
        return []
    picks = {(2 * part + 1) * len(lines) // (2 * _SAMPLES) for part in range(_SAMPLES)}
    return [lines[pick] for pick in sorted(picks)]


def _pooled(totals: Sums, broken: list[BadFile]) -> tuple[Sums, list[BadFile]]:
    """The totals and the broken files of all processes, each of which has scored its own rows."""
    as_json = {name: np.asarray(value).tolist() for name, value in totals.items()}
    all_totals: Sums = collections.defaultdict(int)
    all_broken = []
    for sums, faults in cluster.gather((as_json, [fault.args for fault in broken])):
        for name, value in sums.items():
            all_totals[name] += np.array(value) if isinstance(value, list) else value
        all_broken += [BadFile(*fault) for fault in faults]
    return all_totals, all_broken
