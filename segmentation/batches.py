"""Image batches. A row has `image` (height, width, 3) uint8 and `mask` (height, width) int32.

Padding is at the bottom and the right: the mean colour in the image, and ignored in the mask.
In evaluation, `inside` (height, width) is False there too.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from common import sampling
from common.batches import padded_size
from common.task import Plan, Row
from segmentation.augment import augment
from segmentation.data import Reader
from segmentation.datasets import Sample

_USUAL_CROP, _SMALLEST_CROP = 256, 16
_EVAL_PIXELS = 2**19  # On each device, unless one image is larger.


class Padding(NamedTuple):
    pixel_mean: Sequence[float]
    ignore_index: int

    def image(self, shape: tuple[int, int]) -> np.ndarray:
        return np.broadcast_to(np.round(255 * np.array(self.pixel_mean)).astype(np.uint8), (*shape, 3))

    def row(self, shape: tuple[int, int]) -> Row:
        return {"image": self.image(shape), "mask": np.broadcast_to(np.int32(self.ignore_index), shape)}


def padded_shape(height: int, width: int) -> tuple[int, int]:
    """The size at which a whole image is run. It depends on no other image, and so nor does the result."""
    return padded_size(height), padded_size(width)


class TrainingBatches:
    def __init__(
        self,
        samples: Sequence[Sample],
        read: Reader,
        padding: Padding,
        *,
        batch_size: int,
        augment: Mapping[str, Any],
        seed: int,
        least_group: int = 2,
    ) -> None:
        self._samples, self._batch_size, self._seed = samples, batch_size, seed
        height, width = np.median([(sample.height, sample.width) for sample in samples], axis=0)
        side = augment["crop_size"]
        self.crop = (side, side) if side else (min(int(height), _USUAL_CROP), min(int(width), _USUAL_CROP))
        self.largest = padding.row(self.crop)
        self.shapes = [Plan((), sampling.largest_batch(len(samples), batch_size), self.largest)]
        self._padding, self.global_batch = padding, sampling.describe_batch(len(samples), batch_size)
        changes = {name: value for name, value in augment.items() if name != "crop_size"}
        self.load = functools.partial(_load_crop, read, self.crop, changes)
        self._epochs = sampling.Epochs(self._deal)
        self.most_micro_batches = max(len(samples) // len(self) // least_group, 1)

    def __len__(self) -> int:
        return len(self._epochs)

    def plan(self, index: int) -> Plan:
        return self.shapes[0]._replace(items=[self._samples[n] for n in self._epochs[index]])

    def shrink(self, row: Row, scale: float) -> Row:
        side = int(math.sqrt(max(scale, 0) * row["mask"].size)) // _SMALLEST_CROP * _SMALLEST_CROP
        return self._padding.row((max(side, _SMALLEST_CROP),) * 2)

    def describe(self, row: Row) -> str:
        height, width = row["mask"].shape
        return f"{width} x {height} pixels"

    def flag(self, row: Row) -> str:
        return f"--train_crop_size={len(row['mask'])}"

    def _deal(self, epoch: int) -> list[np.ndarray]:
        return sampling.deal(sampling.epoch_examples([len(self._samples)], (), self._seed, epoch), self._batch_size)


class EvaluationBatches:
    """Each image once, whole, with others of its padded shape."""

    def __init__(
        self, samples: Sequence[Sample], read: Reader, padding: Padding, devices: int, share: float = 1.0
    ) -> None:
        groups: dict[tuple[int, int], list[Sample]] = {}
        for sample in samples:
            groups.setdefault(padded_shape(sample.height, sample.width), []).append(sample)
        self._read, self._plans = read, []
        for shape, scenes in groups.items():
            rows = min(devices * max(int(share * _EVAL_PIXELS) // (shape[0] * shape[1]), 1), len(scenes))
            blank = padding.row(shape) | {"inside": np.broadcast_to(False, shape)}
            self._plans += [Plan(scenes[n : n + rows], rows, blank) for n in range(0, len(scenes), rows)]

    def __len__(self) -> int:
        return len(self._plans)

    def plan(self, index: int) -> Plan:
        return self._plans[index]

    def load(self, item: Sample, rng: np.random.Generator) -> Row:
        image, mask = self._read(item)
        return {"image": image, "mask": mask, "inside": np.broadcast_to(True, mask.shape)}


def _load_crop(read: Reader, crop: tuple[int, int], changes: dict, sample: Sample, rng: np.random.Generator) -> Row:
    image, mask = augment(*read(sample), crop, rng, **changes)
    return {"image": image, "mask": mask}
