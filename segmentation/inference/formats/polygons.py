"""COCO and LabelMe: polygons that a person can correct, and that Keel reads back as labels."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common.io.errors import require_extra
from segmentation.datasets.class_lists import BACKGROUND
from segmentation.images.outlines import (
    Region,
    bridged,
    painted,
    regions,
    regions_without_holes,
    simplified,
    underlapping,
)
from segmentation.images.shapes import Drawing, Shape, draw
from segmentation.inference.formats.writer import Writer
from segmentation.inference.strips import Prediction
from segmentation.metrics.iou import class_iou, confusion_matrix

Traced = tuple[int, Region]  # With its class id, or one past the last where there is no data.

_BACKGROUND = "_background_"
_NO_DATA = "__ignore__"
_LEAST_IOU = 0.99  # Of every class, between an image's prediction and its polygons.
_THICKNESSES = 2, 4, 8, 16, 32, 64  # In turn, the thinnest regions to simplify. If all lose too much, none is.


class _Polygons(Writer):
    suffix = ".json"

    def write(self, prediction: Prediction) -> None:
        classes, confidence, missing = prediction.whole()
        if self.labels.multi_label:
            self._write_layers(prediction, classes, missing)
        else:
            ids = np.where(missing, len(self.labels.names), classes)
            present = np.flatnonzero(np.bincount(ids.ravel())).tolist()
            traced = self.arrange([(number, region) for number in present for region in regions(ids == number)], ids)
            self.write_shapes(prediction, traced, self._fewest_points(prediction.file, traced, ids, present))
        self.write_confidence(prediction.file, confidence)

    def layer_regions(self, layer: np.ndarray) -> Iterator[Region]:
        """Those that need a shape, for one of the classes that overlap."""
        return regions(layer)

    def arrange(self, traced: list[Traced], ids: np.ndarray) -> list[Traced]:
        """The regions that need a shape, in the order in which they are drawn."""
        raise NotImplementedError

    def shapes(self, traced: Sequence[Traced], thickness: float, size: tuple[int, ...]) -> list[Shape]:
        """One for each region. Those that are at least so thick are simplified."""
        raise NotImplementedError

    def write_shapes(self, prediction: Prediction, traced: Sequence[Traced], shapes: Sequence[Shape]) -> None:
        raise NotImplementedError

    @property
    def has_background(self) -> bool:
        """Whether class 0 is what no shape covers. One with a name of its own, such as sky, gets shapes."""
        first = self.labels.names[0]
        return not self.labels.multi_label and (first == "0" or bool(BACKGROUND.fullmatch(first)))

    @property
    def shape_labels(self) -> list[str]:
        """By id."""
        first, *others = self.labels.names
        return [_BACKGROUND if self.has_background else first, *others, _NO_DATA]

    def _write_layers(self, prediction: Prediction, classes: np.ndarray, missing: np.ndarray) -> None:
        """Each class's shapes stand alone, and so do those of the pixels with no data."""
        traced: list[Traced] = []
        shapes: list[Shape] = []
        layers = [classes[..., number] & ~missing for number in range(classes.shape[2])]
        for number, layer in enumerate([*layers, missing]):
            own = [(number, region) for region in self.layer_regions(layer)]
            if own:
                traced += own
                shapes += self._fewest_points_of_layer(prediction.file, own, layer)
        self.write_shapes(prediction, traced, shapes)

    def _fewest_points_of_layer(self, file: str, traced: list[Traced], layer: np.ndarray) -> list[Shape]:
        for thickness in _THICKNESSES:
            shapes = self.shapes(traced, thickness, layer.shape)
            drawn = draw(file, Drawing(shapes), (layer.shape[0], layer.shape[1]), {shapes[0].label: 1}) > 0
            if np.count_nonzero(drawn & layer) >= _LEAST_IOU * np.count_nonzero(drawn | layer):
                return shapes
        return self.shapes(traced, math.inf, layer.shape)

    def _fewest_points(self, file: str, traced: list[Traced], ids: np.ndarray, present: list[int]) -> list[Shape]:
        """Steps of one pixel are tedious to correct. It smooths as many outlines as leaves the labels the same."""
        labels = self.shape_labels
        # Ranks among the classes that are present, since there may be thousands. 0 is for what no shape covers.
        first = 0 if self.has_background else 1
        present = sorted({0, *present})
        ranks = np.zeros(len(labels), np.int32)
        ranks[present] = np.arange(len(present)) + first
        values = {labels[number]: int(ranks[number]) for number in present}
        wanted = ranks[ids]

        def iou_with(drawn: np.ndarray) -> list[float | None]:
            return class_iou(confusion_matrix(wanted, drawn, len(present) + 1, ignore_index=-1))[first:]

        for thickness in _THICKNESSES:
            shapes = self.shapes(traced, thickness, ids.shape)
            drawn = draw(file, Drawing(shapes), (ids.shape[0], ids.shape[1]), values)
            # A gap between two shapes is background in training, and class 0 to this model.
            scores = iou_with(drawn) + iou_with(np.maximum(drawn, first))
            if all(score is None or score >= _LEAST_IOU for score in scores):
                return shapes
        return self.shapes(traced, math.inf, ids.shape)


class LabelMe(_Polygons):
    """A file for each image. LabelMe has no holes, so what lies in one is a later shape, even the background."""

    shared = ("classes.json",)

    def prepare(self) -> None:
        super().prepare()
        self.folder.write_json(self.shared[0], self.shape_labels[:-1])

    def layer_regions(self, layer: np.ndarray) -> Iterator[Region]:
        """A shape of the background in one class's hole would rub out the other classes too."""
        return regions_without_holes(layer)

    def arrange(self, traced: list[Traced], ids: np.ndarray) -> list[Traced]:
        if self.has_background:
            covered = painted(ids.shape, [region for number, region in traced if number])
            traced = [(number, region) for number, region in traced if number or covered[region.first_pixel]]
        return sorted(traced, key=lambda one: -one[1].filled_area)

    def shapes(self, traced: Sequence[Traced], thickness: float, size: tuple[int, ...]) -> list[Shape]:
        layers = [region for _, region in traced]
        rings = [region.through_pixels for region in layers]
        thick = [index for index, region in enumerate(layers) if region.thickness >= thickness]
        if thick:  # Those above them all keep their outlines.
            rings[: thick[-1] + 1] = itertools.islice(underlapping(size, layers), thick[-1] + 1)
        for index in thick:
            rings[index] = simplified(rings[index])
        labels = self.shape_labels
        shapes = []
        for (number, _), ring in zip(traced, rings, strict=True):
            points = ring.clip(0, (size[1] - 1, size[0] - 1))
            if len(points) < 3:  # A dot or a straight line. The polygon stays within the same pixels.
                points = points[[0, -1, -1, 0]] + [(0, 0), (0.25, 0), (0.25, 0.25), (0, 0.25)]
            shapes.append(Shape(labels[number], "polygon", points.ravel().tolist()))
        return shapes

    def write_shapes(self, prediction: Prediction, traced: Sequence[Traced], shapes: Sequence[Shape]) -> None:
        image = Path(prediction.file).expanduser()
        polygons = []
        for shape in shapes:
            points = np.reshape(shape.geometry, (-1, 2)).tolist()
            polygons.append(
                {"label": shape.label, "points": points, "group_id": None, "shape_type": "polygon", "flags": {}}
            )
        contents: dict[str, Any] = {
            "version": "5.0.0",
            "flags": {},
            "shapes": polygons,
            "imagePath": os.path.relpath(image.parent.resolve() / image.name, self.folder.path.resolve()),
            "imageData": None,
            "imageHeight": prediction.shape[0],
            "imageWidth": prediction.shape[1],
        }
        self.folder.write_json(self.names(prediction.file)["mask"], contents)


class Coco(_Polygons):
    """One file, with an annotation for each region. Its polygon is cut open to take in its holes."""

    shared = ("annotations.json",)

    def prepare(self) -> None:
        require_extra("pycocotools", "coco", "--format=coco")
        super().prepare()
        self._home = os.path.commonpath([_absolute(file).parent for file in self.files])
        self._images: dict[str, dict[str, Any]] = {}
        self._annotations: list[dict[str, Any]] = []

    def names(self, file: str) -> dict[str, str]:
        return {kind: name for kind, name in super().names(file).items() if kind != "mask"}

    def paths(self, file: str) -> dict[str, str]:
        return {"mask": str(self.folder.path / self.shared[0])} | super().paths(file)

    def arrange(self, traced: list[Traced], ids: np.ndarray) -> list[Traced]:
        """The rarest class comes last, so that it wins where simplified outlines overlap."""
        pixels = np.bincount(ids.ravel())
        drawn = [(number, region) for number, region in traced if number or not self.has_background]
        return sorted(drawn, key=lambda one: -pixels[one[0]])

    def shapes(self, traced: Sequence[Traced], thickness: float, size: tuple[int, ...]) -> list[Shape]:
        def segmentation(region: Region) -> Any:
            if region.box == (0, 0, 1, 1):  # Its corners would pass for shares of the image's sides.
                return {"size": list(size), "counts": [0, 1, math.prod(size) - 1]}
            rings = [simplified(ring) for ring in region.rings] if region.thickness >= thickness else region.rings
            return [bridged(rings).ravel().tolist()]

        labels = self.shape_labels
        return [Shape(labels[number], "coco", segmentation(region)) for number, region in traced]

    def write_shapes(self, prediction: Prediction, traced: Sequence[Traced], shapes: Sequence[Shape]) -> None:
        name = _absolute(prediction.file).relative_to(self._home).as_posix()
        if name in self._images:  # It was named twice.
            return
        image_id = len(self._images) + 1
        height, width = prediction.shape
        self._images[name] = {"id": image_id, "file_name": name, "height": height, "width": width}
        for (number, region), shape in zip(traced, shapes, strict=True):
            annotation = {
                "id": len(self._annotations) + 1,
                "image_id": image_id,
                "category_id": number,
                "segmentation": shape.geometry,
                "area": region.area,
                "bbox": region.box,
                "iscrowd": int(shape.label == _NO_DATA),
            }
            self._annotations.append(annotation)

    def finish(self) -> None:
        if not self._images:
            return
        categories = [{"id": number, "name": name} for number, name in enumerate(self.shape_labels)]
        if not any(annotation["iscrowd"] for annotation in self._annotations):
            categories.pop()
        if self.has_background:
            categories.pop(0)
        contents = {"info": {}, "licenses": [], "categories": categories, "images": list(self._images.values())}
        self.folder.write_json(self.shared[0], contents | {"annotations": self._annotations})


def _absolute(file: str) -> Path:
    return Path(os.path.normpath(Path(file).expanduser().absolute()))
