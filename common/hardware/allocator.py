"""Tunes glibc's heap, mainly so that steps on a CPU reuse their scratch space. Elsewhere it does nothing.

XLA allocates that space anew for each step. glibc hands so large a block back to the kernel, which then
has to zero every page again: a quarter of a step's time.
"""

import contextlib
import ctypes
import itertools
from collections.abc import Callable
from typing import Any

# The options of mallopt, from malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4
_ARENA_MAX = -8

_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# glibc stops adjusting its thresholds once one is set. These are where it takes them in a program with large arrays.
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 * 2**20, _TRIM_THRESHOLD: 64 * 2**20}
_SETTLING_STEPS = 3
_RELEASE_EVERY = 200


def reusing_scratch(step: Callable[..., Any]) -> Callable[..., Any]:
    """`step`, with freed memory kept in the heap. That works for the main thread, so dispatch must be synchronous.

    The block moves when something small lands at its edge, as happens in the first steps. What it leaves
    is released, but until then it takes its size again, so use this only with memory to spare.
    """
    _set_malloc_options(_KEEPING)
    calls = itertools.count()

    def run(*arguments: Any) -> Any:
        number = next(calls)
        if number <= _SETTLING_STEPS or number % _RELEASE_EVERY == 0:
            release_freed_memory()
        return step(*arguments)

    return run


def stop_reusing() -> None:
    """Undoes `reusing_scratch`."""
    _set_malloc_options(_USUAL)
    release_freed_memory()


def share_one_heap() -> None:
    """Call it before threads start. glibc would give each a heap, and each heap grows to its thread's largest need."""
    _set_malloc_options({_ARENA_MAX: 1})


def _set_malloc_options(settings: dict[int, int]) -> None:
    with contextlib.suppress(OSError, AttributeError):
        for setting, value in settings.items():
            ctypes.CDLL("libc.so.6").mallopt(setting, value)


def release_freed_memory() -> None:
    """Hands the heap's free pages back to the kernel."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)
