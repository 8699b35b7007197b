"""Reads audio that needs no transcript: unpaired speech, noises and room responses."""

import dataclasses
import itertools
from pathlib import Path

from asr.corpus import folders, parquet, read_corpus
from asr.corpus.records import Records
from asr.corpus.utterance import Utterance, is_audio_name
from common.data.lists import read_lines
from common.io.errors import Refusal


def read_untranscribed(
    source: str, data_root: str = "", allow_commands: bool = False, columns: str = ""
) -> list[Utterance]:
    """From one audio file, a folder of them, a list of one path a line, or any manifest."""
    path = Path(source).expanduser().absolute()
    if is_audio_name(path.name) and not path.is_dir():
        return [Utterance(str(path))]
    if path.is_dir():
        everything = folders.walk(path)
        files = folders.audio_files(everything)
        is_kaldi = (path / "wav.scp").exists() and ((path / "segments").exists() or not files)
        if files and not is_kaldi:
            return list(map(Utterance, files))
        if not (is_kaldi or parquet.splits(everything)):
            raise Refusal(f"{source} holds no audio files. Name a folder that does, or a list of them.")
    elif path.suffix.lower() != parquet.SUFFIX and path.name != "wav.scp":
        top = [line.strip() for _, line in itertools.islice(read_lines(path), 5)]
        if top and all(is_audio_name(line) and "\t" not in line and "|" not in line for line in top):
            locate = Records(path, data_root).locate
            return [Utterance(locate(line.strip()), where=f"{path}:{number}") for number, line in read_lines(path)]
    utterances = read_corpus(source, data_root, allow_commands, transcribed=False, columns=columns)
    return list(map(_excuse_missing_text, utterances))


def _excuse_missing_text(utterance: Utterance) -> Utterance:
    if utterance.fault and utterance.fault.kind == "no transcript":
        return dataclasses.replace(utterance, fault=None)
    return utterance
