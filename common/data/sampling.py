"""Which examples an epoch holds, and how they are dealt into batches. All of it is pure."""

import bisect
import functools
import threading
from collections.abc import Callable, Sequence

import numpy as np

# Keeps these draws apart from those of the rows, which are seeded by (seed, step, row).
_ORDER, _EPOCH = 2**32 - 1, 2**32 - 2


class Epochs:
    """The batches of one epoch after another, by index. Its length is that of the first epoch."""

    def __init__(self, deal_epoch: Callable[[int], list[np.ndarray]], *, steady: bool = True) -> None:
        """Unless every epoch has as many batches, and so is `steady`, finding one deals all those before it."""
        self._epoch, self._steady = functools.lru_cache(maxsize=2)(deal_epoch), steady
        self._starts, self._counting = [0, len(self._epoch(0))], threading.Lock()

    def __len__(self) -> int:
        return self._starts[1]

    def __getitem__(self, index: int) -> np.ndarray:
        if self._steady:
            return self._epoch(index // len(self))[index % len(self)]
        with self._counting:
            while self._starts[-1] <= index:
                self._starts.append(self._starts[-1] + len(self._epoch(len(self._starts) - 1)))
            epoch = bisect.bisect(self._starts, index) - 1
        return self._epoch(epoch)[index - self._starts[epoch]]


def epoch_rng(seed: int, epoch: int) -> np.random.Generator:
    return np.random.default_rng([seed, _EPOCH, epoch])


def epoch_examples(sizes: Sequence[int], weights: Sequence[float], seed: int, epoch: int) -> np.ndarray:
    """One epoch's sum(sizes) examples, shuffled, as indices into the sets laid end to end.

    Without weights each example comes once. With them each set supplies its share, and goes
    through all its examples before it repeats one, over as many epochs as that takes.
    """
    total, first, chosen = sum(sizes), 0, []
    shares = np.cumsum(weights or sizes, dtype=float)
    quotas = np.diff(np.round(shares / shares[-1] * total).astype(int), prepend=0)
    for starved in np.flatnonzero(quotas == 0):  # However small its weight, a set is not left out.
        quotas[quotas.argmax()] -= 1
        quotas[starved] = 1
    for number, (size, quota) in enumerate(zip(sizes, quotas, strict=True)):
        laps, places = np.divmod(np.arange(epoch * quota, (epoch + 1) * quota), size)
        for lap in np.unique(laps):
            order = np.random.default_rng([seed, _ORDER, number, lap]).permutation(size)
            chosen.append(first + order[places[laps == lap]])
        first += size
    return np.random.default_rng([seed, _ORDER, len(sizes), epoch]).permutation(np.concatenate(chosen))


def batch_count(examples: int, batch_size: int) -> int:
    return -(-examples // batch_size)


def largest_batch(examples: int, batch_size: int) -> int:
    """Of those that `deal` makes. It is under `batch_size` only for a set of a few batches."""
    return -(-examples // batch_count(examples, batch_size))


def describe_batch(examples: int, batch_size: int) -> str:
    rows = largest_batch(examples, batch_size)
    return f"{batch_size}" + (f", cut to {rows} so that this set's batches are even" if rows < batch_size else "")


def deal(examples: np.ndarray, batch_size: int) -> list[np.ndarray]:
    """Cuts an epoch into batches whose sizes differ by one at most.

    A last batch of one or two examples would give them a whole update's weight, and give
    BatchNorm poor statistics.
    """
    return np.array_split(examples, batch_count(len(examples), batch_size))
