"""The demo's data: synthetic street scenes laid out as a Cityscapes download, so that the first run needs none."""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from common.io.console import log
from common.io.errors import Refusal
from common.io.files import cache_dir, cache_root, can_write
from segmentation.demo.streets import draw_scene

DEMO_STEPS = 300  # Drawn scenes need fewer than photographs do.
SPLITS = {"train": 240, "val": 40}
_FOLDER = "synthetic-streets-1"  # In the cache: raise the number when the drawing changes.


def make_demo() -> Path:
    """The demo's folder, drawn on first use. It appears whole or not at all."""
    drawn = cache_root() / "demo" / _FOLDER
    if os.access(drawn, os.R_OK | os.X_OK):  # A cache that has become read-only still serves.
        return drawn
    folder = cache_dir("demo") / _FOLDER
    if folder.is_dir():
        return folder
    if not can_write(folder.parent):
        raise Refusal("there is no folder to draw the demo's images in. Set KEEL_CACHE to one that you can write.")
    log.info(f"Drawing {sum(SPLITS.values())} synthetic street scenes in {folder}")
    draft = Path(tempfile.mkdtemp(prefix=".draft-", dir=folder.parent))
    try:
        _write_scenes(draft / "scenes")
        (draft / "scenes").rename(folder)
    except OSError:
        if not folder.is_dir():  # Else another process drew the same scenes first.
            raise
    finally:
        shutil.rmtree(draft)
    return folder


def is_demo(path: str) -> bool:
    return Path(path).parent.name == "demo" and Path(path).name == _FOLDER


def _write_scenes(folder: Path) -> None:
    for stream, (split, count) in enumerate(SPLITS.items()):
        images = folder / "leftImg8bit" / split / "synthetic"
        masks = folder / "gtFine" / split / "synthetic"
        images.mkdir(parents=True)
        masks.mkdir(parents=True)
        for index in range(count):
            image, mask = draw_scene(np.random.default_rng([stream, index]))
            name = f"synthetic_{stream:06d}_{index:06d}"
            Image.fromarray(image).save(images / f"{name}_leftImg8bit.png", compress_level=1)
            Image.fromarray(mask).save(masks / f"{name}_gtFine_labelIds.png")
