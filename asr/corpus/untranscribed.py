"""Reads audio that needs no transcript: unpaired speech, noises and room responses."""

import dataclasses
import itertools
from pathlib import Path

from asr.corpus import folders, read_corpus
from asr.corpus.records import Records
from asr.corpus.utterance import Utterance, is_audio_name
from common.data.lists import read_lines
from common.io.errors import Refusal


def read_untranscribed(source: str, data_root: str = "", allow_commands: bool = False) -> list[Utterance]:
    """From one audio file, a folder of them, a list of one path a line, or any manifest."""
    path = Path(source).expanduser().absolute()
    if path.is_dir():
        files = list(filter(is_audio_name, folders.walk(path)))
        if (path / "wav.scp").exists() and ((path / "segments").exists() or not files):
            return read_corpus(source, data_root, allow_commands, transcribed=False)
        if not files:
            raise Refusal(f"{source} holds no audio files. Name a folder that does, or a list of them.")
        return list(map(Utterance, files))
    if is_audio_name(path.name):
        return [Utterance(str(path))]
    top = [line.strip() for _, line in itertools.islice(read_lines(path), 5)]
    if top and all(map(is_audio_name, top)) and path.name != "wav.scp":
        locate = Records(path, data_root).locate
        return [Utterance(locate(line.strip()), where=f"{path}:{number}") for number, line in read_lines(path)]
    return list(map(_excuse_missing_text, read_corpus(source, data_root, allow_commands, transcribed=False)))


def _excuse_missing_text(utterance: Utterance) -> Utterance:
    if utterance.fault and utterance.fault.kind == "no transcript":
        return dataclasses.replace(utterance, fault=None)
    return utterance
