"""Where Keel keeps its caches, and how it writes a file without ever leaving half of one."""

import os
import uuid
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
            f"can't make the cache folder {folder}: {error.strerror}. "
            "Set KEEL_CACHE to a folder that you can write."
        ) from error
    return folder


def write_atomically(path: Path, text: str) -> None:
    """Replaces `path` in one step: a reader, or a killed job, finds the old text or the new."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_text(text, encoding="utf-8", errors="surrogateescape")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
