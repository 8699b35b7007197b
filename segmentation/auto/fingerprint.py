"""What the rules know of the data: a few numbers."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from common.io.console import log
from common.io.errors import BadFile
from segmentation.data.splits import SceneData
from segmentation.datasets import Sample
from segmentation.images.resolution import Resolution, Shape

_MEASURED_IMAGES = 24  # From across the set, besides the one that has the most of each class that they lack.
_MIXED_SIZES = 1.5  # The ratio between the 90th and the 10th percentile of the longer sides.
_SCRIBBLED = 0.8  # With more of the pixels ignored, the labels' shapes are not the objects'.


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """Sizes are in pixels. Of the classes, it has only those that occur."""

    images: int  # For training, with labels.
    dev_images: int
    height: int  # The median image's.
    width: int
    shares: dict[str, float]  # Of the labelled pixels, by class.
    thicknesses: dict[str, float]  # Twice a class's area over its outline: a line's width, or a disc's radius.
    stroke: float = math.inf  # If the labels are scribbles, the thinnest class's. `thicknesses` is then empty.
    largest: Shape = (1, 1)  # The image with the most pixels.
    has_mixed_sizes: bool = False  # They are photographs, whose size says nothing of the scale of what they show.
    is_rgb: bool = True
    multi_label: bool = False
    has_pseudo_labels: bool = False

    @property
    def pixels(self) -> int:
        return self.height * self.width

    @property
    def is_scribbled(self) -> bool:
        return self.stroke < math.inf

    @property
    def thinnest(self) -> tuple[str, float]:
        """A class and its thickness. That is infinite if none could be measured."""
        return min(self.thicknesses.items(), key=lambda one: one[1], default=("", math.inf))

    @property
    def usual_thickness(self) -> float:
        """The median class's. Unless classes overlap, the commonest is left out, since it may be a background."""
        left_out = "" if self.multi_label else max(self.shares, key=self.shares.__getitem__)
        others = [thickness for name, thickness in self.thicknesses.items() if name != left_out]
        return float(np.median(others)) if others else math.inf

    def at(self, resolution: Resolution) -> Self:
        """As the model will see it."""
        scale = resolution.scale_of(self.height, self.width)
        height, width = resolution.shape_of(self.height, self.width)
        thicknesses = {name: scale * thickness for name, thickness in self.thicknesses.items()}
        return dataclasses.replace(
            self,
            height=height,
            width=width,
            thicknesses=thicknesses,
            stroke=scale * self.stroke,
            largest=resolution.shape_of(*self.largest),
        )


def take_fingerprint(data: SceneData, has_pseudo_labels: bool = False) -> Fingerprint:
    """Its training samples need their `pixels`."""
    by_area = sorted(data.train, key=lambda sample: (sample.height * sample.width, sample.height))
    median = by_area[len(by_area) // 2]
    low, high = np.percentile([max(sample.height, sample.width) for sample in data.train], [10, 90])
    are_rasters = any(sample.image.lower().endswith((".tif", ".tiff")) for sample in data.train)
    has_mixed_sizes = bool(high > _MIXED_SIZES * low) and not are_rasters
    facts = data.findings.facts
    thicknesses = _thicknesses(data, max(median.height, median.width) if has_mixed_sizes else math.inf)
    stroke = math.inf
    if facts["ignored_share"] > _SCRIBBLED:
        stroke = min(thicknesses.values(), default=math.inf)
        thicknesses = {}
    return Fingerprint(
        images=len(data.train),
        dev_images=len(data.dev),
        height=median.height,
        width=median.width,
        shares={name: share for name, share in facts["class_shares"].items() if share},
        thicknesses=thicknesses,
        stroke=stroke,
        largest=(by_area[-1].height, by_area[-1].width),
        has_mixed_sizes=has_mixed_sizes,
        is_rgb=not data.bands.form,
        multi_label=data.labels.multi_label,
        has_pseudo_labels=has_pseudo_labels,
    )


def outlines(mask: np.ndarray, classes: int) -> np.ndarray:
    """(classes,): the sides of each class's pixels that face anything else, but for the image's edge.

    Steps along rows and columns add up alike however smooth an outline is, so enlarging a mask by any method
    multiplies them by the scale.
    """
    sides = np.zeros(classes, np.int64)
    for one, other in (mask[1:], mask[:-1]), (mask[:, 1:], mask[:, :-1]):
        if mask.ndim == 3:
            sides += np.count_nonzero((one == 1) != (other == 1), axis=(0, 1))
        else:
            differ = one != other
            facing = np.concatenate([one[differ], other[differ]])
            sides += np.bincount(facing[(facing >= 0) & (facing < classes)], minlength=classes)
    return sides


def _thicknesses(data: SceneData, longest: float) -> dict[str, float]:
    """An image with a side over `longest` is measured as if it were shrunk to that."""
    names = data.labels.names
    areas = np.zeros(len(names))
    sides = np.zeros(len(names))
    for sample in _to_measure(data.train):
        try:
            _, mask = data.read(sample)
        except BadFile as fault:
            log.warning(f"{fault} Its objects are not measured.")
            continue
        scale = min(longest / max(sample.height, sample.width), 1)
        areas += scale**2 * np.array(sample.pixels)
        sides += scale * outlines(mask, len(names))
    return {name: float(2 * area / side) for name, area, side in zip(names, areas, sides, strict=True) if area and side}


def _to_measure(samples: Sequence[Sample]) -> list[Sample]:
    numbers = set(range(0, len(samples), math.ceil(len(samples) / _MEASURED_IMAGES)))
    pixels = np.array([sample.pixels for sample in samples])
    for own in pixels.T:
        if own.any() and not own[list(numbers)].any():
            numbers.add(int(own.argmax()))
    return [samples[number] for number in sorted(numbers)]
