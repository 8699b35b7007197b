"""Segmentation in the report: each class's IoU, the confusion matrix, and the images with the most errors."""

from typing import Any

import cv2
import numpy as np

from common.data.plans import Row
from common.reporting.charts import key
from common.reporting.markup import Html, file_heading, note, picture, section, table, tag
from common.task import Gallery, Sums
from segmentation.data.batches import Part
from segmentation.images.bands import RGB, Bands
from segmentation.images.labels import Labels
from segmentation.metrics.iou import class_iou, error_rate

_SIDE = 400  # Pixels, at most.
_MOST_CLASSES = 40  # In the matrix.
_WRONG = np.array([230, 40, 30], np.uint8)


class SceneGallery(Gallery):
    title = "Worst images"

    def __init__(self, labels: Labels, bands: Bands = RGB) -> None:
        self._labels = labels
        self._bands = bands

    def badness(self, sums: Sums) -> float:
        return error_rate(sums["confusion"])

    def draw(self, item: Any, row: Row, output: Row) -> Html:
        height = row["inside"][:, 0].sum()
        width = row["inside"][0].sum()
        image = self._bands.preview(row["image"][:height, :width])
        truth = row["mask"][:height, :width]
        predicted = output["classes"][:height, :width]
        labelled = truth != self._labels.ignore_index
        wrong = (truth != predicted) & labelled
        error = wrong.sum() / max(labelled.sum(), 1)
        dimmed = (image.mean(-1, np.float32, keepdims=True) / 2).astype(np.uint8)
        colours = self._labels.colours
        panels = {
            "truth": np.where(labelled[..., None], colours[np.where(labelled, truth, 0)], 0),
            "prediction": colours[predicted],
            f"error: {error:.1%} of the labelled pixels": np.where(wrong[..., None], _WRONG, dimmed),
        }
        figures = [picture(_small(pixels, cv2.INTER_NEAREST), caption) for caption, pixels in panels.items()]
        strip = tag("div", picture(_small(image, cv2.INTER_AREA), "image", "jpeg"), *figures, class_="strip")
        heading = file_heading(item.file, ", one block" if isinstance(item, Part) else "")
        return tag("article", heading, strip)

    def overview(self, totals: Sums) -> list[Html]:
        confusion = np.asarray(totals["confusion"])
        rows = []
        for number, iou in enumerate(class_iou(confusion)):
            name = key(self._labels.names[number], "rgb({},{},{})".format(*self._labels.colours[number]))
            bar = tag("span", class_="bar", style=f"width:{160 * (iou or 0):.0f}px")
            rows.append([name, "absent" if iou is None else f"{iou:.1%}", bar])
        parts = table(["class", "IoU", ""], rows), self._matrix(confusion)
        return [section("IoU by class, and the confusion matrix", tag("div", *parts, class_="side"))]

    def _matrix(self, confusion: np.ndarray) -> Html:
        names = self._labels.names
        pixels = confusion.sum(1)
        shown = sorted(np.argsort(-pixels, kind="stable")[:_MOST_CLASSES])

        def cell(share: float) -> Html:
            style = f"background:rgba(47,111,206,{share**0.5:.2f});color:{'#fff' if share > 0.5 else 'inherit'}"
            return tag("td", f"{100 * share:.0f}" if share >= 0.005 else "", style=style)

        top = tag("tr", tag("td"), *(tag("th", names[n]) for n in shown))
        rows = [tag("tr", tag("th", names[n]), *map(cell, confusion[n, shown] / max(pixels[n], 1))) for n in shown]
        about = "The percentage of each true class (a row) that is predicted as each class (a column)."
        if len(names) > _MOST_CLASSES:
            about += f" Only the {_MOST_CLASSES} commonest."
        return tag("div", tag("table", top, *rows, class_="matrix"), note(about), class_="wide")


def _small(pixels: np.ndarray, interpolation: int) -> np.ndarray:
    height, width = pixels.shape[:2]
    scale = min(_SIDE / max(height, width), 1)
    size = [max(round(scale * side), 1) for side in (width, height)]
    return cv2.resize(np.ascontiguousarray(pixels, np.uint8), size, interpolation=interpolation)
