"""Makes the demo corpus again. It needs Flite, the speech synthesiser (`apt-get install flite`).

python -m asr.demo.make
"""

import itertools
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import soundfile

from asr.demo import DEV, FOLDER, TRAIN

CLIPS = {TRAIN: 440, DEV: 60}
VOICES = {"awb": 125, "kal16": 105, "rms": 100, "slt": 175}  # With each one's usual pitch, in Hz.

NUMBERS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
SIDES = ["north", "south", "east", "west"]
COLOURS = ["red", "green", "blue", "white", "yellow"]
THINGS = ["sail", "rope", "flag", "light"]
PATTERNS = [
    [["steer", "turn", "head"], SIDES, ["for"], NUMBERS[1:], ["miles", "hours"]],
    [["raise", "lower", "check", "fold"], ["the"], COLOURS, THINGS],
    [["wind", "waves"], ["from the"], SIDES, ["at"], NUMBERS],
    [["call", "follow", "watch"], COLOURS, ["boat", "ship"], NUMBERS],
]


def sentences(rng: np.random.Generator, number: int) -> list[str]:
    """All different, so that no dev sentence is in the training set."""
    every = [" ".join(words) for pattern in PATTERNS for words in itertools.product(*pattern)]
    return [every[n] for n in rng.permutation(len(every))[:number]]


def speak(text: str, voice: str, rng: np.random.Generator) -> tuple[np.ndarray, int]:
    pitch, stretch = VOICES[voice] * rng.uniform(0.85, 1.2), rng.uniform(0.85, 1.1)
    settings = ["--setf", f"int_f0_target_mean={pitch:.0f}", "--setf", f"duration_stretch={stretch:.2f}"]
    with tempfile.TemporaryDirectory() as folder:
        wav = Path(folder, "clip.wav")
        subprocess.run(["flite", "-voice", voice, *settings, "-t", text, "-o", wav], check=True)
        return soundfile.read(wav, dtype="float32")


def main() -> None:
    rng = np.random.default_rng(0)
    texts = iter(sentences(rng, sum(CLIPS.values())))
    (FOLDER / "audio").mkdir(exist_ok=True)
    for manifest, clips in CLIPS.items():
        lines = []
        for number, voice, text in zip(range(clips), itertools.cycle(VOICES), texts):
            samples, rate = speak(text, voice, rng)
            file = f"audio/{manifest.stem}-{number:03}-{voice}.opus"
            soundfile.write(FOLDER / file, samples, rate, format="OGG", subtype="OPUS", compression_level=0.965)
            duration = round(len(samples) / rate, 3)
            lines.append(json.dumps({"audio_filepath": file, "duration": duration, "text": text, "speaker": voice}))
        manifest.write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
