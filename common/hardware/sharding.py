"""The only caller of `jax.pmap`, and the placement of state and batches.

State is never stacked: it goes in and comes out as one replicated copy. pmap does not check that
the devices agree on such an output, so whatever changes state must be pooled over `AXIS` first.
`devices` are always the whole job's, and arrays cover only this process's share of them.

`Shards` is the other way to place state, with JAX's own sharding. Its arrays span the whole job.
"""

import math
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


def share(tree: Tree, devices: Sequence[jax.Device]) -> Tree:
    """`tree` on every device, only to be read. An array that is there already is not copied."""
    return jax.device_put(tree, _sharding(devices))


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
    """A NumPy copy of state, which stays valid after the next step donates it.

    If `spans_processes(tree)`, every process must call this or `help_to_host`.
    """
    if spans_processes(tree):
        return jax.tree.map(lambda x: np.array(_joined(x)), tree)
    return jax.tree.map(np.array, jax.device_get(tree))


def help_to_host(tree: Any) -> None:
    """Takes part in another process's `to_host`, and keeps no copy."""
    for leaf in jax.tree.leaves(tree):
        jax.block_until_ready(_joined(leaf))


def spans_processes(tree: Any) -> bool:
    """Whether part of `tree` is held only by other processes."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    return not all(array.is_fully_addressable or array.is_fully_replicated for array in arrays)


def local_values(array: Any) -> np.ndarray:
    """The elements of `array` that this process holds, in no particular shape."""
    if spans_processes(array):
        return np.stack([shard.data for shard in array.addressable_shards])
    return np.asarray(array)


def row_grid(rows: int, devices: int, micro_batches: int = 1) -> np.ndarray:
    """Which row of the global batch lies at each (device, micro-batch, position).

    Numbers from `rows` up are padding. Row r is in micro-batch r % micro_batches however many
    devices there are, so BatchNorm sees the same groups on any of them.
    """
    each = -(-rows // (devices * micro_batches))
    return np.arange(devices * each * micro_batches, dtype=np.int32).reshape(devices, each, -1).swapaxes(1, 2)


class Shards:
    """Cuts arrays into one equal shard for each device, along the first axis that the number of devices divides.

    An array with no such axis stays whole on every device. So does a vector, which is too small to be worth it.
    Where a method takes `like`, that has the whole arrays' shapes.
    """

    def __init__(self, devices: Sequence[jax.Device]) -> None:
        self._devices = devices
        self._mesh = Mesh(np.array(devices), (AXIS,))
        self.everywhere = NamedSharding(self._mesh, PartitionSpec())
        self._by_row = NamedSharding(self._mesh, PartitionSpec(AXIS))

    def of(self, like: Any) -> Any:
        """The sharding of each array."""

        def sharding(leaf: Any) -> NamedSharding:
            axis = self._axis(leaf)
            return self.everywhere if axis is None else NamedSharding(self._mesh, PartitionSpec(*[None] * axis, AXIS))

        return jax.tree.map(sharding, like)

    def whole(self, like: Any) -> Any:
        """For each array, the sharding that leaves it whole on every device."""
        return jax.tree.map(lambda _: self.everywhere, like)

    def parallel_step(self, step: Callable[..., Any], shardings: Any) -> Callable[..., Any]:
        """`step(state, batch)` over whole arrays, which XLA divides. The old state's memory is reused for the new."""
        inputs = shardings, self._by_row
        outputs = shardings, self.everywhere
        return _WithLocalBatch(jax.jit(step, in_shardings=inputs, out_shardings=outputs, donate_argnums=0), self._mesh)

    def parallel_rows(self, infer: Callable[..., Any], like: Any) -> Callable[..., Any]:
        """As the function `parallel_rows`, for sharded weights. `infer` is given them whole."""

        def own_rows(weights: Any, batch: Any) -> Any:
            return jax.tree.map(lambda x: x[None], infer(self.gather(weights, like), batch))

        shardings = self.of(like)
        each = self.on_each_device(own_rows, shardings, self._by_row)
        jitted = jax.jit(each, in_shardings=(shardings, self._by_row), out_shardings=self._by_row)
        return _WithLocalBatch(jitted, self._mesh, returns_rows=True)

    def on_each_device(self, function: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
        """`function(tree, batch)` as pmap would run it, on a device's own shards and rows. The others are shardings."""

        def run(tree: Any, batch: Any) -> Any:
            return function(tree, jax.tree.map(lambda x: x[0], batch))

        in_specs = jax.tree.map(lambda sharding: sharding.spec, (inputs, self._by_row))
        out_specs = jax.tree.map(lambda sharding: sharding.spec, outputs)
        return jax.shard_map(run, mesh=self._mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    # The rest are for use inside `on_each_device`.

    def gather(self, tree: Tree, like: Any) -> Tree:
        """The whole arrays, from each device's shards. Its gradient is `sum_to_shards`."""
        return self._map(lambda x, axis: jax.lax.all_gather(x, AXIS, axis=axis, tiled=True), tree, like)

    def own(self, tree: Tree, like: Any) -> Tree:
        """This device's shards of whole arrays."""

        def cut(x: jax.Array, axis: int) -> jax.Array:
            size = x.shape[axis] // len(self._devices)
            return jax.lax.dynamic_slice_in_dim(x, jax.lax.axis_index(AXIS) * size, size, axis)

        return self._map(cut, tree, like)

    def sum_to_shards(self, tree: Tree) -> Tree:
        """This device's shards of the sum over the devices. It leaves the arrays that stay whole to `sum_rest`."""
        return self._map(lambda x, axis: jax.lax.psum_scatter(x, AXIS, scatter_dimension=axis, tiled=True), tree, tree)

    def sum_rest(self, tree: Tree, like: Any) -> Tree:
        """Sums the arrays that stay whole over the devices."""
        return jax.tree.map(lambda x, leaf: jax.lax.psum(x, AXIS) if self._axis(leaf) is None else x, tree, like)

    def _map(self, function: Callable[[jax.Array, int], jax.Array], tree: Tree, like: Any) -> Tree:
        """`function(array, axis)` for each array that is sharded."""

        def apply(x: jax.Array, leaf: Any) -> jax.Array:
            axis = self._axis(leaf)
            return x if axis is None else function(x, axis)

        return jax.tree.map(apply, tree, like)

    def _axis(self, leaf: Any) -> int | None:
        if len(leaf.shape) < 2 or not math.prod(leaf.shape):
            return None
        return next((axis for axis, size in enumerate(leaf.shape) if size % len(self._devices) == 0), None)


def place(tree: Tree, shardings: Any) -> Tree:
    """`tree` with these shardings, from `Shards`. NumPy arrays must be the same on every process, and are copied."""

    def put(x: Any, sharding: NamedSharding) -> jax.Array:
        if isinstance(x, jax.Array):
            return jax.device_put(x, sharding)
        # As in `replicate`, the first array may have borrowed NumPy's memory.
        borrowed = jax.make_array_from_callback(x.shape, sharding, lambda index: np.asarray(x)[index])
        copies = [jax.device_put(shard.data, may_alias=False) for shard in borrowed.addressable_shards]
        return jax.block_until_ready(jax.make_array_from_single_device_arrays(x.shape, sharding, copies))

    return jax.tree.map(put, tree, shardings)


class _WithLocalBatch:
    """Calls a jitted `function(tree, batch)` as a pmap is called: with only this process's part of the batch."""

    def __init__(self, function: Any, mesh: Mesh, returns_rows: bool = False) -> None:
        self._function = function
        self._mesh = mesh
        self._by_row = NamedSharding(mesh, PartitionSpec(AXIS))
        self._returns_rows = returns_rows

    def __call__(self, tree: Any, batch: Any) -> Any:
        outputs = self._function(tree, jax.tree.map(self._global, batch))
        if not self._returns_rows:
            return outputs
        return multihost_utils.global_array_to_host_local_array(outputs, self._mesh, self._by_row.spec)

    def lower(self, tree: Any, batch: Any) -> Any:
        return self._function.lower(tree, jax.tree.map(self._global, batch))

    def _global(self, x: Any) -> Any:
        if not isinstance(x, jax.Array):  # A batch for another machine, which covers all its devices.
            return x
        shape = self._mesh.size, *x.shape[1:]
        return jax.make_array_from_single_device_arrays(shape, self._by_row, [s.data for s in x.addressable_shards])


def _joined(x: Any) -> Any:
    """`x`, whole in this process. The devices have room for this only one array at a time."""
    if not spans_processes(x):
        return x
    return jax.device_put(x, NamedSharding(x.sharding.mesh, PartitionSpec()))


def _sharding(devices: Sequence[jax.Device], *axes: str) -> NamedSharding:
    return NamedSharding(Mesh(np.array(local(devices)), (AXIS,)), PartitionSpec(*axes))
