"""The batches of a run, for training and for evaluation: read ahead by one set of workers, and read again in an outage.

Every process must take the same batches in the same order, since they agree on each before it is used.
"""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
from ml_collections import ConfigDict

from common import cluster
from common.data.batches import Loaded, assemble, stream
from common.data.outages import BrokenFiles, Outage
from common.data.plans import Batches, Row
from common.data.workers import Job, Load, Reader, reading
from common.io.errors import BadFile

_SAMPLE = 200  # Examples that are read to tell an outage from a few broken files.
_TRAINING = None  # In place of a dev set's name.


@dataclasses.dataclass(frozen=True)
class _AnySet:
    """Loads a (set's name, example), so that the same workers serve every set."""

    loads: Mapping[str | None, Load]

    def __call__(self, named: tuple[str | None, Any], rng: np.random.Generator) -> Row:
        name, item = named
        return self.loads[name](item, rng)


class Loader:
    def __init__(
        self,
        batches: Batches,
        dev_sets: Mapping[str, Batches],
        config: ConfigDict,
        devices: Sequence[jax.Device],
        broken: BrokenFiles,
        *,
        micro_batches: int,
        workers: int,
        heed_stop: Callable[[], None] = lambda: None,
    ) -> None:
        """`heed_stop()` is called during a wait, and may raise to end it."""
        self._batches = batches
        self.dev_sets = dev_sets
        self._config = config
        self._devices = devices
        self._broken = broken
        self._micro_batches = micro_batches
        self._workers = workers
        self._heed_stop = heed_stop
        self._cleanup = contextlib.ExitStack()
        self._latest: collections.deque[bool] = collections.deque(maxlen=_SAMPLE)  # Whether each example was broken.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @contextlib.contextmanager
    def training(self, indices: range) -> Iterator[Iterator[Loaded]]:
        """None is empty, and only a file that stays broken while the rest can be read is missing from one."""
        with self._stream(_TRAINING, self._batches, indices, self._micro_batches, self._config.seed) as ahead:
            yield map(self._usable, indices, ahead)

    @contextlib.contextmanager
    def evaluation(self, name: str) -> Iterator[Iterator[Loaded]]:
        """Every example of a dev set, or else DataLost."""
        dev = self.dev_sets[name]
        indices = range(len(dev))
        with self._stream(name, dev, indices) as ahead:
            yield map(functools.partial(self._whole, name), indices, ahead)

    def _usable(self, index: int, loaded: Loaded) -> Loaded:
        faults = _pooled(loaded.broken)
        self._latest.extend(row < len(faults) for row in range(len(loaded.plan.items)))
        if not faults:
            return loaded
        many = sum(self._latest) > self._config.data.max_unusable * _SAMPLE
        if many or self._broken.has_news(faults) or len(faults) == len(loaded.plan.items):
            loaded = self._outlast(index)
            self._latest.clear()
        return loaded

    def _outlast(self, index: int) -> Loaded:
        """Reads a batch again until it is whole, or until a few files are all that stays broken."""
        outage = Outage(self._config.data.outage_seconds)
        sample = self._sample_from(index)
        jobs = self._jobs(sample)
        lost_before = None
        while True:
            loaded = self._assemble(index)
            faults = _pooled(loaded.broken)
            if not faults:
                return loaded
            if len(faults) == len(loaded.plan.items):
                loaded = self._stand_in(loaded, sample[1:])
            own = [row for row in self._read(_TRAINING, jobs) if isinstance(row, BadFile)]
            lost = max(_of_each_process(own), key=len)  # One host may have lost its mount alone.
            empty = len(_pooled(loaded.broken)) == len(loaded.plan.items)
            few = len(lost) <= self._config.data.max_unusable * len(jobs) and not empty
            # Files that are being deleted or copied back are few for a moment, so the number must hold still.
            if few and len(lost) == lost_before:
                break
            lost_before = len(lost)
            if not few:
                outage.announce(faults[0])
            if self._wait(outage):
                continue
            if not few:
                raise outage.lost_training_data(lost or faults, len(jobs))
            break
        self._broken.accept_broken(faults)
        return loaded

    def _stand_in(self, empty: Loaded, indices: Sequence[int]) -> Loaded:
        """The first of these batches with something in it. A step on nothing would still move the weights."""
        for index in indices:
            loaded = self._assemble(index)
            if len(_pooled(loaded.broken)) < len(loaded.plan.items):
                return loaded
        return empty

    def _whole(self, name: str, index: int, loaded: Loaded) -> Loaded:
        outage = Outage(self._config.data.outage_seconds)
        read = functools.partial(self._read, name)
        faults = _pooled(loaded.broken)
        while faults:
            loaded = assemble(self.dev_sets[name], index, self._devices, read=read)
            faults = _pooled(loaded.broken)
            if faults:
                outage.announce(faults[0])
                if not self._wait(outage):
                    raise outage.lost_dev_data(faults)
        return loaded

    def _wait(self, outage: Outage) -> bool:
        self._heed_stop()
        return all(cluster.gather(outage.wait()))

    def _sample_from(self, index: int) -> list[int]:
        """This batch and the next of its epoch, going round, until they hold enough examples."""
        length = len(self._batches)
        epoch_start = index - index % length
        indices: list[int] = []
        examples = 0
        while len(indices) < length and (examples < _SAMPLE or len(indices) < 2):
            indices.append(epoch_start + (index + len(indices)) % length)
            examples += len(self._batches.plan(indices[-1]).items)
        return indices

    def _jobs(self, indices: Sequence[int]) -> list[Job]:
        return [
            (item, [self._config.seed, index, row])
            for index in indices
            for row, item in enumerate(self._batches.plan(index).items)
        ]

    def _assemble(self, index: int) -> Loaded:
        read = functools.partial(self._read, _TRAINING)
        return assemble(self._batches, index, self._devices, self._micro_batches, self._config.seed, read)

    def _stream(
        self, name: str | None, batches: Batches, indices: range, micro_batches: int = 1, seed: int = 0
    ) -> contextlib.AbstractContextManager[Iterator[Loaded]]:
        if indices:
            self._reader([])  # The workers start here, and not in whichever thread reads first.
        return stream(
            batches,
            indices,
            self._devices,
            micro_batches,
            seed,
            threads=self._config.loader.threads,
            prefetch=self._config.loader.prefetch,
            workers=self._workers,
            read=functools.partial(self._read, name),
        )

    def _read(self, name: str | None, jobs: Sequence[Job]) -> list[Any]:
        return self._reader([((name, item), seed) for item, seed in jobs])

    @functools.cached_property
    def _reader(self) -> Reader:
        loads: dict[str | None, Load] = {name: dev.load for name, dev in self.dev_sets.items()}
        loads[_TRAINING] = self._batches.load
        return self._cleanup.enter_context(reading(_AnySet(loads), self._workers))


def _of_each_process(faults: Sequence[BadFile]) -> list[list[BadFile]]:
    every = cluster.gather([fault.args for fault in faults])
    return [[BadFile(*fault) for fault in own] for own in every]


def _pooled(faults: Sequence[BadFile]) -> list[BadFile]:
    return [fault for own in _of_each_process(faults) for fault in own]
