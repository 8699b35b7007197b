"""Writes predictions: `<stem>.png` of class ids, `overlays/<stem>.png` to look at, and `confidence/<stem>.png`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from common.io.files import claim_outputs, writing_in
from segmentation.images.labels import Labels

OVERLAYS, CONFIDENCE = "overlays", "confidence"


def prepare_folder(folder: Path, images: Sequence[str], *, confidence: bool = False) -> None:
    """Makes the folder, and refuses images whose outputs would replace each other or an input."""
    claim_outputs([folder, folder / OVERLAYS, *[folder / CONFIDENCE] * confidence], images, ".png", "--output_dir")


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
    name, ids = f"{Path(source).stem}.png", classes.astype(np.uint8 if len(labels.names) <= 256 else np.uint16)
    paths = {"mask": folder / name, "overlay": folder / OVERLAYS / name}
    with writing_in(folder, "--output_dir"):
        Image.fromarray(ids).save(paths["mask"])
        overlay(image, ids, labels).save(paths["overlay"], compress_level=1)
        if confidence is not None:
            Image.fromarray(confidence).save(paths.setdefault("confidence", folder / CONFIDENCE / name))
    return {"file": source} | {kind: str(path) for kind, path in paths.items()}


def overlay(image: np.ndarray, classes: np.ndarray, labels: Labels) -> Image.Image:
    """The image tinted by class. Along its foot is a legend of the classes in it, the commonest first."""
    tinted, pixels = image // 2, np.zeros(len(labels.names), np.int64)
    for start in range(0, len(image), 256):  # In bands, so that a vast image is not copied again.
        band = classes[start : start + 256]
        tinted[start : start + 256] += (labels.colours // 2)[band]
        pixels += np.bincount(band.ravel(), minlength=len(pixels))
    picture = Image.fromarray(tinted)
    size = max(min(picture.size) // 36, 9)
    draw, font, line = ImageDraw.Draw(picture), ImageFont.load_default(size), size + size // 2
    left, top = 0.0, picture.height - line
    for number in np.argsort(-pixels, kind="stable")[: np.count_nonzero(pixels)]:
        name = labels.names[number]
        name = name if name.isascii() and name.isprintable() else f"{number}"  # The font has no other scripts.
        width = draw.textlength(name, font) + 2 * size
        if left and left + width > picture.width:
            left, top = 0, top - line
        if top < picture.height / 2:
            break
        draw.rectangle((left, top, left + width, top + line), "white")
        draw.rectangle((left, top, left + size, top + line), tuple(labels.colours[number].tolist()))
        draw.text((left + 1.4 * size, top + size // 6), name, "black", font)
        left += width
    return picture
