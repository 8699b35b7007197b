"""Batches of a data set that fits in memory: a few NumPy arrays, or a list of examples of different lengths."""

import functools
from collections.abc import Callable, Mapping, Sequence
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


class PaddedBatches:
    """Examples of different lengths, padded with zeros. `encode(item)` gives one's arrays, and `item.file` names it.

    Each epoch is shuffled by `seed`, if there is one. A batch takes examples whose array `by` is of about one length,
    and has one of at most `buckets` shapes, each about half as long as the next. Every shape costs a compilation.
    """

    def __init__(
        self,
        items: Sequence[Any],
        encode: Callable[[Any], Mapping[str, Any]],
        batch_size: int,
        seed: int | None = None,
        *,
        by: str = "",
        buckets: int = 1,
    ) -> None:
        if not items:
            raise Refusal("PaddedBatches needs some examples.")
        if buckets > 1 and not by:
            raise Refusal("PaddedBatches needs `by`, the name of the array whose length decides an example's bucket.")
        self.load = functools.partial(_load, encode)
        self._items = items
        self._seed = seed
        self._rows = sampling.largest_batch(len(items), batch_size)
        rows = [_encoded(encode, item) for item in items]
        lengths = np.array([max(len(row[by]), 1) if by else 1 for row in rows])
        # Bucket 0 has the longest. Its batches may also hold examples of the later ones.
        self._bucket_of = np.minimum(np.log2(lengths.max() / lengths).astype(int), buckets - 1)
        self._blanks = {
            bucket: _blank([rows[number] for number in np.flatnonzero(self._bucket_of >= bucket)])
            for bucket in set(self._bucket_of)
        }
        self._batches = sampling.Epochs(self._deal)

    def __len__(self) -> int:
        return len(self._batches)

    def plan(self, index: int) -> Plan:
        numbers = self._batches[index]
        blank = self._blanks[self._bucket_of[numbers].min()]
        return Plan([self._items[number] for number in numbers], self._rows, blank)

    def _deal(self, epoch: int) -> list[np.ndarray]:
        if self._seed is None:
            return sampling.deal(np.argsort(self._bucket_of, kind="stable"), self._rows)
        rng = sampling.epoch_rng(self._seed, epoch)
        shuffled = rng.permutation(len(self._items))
        batches = sampling.deal(shuffled[np.argsort(self._bucket_of[shuffled], kind="stable")], self._rows)
        return [batches[number] for number in rng.permutation(len(batches))]


def _encoded(encode: Callable[[Any], Mapping[str, Any]], item: Any) -> Row:
    return {name: as_device_type(array) for name, array in encode(item).items()}


def _load(encode: Callable[[Any], Mapping[str, Any]], item: Any, rng: np.random.Generator) -> Row:
    return _encoded(encode, item)


def _blank(rows: Sequence[Row]) -> Row:
    """Zeros with room for any of the rows. No axis is empty, since a model could not reduce over it."""
    blank = {}
    for name, array in rows[0].items():
        shape = np.max([row[name].shape for row in rows], axis=0, initial=1).astype(int)
        blank[name] = np.zeros(shape, array.dtype)
    return blank
