"""Segmentation in the report: each class's IoU, the confusion matrix, and the images with the most errors."""

from collections.abc import Sequence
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
from segmentation.metrics.multi_label import UNTUNED, layer_iou, tables_at, tuned_thresholds, wrong_share

_SIDE = 400  # Pixels, at most.
_MOST_CLASSES = 40  # In the matrix.
_WRONG = np.array([230, 40, 30], np.uint8)


class SceneGallery(Gallery):
    title = "Worst images"
    _prediction_caption = "prediction"

    def __init__(self, labels: Labels, bands: Bands = RGB) -> None:
        self._labels = labels
        self._bands = bands

    def badness(self, sums: Sums) -> float:
        return error_rate(sums["confusion"])

    def draw(self, item: Any, row: Row, output: Row) -> Html:
        inside = slice(row["inside"][:, 0].sum()), slice(row["inside"][0].sum())
        image = self._bands.preview(row["image"][inside])
        truth = row["mask"][inside]
        predicted = self._predicted(output)[inside]
        labelled = truth != self._labels.ignore_index
        wrong = np.atleast_3d((truth != predicted) & labelled).max(2)
        counted = np.atleast_3d(labelled).max(2)
        error = wrong.sum() / max(counted.sum(), 1)
        dimmed = (image.mean(-1, np.float32, keepdims=True) / 2).astype(np.uint8)
        panels = {
            "truth": np.where(counted[..., None], self._labels.painted(np.where(labelled, truth, 0)), 0),
            self._prediction_caption: self._labels.painted(predicted),
            f"error: {error:.1%} of the labelled pixels": np.where(wrong[..., None], _WRONG, dimmed),
        }
        figures = [picture(_small(pixels, cv2.INTER_NEAREST), caption) for caption, pixels in panels.items()]
        strip = tag("div", picture(_small(image, cv2.INTER_AREA), "image", "jpeg"), *figures, class_="strip")
        heading = file_heading(item.file, ", one block" if isinstance(item, Part) else "")
        return tag("article", heading, strip)

    def overview(self, totals: Sums) -> list[Html]:
        confusion = np.asarray(totals["confusion"])
        parts = table(["class", "IoU", ""], self._rows(class_iou(confusion))), self._matrix(confusion)
        return [section("IoU by class, and the confusion matrix", tag("div", *parts, class_="side"))]

    def _predicted(self, output: Row) -> np.ndarray:
        return output["classes"]

    def _rows(self, scores: Sequence[float | None]) -> list[list[Any]]:
        """Each class's name, IoU and bar."""
        rows = []
        for number, iou in enumerate(scores):
            name = key(self._labels.names[number], "rgb({},{},{})".format(*self._labels.colours[number]))
            bar = tag("span", class_="bar", style=f"width:{160 * (iou or 0):.0f}px")
            rows.append([name, "absent" if iou is None else f"{iou:.1%}", bar])
        return rows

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


class MultiLabelGallery(SceneGallery):
    """The images are drawn before the whole set has tuned the thresholds. Where classes overlap, their colours mix."""

    _prediction_caption = f"prediction, at thresholds of {UNTUNED}"

    def badness(self, sums: Sums) -> float:
        return wrong_share(tables_at(sums["histogram"], [UNTUNED] * len(self._labels.names)))

    def overview(self, totals: Sums) -> list[Html]:
        histogram = np.asarray(totals["histogram"])
        thresholds = tuned_thresholds(histogram)
        rows = self._rows(layer_iou(tables_at(histogram, thresholds)))
        rows = [[*row, f"{threshold:.2f}"] for row, threshold in zip(rows, thresholds, strict=True)]
        return [section("IoU by class, at the thresholds tuned on dev", table(["class", "IoU", "", "threshold"], rows))]

    def _predicted(self, output: Row) -> np.ndarray:
        return output["probabilities"] >= UNTUNED


def _small(pixels: np.ndarray, interpolation: int) -> np.ndarray:
    height, width = pixels.shape[:2]
    scale = min(_SIDE / max(height, width), 1)
    size = [max(round(scale * side), 1) for side in (width, height)]
    return cv2.resize(np.ascontiguousarray(pixels, np.uint8), size, interpolation=interpolation)
