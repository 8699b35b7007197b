"""What every format has, and the default one: PNG."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from common.io.errors import Refusal
from common.io.files import claim_outputs
from segmentation.images.labels import Labels
from segmentation.inference.formats.folder import FLAG, OutputFolder
from segmentation.inference.predictions import CONFIDENCE, OVERLAYS, overlay, prepare_folder, write_prediction
from segmentation.inference.segmenter import Segmenter
from segmentation.inference.strips import Prediction, predicting

_MASKS = "masks"
_UNSAFE = re.compile(r'^[. ]|[. ]$|[%/\\:*?"<>|\x00-\x1f]')  # In a folder's name.


class Writer:
    """Writes one run's predictions. A format fills in `write`."""

    suffix = ".png"  # Of an image's result.
    confidence_suffix = ".png"
    shared: tuple[str, ...] = ()  # The files that are about all the images.
    by_windows = False  # Whether it can take a prediction a strip at a time.
    as_picture = False  # Whether it needs the image's preview.

    def __init__(self, folder: OutputFolder, files: Sequence[str], labels: Labels, confidence: bool) -> None:
        """It refuses what it can before any image is predicted."""
        self.folder = folder
        self.files = files
        self.labels = labels
        self.confidence = confidence
        self.prepare()

    def prepare(self) -> None:
        claim_outputs([self.folder.path], self.files, self.suffix, FLAG)
        if self.confidence:
            claim_outputs([self.folder.path / CONFIDENCE], self.files, self.confidence_suffix, FLAG)
        self.folder.claim(self.shared)
        for file in self.files:
            names = self.names(file).values()
            for name in set(names) & set(self.shared):
                raise Refusal(f"{file} would be written as {name}, which this format needs for itself. Rename it.")
            self.folder.claim(names)

    def names(self, file: str) -> dict[str, str]:
        """An image's own results within the folder, by kind."""
        stem = Path(file).stem
        names = {"mask": f"{stem}{self.suffix}"}
        if self.confidence:
            names["confidence"] = f"{CONFIDENCE}/{stem}{self.confidence_suffix}"
        return names

    def paths(self, file: str) -> dict[str, str]:
        """Where an image's results are, by kind. Its labels are the `mask`, in any format."""
        return {kind: str(self.folder.path / name) for kind, name in self.names(file).items()}

    def add(self, segmenter: Segmenter, file: str) -> float:
        """Predicts one image and writes its results. Returns the model's doubt of it. Raises BadFile."""
        reading = predicting(segmenter, file, by_windows=self.by_windows, as_picture=self.as_picture)
        with self.context(), reading as prediction:
            self.write(prediction)
        return prediction.doubt

    def context(self) -> contextlib.AbstractContextManager[None]:
        """What holds while an image is read and written."""
        return contextlib.nullcontext()

    def write(self, prediction: Prediction) -> None:
        raise NotImplementedError

    def write_confidence(self, file: str, confidence: np.ndarray) -> None:
        """As a PNG, if it was asked for."""
        if self.confidence:
            with self.folder.writing(self.names(file)["confidence"]) as draft:
                Image.fromarray(confidence).save(draft)

    def finish(self) -> None:
        """Called after the last image."""


class Png(Writer):
    """Class ids and an overlay. It gives a class even where there is no data, and replaces earlier files."""

    as_picture = True

    def prepare(self) -> None:
        prepare_folder(self.folder.path, self.files, confidence=self.confidence)

    def names(self, file: str) -> dict[str, str]:
        names = super().names(file)
        return names | {"overlay": f"{OVERLAYS}/{names['mask']}"}

    def write(self, prediction: Prediction) -> None:
        assert prediction.preview is not None
        classes, confidence, _ = prediction.whole()
        wanted_confidence = confidence if self.confidence else None
        write_prediction(self.folder.path, prediction.file, prediction.preview, classes, self.labels, wanted_confidence)


class ClassPngs(Writer):
    """For classes that overlap: `masks/<class>/<stem>.png` in black and white, as training reads, and an overlay."""

    as_picture = True

    def prepare(self) -> None:
        super().prepare()
        folders = {(self.folder.path / name).parent for file in self.files[:1] for name in self.names(file).values()}
        claim_outputs(sorted(folders), self.files, self.suffix, FLAG)

    def names(self, file: str) -> dict[str, str]:
        names = super().names(file)
        name = names.pop("mask")
        for label in self.labels.names:
            safe = _UNSAFE.sub(lambda found: f"%{ord(found[0]):02X}", label)
            names[f"mask of {label}"] = f"{_MASKS}/{safe}/{name}"
        return names | {"overlay": f"{OVERLAYS}/{name}"}

    def paths(self, file: str) -> dict[str, str]:
        return {"mask": str(self.folder.path / _MASKS)} | super().paths(file)

    def write(self, prediction: Prediction) -> None:
        assert prediction.preview is not None
        classes, confidence, _ = prediction.whole()
        names = self.names(prediction.file)
        for number, label in enumerate(self.labels.names):
            with self.folder.writing(names[f"mask of {label}"]) as draft:
                Image.fromarray(classes[..., number] * np.uint8(255)).save(draft)
        with self.folder.writing(names["overlay"]) as draft:
            overlay(prediction.preview, classes, self.labels).save(draft, compress_level=1)
        self.write_confidence(prediction.file, confidence)
