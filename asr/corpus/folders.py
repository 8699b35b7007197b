"""Folders with no list: the LibriSpeech layout, and audio with a `.txt` or `.lab` beside each file."""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from asr.corpus.utterance import COMMON_SUFFIXES, Utterance, is_audio_name
from common.data.lists import MAX_LINE, read_lines
from common.io.errors import Refusal
from common.io.files import walk as walk

SIDECARS = (".lab", ".txt")
_PROSE = re.compile("readme|licen[cs]e|copying|notes?$", re.IGNORECASE)  # Text files that are no transcripts.
_SAMPLE_TIMES = re.compile(r"\s*\d+\s+\d{3,}\s+")  # TIMIT and HTK start each line with two.


def read_librispeech(folder: Path, files: list[str]) -> Iterator[Utterance]:
    """`speaker/chapter/speaker-chapter.trans.txt` holds an `id transcript` line for each clip beside it."""
    lists = [Path(file) for file in files if file.endswith(".trans.txt")]
    inside = [path.relative_to(folder.absolute()).parts for path in lists]
    splits = sorted({"/".join(parts[:-3]) for parts in inside if len(parts) > 3})
    if len(splits) > 1:
        # Taking them all would put the test speakers into training.
        raise Refusal(f"{folder} holds several splits: {', '.join(splits)}. Name one, as {folder / splits[0]}.")
    audio = {_stem(file): file for file in reversed(audio_files(files))}
    listed = set()
    for path in lists:
        for number, line in read_lines(path):
            key, *text = line.split(maxsplit=1)
            flac = f"{path.parent}/{key}.flac"
            stem = _stem(flac)
            listed.add(stem)
            speaker = key.partition("-")[0]
            yield Utterance(audio.get(stem, flac), "".join(text), speaker=speaker, where=f"{path}:{number}")
    for stem in sorted(audio.keys() - listed):
        yield Utterance(audio[stem]).failed("no transcript", "no .trans.txt beside it has a line for it.")


def has_sidecars(files: list[str]) -> bool:
    stems = {_stem(file) for file in files if file.lower().endswith(SIDECARS)}
    return any(is_audio_name(file) and _stem(file) in stems for file in files)


def read_sidecars(folder: Path, files: list[str]) -> Iterator[Utterance]:
    """Takes the folder that holds a clip as its speaker, as forced aligners do."""
    sidecars: dict[str, list[str]] = {}
    for file in files:
        if file.lower().endswith(SIDECARS):
            sidecars.setdefault(_stem(file), []).append(file)
    audio = audio_files(files)
    # Videos of which none has a transcript are what the clips were cut from.
    wanted = (*COMMON_SUFFIXES, *{Path(file).suffix.lower() for file in audio if _stem(file) in sidecars})
    for file in audio:
        if file.lower().endswith(wanted):
            yield _with_sidecars(file, sidecars.get(_stem(file), []), folder)
    for stem in sorted(sidecars.keys() - set(map(_stem, audio))):
        if not _PROSE.match(stem.rpartition("/")[2]):
            yield _without_audio(sidecars[stem][0])


def audio_files(files: list[str]) -> list[str]:
    """Those that have sound, but not a video beside which lies the audio that was taken from it."""
    files = list(filter(is_audio_name, files))
    extracted = {_stem(file) for file in files if file.lower().endswith(COMMON_SUFFIXES)}
    return [file for file in files if file.lower().endswith(COMMON_SUFFIXES) or _stem(file) not in extracted]


def _with_sidecars(file: str, sidecars: list[str], folder: Path) -> Utterance:
    if not sidecars:
        return Utterance(file).failed("no transcript", "it has no .txt or .lab of the same name beside it.")
    try:
        text, *others = map(read_transcript, sidecars)
    except Refusal as refusal:
        return Utterance(file, where=sidecars[0]).failed("unreadable transcript", str(refusal))
    relative = file[len(str(folder.absolute())) + 1 :]
    utterance = Utterance(file, text, speaker=relative.rpartition("/")[0], where=sidecars[0])
    if any(_letters(other) != _letters(text) for other in others):
        return utterance.failed("two transcripts", f"{' and '.join(sidecars)} differ. Remove one.")
    return utterance


def _without_audio(sidecar: str) -> Utterance:
    try:
        text = read_transcript(sidecar)
    except Refusal:
        text = ""  # The missing audio is the fault to report.
    return Utterance(sidecar, text).failed("missing file", "the audio for this transcript is missing.")


def is_transcript_name(name: str) -> bool:
    return name.lower().endswith(SIDECARS)


def read_transcript(file: str) -> str:
    """A file that holds one clip's."""
    lines = []
    size = 0
    for _, line in read_lines(Path(file)):
        size += len(line)
        if size > MAX_LINE:
            raise Refusal(f"{file} has over {MAX_LINE:,} characters. Check that it is one clip's transcript.")
        lines.append(line)
    if lines and lines[0].split()[0] == "0" and all(map(_SAMPLE_TIMES.match, lines)):
        lines = [_SAMPLE_TIMES.sub("", line, count=1) for line in lines]
    return " ".join(lines)


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))


def _stem(file: str) -> str:
    """The whole path without its suffix, in one Unicode form."""
    return unicodedata.normalize("NFC", file.rpartition(".")[0])
