"""Random changes to an image and its mask together."""

from collections.abc import Sequence

import cv2
import numpy as np

# The loader's threads are the parallelism. OpenCV's own would fight the step for cores.
cv2.setNumThreads(0)

_LUMA = np.array([0.299, 0.587, 0.114])


def augment(
    image: np.ndarray,
    mask: np.ndarray,
    crop: tuple[int, int],
    rng: np.random.Generator,
    *,
    scales: Sequence[float],
    flip: bool,
    colour: float,
) -> tuple[np.ndarray, np.ndarray]:
    """A scaled window of the pair, of at most `crop` (height, width). The batch pads a smaller one."""
    scale = _draw_scale(scales, rng)
    (top, row_step, rows), (left, column_step, columns) = (
        _window(side, scale, most, rng) for side, most in zip(mask.shape, crop, strict=True)
    )
    # Only the window is computed, so the cost doesn't grow with the image.
    to_source = np.array([[column_step, 0, left], [0, row_step, top]])
    image = cv2.warpAffine(
        image,
        to_source,
        (columns, rows),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    # OpenCV's nearest mode floors coordinates, which would shift the mask against the image.
    nearest_rows = np.floor(top + row_step * np.arange(rows) + 0.5).astype(int)
    nearest_columns = np.floor(left + column_step * np.arange(columns) + 0.5).astype(int)
    mask = mask[np.ix_(nearest_rows, nearest_columns)]
    if flip and rng.random() < 0.5:
        image, mask = cv2.flip(image, 1), mask[:, ::-1]
    return (_jitter(image, colour, rng) if colour else image), mask


def _draw_scale(scales: Sequence[float], rng: np.random.Generator) -> float:
    if len(scales) == 2:
        return np.exp(rng.uniform(*np.log(scales)))
    first = int(rng.integers(len(scales) - 1))
    return rng.uniform(scales[first], scales[first + 1])


def _window(side: int, scale: float, most: int, rng: np.random.Generator) -> tuple[float, float, int]:
    """Along one axis: the first pixel's centre in the source, the distance to the next, and how many."""
    scaled = max(round(side * scale), 1)
    step, length = side / scaled, min(scaled, most)
    return (rng.integers(scaled - length + 1) + 0.5) * step - 0.5, step, length


def _jitter(image: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    """Brightness, contrast and saturation, as one affine map of the colours."""
    brightness, contrast, saturation = rng.uniform(1 - strength, 1 + strength, 3)
    mix = saturation * np.eye(3) + (1 - saturation) * _LUMA
    offset = np.full((3, 1), (1 - contrast) * _LUMA @ cv2.mean(image)[:3])
    return cv2.transform(image, brightness * np.hstack([contrast * mix, offset]))
