"""How much memory and how many cores there are, on the host and under the job's limits."""

import contextlib
import os
import re
import resource
from pathlib import Path
from typing import NamedTuple

import psutil

from common.io.errors import Refusal

_UNITS = {"k": 1, "m": 2, "g": 3, "t": 4}
# A group's (limit, usage) files, and the lines of memory.stat that count cache which the kernel can drop.
_CGROUP_FILES = {
    2: ("memory.max", "memory.current", ("active_file", "inactive_file")),
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


class Room(NamedTuple):
    """An amount of available memory."""

    size: int  # Bytes.
    source: str  # What sets it, for messages.

    def __str__(self) -> str:
        return f"{format_size(self.size)} ({self.source})"


def parse_size(text: str) -> int:
    """Bytes in `4GiB`, `4G` (the same, as schedulers have it) or `4GB` (a power of 1000)."""
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)(b?)|b?)", text.strip().lower())
    if found:
        number, unit, binary, byte = found.groups()
        base = 1000 if byte and not binary else 1024
        size = float(number) * base ** _UNITS.get(unit, 0)
        if 2**10 <= size < 2**60:
            return int(size)
    raise Refusal(f"--memory_limit takes a size with its unit, such as 4GiB or 500MB, not {text!r}.")


def format_size(size: float) -> str:
    """A number of bytes in KiB, MiB or GiB, as `1.5 GiB`."""
    for unit, power in ("GiB", 30), ("MiB", 20):
        number = size / 2**power
        if number >= 1:
            return f"{number:.0f} {unit}" if number >= 100 else f"{number:.3g} {unit}"
    return f"{max(size, 0) / 2**10:.0f} KiB"


def cores() -> int:
    """The cores that this job may use, which under a scheduler is not all of the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def host_room(root: Path = Path("/")) -> Room:
    """What this process could still allocate on the host."""
    free = Room(psutil.virtual_memory().available, "the host's free memory")
    cgroups = [Room(size, "the cgroup's limit") for size in _cgroup_rooms(root)]
    return min([free, *cgroups, *_ulimit_rooms()])


def _ulimit_rooms() -> list[Room]:
    """What each `ulimit` on memory leaves. They count address space, whether or not it has been touched."""
    memory = psutil.Process().memory_info()
    limits = [(resource.RLIMIT_AS, memory.vms, "-v"), (resource.RLIMIT_DATA, getattr(memory, "data", 0), "-d")]
    rooms = []
    for kind, used, option in limits:
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            rooms.append(Room(max(limit - used, 0), f"what `ulimit {option}` leaves"))
    return rooms


def _cgroup_rooms(root: Path) -> list[int]:
    """The bytes left under each cgroup limit on this process.

    A limit may be set on any group above the process's own: SLURM's is on the job, not the task.
    """
    rooms = []
    try:
        groups = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return []
    for _, controllers, path in groups:
        if controllers and "memory" not in controllers.split(","):
            continue
        limit, usage, cache = _CGROUP_FILES[1 if controllers else 2]
        group = Path(path.lstrip("/"))
        for level in [group, *group.parents]:
            folder = root / "sys/fs/cgroup" / ("memory" if controllers else "") / level
            with contextlib.suppress(OSError, ValueError):  # No such group here, or its limit is "max".
                left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stat = folder / "memory.stat"
                counts = dict(map(str.split, stat.read_text().splitlines())) if stat.exists() else {}
                rooms.append(left + sum(int(counts.get(name, 0)) for name in cache))
    return rooms
