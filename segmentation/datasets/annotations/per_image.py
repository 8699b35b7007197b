"""A file of shapes for each image: LabelMe's JSON, or YOLO's text."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common.data.findings import Finding
from common.data.lists import read_lines
from common.io.console import Progress
from common.io.errors import BadFile, Refusal
from segmentation.datasets.annotations.json_files import coordinates, read_object, stated_size
from segmentation.datasets.sample import NO_MASK, Listing, Sample, class_name
from segmentation.images.shapes import Drawing, Shape

# The least and the most points of each of LabelMe's kinds of shape.
_POINTS = {
    "polygon": (2, math.inf),
    "rectangle": (2, 4),
    "oriented_rectangle": (4, 4),
    "rotation": (4, 4),
    "circle": (2, 2),
    "line": (2, 2),
    "linestrip": (2, math.inf),
    "point": (1, 1),
    "mask": (2, 2),
}
_OVERHANG = 0.5  # Of a YOLO point, as a share of the image's side.
_YOLO_LINE = "A line is `class x y x y x y ...`, with x and y from 0 to 1."


def read_labelme(path: Path) -> Drawing:
    contents = read_object(path)
    if not isinstance(contents.get("shapes"), list):
        reason = 'it has no "shapes", so it is not LabelMe\'s. Export LabelMe or COCO JSON, or PNG masks.'
        raise BadFile(str(path), "unknown labels", reason)
    try:
        size = stated_size(contents.get("imageHeight"), contents.get("imageWidth"))
        return Drawing(list(map(_labelme_shape, contents["shapes"])), size)
    except KeyError as error:
        raise BadFile(str(path), "damaged labels", f"a shape has no {error}. Export it again.") from error
    except (TypeError, ValueError, OverflowError) as error:
        raise BadFile(str(path), "damaged labels", f"a shape can't be read: {error}. Export it again.") from error


def read_yolo(path: Path) -> Drawing:
    """Its labels are the classes' numbers."""
    try:
        return Drawing([_yolo_shape(path, number, line) for number, line in read_lines(path)])
    except BadFile:
        raise
    except Refusal as refusal:
        raise BadFile(str(path), "damaged labels", str(refusal)) from refusal


READERS: dict[str, Callable[[Path], Drawing]] = {".json": read_labelme, ".txt": read_yolo}


def with_shapes(listing: Listing) -> Listing:
    """The listing with its files of shapes read, if it has those in place of masks."""
    suffixes = {Path(sample.mask).suffix.lower() for sample in listing.samples}
    if not suffixes & READERS.keys():
        return listing
    if not suffixes <= READERS.keys() or len(suffixes) > 1:
        raise Refusal(f"the labels in {listing.path} are of several kinds: {', '.join(sorted(suffixes))}. Name one.")
    [suffix] = suffixes
    read = dataclasses.replace(listing, samples=[], problems=[], warnings=list(listing.warnings))
    with Progress(f"Reading {listing.source}", len(listing.samples)) as progress:
        for sample in listing.samples:
            try:
                read.add_drawn(sample, READERS[suffix](Path(sample.mask)))
            except BadFile as fault:
                read.problems.append(Finding(fault.file, fault.kind, fault.reason, sample.where))
            progress.advance()
    for problem in listing.problems:
        if suffix == ".txt" and problem.kind == NO_MASK:
            reason = "it has no label file, which to YOLO means that it is all background. If it is not, remove it."
            read.warnings.append(Finding(problem.file, "image without labels", reason, problem.where))
            read.add_drawn(Sample(problem.file, "", where=problem.where), Drawing([]))
        else:
            read.problems.append(problem)
    return read


def _labelme_shape(shape: dict[str, Any]) -> Shape:
    label = class_name(shape["label"])
    kind = shape.get("shape_type") or "polygon"
    if kind not in _POINTS:
        raise ValueError(f"Keel doesn't draw the shape_type {kind!r}")
    least, most = _POINTS[kind]
    if not least <= len(shape["points"]) <= most or any(len(point) != 2 for point in shape["points"]):
        raise ValueError(f"{str(shape['points'])[:40]} are not the points of a {kind}")
    points = coordinates(list(itertools.chain(*shape["points"])))
    return Shape(label, kind, points, str(shape["mask"]) if kind == "mask" else "")


def _yolo_shape(path: Path, number: int, line: str) -> Shape:
    def fault(cause: str, kind: str = "damaged labels") -> BadFile:
        return BadFile(str(path), kind, f"line {number} {cause}")

    try:
        label, *points = map(float, line.split())
    except ValueError:
        raise fault(f"is not numbers: {line[:40]!r}. {_YOLO_LINE}") from None
    if len(points) == 4:
        raise fault("is a box, not an outline. Export the labels for segmentation.", "boxes only")
    if len(points) < 6 or len(points) % 2:
        raise fault(f"has {len(points)} numbers after its class. {_YOLO_LINE}")
    if not (label.is_integer() and label >= 0):
        raise fault(f"has the class {label:g}. {_YOLO_LINE}")
    stray = [point for point in points if not -_OVERHANG <= point <= 1 + _OVERHANG]
    if stray:
        raise fault(f"has the coordinate {stray[0]:g}. {_YOLO_LINE}")
    return Shape(str(int(label)), "yolo", points)
