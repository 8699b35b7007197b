"""Detects a corpus's format, and reads its list of utterances without decoding any audio."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from asr.corpus import folders, jsonl, kaldi, parquet, sphinx, table
from asr.corpus.columns import Columns
from asr.corpus.utterance import Utterance, is_audio_name
from common.data.lists import read_lines
from common.io.errors import Refusal

__all__ = ["Utterance", "read_corpus"]

# A folder that has one of these is read through it, whatever else it holds.
_OWN_LISTS = ("metadata.csv", "metadata.jsonl", "tarred_audio_manifest.json")
_LIST_SUFFIXES = (".jsonl", ".json", ".jsonl.gz", ".json.gz", ".csv", ".tsv", ".list", ".fileids", "/wav.scp")
_MOST_LISTS_SHOWN = 8


def read_corpus(
    manifest: str,
    data_root: str = "",
    allow_commands: bool = False,
    *,
    transcribed: bool = True,
    extra_fields: Sequence[str] = (),
    columns: str = "",
    channel: int = -1,
    first_release: bool = False,
) -> list[Utterance]:
    """Every entry of the list or folder `manifest`, in order. One that can't be used has a `fault`.

    With `transcribed=False`, a list needs no text. A list of fields also gives its `extra_fields`.
    `columns` and `channel` are as the flags. `first_release` is for resuming a run of that release.
    """
    if not manifest:
        raise Refusal("a manifest's name is empty. Name a list or a folder.")
    path = Path(manifest).expanduser()
    roles = dataclasses.replace(Columns.parse(columns), first_release=first_release)
    reader = _Reader(data_root, allow_commands, transcribed, extra_fields, roles)
    utterances = list(reader.folder(path) if path.is_dir() else reader.file(path))
    if not utterances:
        raise Refusal(f"{manifest} lists no utterances.")
    return on_channel(utterances, channel)


def on_channel(utterances: list[Utterance], channel: int) -> list[Utterance]:
    """Gives `channel` to those that have none, unless it is -1."""
    if channel < 0:
        return utterances
    return [dataclasses.replace(one, channel=channel) if one.channel is None else one for one in utterances]


@dataclasses.dataclass(frozen=True)
class _Reader:
    data_root: str
    allow_commands: bool
    transcribed: bool
    extra_fields: Sequence[str]
    columns: Columns

    def file(self, path: Path) -> Iterator[Utterance]:
        if is_audio_name(path.name):
            raise Refusal(f"{path} is audio, not a list. Name a manifest, or a folder of audio and transcripts.")
        if path.suffix.lower() == parquet.SUFFIX:
            return parquet.read(path, self.data_root, self.transcribed, self.extra_fields, self.columns)
        top = [line.strip() for _, line in itertools.islice(read_lines(path), 5)]
        if path.name in ("wav.scp", "text", "segments") and path.with_name("wav.scp").exists():
            return self.folder(path.parent)
        if path.suffix in (".fileids", ".transcription"):
            return sphinx.read(path, self.data_root)
        if path.name.endswith(".trans.txt"):
            return folders.read_librispeech(path.parent, folders.walk(path.parent))
        if not top:
            return iter(())
        if top[0] in ("[", "{") or top[0].replace(" ", "").startswith("[{"):
            raise Refusal(f"{path} is one JSON document. Put one object on each line, as jq -c '.[]' does.")
        has_json_object = any(line.startswith("{") and '"' in line and ":" in line for line in top)
        if has_json_object or (top[0].startswith("{") and not top[0].startswith("{data_")):
            options = self.transcribed, self.extra_fields, self.columns
            return jsonl.read(path, self.data_root, self.allow_commands, *options)
        return table.read(path, self.data_root, self.transcribed, self.extra_fields, self.columns)

    def folder(self, folder: Path) -> Iterator[Utterance]:
        if (folder / "wav.scp").exists():
            return kaldi.read(folder, self.data_root, self.allow_commands, self.transcribed)
        lists = [str(folder / name) for name in _OWN_LISTS if (folder / name).exists()]
        if not lists:
            files = folders.walk(folder)
            if any(file.endswith(".trans.txt") for file in files):
                return folders.read_librispeech(folder, files)
            if folders.has_sidecars(files):
                return folders.read_sidecars(folder, files)
            lists = [file for file in files if file.lower().endswith(_LIST_SUFFIXES)]
            if len(lists) != 1 or lists[0].endswith(".json"):  # Beside Parquet, that only describes the data set.
                lists = parquet.splits(files) or lists
        if len(lists) == 1:
            return self.file(Path(lists[0]))
        if lists:
            shown = "".join(f"\n  {name}" for name in lists[:_MOST_LISTS_SHOWN])
            if len(lists) > _MOST_LISTS_SHOWN:
                shown += "\n  ..."
            raise Refusal(f"{folder} holds {len(lists):,} lists. Name the one that you mean:{shown}")
        raise Refusal(
            f"{folder} holds no corpus that Keel reads: no wav.scp, no *.trans.txt, no JSON-lines, CSV, TSV or Parquet "
            "list, and no audio with a .txt or .lab of the same name. Name the list itself."
        )
