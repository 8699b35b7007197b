"""Hears a whole recording, and writes its pieces and what was left out."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from asr.audio.files import Clip
from asr.decoding.alignment import Word
from asr.inference.recognizer import Recognizer
from asr.inference.segmenting.pieces import Segmentation
from common.data.lists import read_lines
from common.io.errors import Refusal
from common.io.files import writing_in

MANIFEST = "manifest.jsonl"
LEFT_OUT = "left_out.jsonl"


class Heard(NamedTuple):
    words: list[Word]
    seconds: float  # The recording's length, less up to two frames.


def hear(recognizer: Recognizer, parts: Iterable[np.ndarray]) -> Heard:
    """`parts` is what `recognizer.listen` gives. Only the words are kept, and no emissions."""
    frames = 0

    def counted() -> Iterator[np.ndarray]:
        nonlocal frames
        for part in parts:
            frames += len(part)
            yield part

    words = list(recognizer.read(counted()).words)
    seconds = (frames - 1) * recognizer.frame_seconds - recognizer.tail_seconds  # The last frame may overhang.
    return Heard(words, round(max(seconds, 0.0), 3))


def spare_other_manifest(folder: Path, audio: Clip) -> None:
    """Refuses to replace a manifest that has anything but pieces of this recording."""
    path = folder / MANIFEST
    opening = _json(_source(audio)).removesuffix("}") + ', "offset"'
    lines = read_lines(path) if path.exists() else ()
    if not all(line.startswith(opening) and '"written": ' in line for _, line in lines):
        raise Refusal(f"{path} lists other clips, and would be replaced. Give each recording its own --output_dir.")


def write(folder: Path, audio: Clip, result: Segmentation) -> None:
    """With no piece to list, it leaves any earlier manifest as it is."""
    manifest = [_source(audio) | piece._asdict() for piece in result.pieces]
    left_out = [{"kind": "text", **left._asdict()} for left in result.left_text]
    left_out += [{"kind": "audio", **left._asdict()} for left in result.left_audio]
    with writing_in(folder, "--output_dir"):
        _write_lines(folder / LEFT_OUT, left_out)
        if manifest:
            _write_lines(folder / MANIFEST, manifest)


def _write_lines(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    path.write_text("".join(_json(row) + "\n" for row in rows), "utf-8")


def _source(audio: Clip) -> dict[str, Any]:
    channel = {} if audio.channel is None else {"channel": audio.channel}
    return {"audio_filepath": audio.path, **channel}


def _json(row: dict[str, Any]) -> str:
    """A file's name may hold bytes that are not UTF-8, which JSON keeps as escapes."""
    return json.dumps(row, ensure_ascii=False).encode("utf-8", "backslashreplace").decode()
