"""Transcripts for a list that has none: in one file beside the list, or in one beside each clip."""

import dataclasses
import os
import unicodedata
from pathlib import Path, PurePath

from asr.corpus import folders
from asr.corpus.utterance import Utterance, is_audio_name
from common.data.lists import read_lines
from common.io.console import count
from common.io.errors import Refusal

_SUFFIXES = ".wrd", ".txt", ".text", ".trans"


def find(path: Path) -> Path | None:
    """The file beside the list at `path` that may hold its transcripts."""
    candidates = [*(path.with_suffix(suffix) for suffix in _SUFFIXES), path.with_name("text")]
    return next((file for file in candidates if file != path and file.is_file()), None)


def with_transcripts(path: Path, utterances: list[Utterance]) -> list[Utterance]:
    companion = find(path)
    if companion:
        return _from_lines(path, companion, utterances)
    sidecars = [_sidecar(utterance.file) for utterance in utterances]
    if utterances and not any(sidecars):
        raise Refusal(
            f"{path} has no column of transcripts, there is no {path.stem}.wrd or {path.stem}.txt beside it, and its "
            "audio has no .txt or .lab of the same name. If a column has them, say which, as --columns=audio,text."
        )
    return list(map(_from_sidecar, utterances, sidecars))


def _from_lines(path: Path, companion: Path, utterances: list[Utterance]) -> list[Utterance]:
    """By id, if its lines start with the audio files' names. Else line for line, as fairseq has them."""
    lines = dict(read_lines(companion))
    ids = [_id(utterance.file) for utterance in utterances]
    keyed = [[*line.replace("|", " ", 1).split(maxsplit=1), "", ""][:2] for line in lines.values()]
    by_id = {_id(key): text for key, text in keyed}
    if 2 * len(by_id.keys() & ids) > min(len(by_id), len(ids)) and any(by_id.values()):
        if len(set(ids)) < len(ids) or len(by_id) < len(keyed):
            raise Refusal(f"some names occur twice in {path} or {companion}, so they can't be paired. Make one list.")
        reason = f"{companion} has no line for it."
        return [
            dataclasses.replace(one, text=by_id[key]) if key in by_id else one.failed("no transcript", reason)
            for one, key in zip(utterances, ids, strict=True)
        ]
    if len(lines) == len(utterances):
        texts = list(lines.values())
    elif max(lines, default=0) == len(utterances):  # A blank line is a clip in which nothing is said.
        texts = [lines.get(number + 1, "") for number in range(len(utterances))]
    else:
        sizes = f"{count(len(lines), 'line')} for the {count(len(utterances), 'clip')} of {path}"
        raise Refusal(f"{companion} has {sizes}, so they can't be paired. Give it a line for each, in order.")
    return [dataclasses.replace(one, text=text) for one, text in zip(utterances, texts, strict=True)]


def _id(name: str) -> str:
    path = PurePath(unicodedata.normalize("NFC", name))
    return path.stem if is_audio_name(name) else path.name


def _sidecar(file: str) -> str:
    candidates = (file.rpartition(".")[0] + suffix for suffix in folders.SIDECARS)
    return next(filter(os.path.isfile, candidates), "")


def _from_sidecar(utterance: Utterance, sidecar: str) -> Utterance:
    if utterance.fault:
        return utterance
    if not sidecar:
        return utterance.failed("no transcript", "it has no .txt or .lab of the same name beside it.")
    try:
        return dataclasses.replace(utterance, text=folders.read_transcript(sidecar))
    except Refusal as refusal:
        return utterance.failed("unreadable transcript", str(refusal))
