"""Intersection over union, from an exact confusion matrix of the whole set."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from common.mode import Mode
from common.task import Row, Rows, Sums
from segmentation.datasets import Sample
from segmentation.labels import Labels
from segmentation.loss import pixel_losses

_COLLAPSED = 0.999  # The share of the labelled pixels that one class is predicted for.


def confusion_matrix(truth: np.ndarray, predicted: np.ndarray, classes: int, ignore_index: int = 255) -> np.ndarray:
    """(true class, predicted class) int64 counts of the pixels that are not ignored."""
    labelled = truth != ignore_index
    pairs = truth[labelled].astype(np.int64) * classes + predicted[labelled]
    return np.bincount(pairs, minlength=classes**2).reshape(classes, classes)


def class_iou(confusion: np.ndarray) -> list[float | None]:
    """None for a class that is neither present nor predicted, which the mean leaves out."""
    hits = np.diag(confusion)
    unions = confusion.sum(0) + confusion.sum(1) - hits
    return [int(hit) / int(union) if union else None for hit, union in zip(hits, unions, strict=True)]


def mean_of(scores: Iterable[float | None]) -> float:
    present = [score for score in scores if score is not None]
    return sum(present) / max(len(present), 1)


def best_class(logits: Any, ignore_index: int) -> Any:
    """The likeliest class. An ignored one is no answer: it was never a target."""
    return jnp.where(jnp.arange(logits.shape[-1]) == ignore_index, -jnp.inf, logits).argmax(-1)


class SceneScorer:
    goal, higher_is_better = "miou", True

    def __init__(self, labels: Labels) -> None:
        self._names, self._ignore_index = labels.names, labels.ignore_index

    def infer(self, model: Any, rows: Rows, mode: Mode) -> Rows:
        logits = model(rows["image"], mode, rows["inside"])
        return {
            "classes": best_class(logits, self._ignore_index),
            "loss": pixel_losses(logits, rows["mask"], self._ignore_index).sum((1, 2)),
        }

    def score(self, item: Sample, row: Row, output: Row | None) -> tuple[Sums, str]:
        if output is None:
            return {}, ""
        confusion = confusion_matrix(row["mask"], output["classes"], len(self._names), self._ignore_index)
        return {"confusion": confusion, "loss": float(output["loss"]), "images": 1}, ""

    def metrics(self, totals: Sums) -> dict[str, Any]:
        confusion = totals["confusion"] + np.zeros((len(self._names),) * 2, np.int64)
        iou, pixels = class_iou(confusion), max(int(confusion.sum()), 1)
        return {
            "miou": mean_of(iou),
            "pixel_accuracy": int(np.trace(confusion)) / pixels,
            "images": totals["images"],
            "loss": totals["loss"] / pixels,
            "commonest_class": self._names[confusion.sum(0).argmax()],
            "commonest_share": int(confusion.sum(0).max()) / pixels,
            "iou": dict(zip(self._names, iou, strict=True)),
        }

    def headline(self, metrics: Mapping[str, Any]) -> str:
        return f"mIoU {metrics['miou']:.2%}, pixel accuracy {metrics['pixel_accuracy']:.2%}"

    def collapse(self, metrics: Mapping[str, Any]) -> str:
        found = [name for name, iou in metrics["iou"].items() if iou]
        if metrics["commonest_share"] < _COLLAPSED or len(found) > 1 or metrics["miou"] == 1:
            return ""
        return (
            f"the model predicts one class, {metrics['commonest_class']!r}, for nearly every pixel.\n"
            "  That is usual in the first steps, so first train for longer. If it lasts, lower --learning_rate,\n"
            "  start from pretrained weights, and see the class shares with `python -m segmentation.check`."
        )
