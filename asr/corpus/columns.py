"""The role of each of a list's fields: by its name, or as `--columns` says."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Self

from common.io.errors import Refusal, suggest

SKIP = "_"

# What toolkits call each field. The first that a record has wins: WeNet has both `wav` and `key`,
# and it is only for MXNet that `key` is the audio.
NAMES = {
    role: names.split()
    for role, names in {
        "audio": "audio_filepath wav_filename wav audio file_name path audio_path audio_file wav_path "
        "filename file_path filepath file feat key",
        "text": "text txt sentence transcript transcription normalized_text wrd",
        "text_file": "text_filepath text_file text_path txt_path transcript_path transcript_file",
        "duration": "duration",
        "start": "offset start start_time begin begin_time",
        "end": "end end_time stop stop_time",
        "speaker": "speaker speaker_id client_id spk spk_id",
        "channel": "channel channel_id channel_index channel_selector channel_idx channel_number audio_channel chan",
    }.items()
}
TIMES = "start", "end", "duration"
ROLES = [*NAMES, "channel_from_1", *(f"{time}_{unit}" for time in TIMES for unit in ("ms", "samples"))]

# A time's other names, with all but their letters taken out: startTime, "End (s)", segment_start_ms.
_TIME_NAME = re.compile(
    r"(?:segment|seg|clip|audio|time)?"
    r"(?:(?P<start>start|begin|offset)|(?P<end>end|stop)|(?P<duration>duration))(?:time|timestamp)?(?:in)?"
    r"(?:secs?|seconds?|(?P<ms>ms|msecs?|millis|milliseconds?)|(?P<samples>samples?)|(?P<frames>frames?))?"
)
_NOT_LETTERS = re.compile(r"[\W_]s\W*$|[\W_]")  # With the unit s, which would else pass for a plural.


def plain_name(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def family(role: str) -> str:
    """A record has at most one role of each: start_ms is of the family start."""
    return role.partition("_")[0]


@functools.lru_cache(maxsize=256)
def roles(keys: tuple[str, ...]) -> dict[str, str]:
    """Which of `keys` plays each role, whatever its case."""
    plain = {plain_name(key): key for key in keys}
    candidates = [(role, plain[name]) for role, names in NAMES.items() for name in names if name in plain]
    for name, key in plain.items():
        time = _TIME_NAME.fullmatch(_NOT_LETTERS.sub("", name))
        if time:
            candidates.append(("_".join(part for part, found in time.groupdict().items() if found), key))
    chosen: dict[str, tuple[str, str]] = {}
    for role, key in candidates:
        chosen.setdefault(family(role), (role, key))
    if "start" not in chosen and "duration" not in plain:
        chosen.pop("duration", None)  # It would select nothing.
    return dict(chosen.values())


@dataclasses.dataclass(frozen=True)
class Columns:
    """What `--columns` says: a role for each place, or (role, name) pairs. By default, nothing."""

    places: tuple[str, ...] = ()
    named: tuple[tuple[str, str], ...] = ()
    first_release: bool = False  # Whether a run of that release is resuming, and so needs the same examples.

    @classmethod
    def parse(cls, flag: str) -> Self:
        entries = [[part.strip() for part in entry.split("=", 1)] for entry in flag.split(",")] if flag else []
        if len(set(map(len, entries))) > 1:
            raise Refusal(f"--columns={flag} mixes two forms. Write it as audio,_,text or as audio=clip,text=caption.")
        listed = [entry[0] for entry in entries if entry != [SKIP]]
        for place, role in enumerate(listed):
            if role not in ROLES:
                raise Refusal(f"--columns has {role!r}, which is no role. Skip a column with _. {suggest(role, ROLES)}")
            if family(role) in map(family, listed[:place]):
                raise Refusal(f"--columns={flag} gives the {family(role)} twice. Skip one with _.")
        if entries and len(entries[0]) == 2:
            return cls(named=tuple((role, name) for role, name in entries))
        return cls(places=tuple(role for (role,) in entries))

    def by_name(self, keys: Sequence[str]) -> dict[str, str]:
        """The key of each role. A name that `keys` lacks stays as it was given, so nothing stands in for it."""
        if not self.named:
            return roles(tuple(keys))
        plain = {plain_name(key): key for key in keys}
        given = {role: plain.get(plain_name(name), name) for role, name in self.named}
        usual = roles(tuple(key for key in keys if key not in given.values()))
        chosen = {role: key for role, key in usual.items() if family(role) not in map(family, given)} | given
        return {role: key for role, key in chosen.items() if key != SKIP}

    def by_place(self, keys: Sequence[str]) -> dict[str, str]:
        return {role: key for role, key in zip(self.places, keys, strict=False) if role != SKIP}

    def require_names(self, keys: Sequence[str], path: object) -> None:
        known = set(map(plain_name, keys))
        for _, name in self.named:
            if name != SKIP and plain_name(name) not in known:
                raise Refusal(f"--columns names {name!r}, which {path} lacks. {suggest(name, keys)}")

    def flag(self, changes: Mapping[str, str]) -> str:
        """The `--columns` that also gives these roles to these keys. The key `SKIP` leaves a role to none."""
        pairs = {role: name for role, name in self.named if family(role) not in map(family, changes)} | dict(changes)
        return quoted_flag([f"{role}={name}" for role, name in pairs.items()])


def quoted_flag(entries: Sequence[str]) -> str:
    value = ",".join(entries)
    return f"--columns={value}" if re.fullmatch(r"[\w,=.-]*", value) else f"--columns={value!r}"
