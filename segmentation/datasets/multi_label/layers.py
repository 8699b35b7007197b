"""Reads an example's layers as they are stored."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from common.io.errors import BadFile
from segmentation.datasets.sample import Sample
from segmentation.images.files import Mask, read_mask
from segmentation.images.labels import VOID
from segmentation.images.shapes import Drawing, draw


class Layer(NamedTuple):
    """What the checks keep of one class's mask."""

    number: int  # Of the class, from 0.
    file: str
    values: np.ndarray  # (N,) its distinct values, ascending.
    counts: np.ndarray  # (N,) the pixels that hold each, of those that are not ignored in every class.
    palette: np.ndarray | None  # As `Mask.palette`.


def read_ignored(sample: Sample, size: tuple[int, int], values: Mapping[str, int]) -> np.ndarray:
    """(height, width): True where no class is to be learned or scored. Raises BadFile."""
    ignored = np.zeros(size, bool)
    for _, mask in _masks_of(sample, size, values, VOID):
        ignored |= mask.values != 0
    return ignored


def read_layers(sample: Sample, size: tuple[int, int], values: Mapping[str, int]) -> Iterator[tuple[int, str, Mask]]:
    """The class, the file and the mask of each layer that the sample has. Raises BadFile."""
    shapes = Drawing.from_text(sample.shapes).shapes if sample.shapes else ()
    labels = [shape.label for shape in shapes] + [label for label, _ in sample.layers]
    for value in sorted({values[label] for label in labels} - {0, VOID}):
        for file, mask in _masks_of(sample, size, values, value):
            yield value - 1, file, mask


def _masks_of(
    sample: Sample, size: tuple[int, int], values: Mapping[str, int], value: int
) -> Iterator[tuple[str, Mask]]:
    if sample.shapes:
        # A shape of the background rubs out whatever was drawn before it, which is how LabelMe has holes.
        shapes = [shape for shape in Drawing.from_text(sample.shapes).shapes if values[shape.label] in (0, value)]
        inks = {shape.label: int(values[shape.label] == value) for shape in shapes}
        if any(inks.values()):
            drawn = draw(sample.mask, Drawing(shapes), size, inks)
            yield sample.mask, Mask(drawn.astype(np.uint8), None, lossy=False)
    for label, file in sample.layers:
        if values[label] == value:
            yield file, _read_file(file, sample.image, size)


def _read_file(file: str, image: str, size: tuple[int, int]) -> Mask:
    mask = read_mask(file)
    height, width = mask.values.shape
    if (height, width) != size:
        sizes = f"it is {width} x {height}, but its image {image} is {size[1]} x {size[0]}"
        raise BadFile(file, "size mismatch", f"{sizes}. Export the mask at the image's size.")
    return mask
