"""Notices shapes that overlap, in a run whose classes may not."""

from collections.abc import Mapping, Sequence

import numpy as np

from segmentation.datasets.survey import Pair
from segmentation.images.shapes import Drawing, draw

_MOST_IMAGES = 16
_WORTH_A_NOTE = 0.01  # Of the pixels that shapes cover. Neighbours' edges overlap a little.


def describe_overlaps(pairs: Sequence[Pair], values: Mapping[str, int], ignore_index: int) -> list[str]:
    """A note, if drawing some images' shapes in the opposite order gives other classes."""
    drawings = []
    for pair in pairs:
        shapes = Drawing.from_text(pair.sample.shapes).shapes
        shapes = [shape for shape in shapes if values[shape.label] not in (0, ignore_index)]
        if len({values[shape.label] for shape in shapes}) > 1:
            drawings.append((pair.sample, shapes))
    covered = 0
    overlaps = {}
    for sample, shapes in drawings[:: len(drawings) // _MOST_IMAGES + 1]:
        size = sample.height, sample.width
        forwards = draw(sample.mask, Drawing(shapes), size, values)
        covered += int(np.count_nonzero(forwards))
        overlaps[sample.image] = np.count_nonzero(forwards != draw(sample.mask, Drawing(shapes[::-1]), size, values))
    share = sum(overlaps.values()) / max(covered, 1)
    if share < _WORTH_A_NOTE:
        return []
    most = max(overlaps, key=overlaps.__getitem__)
    return [
        f"Shapes of different classes overlap, as in {most}, and the later one wins. "
        "To let a pixel have several classes, add --multi_label."
    ]
