"""Batches of two streams: beside its labelled crop, each row has crops of two unlabelled images.

CutMix pastes between those two and never between rows, so nothing depends on which rows share a device.
Each of these arrays starts with the axes (2, height, width), and batches of the burn-in have none of them:

    weak_images    the crops, only scaled and flipped, for the teacher
    weak_has_data  False for padding, and for pixels with no data
    strong_images  the same crops for the student: strongly augmented, and each perhaps with a box of the other
    strong_pasted  True inside that box
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from common.data.plans import Plan, Row
from segmentation.augment.crops import augment
from segmentation.augment.strong import StrongAugment, cutmix_box
from segmentation.data.batches import Padding, TrainingBatches
from segmentation.datasets import Sample
from segmentation.images.bands import Scene

VIEWS = 2  # Unlabelled crops in a row.

_DRAWS = 2**32 - 4  # Keeps these apart from the draws of the epochs and of rare-class sampling.


def has_views(rows: Mapping[str, Any]) -> bool:
    return "weak_images" in rows


class Bundle(NamedTuple):
    """What one row is read from."""

    labelled: Any  # An item of `TrainingBatches`.
    unlabelled: Sequence[Sample]
    is_burn_in: bool = False  # Its views are still made, so that a faulty transform shows at step 1.

    @property
    def file(self) -> str:
        return f"{self.labelled.file} with {' and '.join(sample.file for sample in self.unlabelled)}"


@dataclasses.dataclass(frozen=True)
class Views:
    """Makes a row's weak and strong views of its unlabelled images."""

    read: Callable[[Sample], Scene]
    padding: Padding
    scales: Sequence[float]
    flip: bool
    strong: StrongAugment
    cutmix: float  # The chance that a crop gets a box.

    def __call__(self, samples: Sequence[Sample], crop: tuple[int, int], rng: np.random.Generator) -> Row:
        row = {name: array.copy() for name, array in self.blank(crop).items()}
        for view, sample in enumerate(samples):
            image, has_data = self._weak_crop(self.read(sample), crop, rng)
            place = view, slice(image.shape[0]), slice(image.shape[1])
            row["weak_images"][place] = image
            row["weak_has_data"][place] = has_data
            # Where there is no data, the student sees what it would in any other image.
            row["strong_images"][place] = np.where(has_data[..., None], self.strong(image, rng), image)
        for view in range(VIEWS):
            if rng.random() < self.cutmix:
                row["strong_pasted"][view][cutmix_box(crop, rng)] = True
        unmixed = row["strong_images"]
        row["strong_images"] = np.where(row["strong_pasted"][..., None], unmixed[::-1], unmixed)
        return row

    def blank(self, crop: tuple[int, ...]) -> Row:
        height, width = crop
        image = self.padding.image((height, width))
        images = np.broadcast_to(image, (VIEWS, *image.shape))
        nowhere = np.broadcast_to(False, (VIEWS, height, width))
        return {"weak_images": images, "weak_has_data": nowhere, "strong_images": images, "strong_pasted": nowhere}

    def _weak_crop(
        self, scene: Scene, crop: tuple[int, int], rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        has_data = np.broadcast_to(True, scene.pixels.shape[:2]) if scene.missing is None else ~scene.missing
        return augment(scene.pixels, has_data, crop, rng, scales=self.scales, flip=self.flip, colour=0)


@dataclasses.dataclass(frozen=True)
class _BundleReader:
    load_labelled: Callable[[Any, np.random.Generator], Row]
    views: Views
    crop: tuple[int, int]

    def __call__(self, bundle: Bundle, rng: np.random.Generator) -> Row:
        """The labelled crop draws first, so it is the one that a supervised run of the same seed has."""
        row = self.load_labelled(bundle.labelled, rng)
        views = self.views(bundle.unlabelled, self.crop, rng)
        return row if bundle.is_burn_in else row | views


class StreamBatches:
    """An epoch is one of the labelled images. The unlabelled ones are drawn afresh at each step, from (seed, step).

    The first `burn_in` steps are supervised, and cost the devices what they do in a supervised run.

    It is also the `Sizing` that the memory plan asks.
    """

    def __init__(
        self, labelled: TrainingBatches, unlabelled: Sequence[Sample], views: Views, seed: int, burn_in: int = 0
    ) -> None:
        self._labelled = labelled
        self._unlabelled = unlabelled
        self._views = views
        self._seed = seed
        self._burn_in = burn_in
        self.load = _BundleReader(labelled.load, views, labelled.crop)
        self.largest = labelled.largest | views.blank(labelled.crop)
        self.shapes = [labelled.shapes[0]._replace(blank=self.largest)]
        self.global_batch = f"{labelled.global_batch}, and twice as many unlabelled crops"
        if burn_in:
            self.shapes.insert(0, labelled.shapes[0])
            self.global_batch += f" from step {burn_in + 1:,}"
        self.most_micro_batches = labelled.most_micro_batches

    def __len__(self) -> int:
        return len(self._labelled)

    def plan(self, index: int) -> Plan:
        labelled = self._labelled.plan(index).items
        rng = np.random.default_rng([self._seed, _DRAWS, index])
        too_few = len(self._unlabelled) < VIEWS * len(labelled)
        drawn = rng.choice(len(self._unlabelled), (len(labelled), VIEWS), replace=too_few)
        is_burn_in = index < self._burn_in
        bundles = [
            Bundle(item, [self._unlabelled[number] for number in numbers], is_burn_in)
            for item, numbers in zip(labelled, drawn, strict=True)
        ]
        return self.shapes[0 if is_burn_in else -1]._replace(items=bundles)

    def shrink(self, row: Row, scale: float) -> Row:
        smaller = self._labelled.shrink(row, scale)
        return smaller | self._views.blank(smaller["mask"].shape) if has_views(row) else smaller

    def describe(self, row: Row) -> str:
        return self._labelled.describe(row)

    def flag(self, row: Row) -> str:
        return self._labelled.flag(row)
