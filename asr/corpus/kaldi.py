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
    value: str  # The rest of its line, after the id.
    where: str  # The file and the line.


def read(folder: Path, data_root: str, allow_commands: bool, transcribed: bool = True) -> Iterator[Utterance]:
    if transcribed and not (folder / "text").exists():
        raise Refusal(f"{folder} has a wav.scp but no file named text. Add one, of `id transcript` lines.")
    tables = _Tables(folder, data_root, allow_commands)
    untranscribed = dict(tables.segments if tables.is_segmented else tables.recordings)
    if not transcribed:
        for key, entry in untranscribed.items():
            yield tables.utterance(key, "", entry.where)
        return
    for key, entry in _entries(folder / "text"):
        untranscribed.pop(key, None)
        yield tables.utterance(key, entry.value, entry.where)
    for key, entry in untranscribed.items():
        reason = f"{folder / 'text'} has no line for {key}."
        yield tables.utterance(key, "", entry.where).failed("no transcript", reason)


class _Tables:
    """All the files of a data folder but `text`, each by id."""

    def __init__(self, folder: Path, data_root: str, allow_commands: bool) -> None:
        self._folder = folder
        self._allow_commands = allow_commands
        self._records = Records(folder / "wav.scp", data_root)
        self.recordings = _table(folder / "wav.scp")
        self.segments = _table(folder / "segments")
        self.is_segmented = (folder / "segments").exists()
        self._speakers = _table(folder / "utt2spk")
        self._durations = _table(folder / "utt2dur")

    def utterance(self, key: str, text: str, where: str) -> Utterance:
        found = Utterance(key, text, speaker=self._speaker(key), where=where)
        recording = key
        times: list[str] = []
        if self.is_segmented:
            if key not in self.segments:
                return found.failed("no audio", f"{self._folder / 'segments'} has no line for {key}.")
            recording, *times = _id(self.segments[key].value).split() or [""]
        if recording not in self.recordings:
            return found.failed("no audio", f"{self._folder / 'wav.scp'} has no line for {recording}.")

        listing = self.segments[key] if self.is_segmented else self.recordings[key]
        found = dataclasses.replace(found, where=listing.where)
        name = self.recordings[recording].value
        if name.endswith("|"):
            found = dataclasses.replace(found, file=name[:-1].strip()).from_command(self._allow_commands)
        elif re.search(r"\.ark:\d+$", name):
            return found.failed("no audio", f"{name} is in a Kaldi archive. Write it out with wav-copy.")
        else:
            found = dataclasses.replace(found, file=self._records.locate(name))

        try:
            if self.is_segmented:
                return _segment(found, times)
            if key in self._durations:
                return dataclasses.replace(found, duration=seconds(self._durations[key].value, "utt2dur entry"))
        except ValueError as error:
            return found.failed("bad time", str(error))
        return found

    def _speaker(self, key: str) -> str:
        """Kaldi's way to say that speakers are unknown is to give each utterance its own."""
        entry = self._speakers.get(key)
        return entry.value if entry and entry.value != key else ""


def _segment(utterance: Utterance, times: list[str]) -> Utterance:
    """`times` is a start, an end (-1 for the recording's own) and perhaps a channel."""
    if len(times) not in (2, 3) or not all(channel.isdecimal() for channel in times[2:]):
        raise ValueError("a line of segments must be `utterance recording start end`.")
    start = seconds(times[0], "start")
    length = None if re.fullmatch(r"-1([.,]0*)?", times[1]) else seconds(times[1], "end") - start
    channel = int(times[2]) if len(times) == 3 else None
    return dataclasses.replace(utterance, channel=channel).segment(start, length)


def _table(path: Path) -> dict[str, _Entry]:
    return dict(_entries(path)) if path.exists() else {}


def _entries(path: Path) -> Iterator[tuple[str, _Entry]]:
    seen: dict[str, _Entry] = {}
    for number, line in read_lines(path):
        key, *rest = line.strip().split(maxsplit=1)
        key = _id(key)
        entry = _Entry("".join(rest), f"{path}:{number}")
        first = seen.setdefault(key, entry)
        if first.value != entry.value:
            raise Refusal(f"{entry.where} and {first.where} give {key} different values. Remove one.")
        yield key, entry


def _id(name: str) -> str:
    """Ids made from a Mac's file names are NFD, and those that were typed are NFC."""
    return unicodedata.normalize("NFC", name)
