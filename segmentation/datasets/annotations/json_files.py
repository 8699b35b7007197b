"""Reads the JSON that labelling tools write."""

import math
from pathlib import Path
from typing import Any

from common.io import json_checks
from common.io.errors import BadFile

MAX_BYTES = 2_000_000_000  # COCO's training set has 470 MB, and LVIS's 1.1 GB.


def read_object(path: Path) -> dict[str, Any]:
    """Raises BadFile."""
    try:
        size = path.stat().st_size
        if size > MAX_BYTES:
            reason = f"its {size:,} bytes are over the limit of {MAX_BYTES:,} for JSON. Divide it into several files."
            raise BadFile(str(path), "too large", reason)
        if not path.is_file():
            raise BadFile(str(path), "unreadable file", "it is a folder or a device, not a file.")
        return json_checks.parse(path.read_bytes())
    except OSError as error:
        raise BadFile(str(path), "unreadable file", f"it can't be read: {error.strerror}.") from error
    except json_checks.Invalid as fault:
        raise BadFile(str(path), "damaged labels", f"{fault}. Export it again.") from fault


def coordinates(values: Any) -> list[float]:
    """x, y, x, y... Raises ValueError for anything else."""
    if not isinstance(values, list) or len(values) % 2 or not set(map(type, values)) <= {int, float}:
        raise ValueError(f"{str(values)[:40]} is not a list of x and y")
    if not all(abs(value) < math.inf for value in values):
        raise ValueError("a point is NaN or infinite")
    return values


def stated_size(height: Any, width: Any) -> tuple[int, ...]:
    """Nothing, where a tool has left the size out or at 0."""
    return (int(height), int(width)) if height and width else ()
