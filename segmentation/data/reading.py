"""From a checked sample to its arrays, and how a run's images are to be read."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from common.data.findings import Finding
from common.io.errors import BadFile
from segmentation.datasets import checks
from segmentation.datasets.sample import Sample
from segmentation.datasets.survey import Pair, read_labels
from segmentation.images.bands import AS_VIEWED, Bands, Form, Moments, Scene
from segmentation.images.labels import UNKNOWN, VOID, Labels


@dataclasses.dataclass(frozen=True)
class PairReader:
    labels: Labels
    bands: Bands = AS_VIEWED
    values: Mapping[str, int] = dataclasses.field(default_factory=dict)  # What each label of a shape is drawn as.

    def __call__(self, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        """The (H, W, bands) image and the (H, W) int32 mask of classes or `labels.ignore_index`.

        Raises BadFile if a file has broken or changed since it was checked.
        """
        scene, classes = self._read(sample)
        return scene.pixels, classes

    def shown(self, sample: Sample) -> dict[str, Any]:
        """What a person needs to see that it was read as meant. The means leave out pixels with no data."""
        scene, classes = self._read(sample)
        numbers, counts = np.unique(classes[classes != self.labels.ignore_index], return_counts=True)
        return {
            "file": sample.image,
            "mask": sample.mask,
            "shape": list(scene.pixels.shape),
            "band_means": Moments.of(scene).mean.tolist(),
            "class_pixels": {self.labels.names[n]: int(pixels) for n, pixels in zip(numbers, counts, strict=True)},
        }

    def _read(self, sample: Sample) -> tuple[Scene, np.ndarray]:
        size = sample.height, sample.width
        scene = self.bands.read(sample.image)
        mask = read_labels(sample, size, self.values)
        for path, (height, width) in (sample.image, scene.pixels.shape[:2]), (sample.mask, mask.values.shape):
            if (height, width) != size:
                reason = f"it is now {width} x {height}, but was {sample.width} x {sample.height} when checked."
                raise BadFile(path, "size mismatch", reason)
        classes = self.labels.lookup(mask.values, mask.palette)
        if scene.missing is not None:
            classes[scene.missing] = VOID
        if classes.min() == UNKNOWN:
            stray = checks.list_values(*np.unique(mask.values[classes == UNKNOWN], return_counts=True))
            reason = f"it now has {stray}, outside {checks.expected(self.labels)}."
            raise BadFile(sample.mask, "label out of range", reason)
        classes[classes == VOID] = self.labels.ignore_index
        return scene, classes


def choose_form(bands: Bands, pairs: list[Pair]) -> Bands:
    """`bands` for the form that most of the training images have. Ordinary pictures need none, and win a tie."""
    forms: collections.Counter[Form | None] = collections.Counter({None: 0})
    forms.update(pair.form if pair.moments else None for pair in pairs)
    [(form, _)] = forms.most_common(1)
    return dataclasses.replace(bands, form=form)


def measure(bands: Bands, pairs: list[Pair]) -> Bands:
    """`bands` with the statistics of these training images, if it needs them."""
    parts = [pair.moments for pair in pairs if pair.moments]
    return bands.measured(bands.form, Moments.pooled(parts)) if bands.form and parts else bands


def fitting(bands: Bands, pairs: list[Pair]) -> tuple[list[Pair], list[Finding]]:
    """The pairs whose images the model can take, and a finding for each of the others."""
    reasons = {form: bands.misfit(form) for form in {pair.form for pair in pairs}}
    others = [pair for pair in pairs if reasons[pair.form]]
    problems = [Finding(pair.sample.image, "other bands", reasons[pair.form], pair.sample.where) for pair in others]
    return [pair for pair in pairs if not reasons[pair.form]], problems
