"""Loads a run's training and dev batches ahead of their use, and retries while the data can't be read.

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

_SAMPLE_SIZE = 200  # Examples that are read to tell an outage from a few broken files.
_TRAINING = None  # In place of a dev set's name.


@dataclasses.dataclass(frozen=True)
class _AnySet:
    """Loads a (set's name, example), so that the same workers serve every set."""

    loads: Mapping[str | None, Load]

    def __call__(self, named: tuple[str | None, Any], rng: np.random.Generator) -> Row:
        name, item = named
        return self.loads[name](item, rng)


class Loader:
    """A context manager that owns the loader's workers, which serve the training set and every dev set."""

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
        self._recently_broken: collections.deque[bool] = collections.deque(maxlen=_SAMPLE_SIZE)  # One for each example.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @contextlib.contextmanager
    def training(self, indices: range) -> Iterator[Iterator[Loaded]]:
        """The training batches with these indices. None is empty.

        An example is missing only if its file stays broken while the rest can be read.
        """
        with self._stream(_TRAINING, self._batches, indices, self._micro_batches, self._config.seed) as ahead:
            yield map(self._usable, indices, ahead)

    @contextlib.contextmanager
    def evaluation(self, name: str) -> Iterator[Iterator[Loaded]]:
        """The batches of a dev set. It raises DataLost if any example stays unreadable."""
        dev = self.dev_sets[name]
        indices = range(len(dev))
        with self._stream(name, dev, indices) as ahead:
            yield map(functools.partial(self._complete, name), indices, ahead)

    def _usable(self, index: int, loaded: Loaded) -> Loaded:
        """`loaded`, or the same batch read again if its broken files may be the start of an outage."""
        faults = _pooled(loaded.broken)
        self._recently_broken.extend(row < len(faults) for row in range(len(loaded.plan.items)))
        if not faults:
            return loaded
        many = sum(self._recently_broken) > self._config.data.max_unusable * _SAMPLE_SIZE
        if many or self._broken.has_unreported(faults) or len(faults) == len(loaded.plan.items):
            loaded = self._retry(index)
            self._recently_broken.clear()
        return loaded

    def _retry(self, index: int) -> Loaded:
        """Reads a batch again until it is complete, or until only a few files of the set stay broken."""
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
                loaded = self._substitute(loaded, sample[1:])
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

    def _substitute(self, empty: Loaded, indices: Sequence[int]) -> Loaded:
        """The first of these batches with a readable example. A step on none would still move the weights."""
        for index in indices:
            loaded = self._assemble(index)
            if len(_pooled(loaded.broken)) < len(loaded.plan.items):
                return loaded
        return empty

    def _complete(self, name: str, index: int, loaded: Loaded) -> Loaded:
        """The dev batch `loaded`, read again until none of its files is broken."""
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
        """Sleeps until the next try. Returns False once the time is up on any process."""
        self._heed_stop()
        return all(cluster.gather(outage.wait()))

    def _sample_from(self, index: int) -> list[int]:
        """The indices of this batch and the next of its epoch, wrapping round, up to `_SAMPLE_SIZE` examples."""
        length = len(self._batches)
        epoch_start = index - index % length
        indices: list[int] = []
        examples = 0
        while len(indices) < length and (examples < _SAMPLE_SIZE or len(indices) < 2):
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
    """The broken files of all processes."""
    return [fault for own in _of_each_process(faults) for fault in own]
