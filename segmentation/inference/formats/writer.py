"""What every format has, and the default one: PNG."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from common.io.errors import Refusal
from common.io.files import claim_outputs
from segmentation.images.labels import Labels
from segmentation.inference.formats.folder import FLAG, OutputFolder
from segmentation.inference.predictions import CONFIDENCE, OVERLAYS, prepare_folder, write_prediction
from segmentation.inference.segmenter import Segmenter
from segmentation.inference.strips import Prediction, predicting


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
