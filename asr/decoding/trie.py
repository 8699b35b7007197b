"""A prefix tree as flat arrays, which compiled code can walk and a file can hold."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Trie(NamedTuple):
    """Node 0 is the root. Nodes are in the order of (parent, label), so each level is one run of them."""

    parents: np.ndarray
    labels: np.ndarray  # Of the edge from the parent.
    levels: list[np.ndarray]  # The nodes at each depth from 1.

    @property
    def first(self) -> np.ndarray:
        """The children of node n are first[n] up to first[n + 1]."""
        return 1 + np.searchsorted(self.parents[1:], np.arange(len(self.parents) + 1)).astype(np.int32)

    def suffixes(self) -> np.ndarray:
        """For each node, the longest other one that its path ends with."""
        keys = _keys(self.parents[1:], self.labels[1:])
        suffixes = np.zeros_like(self.parents)
        for nodes in self.levels[1:]:
            contexts = suffixes[self.parents[nodes]]
            while len(nodes):
                wanted = _keys(contexts, self.labels[nodes])
                places = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
                found = keys[places] == wanted
                suffixes[nodes[found]] = places[found] + 1
                pending = ~found & (contexts > 0)
                nodes = nodes[pending]
                contexts = suffixes[contexts[pending]]
        return suffixes


def build(groups: Sequence[np.ndarray]) -> tuple[Trie, list[np.ndarray]]:
    """The tree of each (sequences, length) array of labels, and the node at which each sequence ends."""
    ends = [np.zeros(len(group), np.int32) for group in groups]
    edges = [np.zeros(1, np.int64)]  # The keys of each level's nodes, from the root's.
    levels = []
    size = 1
    for depth in range(max((group.shape[1] for group in groups), default=0)):
        longer = [n for n, group in enumerate(groups) if group.shape[1] > depth]
        keys = [_keys(ends[n], groups[n][:, depth]) for n in longer]
        unique, places = np.unique(np.concatenate(keys), return_inverse=True)
        boundaries = np.cumsum([len(of_group) for of_group in keys])[:-1]
        for n, own_places in zip(longer, np.split(places, boundaries), strict=True):
            ends[n] = (size + own_places).astype(np.int32)
        edges.append(unique)
        levels.append(np.arange(size, size + len(unique), dtype=np.int32))
        size += len(unique)
    all_keys = np.concatenate(edges)
    parents = (all_keys >> 32).astype(np.int32)
    labels = all_keys.astype(np.int32)
    return Trie(parents, labels, levels), ends


def _keys(parents: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each (parent, label) as one number, which sorts as the pair does."""
    return parents.astype(np.int64) << 32 | labels
