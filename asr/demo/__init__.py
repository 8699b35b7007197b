"""A small corpus of synthetic speech. README.md here says how it was made."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from common.hardware.devices import Hardware

FOLDER = Path(__file__).parent
TRAIN = FOLDER / "train.jsonl"
DEV = FOLDER / "dev.jsonl"


def epilogue(workdir: str, hardware: "Hardware") -> str:
    """The trained model's transcripts of a few held-out clips, and what to run next."""
    from asr.audio.files import read_audio
    from asr.inference.recognizer import Recognizer

    recognizer = Recognizer(workdir, hardware)
    lines = ["Held-out clips of the synthetic demo:"]
    for clip in map(json.loads, DEV.read_text(encoding="utf-8").splitlines()[:4]):
        samples = read_audio(str(FOLDER / clip["audio_filepath"]), recognizer.frontend.sample_rate)
        lines += [f"  said:  {clip['text']}", f"  heard: {recognizer.transcribe(samples)}"]
    return "\n".join(
        [
            *lines,
            "This model knows only the demo's words and voices. To train on your own speech:",
            "  python -m asr.train --config=configs/ds2.py --train_manifest=YOUR_CORPUS --workdir=runs/my-speech",
        ]
    )
