"""Labels that are polygons or run lengths. Each kind is drawn as the tool that writes it does."""

import base64
import io
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import cv2
import numpy as np
from PIL import Image, ImageDraw

from common.io.errors import BadFile

_LINE_WIDTH = 10  # LabelMe's, in pixels.
_POINT_RADIUS = 5


class Shape(NamedTuple):
    label: str
    kind: str  # "coco", "yolo", or one of LabelMe's.
    # COCO's `segmentation`. Otherwise x, y, x, y...: YOLO's as shares of the image's sides, and LabelMe's in pixels.
    geometry: Any
    bitmap: str = ""  # Of LabelMe's kind "mask": a PNG in base64, which fills the rectangle.


class Drawing(NamedTuple):
    """The labels of one image. Where shapes overlap, the later one wins."""

    shapes: Sequence[Shape]
    size: Sequence[int] = ()  # The (height, width) that the labels are for, if they say.

    def to_text(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @classmethod
    def from_text(cls, text: str) -> Self:
        shapes, size = json.loads(text)
        return cls([Shape(*shape) for shape in shapes], size)


def draw(path: str, drawing: Drawing, size: tuple[int, int], values: Mapping[str, int]) -> np.ndarray:
    """The (height, width) int32 mask: each label's value, and 0 where there is no shape. `path` is for a BadFile."""
    try:
        if drawing.shapes and drawing.shapes[0].kind == "coco":
            return _draw_coco(drawing.shapes, size, values)
        if drawing.shapes and drawing.shapes[0].kind == "yolo":
            return _draw_yolo(drawing.shapes, size, values)
        return _draw_labelme(drawing.shapes, size, values)
    except (ValueError, OSError, Image.DecompressionBombError) as error:
        raise BadFile(path, "damaged labels", f"a shape can't be drawn: {error}. Export it again.") from error


def _draw_coco(shapes: Sequence[Shape], size: tuple[int, int], values: Mapping[str, int]) -> np.ndarray:
    from pycocotools import mask as coco

    mask = np.zeros(size, np.int32, order="F")  # As run lengths are.
    for label, neighbours in itertools.groupby(shapes, lambda shape: shape.label):
        outlines = []
        runs = []
        for shape in neighbours:
            if isinstance(shape.geometry, list):
                outlines += [_near_image(outline, size) for outline in shape.geometry]
            elif isinstance(shape.geometry["counts"], list):
                runs.append(coco.frPyObjects(shape.geometry, *size))
            else:
                runs.append(shape.geometry)
        if outlines:  # Decoding costs as much as the image is large, so it is done once for them all.
            runs.append(coco.merge(coco.frPyObjects(outlines, *size)))
        for run in runs:
            mask[coco.decode(run) > 0] = values[label]
    return np.ascontiguousarray(mask)


def _draw_yolo(shapes: Sequence[Shape], size: tuple[int, int], values: Mapping[str, int]) -> np.ndarray:
    mask = np.zeros(size, np.int32)
    for shape in shapes:
        corners = np.reshape(shape.geometry, (-1, 2)) * size[::-1]
        cv2.fillPoly(mask, [corners.round().astype(np.int32)], [values[shape.label]])
    return mask


def _draw_labelme(shapes: Sequence[Shape], size: tuple[int, int], values: Mapping[str, int]) -> np.ndarray:
    canvas = Image.new("I", size[::-1])
    pen = ImageDraw.Draw(canvas)
    for shape in shapes:
        value = values[shape.label]
        points = _near_image(shape.geometry, size)
        xs = points[::2]
        ys = points[1::2]
        if shape.kind == "rectangle":
            pen.rectangle([min(xs), min(ys), max(xs), max(ys)], fill=value)
        elif shape.kind in ("circle", "point"):
            radius = math.dist(points[:2], points[2:]) if shape.kind == "circle" else _POINT_RADIUS
            pen.ellipse([xs[0] - radius, ys[0] - radius, xs[0] + radius, ys[0] + radius], fill=value)
        elif shape.kind in ("line", "linestrip"):
            pen.line(points, fill=value, width=_LINE_WIDTH)
        elif shape.kind == "mask":
            canvas.paste(value, (int(min(xs)), int(min(ys))), _bitmap(shape.bitmap, size))
        else:
            pen.polygon(points, fill=value, outline=value)
    return np.array(canvas)


def _bitmap(text: str, size: tuple[int, int]) -> Image.Image:
    with Image.open(io.BytesIO(base64.b64decode(text)), formats=["PNG"]) as image:
        if image.height > 2 * size[0] or image.width > 2 * size[1]:
            raise ValueError("its mask is larger than the image")
        return Image.fromarray(np.asarray(image.convert("L")) > 0)


def _near_image(points: list[float], size: tuple[int, int]) -> list[float]:
    """A shape may hang over the edge. One far beyond it is another image's, and takes memory by its length."""
    height, width = size
    for along, side in (points[::2], width), (points[1::2], height):
        if min(along) < -side or max(along) > 2 * side:
            raise ValueError(f"it reaches {max(along, key=abs):g}, far outside the image of {width} x {height}")
    return points
