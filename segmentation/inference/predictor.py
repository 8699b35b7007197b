"""From an image to its classes: whole or by windows, at several scales, mirrored, and in blocks if it is vast."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np

from common.io.heartbeat import Heartbeat
from segmentation.data.batches import padded_shape
from segmentation.data.blocks import Blocks, starts

# (image, the shape to pad it to) -> (height, width, classes) probabilities of the image's own pixels.
Run = Callable[[np.ndarray, tuple[int, int]], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Inference:
    """Fields as in `config.inference`."""

    window: Sequence[int] = ()
    overlap: float = 0.33
    scales: Sequence[float] = (1.0,)
    flip: bool = False
    model: Blocks = Blocks()  # What the model can take at one scale.  # noqa: RUF009

    @property
    def is_plain(self) -> bool:
        return not (self.window or self.flip or tuple(self.scales) != (1,))

    @property
    def blocks(self) -> Blocks:
        """Under windows they only bound the probabilities, and each has room for several."""
        blocks = self.model.scaled(max(self.scales))
        side = max(blocks.side, 2 * max(self.window, default=0))
        return Blocks(max(blocks.most_pixels, side**2), side, blocks.context)

    def __str__(self) -> str:
        way = f"windows of {self.window[-1]} x {self.window[0]}" if self.window else "whole images"
        scales = "one scale" if tuple(self.scales) == (1,) else f"scales {', '.join(f'{s:g}' for s in self.scales)}"
        return f"{way}, {scales}" + ", mirrored too" * self.flip

    def classify(self, run: Run, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(height, width) int32 classes, and uint8 confidence in 0..255."""
        shape = image.shape[:2]
        best, confidence = np.zeros(shape, np.int32), np.zeros(shape, np.uint8)
        blocks = self.blocks.cut(*shape)
        passes = sum(self._passes(*image[block.seen].shape[:2]) for block in blocks)
        heartbeat = Heartbeat(f"Image of {shape[1]:,} x {shape[0]:,}", passes, "passes")

        def counted_run(view: np.ndarray, padded: tuple[int, int]) -> np.ndarray:
            result = run(view, padded)
            heartbeat.advance()
            return result

        for seen, kept, inner in blocks:
            probabilities = self.probabilities(counted_run, image[seen])[inner]
            best[kept] = chosen = probabilities.argmax(-1)
            confidence[kept] = np.round(255 * np.take_along_axis(probabilities, chosen[..., None], -1)[..., 0])
        return best, confidence

    def probabilities(self, run: Run, image: np.ndarray) -> np.ndarray:
        """The mean over the scales and mirrorings."""
        height, width = image.shape[:2]
        ways = (1, -1) if self.flip else (1,)
        total: Any = 0
        for scale, way in itertools.product(self.scales, ways):
            view = _resized(image[:, ::way], *_scaled(height, width, scale))
            seen = self._slide(run, view) if self.window else run(view, padded_shape(*view.shape[:2]))
            total += _resized(seen, height, width)[:, ::way]
        return total / np.float32(len(self.scales) * len(ways))

    def _slide(self, run: Run, image: np.ndarray) -> np.ndarray:
        """Every window has one shape, even over an image that is smaller, so one compilation serves all."""
        total: Any = None
        window, visits = (self.window[0], self.window[-1]), np.zeros((*image.shape[:2], 1), np.float32)
        for place in itertools.product(*self._spans(*image.shape[:2])):
            seen = run(image[place], window)
            total = np.zeros((*image.shape[:2], seen.shape[-1]), np.float32) if total is None else total
            total[place] += seen
            visits[place] += 1
        return np.divide(total, visits, out=total)

    def _spans(self, height: int, width: int) -> list[list[slice]]:
        """The windows' rows, and their columns."""
        return [
            [slice(start, start + side) for start in starts(length, side, max(round(side * (1 - self.overlap)), 1))]
            for length, side in [(height, self.window[0]), (width, self.window[-1])]
        ]

    def _passes(self, height: int, width: int) -> int:
        """How many times `probabilities` runs the model."""
        passes = len(self.scales)
        if self.window:
            grids = [self._spans(*_scaled(height, width, scale)) for scale in self.scales]
            passes = sum(len(rows) * len(columns) for rows, columns in grids)
        return 2 * passes if self.flip else passes


def _scaled(height: int, width: int, scale: float) -> tuple[int, int]:
    return max(round(height * scale), 1), max(round(width * scale), 1)


def _resized(x: np.ndarray, height: int, width: int) -> np.ndarray:
    """Bilinear, with half-pixel centres. OpenCV takes only so many channels at a time."""
    if x.shape[:2] == (height, width):
        return x
    parts = [np.ascontiguousarray(x[..., n : n + 64]) for n in range(0, x.shape[-1], 64)]
    return np.dstack([cv2.resize(part, (width, height), interpolation=cv2.INTER_LINEAR) for part in parts])
