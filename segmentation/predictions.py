"""Writes predictions: `<stem>.png` of class ids, and `overlays/<stem>.png` to look at."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from common.files import claim_outputs, writing_in
from segmentation.labels import Labels

OVERLAYS = "overlays"


def prepare_folder(folder: Path, images: Sequence[str]) -> None:
    """Makes the folder, and refuses images whose outputs would replace each other or an input."""
    claim_outputs([folder, folder / OVERLAYS], images, ".png", "--output_dir")


def write_prediction(
    folder: Path, source: str, image: np.ndarray, classes: np.ndarray, labels: Labels
) -> dict[str, str]:
    """Returns the paths. The ids are 8-bit grey, or 16-bit for over 256 classes."""
    mask, overlay = (place / f"{Path(source).stem}.png" for place in (folder, folder / OVERLAYS))
    with writing_in(folder, "--output_dir"):
        Image.fromarray(classes.astype(np.uint8 if len(labels.names) <= 256 else np.uint16)).save(mask)
        Image.fromarray(image // 2 + labels.colours[classes] // 2).save(overlay, compress_level=1)
    return {"file": source, "mask": str(mask), "overlay": str(overlay)}
