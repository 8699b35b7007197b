"""What the rules know of the hardware."""

from typing import NamedTuple

from ml_collections import ConfigDict

from common import cluster
from common.hardware import devices, sharding
from common.hardware.capacity import cores, format_size, host_room, parse_size
from common.hardware.targets import parse_target
from common.io.console import count


class Machine(NamedTuple):
    name: str  # Of one device.
    devices: int
    memory: int  # Bytes on each device.
    cores: int = 0  # If it trains on a CPU.

    @property
    def is_cpu(self) -> bool:
        return self.cores > 0

    def __str__(self) -> str:
        what = count(self.cores, "CPU core") if self.is_cpu else f"{self.devices} x {self.name}"
        return f"{what}, with {format_size(self.memory)} a device"


def find_machine(config: ConfigDict, target: str | None) -> Machine:
    """That which `target` names, or else the one that the run starts on. Every process gets the same."""
    if target is None:
        machine = _this_machine(config)
    else:
        named = parse_target(target)
        machine = Machine(named.chip.name, named.chips, named.memory_bytes)
    if config.memory_limit:
        return machine._replace(memory=min(machine.memory, parse_size(config.memory_limit)))
    return machine


def _this_machine(config: ConfigDict) -> Machine:
    every = devices.start(config.platform, config.precision, config.devices, config.deterministic).devices
    local = sharding.local(every)
    if local[0].platform == "cpu":
        memory = host_room().size // (len(local) * cluster.neighbours())
        return Machine("CPU", len(every), min(cluster.gather(memory)), sum(cluster.gather(cores())))
    memory = min((device.memory_stats() or {}).get("bytes_limit", 2**62) for device in local)
    return Machine(cluster.from_leader(lambda: local[0].device_kind), len(every), min(cluster.gather(memory)))
