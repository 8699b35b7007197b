"""What every reader yields."""

import dataclasses
import math
import re
from typing import Any

import numpy as np

from asr.audio.files import Clip, read_clip
from common.data.findings import Finding

COMMON_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".sph", ".oga", ".aif", ".aiff", ".au", ".m4a")
AUDIO_SUFFIXES = (
    *COMMON_SUFFIXES,
    *(".aac", ".ac3", ".amr", ".caf", ".m4b", ".mka", ".weba", ".wma", ".wv"),
    *(".3gp", ".avi", ".flv", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ogv", ".webm", ".wmv"),
)

_MAX_TIME = 1e7  # Seconds: over 100 days.
_CLOCK = re.compile(r"(?:(\d{1,4}):)?(\d{1,4}):([0-5]\d(?:\.\d*)?)")


@dataclasses.dataclass(frozen=True, slots=True)
class Utterance:
    """One clip and its transcript. A reader gives what the list says; checking gives what is so."""

    file: str  # As `Clip.path`. For a line that names no audio, the list.
    text: str = ""  # As listed, then normalised.
    duration: float = 0.0  # Seconds: as listed, or 0 if it isn't; then as measured, or 0 with a `fault`.
    speaker: str = ""
    where: str = ""  # The list and line, as "train.jsonl:12".
    offset: float = 0.0  # A segment's start and length in its recording, in seconds.
    length: float | None = None
    channel: int | None = None
    command: bool = False
    digest: str = ""  # Of the samples, once checked.
    fault: Finding | None = None  # Why it can't be used. It stays in its list so that it is counted.
    # Those of the line's other fields that the recipe names.
    extra: dict[str, Any] | None = dataclasses.field(default=None, compare=False)

    @property
    def clip(self) -> Clip:
        return Clip(self.file, self.offset, self.length, self.channel, self.command)

    @property
    def identity(self) -> list[Any]:
        """What makes it the same example when a run resumes."""
        identity = [self.text, self.offset, round(self.duration, 2)]
        return [*identity, sorted(self.extra.items())] if self.extra else identity

    def read(self, sample_rate: int) -> np.ndarray:
        """Mono float32 samples [time]. Raises `BadFile`."""
        return read_clip(self.clip, sample_rate)

    def with_extra(self, extra: dict[str, Any]) -> "Utterance":
        return dataclasses.replace(self, extra=extra) if extra else self

    def finding(self, kind: str, reason: str) -> Finding:
        return Finding(self.file, kind, reason, self.where)

    def failed(self, kind: str, reason: str) -> "Utterance":
        return dataclasses.replace(self, duration=0.0, fault=self.finding(kind, reason))

    def segment(self, start: float, length: float | None) -> "Utterance":
        """The part that lasts `length` seconds from `start`, or with None to the end."""
        if length is not None and length <= 0:
            return self.failed("bad time", f"the segment at {start:g} s does not end after it starts.")
        return dataclasses.replace(self, duration=0.0, offset=start, length=length)

    def from_command(self, allowed: bool) -> "Utterance":
        """Takes `file` as a shell command that prints the audio."""
        if allowed:
            return dataclasses.replace(self, command=True)
        reason = "this command was not run. If you trust the list, add --allow_commands."
        return self.failed("command not allowed", reason)


def seconds(value: object, name: str, per_second: int = 1) -> float:
    """The time `value`, with a decimal point or comma, or as h:mm:ss. A ValueError says what is wrong with it."""
    text = str(value).replace(",", ".")
    try:
        number = float(text) / per_second
    except ValueError:
        clock = _CLOCK.fullmatch(text.strip())
        number = 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3]) if clock else math.nan
    if not 0 <= number < _MAX_TIME:
        raise ValueError(f"its {name} is {str(value)[:40]!r}. Give a number of seconds, such as 1.25.")
    return number


def is_audio_name(name: str) -> bool:
    return name.lower().endswith(AUDIO_SUFFIXES)
