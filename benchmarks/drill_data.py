"""The tiny data sets and the tiny backbone that the fault drill trains."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from PIL import Image

from asr import demo
from common.layers.mode import Mode
from segmentation.demo import draw_scene
from segmentation.models.blocks import ConvUnit

_SIZES = {"train": 14, "dev": 4}


class Backbone(nnx.Module):
    channels = (4, 8)

    def __init__(self, output_stride: int, *, rngs: nnx.Rngs) -> None:
        self.fine = ConvUnit(3, 4, 3, 4, rngs=rngs)
        self.coarse = ConvUnit(4, 8, 3, 2, rngs=rngs)

    def __call__(self, x: jax.Array, mode: Mode) -> list[jax.Array]:
        fine = mode.run(self.fine, x)
        return [fine, mode.run(self.coarse, fine)]


def write_speech(folder: Path) -> list[str]:
    """Copies a few of the demo's clips. Returns the flags that train on them."""
    (folder / "audio").mkdir(parents=True)
    for split, manifest in ("train", demo.TRAIN), ("dev", demo.DEV):
        lines = manifest.read_text().splitlines(keepends=True)[: _SIZES[split]]
        (folder / f"{split}.jsonl").write_text("".join(lines))
        for line in lines:
            name = json.loads(line)["audio_filepath"]
            shutil.copyfile(demo.FOLDER / name, folder / name)
    return [f"--train_manifest={folder / 'train.jsonl'}", f"--dev_manifest={folder / 'dev.jsonl'}"]


def write_scenes(folder: Path) -> list[str]:
    """Draws a few of the demo's scenes, at half their size. Returns the flags that train on them."""
    rng = np.random.default_rng(0)
    for split, size in ("train", _SIZES["train"]), ("val", _SIZES["dev"]):
        images = folder / "leftImg8bit" / split / "drill"
        masks = folder / "gtFine" / split / "drill"
        images.mkdir(parents=True)
        masks.mkdir(parents=True)
        for number in range(size):
            image, mask = draw_scene(rng)
            name = f"drill_{split}_{number:06d}"
            Image.fromarray(image[::2, ::2]).save(images / f"{name}_leftImg8bit.png")
            Image.fromarray(mask[::2, ::2]).save(masks / f"{name}_gtFine_labelIds.png")
    return [f"--dataset_path={folder}"]
