"""The machines that `--target` can compile for."""

import re
from typing import NamedTuple

from common.io.errors import Refusal

_MOST_GPUS = 1024


class Gpu(NamedTuple):
    """A GPU's properties, which XLA's CUDA compiler would otherwise ask the driver for."""

    name: str
    memory_gib: float  # What CUDA offers, which is less than the product's name says.
    capability: tuple[int, int]
    multiprocessors: int
    threads: int  # On one multiprocessor, like the next two.
    float_units: int
    shared_kib: int
    block_shared_kib: int  # The most of that for one block of threads.
    cache_mib: int
    gigabytes_a_second: int
    gigahertz: float


class Tpu(NamedTuple):
    name: str
    memory_gib: float
    slices: dict[int, str]  # For each number of chips, the topology that has them.


_A100 = Gpu("NVIDIA A100 40GB", 39.3, (8, 0), 108, 2048, 64, 164, 163, 40, 1555, 1.41)
_H100 = Gpu("NVIDIA H100 80GB", 79.1, (9, 0), 132, 2048, 128, 228, 227, 50, 3352, 1.98)
_V5E_SLICES = {1: "2x2", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}

CHIPS: dict[str, Gpu | Tpu] = {
    "t4": Gpu("NVIDIA T4", 14.5, (7, 5), 40, 1024, 64, 64, 64, 4, 320, 1.59),
    "l4": Gpu("NVIDIA L4", 21.9, (8, 9), 58, 1536, 128, 100, 99, 48, 300, 2.04),
    "a100": _A100,
    "a100-80gb": _A100._replace(name="NVIDIA A100 80GB", memory_gib=79.1, gigabytes_a_second=2039),
    "h100": _H100,
    "h200": _H100._replace(name="NVIDIA H200", memory_gib=139.0, gigabytes_a_second=4800),
    "v5e": Tpu("TPU v5e", 15.75, {chips: f"v5e:{shape}" for chips, shape in _V5E_SLICES.items()}),
}


class Target(NamedTuple):
    """A machine to compile for: a kind of chip, and how many."""

    name: str  # As CHIP[xCOUNT].
    chip: Gpu | Tpu
    chips: int

    @property
    def memory_bytes(self) -> int:
        """Of one device."""
        return int(self.chip.memory_gib * 2**30)


def parse_target(text: str) -> Target:
    """Reads the value of `--target`, such as `h100x8`."""
    name = text.strip().lower()
    parts = re.fullmatch(r"(.+?)(?:x(\d{1,9}))?", name)
    if not parts or parts[1] not in CHIPS:
        raise Refusal(f"there is no --target={text}. Choose from {', '.join(CHIPS)}, alone or with a count, as h100x8.")
    chip = CHIPS[parts[1]]
    chips = int(parts[2] or 1)
    if isinstance(chip, Tpu) and chips not in chip.slices:
        raise Refusal(f"--target={text} is no slice of a {chip.name}. Counts are {', '.join(map(str, chip.slices))}.")
    if not 1 <= chips <= _MOST_GPUS:
        raise Refusal(f"--target={text} needs a count from 1 to {_MOST_GPUS:,}.")
    return Target(name, chip, chips)
