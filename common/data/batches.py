"""From plans to padded batches on the devices, read by Grain while the previous step runs."""

import collections
import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from common.data.plans import Batches, Plan
from common.data.workers import Reader, read_here, reading
from common.hardware import sharding
from common.io.console import leaving_logging_alone
from common.io.errors import BadFile, Refusal

with leaving_logging_alone():
    import grain


class Batch(NamedTuple):
    """This process's part of a batch. Every array starts with the axes (local devices, micro-batches, rows)."""

    rows: dict[str, Any]
    real: Any  # False for padding, and for an example whose file is broken.
    row_numbers: Any  # Each row's place in the global batch.


class Loaded(NamedTuple):
    """A batch that has been read, with its plan and the files in it that could not be read."""

    plan: Plan
    batch: Batch  # On the host.
    placed: Batch  # On the devices.
    broken: list[BadFile]


def assemble(
    batches: Batches,
    index: int,
    devices: Sequence[jax.Device],
    micro_batches: int = 1,
    seed: int = 0,
    read: Reader | None = None,
) -> Loaded:
    """Reads and pads batch `index`. A row's contents depend on (seed, index, global row), and not on the devices."""
    plan = batches.plan(index)
    batch = _padding(plan, devices, micro_batches)
    # For each (device, micro-batch, position) that holds an example, its row in the global batch.
    numbers = {place: int(number) for place, number in np.ndenumerate(batch.row_numbers) if number < len(plan.items)}
    jobs = [(plan.items[number], [seed, index, number]) for number in numbers.values()]
    rows = read(jobs) if read else read_here(batches.load, jobs)
    broken = []
    for place, row in zip(numbers, rows, strict=True):
        if isinstance(row, BadFile):
            broken.append(row)
            continue
        batch.real[place] = True
        for name, array in row.items():
            _require_room(plan, numbers[place], name, array)
            unpadded = tuple(slice(size) for size in array.shape)
            batch.rows[name][place + unpadded] = array
    return Loaded(plan, batch, sharding.split(batch, devices), broken)


def blank_batch(plan: Plan, devices: Sequence[jax.Device], micro_batches: int = 1) -> Batch:
    """A batch of the plan's shape on the devices, to compile for."""
    return sharding.split(_padding(plan, devices, micro_batches), devices)


@contextlib.contextmanager
def stream(
    batches: Batches,
    indices: range,
    devices: Sequence[jax.Device],
    micro_batches: int = 1,
    seed: int = 0,
    *,
    threads: int = 2,
    prefetch: int = 4,
    workers: int = 0,
    read: Reader | None = None,
) -> Iterator[Iterator[Loaded]]:
    """The batches with these indices, in order, read ahead of their use.

    It starts the `workers`, unless `read` is a reader that has them already.
    """
    if not indices:
        yield iter(())
        return
    if workers:
        # A thread only waits for the workers, each of which reads one example at a time.
        own_rows = batches.plan(indices.start).rows * len(sharding.local(devices)) / len(devices)
        prefetch = max(prefetch, math.ceil(workers / own_rows))
        threads = prefetch
    options = grain.ReadOptions(num_threads=min(threads, prefetch), prefetch_buffer_size=prefetch)
    with contextlib.nullcontext(read) if read else reading(batches.load, workers) as reader:
        dataset = grain.MapDataset.range(indices.start, indices.stop).map(
            lambda index: assemble(batches, index, devices, micro_batches, seed, reader)
        )
        with contextlib.closing(iter(dataset.to_iter_dataset(options))) as iterator:
            yield iterator


def one_ahead(read: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Future[Any]]:
    """The future of `read(item)` for each item. A thread reads the next while the caller works on this one."""
    with ThreadPoolExecutor(1, "loader") as thread:
        yield from lagging(thread.submit(read, item) for item in items)


def lagging(items: Iterable[Any]) -> Iterator[Any]:
    """Yields each item only once the next has been made, so that any work which making it starts is under way."""
    made: collections.deque[Any] = collections.deque()
    for item in items:
        made.append(item)
        if len(made) > 1:
            yield made.popleft()
    yield from made


def padded_size(size: int, steps_per_doubling: int = 4) -> int:
    """Rounds up to a bucket size (64, 80, 96, 112, 128, 160...), so that many sizes share few compilations."""
    step = max(1 << (size.bit_length() - 1), 64) // steps_per_doubling
    return max(-(-size // step) * step, 64)


def _require_room(plan: Plan, number: int, name: str, array: np.ndarray) -> None:
    """Refuses an example's array that the plan's blank row has no room for."""
    blank = plan.blank.get(name)
    if blank is None:
        raise Refusal(f"{plan.items[number].file} was loaded with {name!r}, which its batch's blank row lacks.")
    if array.ndim != blank.ndim or any(size > room for size, room in zip(array.shape, blank.shape, strict=True)):
        raise Refusal(
            f"{plan.items[number].file} was loaded with {name!r} of shape {array.shape}, "
            f"which doesn't fit the {blank.shape} of its batch's blank row."
        )


def _padding(plan: Plan, devices: Sequence[jax.Device], micro_batches: int) -> Batch:
    """A batch on the host in which every row is the plan's blank row."""
    local_indices = [devices.index(device) for device in sharding.local(devices)]
    grid = sharding.row_grid(plan.rows, len(devices), micro_batches)[local_indices]
    rows = {name: np.broadcast_to(blank, grid.shape + blank.shape).copy() for name, blank in plan.blank.items()}
    return Batch(rows, np.zeros(grid.shape, bool), grid)
