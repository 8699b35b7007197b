"""Writes predictions: `<stem>.png` of class ids, and `overlays/<stem>.png` to look at."""

import collections
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from common.errors import Refusal
from segmentation.labels import Labels

OVERLAYS = "overlays"


def prepare_folder(folder: Path, images: Sequence[str]) -> None:
    """Makes the folder, and refuses images whose outputs would replace each other or an input."""
    by_stem = collections.defaultdict(set)
    for image in images:
        by_stem[Path(image).stem].add(Path(image).resolve())
    inputs = set().union(*by_stem.values())
    for stem, paths in by_stem.items():
        if len(paths) > 1:
            first, second, *_ = sorted(paths)
            raise Refusal(f"{first} and {second} would both be written as {stem}.png. Predict them apart.")
        for output in _outputs(folder, stem):
            if output.resolve() in inputs:
                raise Refusal(f"the prediction would overwrite the image {output}. Choose another --output_dir.")
    try:
        (folder / OVERLAYS).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Refusal(f"can't make {folder}: {error.strerror}. Choose another --output_dir.") from error


def write_prediction(
    folder: Path, source: str, image: np.ndarray, classes: np.ndarray, labels: Labels
) -> dict[str, str]:
    """Returns the paths. The ids are 8-bit grey, or 16-bit for over 256 classes."""
    mask, overlay = _outputs(folder, Path(source).stem)
    try:
        Image.fromarray(classes.astype(np.uint8 if len(labels.names) <= 256 else np.uint16)).save(mask)
        Image.fromarray(image // 2 + labels.colours[classes] // 2).save(overlay, compress_level=1)
    except OSError as error:
        raise Refusal(f"can't write in {folder}: {error.strerror}. Choose another --output_dir.") from error
    return {"file": source, "mask": str(mask), "overlay": str(overlay)}


def _outputs(folder: Path, stem: str) -> tuple[Path, Path]:
    return folder / f"{stem}.png", folder / OVERLAYS / f"{stem}.png"
