"""Turns one record of named fields, from JSON, a table or Parquet, into an utterance."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from asr.audio import archives, embedded
from asr.corpus import folders
from asr.corpus.columns import NAMES as NAMES
from asr.corpus.columns import SKIP, Columns, family, quoted_flag
from asr.corpus.columns import plain_name as plain_name
from asr.corpus.columns import roles as roles
from asr.corpus.selection import Selector
from asr.corpus.utterance import AUDIO_SUFFIXES, Utterance, is_audio_name
from common.data.lists import Resolver
from common.io.errors import BadFile, Refusal

_ROOT_VARIABLE = re.compile(r"^\$?\{?data_(root|folder)}?/")  # SpeechBrain's.
# Where a bare name is looked for, in order. Common Voice, LJSpeech and Piper keep the audio in a folder by the list.
_AUDIO_FOLDERS = "clips/", "wavs/", "", "wav/", "audio/"


class Records:
    """Reads the records of the list at `path`. `decimal_commas` settles that 1,250 is not over a thousand."""

    def __init__(
        self,
        path: Path,
        data_root: str,
        *,
        decimal_commas: bool = False,
        columns: Columns = Columns(),  # noqa: B008
        transcribed: bool = True,
    ) -> None:
        self._path = path
        self._resolve = Resolver(path.parent, data_root)
        roots = [path.parent, Path(data_root)] if data_root else [path.parent]
        self._folders = [name for name in _AUDIO_FOLDERS if any((root / name).is_dir() for root in roots)]
        self._tarred = path.name.startswith("tarred_audio")
        self._columns = columns
        self._transcribed = transcribed
        self._selector = Selector(self._advise, decimal_commas)
        self._header: Sequence[str] = ()
        self._keys: dict[str, str] = {}

    def assign(self, keys: dict[str, str], header: Sequence[str]) -> None:
        """Gives the roles to these `keys` of a table's `header`, whatever their names."""
        self._keys = keys
        self._header = header

    def utterance(self, record: Mapping[str, Any], where: str) -> Utterance:
        keys = self._keys or self._columns.by_name(tuple(record))
        fields = {role: record.get(key) for role, key in keys.items()}
        audio = fields.get("audio")
        text = fields.get("text", fields.get("text_file")) if self._transcribed else ""
        listed = text if isinstance(text, str) else ""
        if isinstance(audio, dict):  # Hugging Face's {"path": ..., "bytes": ...}.
            audio = audio.get("path")
        if not isinstance(audio, str) or not audio.strip():
            unnamed = Utterance(str(self._path), listed, where=where)
            return unnamed.failed("malformed line", self._lacks("audio", record, keys))
        file = self._locate(audio.strip(), record.get("shard_id"))
        speaker = str(fields.get("speaker") or "").strip()
        if not isinstance(text, str):
            whole = Utterance(file, "", 0.0, speaker, where)
            return self._selector.select(whole, record, keys).failed("no transcript", self._lacks("text", record, keys))
        try:
            listed = self._transcript(listed, is_path=self._transcribed and "text_file" in keys)
        except Refusal as refusal:
            return Utterance(file, where=where).failed("unreadable transcript", str(refusal))
        return self._selector.select(Utterance(file, listed, 0.0, speaker, where), record, keys)

    def settle(self, utterances: Iterable[Utterance]) -> list[Utterance]:
        """All the list's utterances, with the faults that only the whole of it shows."""
        return self._selector.settle(utterances)

    def locate(self, name: str) -> str:
        """The audio that the list calls `name`, or the best guess at it."""
        archive, member = archives.split(name)
        if member is not None:
            return f"tar:{self._resolve(archive)}#{member}"
        cell = embedded.cell_of(name)
        if cell:
            return name.replace(cell.file, self._resolve(cell.file), 1)
        name = _ROOT_VARIABLE.sub("", name)
        return self.find(name) or self._resolve(self._places(name)[0])

    def find(self, name: str) -> str | None:
        """The audio file that `name` stands for, perhaps without its folder or suffix, if there is one."""
        suffixes = ("",) if is_audio_name(name) else ("", *AUDIO_SUFFIXES)
        paths = (self._resolve.find(place + suffix) for place in self._places(name) for suffix in suffixes)
        return next(filter(None, paths), None)

    def _places(self, name: str) -> list[str]:
        return [name] if "/" in name else [folder + name for folder in self._folders]

    def _transcript(self, text: str, is_path: bool) -> str:
        """`text`, or what is in the file that it names."""
        name = text.strip()
        if not (is_path or folders.is_transcript_name(name)):
            return text
        name = _ROOT_VARIABLE.sub("", name)
        if not is_path and " " in name and not self._resolve.find(name):
            return text  # A sentence that ends in a file's name.
        return folders.read_transcript(self._resolve(name))

    def _advise(self, changes: Mapping[str, str]) -> str:
        """The `--columns` that gives these roles to these keys."""
        if not self._header:
            return self._columns.flag(changes)
        kept = {role: key for role, key in self._keys.items() if family(role) not in map(family, changes)}
        role_of = {key: role for role, key in (kept | dict(changes)).items()}
        return quoted_flag([role_of.get(key, SKIP) for key in self._header])

    def _lacks(self, role: str, record: Mapping[str, Any], keys: Mapping[str, str]) -> str:
        if keys.get(role) in record:
            return f"its {keys[role]} is empty, or is not a string."
        return (
            f"the line has no {keys.get(role, role)} field. Name it {NAMES[role][0]}, or add "
            f"{self._advise({role: 'FIELD'})}; the line's fields are: {', '.join(list(record)[:12])[:200] or 'none'}."
        )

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
