"""Chooses the few lengths that clips are padded to."""

from collections.abc import Sequence

import numpy as np

_MULTIPLE = 8
_CANDIDATES = 512


def fit_buckets(lengths: np.ndarray, buckets: int) -> np.ndarray:
    """At most `buckets` ascending lengths that leave the least padding. The last holds every clip."""
    step = _MULTIPLE * -(-int(lengths.max()) // (_MULTIPLE * _CANDIDATES))
    edges, counts = np.unique(-(-lengths // step) * step, return_counts=True)
    below = np.concatenate([[0], np.cumsum(counts)])
    # cost[i, j] is the frames in one bucket that takes edges i to j, padded to edge j.
    cost = (below[None, 1:] - below[:-1, None]) * edges[None, :].astype(float)
    cost[np.tril_indices(len(edges), -1)] = np.inf
    best = cost[0]  # best[j] is the least cost of edges 0 to j, in the buckets so far.
    starts = []
    for _ in range(min(buckets, len(edges)) - 1):
        options = np.concatenate([[0], best[:-1]])[:, None] + cost
        best = options.min(0)
        starts.append(options.argmin(0))
    chosen = [len(edges) - 1]
    for start in reversed(starts):
        if start[chosen[-1]] > 0:
            chosen.append(start[chosen[-1]] - 1)
    return edges[chosen[::-1]]


def given_buckets(lengths: np.ndarray, edges: Sequence[int]) -> np.ndarray:
    """Those of `edges` that the lengths range over, and one more if a clip is longer than them all."""
    known = np.unique([*edges, max(*edges, lengths.max())])
    return known[np.searchsorted(known, lengths.min()) : np.searchsorted(known, lengths.max()) + 1]
