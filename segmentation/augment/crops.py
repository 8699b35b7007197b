"""Random changes to an image and its mask together."""

from collections.abc import Sequence

import cv2
import numpy as np

# The loader's threads are the parallelism. OpenCV's own would fight the step for cores.
cv2.setNumThreads(0)

_TRIES = 10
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
    dominant: float = 1.0,
    ignore_index: int = 255,
    focus: int | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """A scaled window of the pair, of at most `crop` (height, width). The batch pads a smaller one.

    It is drawn again while one class has over `dominant` of its labelled pixels. With a `focus`, it takes in a
    pixel of that class.
    """
    scale = _draw_scale(scales, rng)
    wanted = np.flatnonzero(mask == focus) if focus is not None else np.zeros(0, int)
    for _ in range(_TRIES):
        spot = np.unravel_index(rng.choice(wanted), mask.shape) if len(wanted) else (None, None)
        windows = [_window(side, scale, most, rng, at) for side, most, at in zip(mask.shape, crop, spot, strict=True)]
        # OpenCV's nearest mode floors coordinates, which would shift the mask against the image.
        cut = mask[np.ix_(*(np.floor(first + step * np.arange(n) + 0.5).astype(int) for first, step, n in windows))]
        if dominant == 1 or _commonest_share(cut[cut != ignore_index]) <= dominant:
            break
    mask, ((top, row_step, rows), (left, column_step, columns)) = cut, windows
    # Only the window is computed, so the cost doesn't grow with the image.
    to_source = np.array([[column_step, 0, left], [0, row_step, top]])
    image = cv2.warpAffine(
        image,
        to_source,
        (columns, rows),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    if flip and rng.random() < 0.5:
        image, mask = cv2.flip(image, 1), mask[:, ::-1]
    return (_jitter(image, colour, rng) if colour else image), mask


def _draw_scale(scales: Sequence[float], rng: np.random.Generator) -> float:
    if len(scales) == 2:
        return np.exp(rng.uniform(*np.log(scales)))
    first = int(rng.integers(len(scales) - 1))
    return rng.uniform(scales[first], scales[first + 1])


def _commonest_share(labels: np.ndarray) -> float:
    return np.bincount(labels).max() / len(labels) if len(labels) else 1.0


def _window(side: int, scale: float, most: int, rng: np.random.Generator, spot: int | None) -> tuple[float, float, int]:
    """Along one axis: the first pixel's centre in the source, the distance to the next, and how many."""
    scaled = max(round(side * scale), 1)
    step, length = side / scaled, min(scaled, most)
    least, last = 0, scaled - length
    if spot is not None:
        at = min(int((spot + 0.5) / step), scaled - 1)
        least, last = max(at - length + 1, least), min(at, last)
    return (least + rng.integers(last - least + 1) + 0.5) * step - 0.5, step, length


def _jitter(image: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    """Brightness, contrast and saturation, as one affine map of the colours."""
    brightness, contrast, saturation = rng.uniform(1 - strength, 1 + strength, 3)
    mix = saturation * np.eye(3) + (1 - saturation) * _LUMA
    offset = np.full((3, 1), (1 - contrast) * _LUMA @ cv2.mean(image)[:3])
    return cv2.transform(image, brightness * np.hstack([contrast * mix, offset]))
