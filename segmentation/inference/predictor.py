"""From an image to its classes: whole or by windows, at several scales, mirrored, and in blocks if it is vast."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from common.io.heartbeat import Heartbeat
from segmentation.data.batches import padded_shape
from segmentation.data.blocks import Area, Block, Blocks, starts
from segmentation.images.resolution import OWN_SIZE, Resolution, Shape, bilinear, resized_image, scaled_shape
from segmentation.inference.devices import in_order

# (image, the shape to pad it to) -> (height, width, classes) probabilities of the image's own pixels.
Run = Callable[[np.ndarray, tuple[int, int]], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Inference:
    """The first four fields are as in `config.inference`. Windows and scales apply at the working resolution."""

    window: Sequence[int] = ()
    overlap: float = 0.33
    scales: Sequence[float] = (1.0,)
    flip: bool = False
    model: Blocks = Blocks()  # What the model can take at one scale.  # noqa: RUF009
    resolution: Resolution = OWN_SIZE
    thresholds: Sequence[float] = ()  # For each class, if they may overlap.
    devices: int = 1  # How many calls of `run` may be under way at once.

    @property
    def is_plain(self) -> bool:
        """Whether an image is run whole, once, and at its own size."""
        return self.resolution.is_own and not (self.window or self.flip or tuple(self.scales) != (1,))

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
        resized = "" if self.resolution.is_own else f", with images {self.resolution}"
        return f"{way}, {scales}{mirrored}{resized}"

    def needs_blocks(self, height: int, width: int) -> bool:
        return self._own_blocks(height, width).are_needed(height, width)

    def classify(self, run: Run, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(height, width) int32 classes, and uint8 confidence in 0..255. See `decide` for classes that overlap."""
        classes, confidence = self.undecided(image.shape[:2], np.int32)
        for area, probabilities in self.in_strips(run, image):
            classes[area], confidence[area] = decide(probabilities, self.thresholds)
        return classes, confidence

    def undecided(self, shape: Shape, dtype: type) -> tuple[np.ndarray, np.ndarray]:
        """Zeros for what `decide` gives to go in. `dtype` is that of class ids."""
        layers = len(self.thresholds)
        classes = np.zeros((*shape, layers), bool) if layers else np.zeros(shape, dtype)
        return classes, np.zeros(shape, np.uint8)

    def in_strips(self, run: Run, image: np.ndarray) -> Iterator[tuple[Area, np.ndarray]]:
        """The probabilities at the image's own size, in parts that cover it once."""
        for block, probabilities in self.by_blocks(run, image.shape[:2], lambda block: image[block.seen]):
            yield from block.at_own_size(probabilities)

    def by_blocks(
        self, run: Run, shape: Shape, read: Callable[[Block], np.ndarray]
    ) -> Iterator[tuple[Block, np.ndarray]]:
        """An image's blocks, row by row, each with its probabilities at the working resolution.

        `read` gives the pixels that a block sees. It is called in the same order, and at most `devices` blocks ahead.
        """
        height, width = shape
        blocks = self._own_blocks(height, width).cut(height, width)
        working = scaled_shape(blocks[0].shape, self.resolution.scale_of(height, width))  # They have one shape.
        heartbeat = Heartbeat(f"Image of {width:,} x {height:,}", len(blocks) * self._passes(*working), "passes")

        def counted_run(view: np.ndarray, padded: tuple[int, int]) -> np.ndarray:
            result = run(view, padded)
            heartbeat.advance()
            return result

        views = (resized_image(read(block), working) for block in blocks)
        results = in_order(lambda view: self.probabilities(counted_run, view), views, min(self.devices, len(blocks)))
        return zip(blocks, results, strict=True)

    def probabilities(self, run: Run, image: np.ndarray) -> np.ndarray:
        """(height, width, classes) of an image at the working resolution: the mean over the scales and mirrorings."""
        shape = image.shape[:2]
        ways = list(itertools.product(self.scales, (1, -1) if self.flip else (1,)))

        def of_view(way: tuple[float, int]) -> np.ndarray:
            scale, direction = way
            view = bilinear(image[:, ::direction], scaled_shape(shape, scale))
            found = self._slide(run, view) if self.window else run(view, padded_shape(*view.shape[:2]))
            return bilinear(found, shape)[:, ::direction]

        total: Any = 0
        for found in in_order(of_view, ways, 1 if self.window else min(self.devices, len(ways))):
            total += found
        return total / np.float32(len(ways))

    def _own_blocks(self, height: int, width: int) -> Blocks:
        return self.blocks.in_own_pixels(self.resolution.scale_of(height, width))

    def _slide(self, run: Run, image: np.ndarray) -> np.ndarray:
        """Every window has one shape, even over an image that is smaller, so one compilation serves all."""
        height, width = image.shape[:2]
        window = self.window[0], self.window[-1]
        places = list(itertools.product(*self._spans(height, width)))
        results = in_order(lambda place: run(image[place], window), places, min(self.devices, len(places)))
        visits = np.zeros((height, width, 1), np.float32)
        total: Any = None  # Until the first window shows how many classes there are.
        for place, of_window in zip(places, results, strict=True):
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
            grids = [self._spans(*scaled_shape((height, width), scale)) for scale in self.scales]
            passes = sum(len(rows) * len(columns) for rows, columns in grids)
        return 2 * passes if self.flip else passes


def decide(probabilities: np.ndarray, thresholds: Sequence[float] = ()) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's likeliest class, and its probability as uint8, where 255 is 1.

    With `thresholds`, the classes are (height, width, classes) bool, and the probability is the least sure answer's.
    """
    if thresholds:
        chosen = probabilities >= np.array(thresholds, np.float32)
        confidence = np.where(chosen, probabilities, 1 - probabilities).min(-1)
    else:
        chosen = probabilities.argmax(-1)
        confidence = np.take_along_axis(probabilities, chosen[..., None], -1)[..., 0]
    return chosen, np.round(255 * confidence).astype(np.uint8)
