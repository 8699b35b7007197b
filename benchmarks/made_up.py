"""Data sets of noise that give a recipe's steps their full shapes. Each function returns the flags that name one."""

import json
import string
from pathlib import Path

import numpy as np
import soundfile
from ml_collections import ConfigDict
from PIL import Image

_SPEAKERS = 8
_DEV_CLIPS = 8
_LETTERS_A_SECOND = 10
# An image's (height, width), and the number of classes.
_CITYSCAPES = (1024, 2048), 19
_CAMVID = (360, 480), 11


def speech(folder: Path, config: ConfigDict) -> list[str]:
    """A full batch of the longest clips that the recipe takes."""
    rng = np.random.default_rng(0)
    seconds = config.data.max_duration - 0.01
    rate = config.features.sample_rate
    soundfile.write(folder / "noise.wav", rng.uniform(-0.1, 0.1, int((seconds + 1) * rate)), rate)
    words = ["".join(rng.choice(list(string.ascii_lowercase), 4, replace=False)) for _ in range(300)]

    def line(number: int) -> str:
        text = " ".join(rng.choice(words, min(int(seconds * _LETTERS_A_SECOND), config.unpaired.max_labels) // 5))
        clip = {"audio_filepath": "noise.wav", "offset": number / 1000, "duration": seconds, "text": text}
        return json.dumps(clip | {"speaker": str(number % _SPEAKERS)}) + "\n"

    clips = int(config.batch_size / config.unpaired.paired_share)
    (folder / "train.jsonl").write_text("".join(map(line, range(clips))))
    (folder / "dev.jsonl").write_text("".join(map(line, range(clips, clips + _DEV_CLIPS))))
    return [f"--train_manifest={folder}/train.jsonl", f"--dev_manifest={folder}/dev.jsonl"]


def images(folder: Path, config: ConfigDict) -> list[str]:
    """A batch of images like Cityscapes' for a recipe with large crops, and like CamVid's for the others."""
    (height, width), classes = _CITYSCAPES if config.augment.crop_size >= 512 else _CAMVID
    stripes = np.broadcast_to(np.arange(width) * classes // width, (height, width)).astype(np.uint8)
    for split, count in ("train", config.batch_size), ("val", 2):
        names = [f"{split}{number}" for number in range(count)]
        for number, name in enumerate(names):
            colour = number, len(split), 200
            Image.new("RGB", (width, height), colour).save(folder / f"{name}.png")
            Image.fromarray(stripes).save(folder / f"{name}_mask.png")
        (folder / f"{split}.txt").write_text("".join(f"{name}.png {name}_mask.png\n" for name in names))
    return [f"--dataset_path={folder}"]
