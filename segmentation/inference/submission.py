"""The folder that the Cityscapes server takes: a PNG of label ids for each image, and nothing else."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from common.io.errors import Refusal
from common.io.files import claim_outputs, writing_in
from segmentation.datasets.published import LABEL_IDS
from segmentation.images.labels import Labels
from segmentation.metrics import cityscapes

_FLAG = "--submission_dir"
_FRAME = re.compile(r"[^_]+_\d+_\d+")  # City, sequence and frame.
_COLOUR_TYPE_OFFSET = 25  # In a PNG file. The type of grey is 0.


class Submission:
    def __init__(self, folder: str, images: Sequence[str], labels: Labels) -> None:
        """It refuses whatever the server would, before anything is written."""
        if not cityscapes.has_its_classes(labels):
            raise Refusal(
                f"{_FLAG} needs a model of Cityscapes' 19 classes, and this one has {len(labels.names)}: "
                f"{', '.join(labels.names[:5])}, ... For class ids, use segmentation.predict."
            )
        frames: dict[str, str] = {}
        for image in images:
            frame = _FRAME.match(Path(image).stem)
            if not frame:
                raise Refusal(f"{image} is not named <city>_<sequence>_<frame>, as {_FLAG} needs. Use the download.")
            first = frames.setdefault(frame[0], image)
            if first != image:
                raise Refusal(f"{' and '.join(sorted([first, image]))} are the same frame. Keep one.")
        self.folder = Path(folder).expanduser()
        self.pending = dict.fromkeys(images)  # Those that have yet to be written, in order.
        claim_outputs([self.folder], images, ".png", _FLAG)
        with writing_in(self.folder, _FLAG):
            others = set(self.folder.iterdir()) - set(map(self._output, images))
            # Where an earlier submission has label ids, a copy of the images has colours.
            others = others or set(filter(_is_photograph, self.folder.iterdir()))
        if others:
            raise Refusal(
                f"{self.folder} holds {min(others).name}, which is no part of this submission. Choose an empty {_FLAG}."
            )

    def write(self, image: str, classes: np.ndarray) -> None:
        with writing_in(self.folder, _FLAG):
            Image.fromarray(np.array(LABEL_IDS, np.uint8)[classes]).save(self._output(image))
        self.pending.pop(image, None)

    def _output(self, image: str) -> Path:
        return self.folder / f"{Path(image).stem}.png"


def _is_photograph(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(_COLOUR_TYPE_OFFSET)
        return file.read(1) not in (b"", b"\0")
