"""From a mask to the outlines of its regions: the reverse of `shapes`. A ring is (points, 2) int32, as (x, y)."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import cv2
import numpy as np
import scipy.ndimage
import scipy.spatial

_TOLERANCE = 1.0  # How far, in pixels, a simplified ring may stray.
_UNDERLAP = 2  # In pixels: room for both neighbours to stray.


@dataclasses.dataclass(frozen=True)
class Region:
    """Pixels that are joined by their sides."""

    box: tuple[int, int, int, int]  # Left, top, width and height.
    area: int
    rings: list[np.ndarray]  # Its outline, and then its holes, along the pixels' edges.
    through_pixels: np.ndarray  # Its outline again, through the outermost pixels themselves.

    @property
    def thickness(self) -> float:
        """Its area over its perimeter. Moving the outline by a pixel changes the inverse of this share of it."""
        return self.area / sum(cv2.arcLength(ring, closed=True) for ring in self.rings)

    @property
    def filled_area(self) -> float:
        """With its holes."""
        return cv2.contourArea(self.rings[0])

    @property
    def first_pixel(self) -> tuple[int, int]:
        """The row and column of one of its pixels."""
        column, row = self.through_pixels[0]
        return row, column


def regions(mask: np.ndarray, corner: tuple[int, int] = (0, 0)) -> Iterator[Region]:
    """Of an (H, W) bool mask, whose top left is at the (x, y) of `corner`."""
    numbers, _ = scipy.ndimage.label(mask)
    for number, (rows, columns) in enumerate(scipy.ndimage.find_objects(numbers), 1):
        own = (numbers[rows, columns] == number).astype(np.uint8)
        left = corner[0] + columns.start
        top = corner[1] + rows.start
        origin = np.array([left, top], np.int32)
        # OpenCV goes through pixels. At twice the size, each of those touches just one corner of a real pixel.
        doubled = own.repeat(2, 0).repeat(2, 1)
        rings = [_without_repeats((ring + 1) // 2) + origin for ring in _contours(doubled)]
        box = left, top, own.shape[1], own.shape[0]
        yield Region(box, int(np.count_nonzero(own)), rings, _contours(own)[0] + origin)


def regions_without_holes(mask: np.ndarray) -> Iterator[Region]:
    """The same, but a region with holes is cut into pieces, along the top row of each hole."""
    for region in regions(mask):
        left, top, width, height = region.box
        cuts = sorted({int(hole[:, 1].min()) for hole in region.rings[1:]})
        if not cuts:
            yield region
            continue
        numbers, _ = scipy.ndimage.label(mask[top : top + height, left : left + width])
        row, column = region.first_pixel
        own = numbers == numbers[row - top, column - left]
        for first, last in itertools.pairwise([top, *cuts, top + height]):
            yield from regions(own[first - top : last - top], (left, first))


def painted(shape: tuple[int, ...], layers: Sequence[Region]) -> np.ndarray:
    """(H, W) int32: the last of `layers` that covers each pixel, counted from 1. Each covers its own holes."""
    canvas = np.zeros(shape, np.int32)
    for number, region in enumerate(layers, 1):
        cv2.fillPoly(canvas, [region.through_pixels], (number,))
    return canvas


def underlapping(shape: tuple[int, ...], layers: Sequence[Region]) -> Iterator[np.ndarray]:
    """Each one's `through_pixels`, moved out under later layers and past the image's edge, where nothing shows.

    Simplifying these leaves no gap between neighbours.
    """
    topmost = np.pad(painted(shape, layers), _UNDERLAP, constant_values=len(layers) + 1)
    square = np.ones((2 * _UNDERLAP + 1,) * 2, np.uint8)
    for number, region in enumerate(layers, 1):
        left, top, width, height = region.box
        hidden = topmost[top : top + height + 2 * _UNDERLAP, left : left + width + 2 * _UNDERLAP] > number
        origin = np.array([left, top], np.int32) - _UNDERLAP
        own = np.zeros(hidden.shape, np.uint8)
        cv2.fillPoly(own, [region.through_pixels - origin], (1,))
        grown = np.where(hidden, cv2.dilate(own, square), own)
        yield max(_contours(grown), key=cv2.contourArea) + origin


def simplified(ring: np.ndarray) -> np.ndarray:
    """With fewer points, by Douglas and Peucker's method."""
    fewer = cv2.approxPolyDP(ring, _TOLERANCE, closed=True)[:, 0]
    return fewer if len(fewer) > 2 else ring


def bridged(rings: Sequence[np.ndarray]) -> np.ndarray:
    """An outline and its holes as one ring, which goes to each hole and back along a cut of no width."""
    outline, *holes = rings
    if not holes:
        return outline
    tree = scipy.spatial.KDTree(outline)
    detours: dict[int, list[np.ndarray]] = collections.defaultdict(list)
    for hole in holes:
        distances, nearest = tree.query(hole)
        entry = distances.argmin()
        start = nearest[entry]
        detours[start] += [hole[entry:], hole[: entry + 1], outline[start : start + 1]]
    parts = []
    done = 0
    for start in sorted(detours):
        parts += [outline[done : start + 1], *detours[start]]
        done = start + 1
    return np.concatenate([*parts, outline[done:]])


def _contours(region: np.ndarray) -> list[np.ndarray]:
    """The outer one first."""
    contours, hierarchy = cv2.findContours(region, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    parents = hierarchy[0, :, 3]
    return [contours[index][:, 0] for index in np.argsort(parents, kind="stable")]


def _without_repeats(ring: np.ndarray) -> np.ndarray:
    return ring[(ring != np.roll(ring, 1, axis=0)).any(1)]
