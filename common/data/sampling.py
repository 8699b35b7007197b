"""Shuffles examples into epochs, and splits epochs into batches. All of it is a pure function of the seed."""

import bisect
import functools
import threading
from collections.abc import Callable, Sequence

import numpy as np

# Keeps these draws apart from those of the rows, which are seeded by (seed, step, row).
_ORDER = 2**32 - 1
_EPOCH = 2**32 - 2


class Epochs:
    """The batches of one epoch after another, by index. Its length is that of the first epoch."""

    def __init__(self, deal_epoch: Callable[[int], list[np.ndarray]], *, steady: bool = True) -> None:
        """`deal_epoch(epoch)` returns an epoch's batches, each an array of example indices.

        `steady` says that every epoch has the same number of batches. Otherwise, finding a batch means making all the
        epochs before it.
        """
        self._epoch = functools.lru_cache(maxsize=2)(deal_epoch)
        self._steady = steady
        self._starts = [0, len(self._epoch(0))]  # The index of each epoch's first batch, as far as it is known.
        self._starts_lock = threading.Lock()

    def __len__(self) -> int:
        return self._starts[1]

    def __getitem__(self, index: int) -> np.ndarray:
        if self._steady:
            return self._epoch(index // len(self))[index % len(self)]
        with self._starts_lock:
            while self._starts[-1] <= index:
                last_epoch = len(self._starts) - 1
                self._starts.append(self._starts[-1] + len(self._epoch(last_epoch)))
            epoch = bisect.bisect(self._starts, index) - 1
        return self._epoch(epoch)[index - self._starts[epoch]]


def epoch_rng(seed: int, epoch: int) -> np.random.Generator:
    """The generator for an epoch's shuffling."""
    return np.random.default_rng([seed, _EPOCH, epoch])


def epoch_examples(sizes: Sequence[int], weights: Sequence[float], seed: int, epoch: int) -> np.ndarray:
    """One epoch's sum(sizes) examples, shuffled, as indices into the sets laid end to end.

    Without weights each example comes once. With them each set supplies its share, and goes
    through all its examples before it repeats one, over as many epochs as that takes.
    """
    total = sum(sizes)
    shares = np.cumsum(weights or sizes, dtype=float)
    quotas = np.diff(np.round(shares / shares[-1] * total).astype(int), prepend=0)
    for empty in np.flatnonzero(quotas == 0):  # However small its weight, a set is not left out.
        quotas[quotas.argmax()] -= 1
        quotas[empty] = 1

    chosen = []
    first = 0  # The index of this set's first example.
    for number, (size, quota) in enumerate(zip(sizes, quotas, strict=True)):
        # A set is read in passes, each shuffled anew. This epoch takes the next `quota` examples of that stream.
        passes, places = np.divmod(np.arange(epoch * quota, (epoch + 1) * quota), size)
        for this_pass in np.unique(passes):
            order = np.random.default_rng([seed, _ORDER, number, this_pass]).permutation(size)
            chosen.append(first + order[places[passes == this_pass]])
        first += size
    return np.random.default_rng([seed, _ORDER, len(sizes), epoch]).permutation(np.concatenate(chosen))


def batch_count(examples: int, batch_size: int) -> int:
    return -(-examples // batch_size)


def largest_batch(examples: int, batch_size: int) -> int:
    """The size of the largest batch that `deal` makes. It is under `batch_size` only for a small set."""
    return -(-examples // batch_count(examples, batch_size))


def describe_batch(examples: int, batch_size: int) -> str:
    """The batch size, for the run's summary."""
    rows = largest_batch(examples, batch_size)
    if rows < batch_size:
        return f"{batch_size}, cut to {rows} so that this set's batches are even"
    return str(batch_size)


def deal(examples: np.ndarray, batch_size: int) -> list[np.ndarray]:
    """Cuts an epoch into batches whose sizes differ by one at most.

    A last batch of one or two examples would give them a whole update's weight, and give
    BatchNorm poor statistics.
    """
    return np.array_split(examples, batch_count(len(examples), batch_size))
