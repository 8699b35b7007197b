"""Image batches. A row has `image` (height, width, bands) and `mask` (height, width) int32.

Both are at the working resolution. The image is uint8 RGB, or else float32 in its file's own units.
If classes overlap, the mask is (height, width, classes) uint8.
Padding is at the bottom and the right: the mean colour in the image, and ignored in the mask.
In evaluation, `inside` (height, width) is False there too. In training, an array that a transform adds is 0 there.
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
from common.io.errors import BadFile
from segmentation.augment.crops import augment
from segmentation.augment.own import OwnTransforms
from segmentation.data.blocks import Block, Blocks
from segmentation.data.resizing import LastPair, ResizedPairs
from segmentation.data.splits import Reader
from segmentation.datasets import Sample
from segmentation.images.resolution import OWN_SIZE, Resolution, Shape, resized_image, resized_mask, scaled_shape

_USUAL_CROP = 256
_SMALLEST_CROP = 16
_RARE_STREAM = 2**32 - 3  # Keeps the draws of rare-class sampling apart from those of the rows and the epochs.
_EVAL_PIXELS = 2**19  # On each device, unless one image is larger.
_PROBED_IMAGES = 4


class Padding(NamedTuple):
    pixel_mean: Sequence[float]
    ignore_index: int
    band_mean: Sequence[float] = ()  # It takes the place of `pixel_mean`, for images that are not read as RGB.
    layers: int = 0  # Of the mask: one for each class, if they may overlap.

    def image(self, shape: tuple[int, int]) -> np.ndarray:
        if self.band_mean:
            return np.broadcast_to(np.array(self.band_mean, np.float32), (*shape, len(self.band_mean)))
        colour = np.round(255 * np.array(self.pixel_mean)).astype(np.uint8)
        return np.broadcast_to(colour, (*shape, 3))

    def row(self, shape: tuple[int, int]) -> Row:
        return {"image": self.image(shape), "mask": self.mask(shape)}

    def mask(self, shape: tuple[int, int]) -> np.ndarray:
        if self.layers:
            return np.broadcast_to(np.uint8(self.ignore_index), (*shape, self.layers))
        return np.broadcast_to(np.int32(self.ignore_index), shape)


def padded_shape(height: int, width: int) -> tuple[int, int]:
    """The size at which a whole image is run. It depends on no other image, and so nor does the result."""
    return padded_size(height), padded_size(width)


class Sought(NamedTuple):
    """An image that rare-class sampling drew. Its crop takes in a pixel of the class `focus`."""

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
    """Random crops of one size. It is also the `Sizing` that the memory plan asks."""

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
        classes: int = 0,
        resolution: Resolution = OWN_SIZE,
    ) -> None:
        """`augment` has the fields of `config.augment`. `rare` needs the samples' `pixels`, and `transforms` `classes`.
        For images that are not RGB, it also has `band_std`.

        `least_group` is the fewest images that a micro-batch may have.
        """
        self._samples = samples
        self._sizes = [resolution.shape_of(sample.height, sample.width) for sample in samples]
        self._read = read if resolution.is_own else ResizedPairs(read, resolution)
        self._padding = padding
        self._batch_size = batch_size
        self._seed = seed
        self._epochs = sampling.Epochs(self._deal)

        options: dict[str, Any] = {**augment, "ignore_index": padding.ignore_index}
        self.crop = crop_shape(self._sizes, options.pop("crop_size"), options.pop("crop_width", 0))
        self._rare = options.pop("rare", 0)
        self._pixels = np.array([sample.pixels for sample in samples]) if self._rare else np.zeros((0, 0))
        pieces = options.pop("transforms", ())
        self._options = options
        self._own = None
        if pieces:
            unprobed = OwnTransforms(pieces, 2 if padding.layers else classes, padding.ignore_index)
            self._own = unprobed.probed(self._some_crops, self.crop, self._smallest_crops())
        self.load = functools.partial(_load_crop, self._read, self.crop, options, self._own)

        self.largest = padding.row(self.crop) | (self._own.added if self._own else {})
        self.shapes = [Plan((), sampling.largest_batch(len(samples), batch_size), self.largest)]
        self.global_batch = sampling.describe_batch(len(samples), batch_size)
        self.most_micro_batches = max(len(samples) // len(self) // least_group, 1)

    def __len__(self) -> int:
        return len(self._epochs)

    def plan(self, index: int) -> Plan:
        items: list[Sample | Sought] = [self._samples[number] for number in self._epochs[index]]
        if self._rare:
            rng = np.random.default_rng([self._seed, _RARE_STREAM, index])
            totals = self._pixels.sum(0)
            rarity = np.divide(1, np.sqrt(totals), out=np.zeros(len(totals)), where=totals > 0)
            for row in np.flatnonzero(rng.random(len(items)) < self._rare):
                focus = _draw(rarity, rng)
                number = _draw(np.sqrt(self._pixels[:, focus]), rng)
                items[row] = Sought(self._samples[number], focus)
        return self.shapes[0]._replace(items=items)

    def shrink(self, row: Row, scale: float) -> Row:
        side = int(math.sqrt(max(scale, 0) * math.prod(row["mask"].shape[:2])))
        side = max(side // _SMALLEST_CROP * _SMALLEST_CROP, _SMALLEST_CROP)
        smaller = self._padding.row((side, side))
        if self._own and self._own.added and "inside" not in row:
            return smaller | self._own.probed(self._some_crops, (side, side)).added
        return smaller

    def describe(self, row: Row) -> str:
        height, width = row["mask"].shape[:2]
        return f"{width} x {height} pixels"

    def flag(self, row: Row) -> str:
        return f"--train_crop_size={len(row['mask'])}"

    def _deal(self, epoch: int) -> list[np.ndarray]:
        order = sampling.epoch_examples([len(self._samples)], (), self._seed, epoch)
        return sampling.deal(order, self._batch_size)

    @functools.cached_property
    def _some_crops(self) -> list[Row]:
        """To try a user's transforms on."""
        rng = np.random.default_rng(0)
        crops = []
        faults = []
        for sample in self._samples:
            try:
                crops.append(_load_crop(self._read, self.crop, self._options, None, sample, rng))
            except BadFile as fault:  # Training reports it when it gets there.
                faults.append(fault)
            if len(crops) == _PROBED_IMAGES:
                break
        if not crops:
            raise faults[0]
        return crops

    def _smallest_crops(self) -> list[tuple[int, int]]:
        """The shapes that the lowest and the narrowest image give at the least scale, unless they fill the crop."""
        lowest = min(self._sizes, key=lambda size: size[0])
        narrowest = min(self._sizes, key=lambda size: size[1])
        scale = self._options["scales"][0]
        shapes = set()
        for size in lowest, narrowest:
            height, width = scaled_shape(size, scale)
            shapes.add((min(height, self.crop[0]), min(width, self.crop[1])))
        return sorted(shapes - {self.crop})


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
        resolution: Resolution = OWN_SIZE,
    ) -> None:
        """`share` scales the pixels in a batch. `blocks` are measured at the working `resolution`."""
        self._read = read
        self._read_for_blocks = LastPair(read)
        self._padding = padding
        self._resolution = resolution
        self._plans = []
        for shape, items in _by_padded_shape(samples, blocks, resolution).items():
            rows_on_device = max(int(share * _EVAL_PIXELS) // math.prod(shape), 1)
            rows = min(devices * rows_on_device, len(items))
            blank = padding.row(shape) | {"inside": np.broadcast_to(False, shape)}
            for first in range(0, len(items), rows):
                self._plans.append(Plan(items[first : first + rows], rows, blank))

    def __len__(self) -> int:
        return len(self._plans)

    def plan(self, index: int) -> Plan:
        return self._plans[index]

    def load(self, item: Sample | Part, rng: np.random.Generator) -> Row:
        sample, block = sample_and_block(item)
        if isinstance(item, Part):
            whole_image, whole_mask = self._read_for_blocks(sample)
            image = whole_image[block.seen]
            # Where blocks overlap, only one of them scores each pixel.
            mask = self._padding.mask(block.shape).copy()
            mask[block.inner] = whole_mask[block.decided]
        else:
            image, mask = self._read(sample)
        shape = working_shape(item, self._resolution)
        inside = np.broadcast_to(True, shape)
        return {"image": resized_image(image, shape), "mask": resized_mask(mask, shape), "inside": inside}


def sample_and_block(item: Sample | Part) -> tuple[Sample, Block]:
    return (item.sample, item.block) if isinstance(item, Part) else (item, Block.whole(item.height, item.width))


def working_shape(item: Sample | Part, resolution: Resolution) -> Shape:
    """Of an item's row, without its padding."""
    sample, block = sample_and_block(item)
    return scaled_shape(block.shape, resolution.scale_of(sample.height, sample.width))


def crop_shape(sizes: Sequence[Shape], crop_size: int, crop_width: int) -> tuple[int, int]:
    """For images of these `sizes`, from the fields of `config.augment`."""
    if crop_size:
        return crop_size, crop_width or crop_size
    height, width = np.median(sizes, axis=0)
    return min(int(height), _USUAL_CROP), crop_width or min(int(width), _USUAL_CROP)


def _by_padded_shape(
    samples: Sequence[Sample], blocks: Blocks | None, resolution: Resolution
) -> dict[tuple[int, int], list[Sample | Part]]:
    groups: dict[tuple[int, int], list[Sample | Part]] = collections.defaultdict(list)
    for sample in samples:
        size = sample.height, sample.width
        own = blocks.in_own_pixels(resolution.scale_of(*size)) if blocks else None
        items: list[Sample | Part] = [sample]
        if own and own.are_needed(*size):
            items = [Part(sample, block, first=number == 0) for number, block in enumerate(own.cut(*size))]
        for item in items:
            groups[padded_shape(*working_shape(item, resolution))].append(item)
    return groups


def _draw(odds: np.ndarray, rng: np.random.Generator) -> int:
    return int(rng.choice(len(odds), p=odds / odds.sum()))


def _load_crop(
    read: Reader,
    crop: tuple[int, int],
    options: Mapping[str, Any],
    own: OwnTransforms | None,
    item: Sample | Sought,
    rng: np.random.Generator,
) -> Row:
    sample, focus = item if isinstance(item, Sought) else (item, None)
    image, mask = read(sample)
    image, mask = augment(image, mask, crop, rng, **options, focus=focus)
    example = {"image": image, "mask": mask}
    return own(example, rng) if own else example
