"""The working resolution, at which a model sees images, and resampling to and from it.

All of it has half-pixel centres. A shape is (height, width).
"""

import dataclasses
from collections.abc import Iterator, Sequence

import cv2
import numpy as np

Shape = tuple[int, int]

_CHANNELS_AT_ONCE = {cv2.INTER_AREA: 4, cv2.INTER_LINEAR: 64}  # OpenCV resizes only so many.
_VALUES_AT_ONCE = 2**22


@dataclasses.dataclass(frozen=True)
class Resolution:
    """Fields as in `config.resolution`."""

    scale: float = 1.0
    max_side: int = 0

    @property
    def is_own(self) -> bool:
        """Whether every image keeps its size."""
        return self.scale == 1 and not self.max_side

    def scale_of(self, height: int, width: int) -> float:
        return min(self.scale, self.max_side / max(height, width)) if self.max_side else self.scale

    def shape_of(self, height: int, width: int) -> Shape:
        return scaled_shape((height, width), self.scale_of(height, width))

    def __str__(self) -> str:
        limits = [f"{self.scale:.3g} times their size"] if self.scale != 1 else []
        if self.max_side:
            limits.append(f"no more than {self.max_side:,} pixels a side")
        return f"at {' and '.join(limits) or 'their own size'}"


OWN_SIZE = Resolution()


def scaled_side(side: int, scale: float) -> int:
    return max(round(side * scale), 1)


def scaled_shape(shape: Sequence[int], scale: float) -> Shape:
    return scaled_side(shape[0], scale), scaled_side(shape[1], scale)


def resized_image(image: np.ndarray, shape: Shape) -> np.ndarray:
    """Where it shrinks, each pixel is the mean of the area that it covers, so nothing aliases."""
    shrinks = shape[0] < image.shape[0] or shape[1] < image.shape[1]
    return _resized(image, shape, cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)


def resized_mask(mask: np.ndarray, shape: Shape) -> np.ndarray:
    """Each pixel has the label at its centre. OpenCV's nearest mode would shift the mask against the image."""
    if mask.shape[:2] == shape:
        return mask
    rows = _centres(mask.shape[0], shape[0]).astype(int)
    columns = _centres(mask.shape[1], shape[1]).astype(int)
    return mask[np.ix_(rows, columns)]


def bilinear(x: np.ndarray, shape: Shape) -> np.ndarray:
    """Of (height, width, channels)."""
    return _resized(x, shape, cv2.INTER_LINEAR)


def bilinear_strips(x: np.ndarray, shape: Shape, rows: slice) -> Iterator[tuple[slice, np.ndarray]]:
    """These `rows` of `bilinear(x, shape)`, a few at a time. Every class's probability at full size may be vast."""
    if x.shape[:2] == shape:
        yield rows, x[rows]
        return
    places = (_centres(len(x), shape[0]) - 0.5).clip(0, len(x) - 1)
    step = max(_VALUES_AT_ONCE // (shape[1] * x.shape[2]), 1)
    for top in range(rows.start, rows.stop, step):
        strip = slice(top, min(top + step, rows.stop))
        above = places[strip].astype(int)
        below = np.minimum(above + 1, len(x) - 1)
        shares = (places[strip] - above).astype(np.float32)[:, None, None]
        narrow = x[above] * (1 - shares) + x[below] * shares
        yield strip, bilinear(narrow, (len(narrow), shape[1]))


def _centres(before: int, after: int) -> np.ndarray:
    """Of the `after` pixels along an axis, in the `before` pixels from its edge."""
    return (np.arange(after) + 0.5) * before / after


def _resized(x: np.ndarray, shape: Shape, interpolation: int) -> np.ndarray:
    if x.shape[:2] == shape:
        return x
    at_once = _CHANNELS_AT_ONCE[interpolation]
    parts = []
    for first in range(0, x.shape[-1], at_once):
        channels = np.ascontiguousarray(x[..., first : first + at_once])
        parts.append(cv2.resize(channels, shape[::-1], interpolation=interpolation))
    return np.dstack(parts)
