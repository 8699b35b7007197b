"""Turns one record of named fields, from JSON or a table, into an utterance."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from asr.audio import archives
from asr.corpus.utterance import AUDIO_SUFFIXES, Utterance, is_audio_name, seconds
from common.data.lists import Resolver
from common.io.errors import BadFile, Refusal

# What toolkits call each field. The first that a record has wins: WeNet has both `wav` and `key`,
# and it is only for MXNet that `key` is the audio.
NAMES = {
    role: names.split()
    for role, names in {
        "audio": "audio_filepath wav_filename wav audio file_name path audio_path audio_file wav_path "
        "filename file_path filepath file feat key",
        "text": "text txt sentence transcript transcription normalized_text",
        "duration": "duration",
        "start": "offset start start_time begin begin_time",
        "end": "end end_time stop stop_time",
        "speaker": "speaker speaker_id client_id spk spk_id",
    }.items()
}
_GROUPED = re.compile(r"[1-9]\d{0,2},\d{3}")


def plain_name(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip().lower())


@functools.lru_cache(maxsize=256)
def roles(keys: tuple[str, ...]) -> dict[str, str]:
    """Which of `keys` plays each role in `NAMES`, whatever its case."""
    plain = {plain_name(key): key for key in keys}
    found = {role: [plain[name] for name in names if name in plain] for role, names in NAMES.items()}
    return {role: matches[0] for role, matches in found.items() if matches}


class Records:
    """Reads the records of the list at `path`. `decimal_commas` settles that 1,250 is not over a thousand."""

    def __init__(self, path: Path, data_root: str, *, decimal_commas: bool = False) -> None:
        self._path = path
        self._resolve = Resolver(path.parent, data_root)
        # Common Voice and LJSpeech list bare names, and keep the audio in a folder beside the list.
        places = [path.parent, Path(data_root)] if data_root else [path.parent]
        self._folders = [f"{name}/" for name in ("clips", "wavs") if any((p / name).is_dir() for p in places)]
        self._decimal_commas = decimal_commas
        self._tarred = path.name.startswith("tarred_audio")

    def utterance(self, record: Mapping[str, Any], where: str) -> Utterance:
        keys = roles(tuple(record))
        fields = {role: record[key] for role, key in keys.items()}
        audio = fields.get("audio")
        text = fields.get("text")
        speaker = fields.get("speaker")
        if isinstance(audio, dict):  # Hugging Face's {"path": ..., "bytes": ...}.
            audio = audio.get("path")
        if not isinstance(audio, str) or not audio.strip():
            unnamed = Utterance(str(self._path), text if isinstance(text, str) else "", where=where)
            return unnamed.failed("malformed line", _lacks("audio", record))
        file = self._locate(audio.strip(), record.get("shard_id"))
        listed = text if isinstance(text, str) else ""
        try:
            start, end, duration = self._times(record, keys)
        except ValueError as error:
            return Utterance(file, listed, where=where).failed("bad time", str(error))
        utterance = Utterance(file, listed, duration or 0.0, str(speaker or "").strip(), where)
        if end is not None:
            utterance = utterance.segment(start or 0.0, end - (start or 0.0))
        elif start is not None:  # Only beside an offset does a duration select audio. Alone, it is a claim to check.
            utterance = utterance.segment(start, duration)
        return utterance if isinstance(text, str) else utterance.failed("no transcript", _lacks("text", record))

    def locate(self, name: str) -> str:
        """The audio that the list calls `name`, or the best guess at it."""
        archive, member = archives.split(name)
        if member is not None:
            return f"tar:{self._resolve(archive)}#{member}"
        suffixes = ("",) if is_audio_name(name) else ("", *AUDIO_SUFFIXES)
        folders = [""] if "/" in name else [*self._folders, ""]
        for folder in folders:
            for suffix in suffixes:
                path = self._resolve.find(folder + name + suffix)
                if path:
                    return path
        return self._resolve(folders[0] + name)

    def _times(self, record: Mapping[str, Any], keys: dict[str, str]) -> list[float | None]:
        """The start, end and duration, each None where the record gives none."""
        times: list[float | None] = []
        for role in "start", "end", "duration":
            value = record[keys[role]] if role in keys else None
            # A misread duration is caught against the audio. A misread start would just cut other speech.
            if value and role != "duration" and not self._decimal_commas and _GROUPED.fullmatch(str(value)):
                raise ValueError(f"its {keys[role]} {value} could be decimals or thousands. Write a point.")
            times.append(None if value in (None, "") else seconds(value, keys[role]))
        return times

    def _locate(self, name: str, shard: object) -> str:
        if (shard is None and not self._tarred) or not self._shards:
            return self.locate(name)
        # NeMo lists the second segment of a.wav as a-sub1.wav, and may store only a.wav.
        for member in name, re.sub(r"-sub\d+(?=\.\w+$|$)", "", name):
            holders = self._shards.get(archives.member_key(member))
            if holders:
                own = [archive for archive in holders if archive.endswith(f"_{shard}.tar")]
                return f"tar:{(own or holders)[0]}#{member}"
        return self.locate(name)

    @functools.cached_property
    def _shards(self) -> dict[str, list[str]]:
        """The archives of a NeMo tarred set that hold each member."""
        folder = self._path.absolute().parent
        holders: dict[str, list[str]] = {}
        for archive in sorted((folder.parent if folder.name == "sharded_manifests" else folder).glob("*.tar")):
            try:
                for member in archives.members(str(archive)):
                    holders.setdefault(member, []).append(str(archive))
            except (BadFile, OSError) as error:
                raise Refusal(f"can't read a shard of {self._path}: {error}") from error
        return holders


def _lacks(role: str, record: Mapping[str, Any]) -> str:
    key = roles(tuple(record)).get(role)
    if key:
        return f"its {key} is empty, or is not a string."
    keys = ", ".join(list(record)[:12])[:200] or "none"
    return f"the line has no {role} field. Name it {NAMES[role][0]}; the line's fields are: {keys}."
