"""A file's prediction as strips of whole rows, so that a raster larger than memory can pass from reader to writer."""

import collections
import contextlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.io.console import log
from common.io.errors import BadFile
from segmentation.data.blocks import Block
from segmentation.images.bands import RGB
from segmentation.images.files import DIM, read_raster
from segmentation.images.windows import Windows, open_windows
from segmentation.inference.predictor import decide
from segmentation.inference.segmenter import Segmenter

_BY_WINDOWS = "Or save it as a tiled TIFF, which --format=geotiff and geojson read by windows."


class Strip(NamedTuple):
    """Each is (rows, width)."""

    classes: np.ndarray  # If they overlap, (rows, width, classes) bool.
    confidence: np.ndarray  # uint8, where 255 is certain. It is 0 where there is no data.
    missing: np.ndarray  # True where there is no data.


class Prediction:
    """Of one file. Its strips are computed as they are taken, once, from the top down."""

    def __init__(
        self, file: str, shape: tuple[int, ...], strips: Iterable[Strip], preview: np.ndarray | None = None
    ) -> None:
        self.file = file
        self.shape = shape  # Height and width.
        self.preview = preview  # (H, W, 3) uint8, if it was asked for.
        self._strips = strips
        self._pixels = 0
        self._confidence = 0

    def strips(self) -> Iterator[Strip]:
        for strip in self._strips:
            self._pixels += strip.missing.size - int(np.count_nonzero(strip.missing))
            self._confidence += int(strip.confidence.sum(dtype=np.int64))
            yield strip

    def whole(self) -> Strip:
        """For an image that was not read by windows, which is one strip."""
        [strip] = self.strips()
        return strip

    @property
    def doubt(self) -> float:
        """One less the chosen class's probability, as a mean over the pixels with data in the strips taken."""
        return 1 - self._confidence / (255 * self._pixels) if self._pixels else 0.0


@contextlib.contextmanager
def predicting(segmenter: Segmenter, file: str, *, by_windows: bool, as_picture: bool) -> Iterator[Prediction]:
    """With `by_windows`, a TIFF that the model takes in blocks is read so too. `as_picture` adds the preview."""
    path = str(Path(file).expanduser())
    if by_windows:
        with open_windows(path, as_viewed=segmenter.bands.as_viewed) as windows:
            if windows and segmenter.inference.needs_blocks(*windows.shape):
                yield Prediction(file, windows.shape, _by_windows(segmenter, windows))
                return
    try:
        scene = segmenter.read(file)
    except BadFile as fault:
        if fault.kind == "too large":
            raise BadFile(fault.file, fault.kind, f"{fault.reason} {_BY_WINDOWS}") from fault
        raise
    if segmenter.bands.as_viewed and not as_picture:  # Such a model is blind to no-data, but its results keep it.
        scene = scene._replace(missing=RGB.select(path, read_raster(path)).missing)
    classes, confidence = segmenter.classify(scene)
    missing = np.broadcast_to(False, confidence.shape) if scene.missing is None else scene.missing
    preview = segmenter.bands.preview(scene.pixels) if as_picture else None
    yield Prediction(file, confidence.shape, [Strip(classes, confidence, missing)], preview)


def _by_windows(segmenter: Segmenter, windows: Windows) -> Iterator[Strip]:
    """A strip for each row of the blocks in which the same image would go if it were in memory."""
    inference = segmenter.inference
    missing: collections.deque[np.ndarray | bool] = collections.deque()  # Of the blocks that have been read ahead.
    are_dim = []

    def read(block: Block) -> np.ndarray:
        scene = segmenter.bands.from_raster(windows.path, windows.read(*block.seen))
        are_dim.append(segmenter.finds_dim(scene))
        missing.append(False if scene.missing is None else scene.missing[block.inner])
        return scene.pixels

    results = segmenter.by_blocks(windows.shape, read)
    for rows, neighbours in itertools.groupby(results, lambda result: result[0].decided[0]):
        shape = rows.stop - rows.start, windows.shape[1]
        strip = Strip(*inference.undecided(shape, np.uint16), np.zeros(shape, bool))
        for block, probabilities in neighbours:
            strip.missing[:, block.decided[1]] = missing.popleft()
            for (own_rows, columns), part in block.at_own_size(probabilities):
                area = slice(own_rows.start - rows.start, own_rows.stop - rows.start), columns
                strip.classes[area], strip.confidence[area] = decide(part, inference.thresholds)
        strip.confidence[strip.missing] = 0
        yield strip
    if all(are_dim):
        log.warning(f"{windows.path}: {DIM}")
