"""Runs a segmentation model's ONNX form on a data set, or on noise, to time and score it."""

import dataclasses
import math
from typing import Any

import numpy as np
import scipy.special

from common.exporting.quantizing import Run
from common.hardware import devices
from common.io.console import log
from segmentation.data.blocks import Blocks
from segmentation.data.splits import Split, load_split
from segmentation.inference import predictor
from segmentation.inference.predictor import Inference
from segmentation.inference.scores import Scoring
from segmentation.inference.segmenter import Segmenter

_NOISE_SHAPE = 5, 512, 512  # Images, and the height and width of each.


class OnnxTrial(Segmenter):
    """Keel's own reading, windows and scoring, around an ONNX model."""

    def __init__(self, spec: str) -> None:
        super().__init__(spec, devices.start("cpu"))
        del self.weights  # The ONNX model has its own.
        self._data: Split | None = None

    @property
    def inference(self) -> Inference:
        """A file that resizes images itself must be given them whole."""
        own = super().inference
        if own.resolution.is_own:
            return dataclasses.replace(own, devices=1)
        return Inference(model=Blocks(math.inf), thresholds=own.thresholds)

    def use_split(self, path: str, split: str, data_root: str, label_map: str, images: str, masks: str) -> None:
        """The arguments are those of `evaluate`."""
        settings = self._data_settings(path, data_root, images, masks)
        self._data = load_split(settings, split, self.labels, label_map, self.bands)
        self._data.findings.raise_refusal()

    def __call__(self, run: Run) -> dict[str, float]:
        self._run_file = run
        if self._data:
            scores = Scoring(self.name, self.labels, self.inference, self._classify).score(self._data)
            for fault in scores.evaluation.broken:
                log.warning(f"{fault} It is left out of the score.")
            return {"mIoU": scores.metrics["miou"]}
        images, height, width = _NOISE_SHAPE
        log.info(f"It is timed on {images} images of noise, of {width} x {height}. Add --dataset_path to score it.")
        blank = self._padding.image((height, width))
        for seed in range(images):
            self._classify(np.random.default_rng(seed).integers(256, size=blank.shape).astype(blank.dtype))
        return {}

    def _run(self, image: np.ndarray, shape: tuple[int, int], decide: bool = False) -> Any:
        """The file pads an image itself."""
        (logits,) = self._run_file({"images": self._as_in_files(image)[None]})
        probabilities = scipy.special.expit(logits[0]) if self.thresholds else scipy.special.softmax(logits[0], -1)
        return predictor.decide(probabilities) if decide else probabilities

    def _as_in_files(self, image: np.ndarray) -> np.ndarray:
        """The model's bands, back in the places that the ONNX model picks them from."""
        if not self.bands.form:
            return image
        every_band = np.zeros((*image.shape[:2], self.bands.form.bands), np.float32)
        every_band[..., np.array(self.bands.picked) - 1 if self.bands.picked else slice(None)] = image
        return every_band
