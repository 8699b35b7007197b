"""Lets steps on a CPU reuse their scratch space, under glibc. Elsewhere it does nothing.

XLA allocates that space anew for each step. glibc hands so large a block back to the kernel, which then
has to zero every page again: a quarter of a step's time.
"""

import contextlib
import ctypes
import itertools
from collections.abc import Callable
from typing import Any

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # From malloc.h.
_SETTLING_STEPS, _RELEASE_EVERY = 3, 200


def reusing_scratch(step: Callable[..., Any]) -> Callable[..., Any]:
    """`step`, with freed memory kept in the heap. That works for the main thread, so dispatch must be synchronous.

    The block moves when something small lands at its edge, as happens in the first steps. What it leaves
    is released, but until then it takes its size again, so use this only with memory to spare.
    """
    with contextlib.suppress(OSError, AttributeError):
        for setting, value in (_MMAP_MAX, 0), (_TRIM_THRESHOLD, -1):
            ctypes.CDLL("libc.so.6").mallopt(setting, value)
    calls = itertools.count()

    def run(*arguments: Any) -> Any:
        if (number := next(calls)) <= _SETTLING_STEPS or number % _RELEASE_EVERY == 0:
            release_freed_memory()
        return step(*arguments)

    return run


def release_freed_memory() -> None:
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)
