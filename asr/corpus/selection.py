"""The part of its recording that a record selects: its times, in any unit, and its channel."""

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from asr.audio.files import MAX_OVERSHOOT, Header, read_header
from asr.corpus.columns import SKIP, TIMES, family
from asr.corpus.utterance import Utterance, seconds
from common.io.errors import BadFile, Refusal

_GROUPED = re.compile(r"[1-9]\d{0,2},\d{3}")
_WHOLE = re.compile(r"\d{1,15}(\.0*)?")
_SIDES = {"a": 0, "l": 0, "left": 0, "b": 1, "r": 1, "right": 1}
_ALL_CHANNELS = {"-1", "average", "mean", "mix", "mono", "both", "stereo"}
_SUSPECT_LENGTH = 100  # A segment of more whole seconds than this is likelier to be in another unit.
_CUT_TOLERANCE = 0.1  # Seconds, between a clip and the segment that it was cut as.
_ROWS_TRIED = 20
_MOST_SIDES = 4


class Selector:
    """For the records of one list. It opens a recording's header only where the list leaves something open."""

    def __init__(self, advise: Callable[[Mapping[str, str]], str], decimal_commas: bool) -> None:
        """`advise({role: key})` is the `--columns` that makes that change."""
        self._advise = advise
        self._decimal_commas = decimal_commas
        self._header = functools.lru_cache(maxsize=1024)(header_of)
        self._blanks: dict[str, str] = {}  # By line, a key that it leaves empty.
        self._open_ends: dict[str, str] = {}  # Those of them that are an end or a duration, after a start.
        self._channel_names: dict[str, tuple[str, str]] = {}  # By line, one that picks no channel, and its fault.
        self._has_channel_0 = False
        self._counts_from_1 = ""  # A sign that the channels do, as a refusal.

    def select(self, whole: Utterance, record: Mapping[str, Any], keys: Mapping[str, str]) -> Utterance:
        """`keys` has the record's key for each role."""
        try:
            channel = self._channel(whole, record, keys)
            start, end, duration = self._times(whole, record, keys)
        except BadFile as fault:
            return whole.failed(fault.kind, fault.reason)
        except ValueError as error:
            skipped = self._advise({time: SKIP for time in TIMES if time in map(family, keys)})
            return whole.failed("bad time", f"{error} If the clips are cut already, add {skipped}.")
        utterance = dataclasses.replace(whole, duration=duration or 0.0, channel=channel)
        if end is not None:
            return utterance.segment(start or 0.0, end - (start or 0.0))
        if start is not None:  # Only beside an offset does a duration select audio. Alone, it is a claim to check.
            return utterance.segment(start, duration)
        return utterance

    def settle(self, listed: Iterable[Utterance]) -> list[Utterance]:
        """With what only the whole list shows."""
        utterances = list(listed)
        if self._counts_from_1 and not self._has_channel_0:
            raise Refusal(self._counts_from_1)
        if self._blanks:
            utterances = self._with_blanks_refused(utterances)
        if self._channel_names:
            utterances = self._with_channel_names_refused(utterances)
        return self._without_origins(utterances)

    def _without_origins(self, utterances: list[Utterance]) -> list[Utterance]:
        """Hub data sets have a file for each clip, and times that say where in a lost recording it was cut."""
        tried = utterances[:: len(utterances) // _ROWS_TRIED + 1]
        beyond = [one for one in tried if one.length and one.offset > one.length and self._is_cut(one)]
        if len(beyond) < max(2, len(tried) / 2) or len({one.file for one in utterances}) < len(utterances):
            return utterances
        return [dataclasses.replace(one, offset=0.0, length=None) if self._is_cut(one) else one for one in utterances]

    def _is_cut(self, one: Utterance) -> bool:
        """Whether its whole file is as long as its segment."""
        header = self._header(one.file) if one.length else None
        return bool(header and one.length and abs(header.seconds - one.length) <= _CUT_TOLERANCE)

    def _with_blanks_refused(self, utterances: list[Utterance]) -> list[Utterance]:
        """An empty field can mean all of a recording that has one utterance, or the rest of one after its last."""
        by_file = collections.defaultdict(set)
        for one in utterances:
            by_file[one.file].add((one.offset, one.text))
        last_start = {file: max(lines)[0] for file, lines in by_file.items()}

        def checked(one: Utterance) -> Utterance:
            key = self._blanks.get(one.where)
            is_the_rest = key == self._open_ends.get(one.where) and 0 < one.offset == last_start[one.file]
            if not key or one.fault or len(by_file[one.file]) == 1 or is_the_rest:
                return one
            return one.failed("empty field", f"its {key} is empty, and other lines share its recording. Fill it in.")

        return list(map(checked, utterances))

    def _with_channel_names_refused(self, utterances: list[Utterance]) -> list[Utterance]:
        """Unless they are broadcasters: too many to be the sides of a call, and only one to a recording."""
        named = {
            (one.file, self._channel_names[one.where][0]) for one in utterances if one.where in self._channel_names
        }
        if len({name for _, name in named}) > _MOST_SIDES and len(named) == len({file for file, _ in named}):
            return utterances
        return [
            one.failed("bad channel", self._channel_names[one.where][1]) if one.where in self._channel_names else one
            for one in utterances
        ]

    def _times(self, whole: Utterance, record: Mapping[str, Any], keys: Mapping[str, str]) -> list[float | None]:
        """The start, end and duration in seconds, each None where the record gives none."""
        roles = {family(role): role for role in keys if family(role) in TIMES}
        names = {time: keys[role] for time, role in roles.items()}
        values = {time: str(record[name]).strip() for time, name in names.items() if not _is_empty(record.get(name))}
        if "start" in names and "start" not in values and "end" in values:
            raise ValueError(f"its {names['start']} is empty. Write 0 if it starts with the recording.")
        blank = [names[time] for time in TIMES if time in names and time not in values]
        if blank and "start" in names and not ("start" in values and len(values) > 1):
            self._blanks.setdefault(whole.where, blank[0])
            if "start" in values:
                self._open_ends[whole.where] = blank[0]

        units = {time: roles[time].partition("_")[2] for time in values}
        ends = [time for time in ("start", "end") if time in values]
        if ends and not any(units.values()):
            units |= dict.fromkeys(ends, self._unnamed_unit(whole.file, values, names))
        times = {}
        for time, value in values.items():
            # A misread duration is caught against the audio. A misread start would just cut other speech.
            if time != "duration" and not self._decimal_commas and _GROUPED.fullmatch(value):
                raise ValueError(f"its {names[time]} {value} could be decimals or thousands. Write a point.")
            if units[time] == "frames":
                raise ValueError(
                    f"its {names[time]} counts frames. If those are samples: {self._in('samples', names)}."
                )
            times[time] = seconds(value, names[time], self._per_second(units[time], whole.file))
        # A duration may be that of the whole recording, but it is never far under the segment's.
        if len(times) == len(TIMES) and 0 < times["duration"] < (times["end"] - times["start"] - 1) / 2:
            stated = ", ".join(f"{names[time]} {values[time]}" for time in TIMES)
            raise ValueError(f"its times disagree: {stated}. Give all in seconds, with no mark between thousands.")
        return [times.get(time) for time in TIMES]

    def _unnamed_unit(self, file: str, values: Mapping[str, str], names: Mapping[str, str]) -> str:
        """Of the start and end. SpeechBrain counts them in samples, beside a duration in seconds that shows it."""
        last = "end" if "end" in values else "duration"
        if not (last in values and _WHOLE.fullmatch(values.get("start", "0")) and _WHOLE.fullmatch(values[last])):
            return ""
        start = float(values.get("start", "0"))
        length = float(values[last]) - (start if last == "end" else 0)
        header = self._header(file) if length > _SUSPECT_LENGTH else None
        if not header:
            return ""
        if last == "end" and "duration" in values:
            duration = seconds(values["duration"], names["duration"])
            for unit, rate in {"": 1, "ms": 1000, "samples": header.sample_rate}.items():
                if abs(length / rate - duration) <= 0.011 + 0.02 * duration:
                    return unit
        if header.seconds and start + length > 2 * header.seconds + MAX_OVERSHOOT:
            counted = {time: name for time, name in names.items() if time in ("start", last)}
            reason = (
                f"the segment from {start:.0f} to {start + length:.0f} runs past the recording's end at "
                f"{header.seconds:.2f} s. If those are samples, add {self._in('samples', counted)}; "
                f"if milliseconds, {self._in('ms', counted)}."
            )
            raise BadFile(file, "segment past the end", reason)
        return ""

    def _in(self, unit: str, names: Mapping[str, str]) -> str:
        return self._advise({f"{time}_{unit}": name for time, name in names.items()})

    def _per_second(self, unit: str, file: str) -> int:
        if unit != "samples":
            return 1000 if unit == "ms" else 1
        return (self._header(file) or read_header(file)).sample_rate  # The second raises what is wrong with it.

    def _channel(self, whole: Utterance, record: Mapping[str, Any], keys: Mapping[str, str]) -> int | None:
        key = keys.get("channel") or keys.get("channel_from_1")
        if not key:
            return None
        header = self._header(whole.file)
        if header and header.channels == 1:
            return None  # It names the side of a call that this file was split from, or a broadcaster.
        value = record.get(key)
        listed = [str(one).strip().lower() for one in (value if isinstance(value, list) else [value])]
        if _is_empty(value):
            self._blanks[whole.where] = key
            return None
        name = ",".join(listed)
        if name in _ALL_CHANNELS or (header and len(set(listed)) == header.channels):
            return None
        if name in _SIDES:
            return _SIDES[name]
        first = 0 if "channel" in keys else 1
        if _WHOLE.fullmatch(name) and float(name) >= first:
            channel = int(float(name)) - first
            self._has_channel_0 |= channel == 0
            if header and channel == header.channels and not first:
                self._counts_from_1 = (
                    f"{whole.where} has {key} {channel}, and no line has 0, from which Keel counts. "
                    f"If the list counts from 1, add {self._advise({'channel_from_1': key})}."
                )
            return channel
        if not header:
            return None  # The scan will say what is wrong with the file.
        reason = (
            f"its {key} is {name[:40]!r}. Give a number from {first}, or left or right. "
            f"If it is no channel of the audio, add {self._advise({'channel': SKIP})}."
        )
        self._channel_names[whole.where] = name, reason
        return None


def header_of(file: str) -> Header | None:
    try:
        return read_header(file)
    except BadFile:
        return None


def _is_empty(value: Any) -> bool:
    return value is None or not str(value).strip()
