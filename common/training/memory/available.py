"""Measures the memory that a step may use on this machine's devices."""

from collections.abc import Sequence

import jax

from common import cluster
from common.hardware import allocator
from common.hardware.capacity import Room, format_size, host_room
from common.io.errors import Refusal

HEADROOM = 0.9  # The share of the measured memory to use: allocators fragment, and later shapes must be compiled.


def measure_rooms(devices: Sequence[jax.Device], state_bytes: int, loader_bytes: int, resident: int) -> list[Room]:
    """Each limit on the memory of one of `devices`, which are this process's. It refuses a host that is too small.

    `loader_bytes` is what the workers and the batches read ahead take on the host. `resident` is the bytes on each
    device that the step will use and that are already allocated, so that a CPU's free memory doesn't count them.
    """
    allocator.release_freed_memory()  # The compiler leaves much of it.
    host = host_room()
    checkpoint_bytes = 2 * state_bytes  # A copy of the state, and its encoding.
    spare = HEADROOM * host.size / cluster.neighbours() - checkpoint_bytes - loader_bytes
    if spare <= 0:
        raise Refusal(
            f"reading batches and saving checkpoints need {format_size(checkpoint_bytes + loader_bytes)} "
            f"on the host, and there is {host}.\n"
            "  Lower --batch_size, the examples' size or --config.loader.workers, or find more memory."
        )
    rooms = []
    if devices[0].platform == "cpu":
        rooms.append(Room(int(spare / len(devices)) + resident, host.source))
    for device in devices:
        limit = (device.memory_stats() or {}).get("bytes_limit")
        if limit:
            rooms.append(Room(int(HEADROOM * limit), "the device's memory"))
    return rooms
