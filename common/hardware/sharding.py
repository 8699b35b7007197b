"""The only caller of `jax.pmap`, and the placement of state and batches.

State is never stacked: it goes in and comes out as one replicated copy. pmap does not check that
the devices agree on such an output, so whatever changes state must be pooled over `AXIS` first.
`devices` are always the whole job's, and arrays cover only this process's share of them.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from common import cluster

AXIS = "batch"

Tree = TypeVar("Tree")


def parallel_step(step: Callable[..., Any], devices: Sequence[jax.Device]) -> Callable[..., Any]:
    """`step(state, batch)` on every device. The old state's memory is reused for the new."""
    return jax.pmap(step, AXIS, in_axes=(None, 0), out_axes=None, donate_argnums=0, devices=devices)


def parallel_rows(infer: Callable[..., Any], devices: Sequence[jax.Device]) -> Callable[..., Any]:
    """`infer(weights, batch)` on every device, each of which returns its own rows."""
    return jax.pmap(infer, AXIS, in_axes=(None, 0), devices=devices)


def replicate(tree: Tree, devices: Sequence[jax.Device]) -> Tree:
    """A copy of `tree` on every device. It is a copy even on CPU, so it may be donated."""
    everywhere = _sharding(devices)
    # From NumPy, the first put may borrow the memory whatever it is told, and a step could then not reuse it.
    return jax.tree.map(lambda x: jax.device_put(jax.device_put(x, everywhere), everywhere, may_alias=False), tree)


def split(tree: Tree, devices: Sequence[jax.Device]) -> Tree:
    """Sends each device its entry along the first axis."""
    return jax.device_put(tree, _sharding(devices, AXIS))


def local(devices: Sequence[jax.Device]) -> list[jax.Device]:
    """Those of `devices` that belong to this process."""
    return [device for device in devices if device.process_index == jax.process_index()]


def from_leader(tree: Tree) -> Tree:
    """The leader's NumPy arrays, on every host. The others pass arrays of the same shapes."""
    if cluster.size() == 1:
        return tree
    return multihost_utils.broadcast_one_to_all(tree, is_source=cluster.is_leader())


def to_host(tree: Tree) -> Tree:
    """A NumPy copy of replicated state, which stays valid after the next step donates it."""
    return jax.tree.map(np.array, jax.device_get(tree))


def row_grid(rows: int, devices: int, micro_batches: int = 1) -> np.ndarray:
    """Which row of the global batch lies at each (device, micro-batch, position).

    Numbers from `rows` up are padding. Row r is in micro-batch r % micro_batches however many
    devices there are, so BatchNorm sees the same groups on any of them.
    """
    each = -(-rows // (devices * micro_batches))
    return np.arange(devices * each * micro_batches, dtype=np.int32).reshape(devices, each, -1).swapaxes(1, 2)


def _sharding(devices: Sequence[jax.Device], *axes: str) -> NamedSharding:
    return NamedSharding(Mesh(np.array(local(devices)), (AXIS,)), PartitionSpec(*axes))
