"""The strong augmentation that a student sees of an unlabelled crop. No pixel moves, so the teacher's labels still fit.

Each is `transform(example, rng)`. An example has only `image` (height, width, bands): uint8 RGB, or else float32.
"""

import dataclasses
from collections.abc import Sequence

import cv2
import numpy as np

from common.config.pieces import Piece
from common.data.transforms import Example, apply_transforms
from segmentation.augment.crops import colour_jitter
from segmentation.images.settings import one_opencv_thread

_JITTER_CHANCE = 0.8
_BLUR_SIGMAS = 0.1, 2.0  # In pixels.
_BOX_AREAS = 0.02, 0.4  # As shares of the crop.
_BOX_ASPECT = 3.0  # The most that a box is wider, or taller, than the crop's own shape.
_CROSS_GREY = np.cross(np.eye(3), np.full(3, 3**-0.5))  # The cross product with the grey axis, as a matrix.


def hue_shift(example: Example, rng: np.random.Generator, *, most: float) -> Example:
    """Rotates RGB about the grey axis, by up to `most` of a turn either way."""
    angle = 2 * np.pi * rng.uniform(-most, most)
    rotation = np.cos(angle) * np.eye(3) + np.sin(angle) * _CROSS_GREY + (1 - np.cos(angle)) / 3
    return example | {"image": cv2.transform(example["image"], rotation)}


def to_grey(example: Example, rng: np.random.Generator) -> Example:
    grey = cv2.cvtColor(example["image"], cv2.COLOR_RGB2GRAY)
    return example | {"image": cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB)}


def gaussian_blur(example: Example, rng: np.random.Generator) -> Example:
    """Band by band, since OpenCV takes only so many."""
    sigma = rng.uniform(*_BLUR_SIGMAS)
    bands = np.moveaxis(example["image"], -1, 0)
    return example | {"image": np.dstack([cv2.GaussianBlur(band, (0, 0), sigma) for band in bands])}


def cutmix_box(shape: tuple[int, int], rng: np.random.Generator) -> tuple[slice, slice]:
    """The rows and the columns of a random box inside a crop of this (height, width)."""
    area = rng.uniform(*_BOX_AREAS)
    aspect = _BOX_ASPECT ** rng.uniform(-1, 1)
    spans = []
    for side, share in zip(shape, np.sqrt([area / aspect, area * aspect]), strict=True):
        length = min(max(round(side * share), 1), side)
        start = int(rng.integers(side - length + 1))
        spans.append(slice(start, start + length))
    return spans[0], spans[1]


@dataclasses.dataclass(frozen=True)
class StrongAugment:
    """Fields as in `config.unlabelled`. `band_std` is for images that are not RGB, which have no hue and no grey."""

    colour: float
    hue: float
    grey: float
    blur: float
    transforms: Sequence[Piece] = ()
    band_std: Sequence[float] = ()

    def __call__(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        is_rgb = not self.band_std
        example = {"image": image}
        with one_opencv_thread:
            if rng.random() < _JITTER_CHANCE:
                example = colour_jitter(example, rng, strength=self.colour, band_std=self.band_std)
                if is_rgb and self.hue:
                    example = hue_shift(example, rng, most=self.hue)
            if is_rgb and rng.random() < self.grey:
                example = to_grey(example, rng)
            if rng.random() < self.blur:
                example = gaussian_blur(example, rng)
            return apply_transforms(self.transforms, example, rng, _require_same_shape)["image"]


def _require_same_shape(piece: Piece, before: Example, after: Example) -> Example:
    if after["image"].shape != before["image"].shape:
        raise piece.mistake(
            f"changed the shape of 'image' from {before['image'].shape} to {after['image'].shape}. "
            "The teacher's labels are for the crop as it was, so it must move no pixel."
        )
    return after
