"""Trains and scores one of the runs that configs/auto.py is judged by, and prints the comparisons that are complete.

    python -m benchmarks.auto --camvid=camvid --folder=runs/auto-benchmark --run=auto [--split=test] [-- MORE FLAGS]

    hand     configs/dinov2_camvid.py:subpixel on CamVid
    auto     configs/auto.py on CamVid: within 3 mIoU of `hand`, in about its time
    nearest  on CamVid enlarged four times, with the masks' pixels repeated: at most 3 mIoU below `auto`
    smooth   the same with the masks' outlines smoothed
    lines    on drawn images in which thin lines cover 1% of the pixels: it must find them

The data that it makes, the workdirs and the results stay in the folder. Flags after `--` go to the trainer.
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from absl import flags
from PIL import Image

from common.cli import command
from common.io.errors import Refusal

RUNS = "hand", "auto", "nearest", "smooth", "lines"
FLAGS = command.new_flags()
flags.DEFINE_enum("run", None, RUNS, "Which one.", required=True, flag_values=FLAGS)
flags.DEFINE_string("camvid", "", "CamVid's folder, with train/, trainannot/ and so on.", flag_values=FLAGS)
flags.DEFINE_string("folder", "runs/auto-benchmark", "For the data, the workdirs and the results.", flag_values=FLAGS)
flags.DEFINE_enum("split", "val", ["val", "test"], "The split to score.", flag_values=FLAGS)

ENLARGEMENT = 4
LINE_SHARE = 0.01
_LINE_IMAGES = {"train": 40, "val": 8, "test": 16}
_LINE_SIDE = 1024  # Large enough that only the lines are a reason not to shrink it.
_BASELINES = {"auto": "hand", "nearest": "auto", "smooth": "auto"}
_MOST_LOST = 0.03


def enlarged_mask(mask: np.ndarray, smooth: bool) -> np.ndarray:
    """With `smooth`, each pixel takes the label whose own mask is the highest there once it is enlarged bicubically."""
    if not smooth:
        return mask.repeat(ENLARGEMENT, 0).repeat(ENLARGEMENT, 1)
    size = ENLARGEMENT * mask.shape[1], ENLARGEMENT * mask.shape[0]
    labels = np.zeros(size[::-1], np.uint8)
    highest = np.zeros(size[::-1], np.float32)
    for label in np.unique(mask):
        own = cv2.resize((mask == label).astype(np.float32), size, interpolation=cv2.INTER_CUBIC)
        labels[own > highest] = label
        highest = np.maximum(highest, own)
    return labels


def write_enlarged(camvid: Path, folder: Path, smooth: bool) -> None:
    """Under the same names, by which Keel knows CamVid's classes."""
    for split in "train", "val", "test":
        (folder / split).mkdir(parents=True, exist_ok=True)
        (folder / f"{split}annot").mkdir(exist_ok=True)
        for file in sorted((camvid / split).iterdir()):
            with Image.open(file) as image:
                size = ENLARGEMENT * image.width, ENLARGEMENT * image.height
                image.resize(size, Image.Resampling.BICUBIC).save(folder / split / file.name, quality=95)
        for file in sorted((camvid / f"{split}annot").iterdir()):
            with Image.open(file) as image:
                mask = enlarged_mask(np.asarray(image), smooth)
            Image.fromarray(mask).save(folder / f"{split}annot" / file.name, compress_level=1)


def draw_lines(rng: np.random.Generator, side: int = _LINE_SIDE) -> tuple[np.ndarray, np.ndarray]:
    """An image and its mask: dark cracks, 1 to 3 pixels wide, on a mottled ground with blots that are as dark."""
    ground = cv2.resize(rng.uniform(110, 200, (12, 12, 3)), (side, side), interpolation=cv2.INTER_CUBIC)
    dark = np.zeros((side, side), np.uint8)
    for _ in range(side // 16):
        cv2.circle(dark, rng.integers(side, size=2).tolist(), int(rng.integers(3, 14)), (1,), cv2.FILLED)
    mask = np.zeros((side, side), np.uint8)
    while mask.mean() < LINE_SHARE:
        headings = rng.uniform(0, 2 * np.pi) + rng.normal(0, 0.2, 20).cumsum()
        steps = side / 100 * np.stack([np.cos(headings), np.sin(headings)], 1)
        points = rng.uniform(0, side, 2) + steps.cumsum(0)
        cv2.polylines(mask, [points.round().astype(np.int32)], False, (1,), int(rng.integers(1, 3)))
    image = ground - 50.0 * (dark | mask)[..., None] + rng.normal(0, 12, ground.shape)
    return image.clip(0, 255).astype(np.uint8), mask


def write_lines(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for split, images in _LINE_IMAGES.items():
        for kind in "images", "masks":
            (folder / kind / split).mkdir(parents=True, exist_ok=True)
        for number in range(images):
            for kind, pixels in zip(("images", "masks"), draw_lines(rng), strict=True):
                Image.fromarray(pixels).save(folder / kind / split / f"{number}.png", compress_level=1)
    (folder / "classes.txt").write_text("background\nline\n")


def data_for(run: str, camvid: str, folder: Path) -> Path:
    """It is made once. A folder has its name only when it is whole."""
    if run != "lines" and not camvid:
        raise Refusal(f"--run={run} needs --camvid.")
    if run in ("hand", "auto"):
        return Path(camvid)
    data = folder / f"data-{run}"
    if not data.exists():
        draft = data.with_suffix(".draft")
        if run == "lines":
            write_lines(draft)
        else:
            write_enlarged(Path(camvid), draft, smooth=run == "smooth")
        draft.rename(data)
    return data


def keel(module: str, *arguments: str) -> dict[str, Any]:
    """The command's JSON. Its log goes to standard error."""
    ran = subprocess.run([sys.executable, "-m", module, *arguments, "--json"], stdout=subprocess.PIPE, text=True)
    if ran.returncode:
        raise Refusal(f"{module} ended with status {ran.returncode}. Run this again to go on.")
    return json.loads(ran.stdout)


def describe(results: dict[str, dict[str, Any]]) -> list[str]:
    lines = []
    for run, result in results.items():
        line = f"{run}: mIoU {result['miou']:.1%}, after {result['minutes']:.0f} minutes of training"
        if run == "lines":
            line += f". The lines' IoU is {result['iou']['line']:.1%}"
        baseline = _BASELINES.get(run)
        if baseline in results:
            gain = result["miou"] - results[baseline]["miou"]
            line += f". That is {100 * gain:+.1f} on {baseline}: {'met' if gain >= -_MOST_LOST else 'NOT MET'}"
        lines.append(line)
    return lines


def main(more_flags: list[str]) -> command.Outcome:
    folder = Path(FLAGS.folder).absolute()
    data = f"--dataset_path={data_for(FLAGS.run, FLAGS.camvid, folder)}"
    workdir = folder / FLAGS.run
    recipe = "configs/dinov2_camvid.py:subpixel" if FLAGS.run == "hand" else "configs/auto.py"
    clock = folder / f"{FLAGS.run}.seconds"  # A line for each time that it trained, since a run may resume.
    began = time.monotonic()
    try:
        trained = keel("segmentation.train", f"--config={recipe}", data, f"--workdir={workdir}", *more_flags)
    finally:
        if (workdir / "checkpoints").exists():
            with clock.open("a") as file:
                print(time.monotonic() - began, file=file)
    if trained.get("dry_run"):
        return command.Outcome(trained, "It was a dry run, so there is nothing to score.")
    scores = keel("segmentation.evaluate", f"--model={workdir}", data, f"--split={FLAGS.split}")
    minutes = sum(map(float, clock.read_text().split())) / 60
    result = {"miou": scores["miou"], "iou": scores["iou"], "steps": trained["step"], "minutes": minutes}
    files = {run: folder / f"{run}-{FLAGS.split}.json" for run in RUNS}
    files[FLAGS.run].write_text(json.dumps(result))
    results = {run: json.loads(file.read_text()) for run, file in files.items() if file.exists()}
    return command.Outcome(results, "\n".join([f"On {FLAGS.split}:", *describe(results)]))


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__, takes_arguments=True))
