"""Measures every clip of a corpus, in parallel, and caches the results."""

import shlex
from pathlib import Path
from typing import Any

from asr.audio import files, opening
from common.data.scan import scan
from common.io.errors import BadFile


def measure(clips: list[files.Clip]) -> list[Any]:
    """For each clip, the fields of a `files.Measurement`, or its BadFile."""
    return [result if isinstance(result, BadFile) else result[0] for result in survey(clips)]


def survey(clips: list[files.Clip]) -> list[Any]:
    """For each clip, the fields of a `files.Survey`, or its BadFile."""
    return scan(clips, files.survey, files=_files, cache_name="audio-5", label="Checking audio")


def _files(clip: files.Clip) -> list[str]:
    """What `clip` is read from. For a command, the files that it names."""
    if not clip.command:
        return [opening.file_of(clip.path)]
    try:
        return [word for word in shlex.split(clip.path) if Path(word).is_file()]
    except (OSError, ValueError):
        return []
