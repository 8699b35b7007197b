"""Cuts an image that is too large to run whole into overlapping blocks of one shape."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from segmentation.images.resolution import Shape, bilinear_strips
from segmentation.models.backbones import TRANSFORMERS

Area = tuple[slice, slice]  # Rows and columns.

_MOST_PIXELS = 2**23
_MOST_LOGITS = 2**28
_SIDE = 1024
# In an image's own pixels, however far it is shrunk, since a block is read whole.
_MOST_PIXELS_READ = 2**26
_LONGEST_SIDE_READ = 4096
_LEAST_PADDED = 64  # As in `common.data.batches.padded_size`.


class Block(NamedTuple):
    seen: Area  # The part of the image that the model is run on.
    decided: Area  # The part of the image whose classes come from this block.
    inner: Area  # The same part, within the block.

    @classmethod
    def whole(cls, height: int, width: int) -> "Block":
        area = slice(0, height), slice(0, width)
        return cls(area, area, area)

    @property
    def shape(self) -> Shape:
        """Of the part that is seen."""
        rows, columns = self.seen
        return rows.stop - rows.start, columns.stop - columns.start

    def at_own_size(self, probabilities: np.ndarray) -> Iterator[tuple[Area, np.ndarray]]:
        """From those of the seen part at any resolution, strips of the decided part, with their places in the image."""
        top = self.seen[0].start
        for rows, strip in bilinear_strips(probabilities, self.shape, self.inner[0]):
            yield (slice(top + rows.start, top + rows.stop), self.decided[1]), strip[:, self.inner[1]]


class Blocks(NamedTuple):
    most_pixels: float = _MOST_PIXELS  # Of an image that is run whole.
    side: int = _SIDE
    context: int = 96  # What is dropped from a block's inner edges.

    @classmethod
    def of(cls, model: Any, classes: int) -> "Blocks":
        """For `config.model`. A transformer's memory grows with the square of the pixels."""
        if model.backbone in TRANSFORMERS:
            return cls(most_pixels=_SIDE**2).scaled(model.zoom)
        affordable = min(_MOST_PIXELS, _MOST_LOGITS / classes)
        return cls(most_pixels=max(affordable, _SIDE**2))

    def scaled(self, scale: float) -> "Blocks":
        """For an image that is enlarged by `scale` before it is run. Its results still have its own size."""
        side = math.ceil(self.side / max(scale, 0.5))
        context = math.ceil(self.context / max(scale, 0.5))
        return Blocks(max(self.most_pixels / max(scale, 1) ** 2, side**2), side, context)

    def in_own_pixels(self, scale: float) -> "Blocks":
        """Of an image whose working resolution is `scale`. Each comes to no more than `side` at that resolution."""
        if scale == 1:
            return self
        side = min(math.floor(self.side / scale), max(_LONGEST_SIDE_READ, self.side))
        most_pixels = min(self.most_pixels / scale**2, _MOST_PIXELS_READ)
        return Blocks(max(most_pixels, side**2), side, math.ceil(self.context * side / self.side))

    def are_needed(self, height: int, width: int) -> bool:
        """A thin strip takes the memory of the size that it is padded to."""
        least = min(_LEAST_PADDED, self.side)
        return max(height, least) * max(width, least) > self.most_pixels

    def cut(self, height: int, width: int) -> list[Block]:
        side = self.side if self.are_needed(height, width) else max(height, width)
        spans = itertools.product(self._along(height, side), self._along(width, side))
        return [Block(*zip(rows, columns, strict=True)) for rows, columns in spans]

    def _along(self, length: int, side: int) -> list[tuple[slice, slice, slice]]:
        """Along one axis, each block's (seen, decided, inner). Neighbours meet in the middle of their overlap."""
        firsts = starts(length, side, max(side - 2 * self.context, 1))
        middles = [(first + side + following) // 2 for first, following in itertools.pairwise(firsts)]
        spans = []
        for first, (low, high) in zip(firsts, itertools.pairwise([0, *middles, length]), strict=True):
            seen = slice(first, min(first + side, length))
            spans.append((seen, slice(low, high), slice(low - first, high - first)))
        return spans


def starts(length: int, side: int, step: int) -> list[int]:
    """Of the windows along one axis. The last ends at the edge."""
    return [*range(0, length - side, step), max(length - side, 0)]
