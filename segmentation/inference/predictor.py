"""From an image to its classes: whole or by windows, at several scales, mirrored, and in blocks if it is vast."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np

from common.io.heartbeat import Heartbeat
from segmentation.augment.crops import scaled_side
from segmentation.data.batches import padded_shape
from segmentation.data.blocks import Block, Blocks, starts

# (image, the shape to pad it to) -> (height, width, classes) probabilities of the image's own pixels.
Run = Callable[[np.ndarray, tuple[int, int]], np.ndarray]

_CHANNELS_AT_ONCE = 64  # OpenCV resizes only so many.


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
        """Whether an image is run whole, and once."""
        return not (self.window or self.flip or tuple(self.scales) != (1,))

    @property
    def blocks(self) -> Blocks:
        """With sliding windows, blocks only bound the memory of the probabilities, and each holds several windows."""
        blocks = self.model.scaled(max(self.scales))
        side = max(blocks.side, 2 * max(self.window, default=0))
        return Blocks(max(blocks.most_pixels, side**2), side, blocks.context)

    def __str__(self) -> str:
        way = f"windows of {self.window[-1]} x {self.window[0]}" if self.window else "whole images"
        scales = "one scale" if tuple(self.scales) == (1,) else f"scales {', '.join(f'{s:g}' for s in self.scales)}"
        mirrored = ", mirrored too" if self.flip else ""
        return f"{way}, {scales}{mirrored}"

    def classify(self, run: Run, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(height, width) int32 classes, and uint8 confidence in 0..255."""
        shape = image.shape[:2]
        best = np.zeros(shape, np.int32)
        confidence = np.zeros(shape, np.uint8)
        blocks, run = self.cut(run, *shape)
        for block in blocks:
            best[block.decided], confidence[block.decided] = decide(self.of_block(run, image[block.seen], block))
        return best, confidence

    def cut(self, run: Run, height: int, width: int) -> tuple[list[Block], Run]:
        """An image's blocks, row by row, and `run` with a log of its progress through them."""
        blocks = self.blocks.cut(height, width)
        passes = sum(self._passes(*(span.stop - span.start for span in block.seen)) for block in blocks)
        heartbeat = Heartbeat(f"Image of {width:,} x {height:,}", passes, "passes")

        def counted_run(view: np.ndarray, padded: tuple[int, int]) -> np.ndarray:
            result = run(view, padded)
            heartbeat.advance()
            return result

        return blocks, counted_run

    def of_block(self, run: Run, seen: np.ndarray, block: Block) -> np.ndarray:
        """The probabilities of the part that a block decides, from the pixels that it sees."""
        return self.probabilities(run, seen)[block.inner]

    def probabilities(self, run: Run, image: np.ndarray) -> np.ndarray:
        """(height, width, classes): the mean over the scales and mirrorings."""
        height, width = image.shape[:2]
        directions = (1, -1) if self.flip else (1,)
        total: Any = 0
        for scale, direction in itertools.product(self.scales, directions):
            view = _resized(image[:, ::direction], *_scaled(height, width, scale))
            of_view = self._slide(run, view) if self.window else run(view, padded_shape(*view.shape[:2]))
            total += _resized(of_view, height, width)[:, ::direction]
        return total / np.float32(len(self.scales) * len(directions))

    def _slide(self, run: Run, image: np.ndarray) -> np.ndarray:
        """Every window has one shape, even over an image that is smaller, so one compilation serves all."""
        height, width = image.shape[:2]
        window = self.window[0], self.window[-1]
        visits = np.zeros((height, width, 1), np.float32)
        total: Any = None  # Until the first window shows how many classes there are.
        for place in itertools.product(*self._spans(height, width)):
            of_window = run(image[place], window)
            if total is None:
                total = np.zeros((height, width, of_window.shape[-1]), np.float32)
            total[place] += of_window
            visits[place] += 1
        return np.divide(total, visits, out=total)

    def _spans(self, height: int, width: int) -> tuple[list[slice], list[slice]]:
        """The windows' rows, and their columns."""

        def along(length: int, side: int) -> list[slice]:
            step = max(round(side * (1 - self.overlap)), 1)
            return [slice(start, start + side) for start in starts(length, side, step)]

        return along(height, self.window[0]), along(width, self.window[-1])

    def _passes(self, height: int, width: int) -> int:
        """How many times `probabilities` runs the model."""
        passes = len(self.scales)
        if self.window:
            grids = [self._spans(*_scaled(height, width, scale)) for scale in self.scales]
            passes = sum(len(rows) * len(columns) for rows, columns in grids)
        return 2 * passes if self.flip else passes


def decide(probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's likeliest class, and its probability as uint8, where 255 is 1."""
    chosen = probabilities.argmax(-1)
    highest = np.take_along_axis(probabilities, chosen[..., None], -1)[..., 0]
    return chosen, np.round(255 * highest).astype(np.uint8)


def _scaled(height: int, width: int, scale: float) -> tuple[int, int]:
    return scaled_side(height, scale), scaled_side(width, scale)


def _resized(x: np.ndarray, height: int, width: int) -> np.ndarray:
    """Bilinear, with half-pixel centres."""
    if x.shape[:2] == (height, width):
        return x
    parts = []
    for first in range(0, x.shape[-1], _CHANNELS_AT_ONCE):
        channels = np.ascontiguousarray(x[..., first : first + _CHANNELS_AT_ONCE])
        parts.append(cv2.resize(channels, (width, height), interpolation=cv2.INTER_LINEAR))
    return np.dstack(parts)
