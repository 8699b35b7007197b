"""Image batches. A row has `image` (height, width, 3) uint8 and `mask` (height, width) int32.

Padding is at the bottom and the right: the mean colour in the image, and ignored in the mask.
In evaluation, `inside` (height, width) is False there too.
"""

import collections
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from common.data import sampling
from common.data.batches import padded_size
from common.data.plans import Plan, Row
from segmentation.augment.crops import augment
from segmentation.data.blocks import Block, Blocks
from segmentation.data.splits import Reader
from segmentation.datasets import Sample

_USUAL_CROP, _SMALLEST_CROP = 256, 16
_RARE = 2**32 - 3  # Keeps these draws apart from those of the rows and the epochs.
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


class Sought(NamedTuple):
    """An image that is in a batch for the sake of one class."""

    sample: Sample
    focus: int

    @property
    def file(self) -> str:
        return self.sample.file


class Part(NamedTuple):
    """One block of an image that is too large to score whole."""

    sample: Sample
    block: Block
    first: bool

    @property
    def file(self) -> str:
        return self.sample.file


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
        """`augment["rare"]` needs the samples' `pixels`."""
        self._samples, self._batch_size, self._seed = samples, batch_size, seed
        height, width = np.median([(sample.height, sample.width) for sample in samples], axis=0)
        changes = {**augment, "ignore_index": padding.ignore_index}
        changes.pop("transforms", None)
        side, across, self._rare = changes.pop("crop_size"), changes.pop("crop_width", 0), changes.pop("rare", 0)
        self._pixels = np.array([sample.pixels for sample in samples]) if self._rare else np.zeros((0, 0))
        self.crop = side or min(int(height), _USUAL_CROP), across or side or min(int(width), _USUAL_CROP)
        self.largest = padding.row(self.crop)
        self.shapes = [Plan((), sampling.largest_batch(len(samples), batch_size), self.largest)]
        self._padding, self.global_batch = padding, sampling.describe_batch(len(samples), batch_size)
        self.load = functools.partial(_load_crop, read, self.crop, changes)
        self._epochs = sampling.Epochs(self._deal)
        self.most_micro_batches = max(len(samples) // len(self) // least_group, 1)

    def __len__(self) -> int:
        return len(self._epochs)

    def plan(self, index: int) -> Plan:
        items: list[Sample | Sought] = [self._samples[n] for n in self._epochs[index]]
        if self._rare:
            rng, totals = np.random.default_rng([self._seed, _RARE, index]), self._pixels.sum(0)
            rarity = np.divide(1, np.sqrt(totals), out=np.zeros(len(totals)), where=totals > 0)
            for row in np.flatnonzero(rng.random(len(items)) < self._rare):
                focus = _draw(rarity, rng)
                items[row] = Sought(self._samples[_draw(np.sqrt(self._pixels[:, focus]), rng)], focus)
        return self.shapes[0]._replace(items=items)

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
    """Each image once, with others of its padded shape: whole, unless it needs `blocks`."""

    def __init__(
        self,
        samples: Sequence[Sample],
        read: Reader,
        padding: Padding,
        devices: int,
        share: float = 1.0,
        blocks: Blocks | None = None,
    ) -> None:
        groups, self._ignore_index = collections.defaultdict[tuple[int, int], list](list), padding.ignore_index
        for sample in samples:
            if blocks and blocks.are_needed(sample.height, sample.width):
                for number, block in enumerate(blocks.cut(sample.height, sample.width)):
                    shape = padded_shape(*(span.stop - span.start for span in block.seen))
                    groups[shape].append(Part(sample, block, number == 0))
            else:
                groups[padded_shape(sample.height, sample.width)].append(sample)
        self._read, self._plans = read, []
        for shape, scenes in groups.items():
            rows = min(devices * max(int(share * _EVAL_PIXELS) // (shape[0] * shape[1]), 1), len(scenes))
            blank = padding.row(shape) | {"inside": np.broadcast_to(False, shape)}
            self._plans += [Plan(scenes[n : n + rows], rows, blank) for n in range(0, len(scenes), rows)]

    def __len__(self) -> int:
        return len(self._plans)

    def plan(self, index: int) -> Plan:
        return self._plans[index]

    def load(self, item: Sample | Part, rng: np.random.Generator) -> Row:
        image, mask = self._read(item.sample if isinstance(item, Part) else item)
        if isinstance(item, Part):
            image, decided = image[item.block.seen], mask[item.block.decided]
            mask = np.full(image.shape[:2], self._ignore_index, np.int32)
            mask[item.block.inner] = decided
        return {"image": image, "mask": mask, "inside": np.broadcast_to(True, mask.shape)}


def _draw(odds: np.ndarray, rng: np.random.Generator) -> int:
    return int(rng.choice(len(odds), p=odds / odds.sum()))


def _load_crop(
    read: Reader, crop: tuple[int, int], changes: dict, item: Sample | Sought, rng: np.random.Generator
) -> Row:
    sample, focus = item if isinstance(item, Sought) else (item, None)
    image, mask = augment(*read(sample), crop, rng, **changes, focus=focus)
    return {"image": image, "mask": mask}
