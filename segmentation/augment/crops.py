"""Keel's augmentation: a scaled crop, a flip and colour jitter.

Each is `transform(example, rng)`. An example has `mask` (height, width) int32, and `image` (height, width, bands):
uint8 RGB, or else float32. If classes overlap, the mask is (height, width, classes) uint8.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from common.data.transforms import Example
from segmentation.images.resolution import scaled_side
from segmentation.images.settings import one_opencv_thread

_TRIES = 10
_BANDS_AT_ONCE = 4  # OpenCV warps only so many.
_LUMA = np.array([0.299, 0.587, 0.114])


class _Span(NamedTuple):
    """A crop along one axis, in the source's pixels."""

    first: float  # The centre of its first pixel.
    step: float  # From one of its pixels to the next.
    length: int  # Its pixels.

    def nearest(self) -> np.ndarray:
        """OpenCV's nearest mode floors coordinates, which would shift the mask against the image."""
        return np.floor(self.first + self.step * np.arange(self.length) + 0.5).astype(int)


def random_crop(
    example: Example,
    rng: np.random.Generator,
    *,
    size: tuple[int, int],
    scales: Sequence[float],
    dominant: float = 1.0,
    ignore_index: int = 255,
    focus: int | None = None,
) -> Example:
    """A scaled window of at most `size` (height, width). The batch pads a smaller one.

    It is drawn again while one class has over `dominant` of its labelled pixels. With a `focus`, it takes in a
    pixel of that class.
    """
    mask = example["mask"]
    height, width = mask.shape[:2]
    scale = _draw_scale(scales, rng)
    wanted = np.flatnonzero(_has_class(mask, focus)) if focus is not None else np.zeros(0, int)
    for _ in range(_TRIES):
        row, column = divmod(int(rng.choice(wanted)), width) if len(wanted) else (None, None)
        rows = _draw_span(height, scale, size[0], rng, row)
        columns = _draw_span(width, scale, size[1], rng, column)
        cropped = mask[np.ix_(rows.nearest(), columns.nearest())]
        if dominant == 1 or _commonest_share(cropped, ignore_index) <= dominant:
            break
    # Only the window is computed, so the cost doesn't grow with the image.
    to_source = np.array([[columns.step, 0, columns.first], [0, rows.step, rows.first]])
    parts = [
        cv2.warpAffine(
            example["image"][..., first : first + _BANDS_AT_ONCE],
            to_source,
            (columns.length, rows.length),
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REPLICATE,
        )
        for first in range(0, example["image"].shape[2], _BANDS_AT_ONCE)
    ]
    image = np.dstack(parts) if len(parts) > 1 else np.atleast_3d(parts[0])
    return example | {"image": image, "mask": cropped}


def random_flip(example: Example, rng: np.random.Generator, *, enabled: bool = True) -> Example:
    """Left to right, half of the time."""
    if not enabled or rng.random() >= 0.5:
        return example
    image = example["image"]
    mirrored = cv2.flip(image, 1) if image.shape[2] == 3 else image[:, ::-1]  # OpenCV is the quicker on RGB.
    return example | {"image": mirrored, "mask": example["mask"][:, ::-1]}


def colour_jitter(
    example: Example, rng: np.random.Generator, *, strength: float, band_std: Sequence[float] = ()
) -> Example:
    """Brightness, contrast and saturation, as one affine map of the colours.

    Other bands have no saturation, and their zero may be far from their values: brightness is a shift, in `band_std`.
    """
    if not strength:
        return example
    image = example["image"]
    brightness, contrast, saturation = rng.uniform(1 - strength, 1 + strength, 3)
    if band_std:
        mean = image.mean((0, 1), np.float64)
        shift = (1 - contrast) * mean + (brightness - 1) * np.array(band_std)
        return example | {"image": np.float32(contrast) * image + shift.astype(np.float32)}
    mix = saturation * np.eye(3) + (1 - saturation) * _LUMA
    offset = np.full((3, 1), (1 - contrast) * _LUMA @ cv2.mean(image)[:3])
    return example | {"image": cv2.transform(image, brightness * np.hstack([contrast * mix, offset]))}


# In the order in which they run.
TRANSFORMS: dict[str, Callable[..., Example]] = {"crop": random_crop, "flip": random_flip, "colour": colour_jitter}


def augment(
    image: np.ndarray,
    mask: np.ndarray,
    crop: tuple[int, int],
    rng: np.random.Generator,
    *,
    scales: Sequence[float],
    flip: bool,
    colour: float,
    dominant: float = 1.0,
    ignore_index: int = 255,
    focus: int | None = None,
    band_std: Sequence[float] = (),
) -> tuple[np.ndarray, np.ndarray]:
    """The pair after `TRANSFORMS`. They draw from `rng` in turn, and skip the copies and checks that a user's get."""
    arguments: dict[str, dict[str, Any]] = {
        "crop": {"size": crop, "scales": scales, "dominant": dominant, "ignore_index": ignore_index, "focus": focus},
        "flip": {"enabled": flip},
        "colour": {"strength": colour, "band_std": band_std},
    }
    example = {"image": image, "mask": mask}
    with one_opencv_thread:
        for name, transform in TRANSFORMS.items():
            example = transform(example, rng, **arguments[name])
    return example["image"], example["mask"]


def _draw_scale(scales: Sequence[float], rng: np.random.Generator) -> float:
    if len(scales) == 2:
        return np.exp(rng.uniform(*np.log(scales)))
    first = int(rng.integers(len(scales) - 1))
    return rng.uniform(scales[first], scales[first + 1])


def _has_class(mask: np.ndarray, number: int) -> np.ndarray:
    return mask == number if mask.ndim == 2 else mask[..., number] == 1


def _commonest_share(mask: np.ndarray, ignore_index: int) -> float:
    """Of the labelled pixels. Where classes overlap, each combination of them counts as a class."""
    if mask.ndim == 2:
        counts = np.bincount(mask[mask != ignore_index])
    else:
        codes = np.random.default_rng(0).integers(2**40, size=mask.shape[2])  # Each combination has its own sum.
        _, counts = np.unique((mask[(mask != ignore_index).any(2)] == 1) @ codes, return_counts=True)
    return counts.max() / counts.sum() if len(counts) else 1.0


def _draw_span(side: int, scale: float, most: int, rng: np.random.Generator, including: int | None) -> _Span:
    scaled = scaled_side(side, scale)
    step = side / scaled
    length = min(scaled, most)
    earliest = 0
    latest = scaled - length
    if including is not None:
        place = min(int((including + 0.5) / step), scaled - 1)
        earliest = max(place - length + 1, earliest)
        latest = min(place, latest)
    start = earliest + rng.integers(latest - earliest + 1)
    return _Span((start + 0.5) * step - 0.5, step, length)
