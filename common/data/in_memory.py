"""Batches of a data set that is a few NumPy arrays."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from common.data import sampling
from common.data.plans import Plan, Row
from common.data.transforms import as_device_type
from common.io.errors import Refusal


class Example(NamedTuple):
    file: str  # Its name in messages.
    number: int


class ArrayBatches:
    """Each of `arrays` has the examples along its first axis. Each epoch is shuffled by `seed`."""

    def __init__(self, arrays: Mapping[str, Any], batch_size: int, seed: int = 0) -> None:
        self._arrays = {name: as_device_type(array) for name, array in arrays.items()}
        sizes = {name: len(array) for name, array in self._arrays.items()}
        if len(set(sizes.values())) != 1 or 0 in sizes.values():
            raise Refusal(f"ArrayBatches needs the same number of examples in each array, and some, not {sizes}.")
        self._size = max(sizes.values())
        self._rows = sampling.largest_batch(self._size, batch_size)
        self._blank = {name: np.zeros(array.shape[1:], array.dtype) for name, array in self._arrays.items()}
        self._seed = seed
        self._epoch = -1, [np.zeros(0)]  # The latest one's number and batches.

    def __len__(self) -> int:
        return sampling.batch_count(self._size, self._rows)

    def plan(self, index: int) -> Plan:
        epoch, place = divmod(index, len(self))
        cached_epoch, batches = self._epoch
        if cached_epoch != epoch:
            batches = sampling.deal(sampling.epoch_rng(self._seed, epoch).permutation(self._size), self._rows)
            self._epoch = epoch, batches
        items = [Example(f"example {number}", int(number)) for number in batches[place]]
        return Plan(items, self._rows, self._blank)

    def load(self, item: Example, rng: np.random.Generator) -> Row:
        return {name: array[item.number, ...] for name, array in self._arrays.items()}
