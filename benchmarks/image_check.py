"""How the check of a segmentation data set grows: its CPU time and memory at a usual size, and at ten times that.

    python -m benchmarks.image_check

Each check runs in a process of its own with an empty cache. The figures leave out what starting Python takes.
"""

import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tifffile
from PIL import Image

from common.cli import command
from configs import deeplab
from segmentation.data.splits import load_data

FLAGS = command.new_flags()


def _raster(folder: Path, side: int, bands: int) -> None:
    pixels = np.random.default_rng(0).integers(4096, size=(bands, side, side), dtype=np.uint16)
    tifffile.imwrite(folder / "1.tif", pixels, photometric="minisblack", planarconfig="separate")
    Image.fromarray((pixels[0] % 3).astype(np.uint8)).save(folder / "1_mask.png", compress_level=1)


def _pictures(folder: Path, number: int, side: int = 64) -> list[str]:
    names = [f"{n}.jpg" for n in range(number)]
    for n, name in enumerate(names):
        Image.new("RGB", (side, side), (n % 256, n // 256, 0)).save(folder / name)
    return names


def _circle(points: int) -> np.ndarray:
    """(points, 2), within the unit square."""
    angles = np.linspace(0, 2 * np.pi, points)
    return 0.5 + 0.4 * np.stack([np.cos(angles), np.sin(angles)], 1)


def _coco(folder: Path, images: int, each: int, side: int) -> None:
    outline = (side * _circle(24)).round(1).ravel().tolist()
    contents = {
        "images": [{"id": n, "file_name": name} for n, name in enumerate(_pictures(folder, images, side))],
        "annotations": [
            {"image_id": n // each, "category_id": n % 2, "segmentation": [outline]} for n in range(images * each)
        ],
        "categories": [{"id": 0, "name": "leaf"}, {"id": 1, "name": "stem"}],
    }
    (folder / "coco.json").write_text(json.dumps(contents))


def _labelme(folder: Path, images: int) -> None:
    for name in _pictures(folder, images):
        shapes = [{"label": "leaf", "points": (64 * _circle(24)).tolist()}] * 7
        (folder / name).with_suffix(".json").write_text(json.dumps({"shapes": shapes}))


def _yolo(folder: Path, points: int) -> None:
    for name in _pictures(folder, 20, 640):
        (folder / name).with_suffix(".txt").write_text("0 " + " ".join(f"{x:.6f}" for x in _circle(points).ravel()))


# Each is given 1 or 10.
CASES: dict[str, Callable[[Path, int], None]] = {
    "4 megapixels of 6 bands": lambda folder, times: _raster(folder, round(2000 * times**0.5), 6),
    "50 bands of 512 x 512": lambda folder, times: _raster(folder, 512, 50 * times),
    "COCO, 500 images": lambda folder, times: _coco(folder, 500 * times, 7, 64),
    "COCO, 200 shapes in an image": lambda folder, times: _coco(folder, 1, 200 * times, 512),
    "LabelMe, 500 images": lambda folder, times: _labelme(folder, 500 * times),
    "YOLO, 2,000 points a line": lambda folder, times: _yolo(folder, 2000 * times),
}


def _check(folder: Path) -> dict[str, Any]:
    os.environ["KEEL_CACHE"] = str(folder / ".cache")
    settings = deeplab.get_config().data
    settings.path = str(folder)
    resident = psutil.Process().memory_info().rss
    began = time.process_time()
    load_data(settings, hold_out=False).findings.raise_refusal()
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"cpu_seconds": round(time.process_time() - began, 2), "megabytes": round((peak - resident) / 1e6)}


def _write(name: str, folder: Path, times: int) -> None:
    CASES[name](folder, times)


def _apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(function, *arguments).result()


def main(_: list[str]) -> command.Outcome:
    results: dict[str, list[Any]] = {name: [] for name in CASES}
    for name, found in results.items():
        for times in 1, 10:
            with tempfile.TemporaryDirectory() as folder:
                _apart(_write, name, Path(folder), times)
                found.append(_apart(_check, Path(folder)))
    return command.Outcome(
        results, "\n".join(f"{name}: {usual}, then {more}" for name, (usual, more) in results.items())
    )


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
