"""Whether two systems differ by more than chance: a paired randomisation test, and the interval that inverts it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

LEVEL = 0.05
FEWEST_GROUPS = 6  # With n groups no p-value is under 2 / 2**n.

_MOST_EXACT = 14  # Up to so many groups, every exchange is tried. Beyond, as many are drawn.
_DRAWS_AT_ONCE = 256


class Difference(NamedTuple):
    value: float  # The total of the differences, over the total of the sizes.
    interval: list[float] | None  # The values that the test doesn't reject at 5%. None if they have no bound.
    p_value: float  # Two-sided, for no difference.
    unit: str  # What was resampled: "speaker" or "utterance".
    groups: int


def paired_test(differences: np.ndarray, sizes: np.ndarray, speakers: Sequence[str]) -> Difference:
    """For each utterance: one system's errors less the other's, its size, and its speaker or "".

    If the systems are alike, their results for any speaker could as well be exchanged. Exchanging a subset of the
    speakers takes twice its differences off the total, so the test asks how often a subset's sum has either sign.
    Utterances are exchanged one by one where their speaker is unknown, or where there is only one speaker.
    """
    by_speaker = len(set(speakers)) > 1
    numbers: dict[str | int, int] = {}
    keys = [speaker if by_speaker and speaker else place for place, speaker in enumerate(speakers)]
    group_of = [numbers.setdefault(key, len(numbers)) for key in keys]
    totals = np.stack([np.bincount(group_of, differences), np.bincount(group_of, sizes)], 1)

    sums, subset_sizes = _subset_sums(totals).round(9).T
    p_value = min(1.0, 2 * min(np.mean(sums <= 0), np.mean(sums >= 0)))
    with np.errstate(divide="ignore", invalid="ignore"):
        rates = sums / subset_sizes
    # The empty subset agrees with any value, so it counts in both tails.
    tail = int(LEVEL / 2 * len(rates))
    low = np.sort(np.where(np.isnan(rates), -np.inf, rates))[tail]
    high = np.sort(np.where(np.isnan(rates), np.inf, rates))[-1 - tail]
    interval = [float(low), float(high)] if np.isfinite([low, high]).all() else None
    value = differences.sum() / max(sizes.sum(), 1)
    return Difference(float(value), interval, float(p_value), "speaker" if by_speaker else "utterance", len(totals))


def _subset_sums(totals: np.ndarray) -> np.ndarray:
    """The sums of the rows in every subset, or in random ones. The first is always the empty one."""
    groups = len(totals)
    if groups <= _MOST_EXACT:
        return (np.arange(2**groups)[:, None] >> np.arange(groups) & 1) @ totals
    rng = np.random.default_rng(0)
    rounds = 2**_MOST_EXACT // _DRAWS_AT_ONCE
    sums = np.concatenate([rng.integers(2, size=(_DRAWS_AT_ONCE, groups), dtype=bool) @ totals for _ in range(rounds)])
    sums[0] = 0
    return sums
