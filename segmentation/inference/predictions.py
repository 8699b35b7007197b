"""Writes predictions: `<stem>.png` of class ids, `overlays/<stem>.png` to look at, and `confidence/<stem>.png`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from common.io.files import claim_outputs, writing_in
from segmentation.images.labels import Labels
from segmentation.inference.fonts import font_for

OVERLAYS = "overlays"
CONFIDENCE = "confidence"

_BAND = 256  # Rows tinted at a time, so that a vast image is not copied again.


def prepare_folder(folder: Path, images: Sequence[str], *, confidence: bool = False) -> None:
    """Makes the folder, and refuses images whose outputs would replace each other or an input."""
    folders = [folder, folder / OVERLAYS]
    if confidence:
        folders.append(folder / CONFIDENCE)
    claim_outputs(folders, images, ".png", "--output_dir")


def is_result(folder: Path, file: Path) -> bool:
    """Whether an earlier run wrote `file` in `folder`."""
    places = {place.resolve() for place in (folder, folder / OVERLAYS, folder / CONFIDENCE)}
    return file.parent.resolve() in places and (folder / OVERLAYS / file.name).exists()


def write_prediction(
    folder: Path,
    source: str,
    image: np.ndarray,
    classes: np.ndarray,
    labels: Labels,
    confidence: np.ndarray | None = None,
) -> dict[str, str]:
    """Returns the paths. The ids are 8-bit grey, or 16-bit for over 256 classes."""
    name = f"{Path(source).stem}.png"
    ids = classes.astype(np.uint8 if len(labels.names) <= 256 else np.uint16)
    paths = {"mask": folder / name, "overlay": folder / OVERLAYS / name}
    with writing_in(folder, "--output_dir"):
        Image.fromarray(ids).save(paths["mask"])
        overlay(image, ids, labels).save(paths["overlay"], compress_level=1)
        if confidence is not None:
            paths["confidence"] = folder / CONFIDENCE / name
            Image.fromarray(confidence).save(paths["confidence"])
    return {"file": source} | {kind: str(path) for kind, path in paths.items()}


def overlay(image: np.ndarray, classes: np.ndarray, labels: Labels) -> Image.Image:
    """The image tinted by class. Along its foot is a legend of the classes in it, the commonest first."""
    tinted = image // 2
    pixels = np.zeros(len(labels.names), np.int64)
    for start in range(0, len(image), _BAND):
        band = classes[start : start + _BAND]
        tinted[start : start + _BAND] += labels.painted(band) // 2
        pixels += band.sum((0, 1)) if labels.multi_label else np.bincount(band.ravel(), minlength=len(pixels))
    picture = Image.fromarray(tinted)
    commonest_first = np.argsort(-pixels, kind="stable")[: np.count_nonzero(pixels)]
    _draw_legend(picture, commonest_first.tolist(), labels)
    return picture


def _draw_legend(picture: Image.Image, classes: Sequence[int], labels: Labels) -> None:
    """From the bottom left, in lines that go up. It stops at half of the picture's height."""
    font_size = max(min(picture.size) // 36, 9)
    line_height = font_size + font_size // 2
    draw = ImageDraw.Draw(picture)
    left = 0.0
    top = picture.height - line_height
    for number in classes:
        name = labels.names[number]
        font = font_for(name, font_size)
        if not font:
            name = str(number)
            font = font_for(name, font_size)
        width = draw.textlength(name, font) + 2 * font_size
        if left and left + width > picture.width:
            left = 0
            top -= line_height
        if top < picture.height / 2:
            break
        draw.rectangle((left, top, left + width, top + line_height), "white")
        draw.rectangle((left, top, left + font_size, top + line_height), tuple(labels.colours[number].tolist()))
        draw.text((left + 1.4 * font_size, top + font_size // 6), name, "black", font)
        left += width
