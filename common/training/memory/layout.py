"""Where a run's state lies on the devices, for each value of `config.sharding`. No checkpoint depends on it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from common.hardware import sharding
from common.runs.state import State

LEVELS = "none", "optimizer", "weights"  # Each takes less memory on a device than the one before.
SHARDED = {
    "optimizer": "the optimiser's state and any moving average",
    "weights": "the weights, the optimiser's state and any moving average",
}


class Layout:
    """`shards` is None if every device has the whole state, and the step runs under pmap."""

    def __init__(self, devices: Sequence[jax.Device], level: str = "none") -> None:
        self.devices = devices
        self.level = level
        self.shards = None if level == "none" else sharding.Shards(devices)

    def shardings(self, like: State) -> State:
        assert self.shards, "pmap places its own state"
        weights = self.shards.of(like.weights) if self.level == "weights" else self.shards.whole(like.weights)
        return State(self.shards.everywhere, weights, self.shards.of(like.optimizer))

    def place(self, state: State) -> State:
        """A copy on the devices of NumPy arrays that every process has."""
        if self.shards:
            return sharding.place(state, self.shardings(state))
        return sharding.replicate(state, self.devices)

    def from_leader(self, tree: sharding.Tree) -> sharding.Tree:
        """The leader's NumPy arrays, on every host. They go by way of the devices, so if need be one at a time."""
        return jax.tree.map(sharding.from_leader, tree) if self.shards else sharding.from_leader(tree)

    def parallel_step(self, step: Callable[..., Any], like: State) -> Callable[..., Any]:
        if self.shards:
            return self.shards.parallel_step(step, self.shardings(like))
        return sharding.parallel_step(step, self.devices)

    def state_bytes(self, like: State) -> int:
        """On one device."""
        return _bytes(like, self.shardings(like) if self.shards else None)

    def gradient_bytes(self, like: State) -> int:
        """On one device, once they have been summed."""
        params = like.weights.params
        return _bytes(params, self.shards.of(params) if self.shards else None)


def _bytes(like: Any, shardings: Any) -> int:
    leaves = jax.tree.leaves(like)
    shapes = [leaf.shape for leaf in leaves]
    if shardings:
        shapes = [one.shard_shape(shape) for one, shape in zip(jax.tree.leaves(shardings), shapes, strict=True)]
    return sum(math.prod(shape) * leaf.dtype.itemsize for shape, leaf in zip(shapes, leaves, strict=True))
