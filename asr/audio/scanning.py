"""Measures every clip of a corpus, in parallel, and caches the results."""

import shlex
from pathlib import Path
from typing import Any

from asr.audio import archives, files
from common.data.scan import scan


def measure(clips: list[files.Clip]) -> list[Any]:
    """For each clip, the fields of a `files.Measurement`, or its BadFile."""
    return scan(clips, files.measure, files=_files, cache_name="audio-3", label="Checking audio")


def _files(clip: files.Clip) -> list[str]:
    """What `clip` is read from. For a command, the files that it names."""
    if not clip.command:
        return [archives.split(clip.path)[0]]
    try:
        return [word for word in shlex.split(clip.path) if Path(word).is_file()]
    except (OSError, ValueError):
        return []
