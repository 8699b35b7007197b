"""Arrays that are slow to compute, kept under `$KEEL_CACHE`. A damaged or a full cache only costs time."""

import contextlib
import io
from collections.abc import Callable
from typing import Any

import numpy as np

from common.io import storage
from common.io.errors import Refusal
from common.io.files import cache_dir


def cached_arrays(kind: str, digest: str, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """The arrays that `compute()` returns, read from the cache folder `kind` if they are there under `digest`."""
    path = cache_dir(kind) / f"{digest[:32]}.npz"
    with contextlib.suppress(Exception), np.load(path) as stored:  # A damaged archive raises many kinds.
        return dict(stored)
    arrays = compute()
    packed = io.BytesIO()
    np.savez(packed, **arrays)
    with contextlib.suppress(Refusal):
        storage.write_file(path, packed.getvalue())
    return arrays
