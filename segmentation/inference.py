"""From an image to its classes: whole or by windows, at several scales, mirrored, and in blocks if it is vast."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np

from segmentation.batches import padded_shape

# (image, the shape to pad it to) -> (height, width, classes) probabilities of the image's own pixels.
Run = Callable[[np.ndarray, tuple[int, int]], np.ndarray]

_MOST_PIXELS, _MOST_VALUES = 2**22, 2**27  # Of an image, and of its probabilities, before it is cut into blocks.
_BLOCK, _CONTEXT = 1024, 96  # A block's side, and what is dropped from each of its inner edges.


@dataclasses.dataclass(frozen=True)
class Inference:
    """Fields as in `config.inference`."""

    window: Sequence[int] = ()
    overlap: float = 0.33
    scales: Sequence[float] = (1.0,)
    flip: bool = False

    def is_one_pass(self, height: int, width: int, classes: int) -> bool:
        return not (self.window or self.flip or tuple(self.scales) != (1,) or is_vast(height, width, classes))

    def __str__(self) -> str:
        way = f"windows of {self.window[-1]} x {self.window[0]}" if self.window else "whole images"
        scales = "one scale" if tuple(self.scales) == (1,) else f"scales {', '.join(f'{s:g}' for s in self.scales)}"
        return f"{way}, {scales}" + ", mirrored too" * self.flip

    def classify(self, run: Run, image: np.ndarray, classes: int) -> tuple[np.ndarray, np.ndarray]:
        """(height, width) int32 classes, and uint8 confidence in 0..255."""
        shape = image.shape[:2]
        best, confidence = np.zeros(shape, np.int32), np.zeros(shape, np.uint8)
        side = (
            max(_BLOCK, *(2 * _CONTEXT + n for n in self.window or [0]))
            if is_vast(shape[0], shape[1], classes)
            else max(shape)
        )
        for rows, columns in itertools.product(*(_blocks(length, side) for length in shape)):
            block, kept, inner = zip(rows, columns, strict=True)
            probabilities = self.probabilities(run, image[block])[inner]
            best[kept] = chosen = probabilities.argmax(-1)
            confidence[kept] = np.round(255 * np.take_along_axis(probabilities, chosen[..., None], -1)[..., 0])
        return best, confidence

    def probabilities(self, run: Run, image: np.ndarray) -> np.ndarray:
        """The mean over the scales and mirrorings."""
        height, width = image.shape[:2]
        ways = (1, -1) if self.flip else (1,)
        total: Any = 0
        for scale, way in itertools.product(self.scales, ways):
            view = _resized(image[:, ::way], max(round(height * scale), 1), max(round(width * scale), 1))
            seen = self._slide(run, view) if self.window else run(view, padded_shape(*view.shape[:2]))
            total += _resized(seen, height, width)[:, ::way]
        return total / np.float32(len(self.scales) * len(ways))

    def _slide(self, run: Run, image: np.ndarray) -> np.ndarray:
        """Every window has one shape, even over an image that is smaller, so one compilation serves all."""
        total: Any = None
        window, visits = (self.window[0], self.window[-1]), np.zeros((*image.shape[:2], 1), np.float32)
        spans = [
            [slice(start, start + side) for start in _starts(length, side, max(round(side * (1 - self.overlap)), 1))]
            for length, side in zip(image.shape, window, strict=False)
        ]
        for place in itertools.product(*spans):
            seen = run(image[place], window)
            total = np.zeros((*image.shape[:2], seen.shape[-1]), np.float32) if total is None else total
            total[place] += seen
            visits[place] += 1
        return np.divide(total, visits, out=total)


def is_vast(height: int, width: int, classes: int) -> bool:
    return height * width > max(min(_MOST_PIXELS, _MOST_VALUES // classes), _BLOCK**2)


def _starts(length: int, side: int, step: int) -> list[int]:
    """The last ends at the edge."""
    return [*range(0, length - side, step), max(length - side, 0)]


def _blocks(length: int, side: int) -> list[tuple[slice, slice, slice]]:
    """Along one axis: each block, the part of the image that it decides, and that part within the block."""
    starts = _starts(length, side, max(side - 2 * _CONTEXT, 1))
    cuts = [0, *((one + side + other) // 2 for one, other in itertools.pairwise(starts)), length]
    return [
        (slice(start, start + side), slice(low, high), slice(low - start, high - start))
        for start, (low, high) in zip(starts, itertools.pairwise(cuts), strict=True)
    ]


def _resized(x: np.ndarray, height: int, width: int) -> np.ndarray:
    """Bilinear, with half-pixel centres. OpenCV takes only so many channels at a time."""
    if x.shape[:2] == (height, width):
        return x
    parts = [np.ascontiguousarray(x[..., n : n + 64]) for n in range(0, x.shape[-1], 64)]
    return np.dstack([cv2.resize(part, (width, height), interpolation=cv2.INTER_LINEAR) for part in parts])
