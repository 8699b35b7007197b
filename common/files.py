"""Where Keel keeps its caches."""

import os
from pathlib import Path

from common.errors import Refusal


def cache_dir(name: str) -> Path:
    """The folder `name` under `$KEEL_CACHE` (by default `~/.cache/keel`), made if need be."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("KEEL_CACHE") or home / "keel") / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Refusal(
            f"can't make the cache folder {folder}: {error.strerror}. Set KEEL_CACHE to a folder that you can write."
        ) from error
    return folder
