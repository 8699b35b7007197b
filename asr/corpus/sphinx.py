"""CMU Sphinx lists: `etc/X.fileids` beside `etc/X.transcription`, with the audio under `wav/`."""

import collections
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from asr.corpus.utterance import AUDIO_SUFFIXES, Utterance
from common.data.lists import Resolver, read_lines

_LINE = re.compile(r"(.*)\(([^()]*)\)\s*")  # A transcript, and then its (id).
# Sentence ends, silence, noises such as ++UM++, and the number of a pronunciation, as in A(2).
_MARKUP = re.compile(r"</?s>|<sil>|\+\+\w+\+\+|(?<=\S)\(\d+\)", re.IGNORECASE)


class _Transcript(NamedTuple):
    text: str
    where: str  # The file and the line.


def read(path: Path, data_root: str) -> Iterator[Utterance]:
    """Pairs by the id that ends each transcript, so one lost line doesn't shift all the rest."""
    fileids = path.with_suffix(".fileids")
    transcription = path.with_suffix(".transcription")
    resolve = Resolver(path.parent, data_root)
    transcripts = _read_transcripts(transcription)
    names = [(number, line.strip().replace("\\", "/")) for number, line in read_lines(fileids)]
    # Speakers' folders may share ids. Their order pairs those, but only if none is lost.
    listed = collections.Counter(_id(name) for _, name in names)
    uneven = {key for key, count in listed.items() if count != len(transcripts[key])}

    for number, name in names:
        file = _find_audio(name, resolve)
        key = _id(name)
        where = f"{fileids}:{number}"
        if key in uneven:
            reason = f"{transcription} has {len(transcripts[key])} lines that end in ({key}), not {listed[key]}."
            yield Utterance(file, where=where).failed("no transcript", reason)
        else:
            speaker = name.rpartition("/")[0].rpartition("/")[2]  # The folder that holds the clip.
            yield Utterance(file, transcripts[key].pop(0).text, speaker=speaker, where=where)

    for key, unpaired in transcripts.items():
        if key in listed:
            continue
        reason = f"{fileids} does not list {key}." if key else "the line does not end in an (id)."
        for text, where in unpaired:
            yield Utterance(str(transcription), text, where=where).failed("no audio", reason)


def _read_transcripts(path: Path) -> collections.defaultdict[str, list[_Transcript]]:
    """By id. Lines that have none are under the empty one."""
    transcripts = collections.defaultdict(list)
    for number, line in read_lines(path):
        found = _LINE.fullmatch(line)
        text, name = found.groups() if found else (line, "")
        transcripts[_id(name)].append(_Transcript(_MARKUP.sub(" ", text), f"{path}:{number}"))
    return transcripts


def _find_audio(name: str, resolve: Resolver) -> str:
    """A .fileids gives no suffix. If no file is there, this is the usual path, for the message."""
    for folder in "../wav/", "":
        for suffix in *AUDIO_SUFFIXES, "":
            file = resolve.find(f"{folder}{name}{suffix}")
            if file:
                return file
    return resolve(f"../wav/{name}.wav")


def _id(name: str) -> str:
    return name.strip().rpartition("/")[2].lower()
