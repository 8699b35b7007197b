"""CMU Sphinx lists: `etc/X.fileids` beside `etc/X.transcription`, with the audio under `wav/`."""

import collections
import re
from collections.abc import Iterator
from pathlib import Path

from asr.corpus.utterance import AUDIO_SUFFIXES, Utterance
from common.data.lists import Resolver, read_lines

_LINE = re.compile(r"(.*)\(([^()]*)\)\s*")
# Sentence ends, silence, noises such as ++UM++, and the number of a pronunciation, as in A(2).
_MARKUP = re.compile(r"</?s>|<sil>|\+\+\w+\+\+|(?<=\S)\(\d+\)", re.IGNORECASE)


def read(path: Path, data_root: str) -> Iterator[Utterance]:
    """Pairs by the id that ends each transcript, so one lost line doesn't shift all the rest."""
    fileids, transcription = path.with_suffix(".fileids"), path.with_suffix(".transcription")
    resolve = Resolver(path.parent, data_root)
    texts: dict[str, list[tuple[str, str]]] = collections.defaultdict(list)
    for number, line in read_lines(transcription):
        text, key = found.groups() if (found := _LINE.fullmatch(line)) else (line, "")
        texts[_stem(key)].append((_MARKUP.sub(" ", text), f"{transcription}:{number}"))
    names = [(number, line.strip().replace("\\", "/")) for number, line in read_lines(fileids)]
    # Speakers' folders may share ids. Their order pairs those, but only if none is lost.
    listed = collections.Counter(_stem(name) for _, name in names)
    uneven = {key for key, count in listed.items() if count != len(texts[key])}

    for number, name in names:
        tries = (f"{folder}{name}{suffix}" for folder in ("../wav/", "") for suffix in (*AUDIO_SUFFIXES, ""))
        file = next(filter(None, map(resolve.find, tries)), None) or resolve(f"../wav/{name}.wav")
        key, speaker, where = _stem(name), name.rpartition("/")[0].rpartition("/")[2], f"{fileids}:{number}"
        if key in uneven:
            reason = f"{transcription} has {len(texts[key])} lines that end in ({key}), not {listed[key]}."
            yield Utterance(file, where=where).failed("no transcript", reason)
        else:
            yield Utterance(file, texts[key].pop(0)[0], speaker=speaker, where=where)
    for key, left in texts.items():
        for text, where in left if key not in listed else ():
            reason = f"{fileids} does not list {key}." if key else "the line does not end in an (id)."
            yield Utterance(str(transcription), text, where=where).failed("no audio", reason)


def _stem(name: str) -> str:
    return name.strip().rpartition("/")[2].lower()
