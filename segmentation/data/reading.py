"""From a checked sample to its arrays, and how a run's images are to be read."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from common.data.findings import Finding
from common.io.errors import BadFile
from segmentation.datasets import checks
from segmentation.datasets.multi_label.layers import read_ignored, read_layers
from segmentation.datasets.sample import Sample
from segmentation.datasets.survey import Pair, read_labels
from segmentation.images.bands import AS_VIEWED, Bands, Form, Moments, Scene
from segmentation.images.files import Mask, read_raster
from segmentation.images.labels import UNKNOWN, VOID, Labels


@dataclasses.dataclass(frozen=True)
class PairReader:
    labels: Labels
    bands: Bands = AS_VIEWED
    values: Mapping[str, int] = dataclasses.field(default_factory=dict)  # What each label of a shape is drawn as.

    def __call__(self, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        """The (H, W, bands) image and the (H, W) int32 mask of classes or `labels.ignore_index`.

        If classes overlap, the mask is (H, W, classes) uint8.
        Raises BadFile if a file has broken or changed since it was checked.
        """
        scene, classes = self._read(sample)
        return scene.pixels, classes

    def image(self, sample: Sample) -> Scene:
        """The image alone, whether or not it has a mask. Raises BadFile."""
        scene = self.bands.read(sample.image)
        _require_size(sample, sample.image, scene.pixels)
        return scene

    def shown(self, sample: Sample) -> dict[str, Any]:
        """What a person needs to see that it was read as meant. The means leave out pixels with no data."""
        scene, classes = self._read(sample)
        if self.labels.multi_label:
            pixels = (classes == 1).sum((0, 1))
        else:
            pixels = np.bincount(classes[classes != self.labels.ignore_index])
        return {
            "file": sample.image,
            "mask": sample.mask,
            **({"masks": {label: file for label, file in sample.layers}} if sample.layers else {}),
            "shape": list(scene.pixels.shape),
            "band_means": Moments.of(self._in_own_units(sample.image, scene)).mean.tolist(),
            "class_pixels": {self.labels.names[number]: int(pixels[number]) for number in np.flatnonzero(pixels)},
        }

    def _in_own_units(self, path: str, scene: Scene) -> Scene:
        """With its low bytes again, if it is a 16-bit image that was read as RGB."""
        if self.bands.form:
            return scene
        stored = read_raster(path).opaque
        if stored.itemsize == 1:
            return scene
        return scene._replace(pixels=stored[..., [0, 1, 2] if stored.shape[2] > 2 else [0, 0, 0]])

    def _read(self, sample: Sample) -> tuple[Scene, np.ndarray]:
        scene = self.image(sample)
        size = sample.height, sample.width
        if not self.labels.multi_label:
            mask = read_labels(sample, size, self.values)
            _require_size(sample, sample.mask, mask.values)
            return scene, self._looked_up(sample.mask, mask, scene.missing)
        ignored = read_ignored(sample, size, self.values)
        if scene.missing is not None:
            ignored |= scene.missing
        layers = np.zeros((*size, len(self.labels.names)), np.uint8)
        layers[ignored] = self.labels.ignore_index
        for number, file, mask in read_layers(sample, size, self.values):
            layers[..., number] = self._looked_up(file, mask, ignored)
        return scene, layers

    def _looked_up(self, file: str, mask: Mask, ignored: np.ndarray | None) -> np.ndarray:
        classes = self.labels.lookup(mask.values, mask.palette)
        if ignored is not None:
            classes[ignored] = VOID
        if classes.min() == UNKNOWN:
            stray = checks.list_values(*np.unique(mask.values[classes == UNKNOWN], return_counts=True))
            reason = f"it now has {stray}, outside {checks.expected(self.labels)}."
            raise BadFile(file, "label out of range", reason)
        classes[classes == VOID] = self.labels.ignore_index
        return classes


def _require_size(sample: Sample, path: str, pixels: np.ndarray) -> None:
    height, width = pixels.shape[:2]
    if (height, width) != (sample.height, sample.width):
        reason = f"it is now {width} x {height}, but was {sample.width} x {sample.height} when checked."
        raise BadFile(path, "size mismatch", reason)


def choose_form(bands: Bands, train: list[Pair], dev: list[Pair], max_unusable: float) -> Bands:
    """`bands` for the form that most of the training images have. Ordinary pictures need none, and win a tie.

    A mix of pictures, too many of which that would leave out, is read as RGB if none of them needs its low byte.
    """
    forms: collections.Counter[Form | None] = collections.Counter({None: 0})
    forms.update(pair.form if pair.moments else None for pair in train)
    [(form, _)] = forms.most_common(1)
    is_mixed = any(sum(pair.form != form for pair in pairs) > max_unusable * len(pairs) for pairs in (train, dev))
    are_pictures = all(pair.form.is_picture and not (pair.dim or pair.negative) for pair in train + dev)
    if is_mixed and are_pictures and not bands.picked:
        return bands
    return dataclasses.replace(bands, form=form)


def measure(bands: Bands, pairs: list[Pair]) -> Bands:
    """`bands` with the statistics of these training images, if it needs them."""
    parts = [pair.moments for pair in pairs if pair.moments]
    return bands.measured(bands.form, Moments.pooled(parts)) if bands.form and parts else bands


def fitting(bands: Bands, pairs: list[Pair], *, training: bool) -> tuple[list[Pair], list[Finding]]:
    """The pairs whose images the model can take, and a finding for each of the others."""
    reasons = {form: bands.misfit(form, training=training) for form in {pair.form for pair in pairs}}
    kept = []
    problems = []
    for pair in pairs:
        reason = reasons[pair.form]
        if pair.negative and not bands.form:
            reason = f"it has values below 0, where the training images have {bands}. Convert it, or leave it out."
        if reason:
            problems.append(Finding(pair.sample.image, "other bands", reason, pair.sample.where))
        else:
            kept.append(pair)
    return kept, problems
