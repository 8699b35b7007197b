"""Image batches. A row has `image` (height, width, 3) uint8 and `mask` (height, width) int32.

Padding is at the bottom and the right: the mean colour in the image, and ignored in the mask.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from common import sampling
from common.batches import padded_size
from common.task import Plan, Row
from segmentation.augment import augment
from segmentation.data import Reader
from segmentation.datasets import Sample

_USUAL_CROP = 256
_EVAL_PIXELS = 2**19  # On each device, unless one image is larger.


class Scene(NamedTuple):
    sample: Sample

    @property
    def file(self) -> str:
        return self.sample.image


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
    ) -> None:
        self._samples, self._read, self._batch_size, self._seed = samples, read, batch_size, seed
        self._changes = {name: value for name, value in augment.items() if name != "crop_size"}
        height, width = np.median([(sample.height, sample.width) for sample in samples], axis=0)
        side = augment["crop_size"]
        self.crop = (side, side) if side else (min(int(height), _USUAL_CROP), min(int(width), _USUAL_CROP))
        self._blank = padding.row(self.crop)
        self._epoch = functools.lru_cache(maxsize=2)(self._deal)

    def __len__(self) -> int:
        return sampling.batch_count(len(self._samples), self._batch_size)

    def plan(self, index: int) -> Plan:
        epoch, place = divmod(index, len(self))
        return Plan(
            [Scene(self._samples[n]) for n in self._epoch(epoch)[place]], self._batch_size, self._blank
        )

    def load(self, item: Scene, rng: np.random.Generator) -> Row:
        image, mask = augment(*self._read(item.sample), self.crop, rng, **self._changes)
        return {"image": image, "mask": mask}

    def _deal(self, epoch: int) -> list[np.ndarray]:
        return sampling.deal(
            sampling.epoch_examples([len(self._samples)], (), self._seed, epoch), self._batch_size
        )


class EvaluationBatches:
    """Each image once, whole, with others of its padded shape."""

    def __init__(self, samples: Sequence[Sample], read: Reader, padding: Padding, devices: int) -> None:
        groups: dict[tuple[int, int], list[Scene]] = {}
        for sample in samples:
            groups.setdefault(padded_shape(sample.height, sample.width), []).append(Scene(sample))
        self._read, self._plans = read, []
        for shape, scenes in groups.items():
            rows = min(devices * max(_EVAL_PIXELS // (shape[0] * shape[1]), 1), len(scenes))
            self._plans += [
                Plan(scenes[n : n + rows], rows, padding.row(shape)) for n in range(0, len(scenes), rows)
            ]

    def __len__(self) -> int:
        return len(self._plans)

    def plan(self, index: int) -> Plan:
        return self._plans[index]

    def load(self, item: Scene, rng: np.random.Generator) -> Row:
        image, mask = self._read(item.sample)
        return {"image": image, "mask": mask}
