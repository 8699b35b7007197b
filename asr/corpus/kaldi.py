"""Kaldi data folders: `wav.scp` and `text`, with `segments`, `utt2spk` and `utt2dur` where they exist."""

import dataclasses
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from asr.corpus.records import Records
from asr.corpus.utterance import Utterance, seconds
from common.data.lists import read_lines
from common.io.errors import Refusal


class _Entry(NamedTuple):
    value: str
    where: str


def read(folder: Path, data_root: str, allow_commands: bool, transcribed: bool = True) -> Iterator[Utterance]:
    if transcribed and not (folder / "text").exists():
        raise Refusal(f"{folder} has a wav.scp but no file named text. Add one, of `id transcript` lines.")
    records = Records(folder / "wav.scp", data_root)
    recordings, segments, speakers, durations = (
        _table(folder / name) for name in ("wav.scp", "segments", "utt2spk", "utt2dur")
    )
    segmented = (folder / "segments").exists()

    def utterance(key: str, text: str, where: str) -> Utterance:
        # Kaldi's way to say that speakers are unknown is to give each utterance its own.
        speaker = speakers[key].value if key in speakers and speakers[key].value != key else ""
        found = Utterance(key, text, speaker=speaker, where=where)
        if segmented and key not in segments:
            return found.failed("no audio", f"{folder / 'segments'} has no line for {key}.")
        recording, *times = (_id(segments[key].value).split() or [""]) if segmented else [key]
        if recording not in recordings:
            return found.failed("no audio", f"{folder / 'wav.scp'} has no line for {recording}.")
        name = recordings[recording].value
        found = dataclasses.replace(found, where=(segments[key] if segmented else recordings[key]).where)
        if name.endswith("|"):
            found = dataclasses.replace(found, file=name[:-1].strip()).from_command(allow_commands)
        elif re.search(r"\.ark:\d+$", name):
            return found.failed("no audio", f"{name} is in a Kaldi archive. Write it out with wav-copy.")
        else:
            found = dataclasses.replace(found, file=records.locate(name))
        try:
            if segmented:
                return _segment(found, times)
            if key in durations:
                return dataclasses.replace(found, duration=seconds(durations[key].value, "utt2dur entry"))
        except ValueError as error:
            return found.failed("bad time", str(error))
        return found

    untranscribed = dict(segments if segmented else recordings)
    if not transcribed:
        yield from (utterance(key, "", entry.where) for key, entry in untranscribed.items())
        return
    for key, entry in _entries(folder / "text"):
        untranscribed.pop(key, None)
        yield utterance(key, *entry)
    for key, entry in untranscribed.items():
        yield utterance(key, "", entry.where).failed("no transcript", f"{folder / 'text'} has no line for {key}.")


def _segment(utterance: Utterance, times: list[str]) -> Utterance:
    """`times` is a start, an end (-1 for the recording's own) and perhaps a channel."""
    if len(times) not in (2, 3) or not all(channel.isdecimal() for channel in times[2:]):
        raise ValueError("a line of segments must be `utterance recording start end`.")
    start = seconds(times[0], "start")
    length = None if re.fullmatch(r"-1([.,]0*)?", times[1]) else seconds(times[1], "end") - start
    return dataclasses.replace(utterance, channel=int(times[2]) if times[2:] else None).segment(start, length)


def _table(path: Path) -> dict[str, _Entry]:
    return dict(_entries(path)) if path.exists() else {}


def _entries(path: Path) -> Iterator[tuple[str, _Entry]]:
    seen: dict[str, _Entry] = {}
    for number, line in read_lines(path):
        key, *rest = line.strip().split(maxsplit=1)
        key, entry = _id(key), _Entry("".join(rest), f"{path}:{number}")
        if (first := seen.setdefault(key, entry)).value != entry.value:
            raise Refusal(f"{entry.where} and {first.where} give {key} different values. Remove one.")
        yield key, entry


def _id(name: str) -> str:
    """Ids made from a Mac's file names are NFD, and those that were typed are NFC."""
    return unicodedata.normalize("NFC", name)
