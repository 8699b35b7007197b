"""Intersection over union, from an exact confusion matrix of the whole set."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from common.data.plans import Row
from common.layers.mode import Mode
from common.task import Rows, Scorer, Sums
from segmentation.data.batches import Part
from segmentation.datasets import Sample
from segmentation.images.labels import Labels
from segmentation.loss.pixelwise import pixel_losses
from segmentation.metrics.boundary import boundary_counts

_CONFUSIONS = 5
_PIXELS_AT_ONCE = 2**22  # So that a vast image is not copied whole as int64.
_COLLAPSED = 0.999  # The share of the labelled pixels that one class is predicted for.


def confusion_matrix(truth: np.ndarray, predicted: np.ndarray, classes: int, ignore_index: int = 255) -> np.ndarray:
    """(true class, predicted class) int64 counts of the pixels that are not ignored."""
    counts = np.zeros(classes**2, np.int64)
    parts = 1 + truth.size // _PIXELS_AT_ONCE
    for true, guessed in zip(np.array_split(truth, parts), np.array_split(predicted, parts), strict=True):
        labelled = true != ignore_index
        counts += np.bincount(true[labelled].astype(np.int64) * classes + guessed[labelled], minlength=classes**2)
    return counts.reshape(classes, classes)


def class_iou(confusion: np.ndarray) -> list[float | None]:
    """None for a class that is neither present nor predicted, which the mean leaves out."""
    hits = np.diag(confusion)
    unions = confusion.sum(0) + confusion.sum(1) - hits
    return [int(hit) / int(union) if union else None for hit, union in zip(hits, unions, strict=True)]


def mean_of(scores: Iterable[float | None]) -> float:
    """Of those that are not None."""
    present = [score for score in scores if score is not None]
    return sum(present) / max(len(present), 1)


def error_rate(confusion: np.ndarray) -> float:
    """The share of the labelled pixels that are wrong."""
    return float((confusion.sum() - confusion.trace()) / max(confusion.sum(), 1))


def breakdown(confusion: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    """Each class's `precision` and `recall`, and the commonest `confusions`, with their share of the true class."""
    hits = np.diag(confusion)
    true_pixels = confusion.sum(1)

    def hits_over(totals: np.ndarray) -> dict[str, float | None]:
        return {name: int(hits[n]) / int(totals[n]) if totals[n] else None for n, name in enumerate(names)}

    wrong = confusion - np.diag(hits)
    confusions = []
    for cell in np.argsort(-wrong, None, kind="stable")[:_CONFUSIONS]:
        true, predicted = divmod(int(cell), len(names))
        pixels = int(wrong[true, predicted])
        if pixels:
            share = pixels / int(true_pixels[true])
            confusions.append({"true": names[true], "predicted": names[predicted], "pixels": pixels, "share": share})
    return {"precision": hits_over(confusion.sum(0)), "recall": hits_over(true_pixels), "confusions": confusions}


def dice_scores(confusion: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    """Each class's `dice`, which is its F1 over the pixels, and their mean `mdice`."""
    dice = [None if iou is None else 2 * iou / (1 + iou) for iou in class_iou(confusion)]
    return {"dice": dict(zip(names, dice, strict=True)), "mdice": mean_of(dice)}


def answerable(logits: Any, ignore_index: int) -> Any:
    """The logits with an ignored class ruled out, since it was never a target."""
    return jnp.where(jnp.arange(logits.shape[-1]) == ignore_index, -jnp.inf, logits)


def best_class(logits: Any, ignore_index: int) -> Any:
    return answerable(logits, ignore_index).argmax(-1)


def class_probabilities(logits: Any, labels: Labels) -> Any:
    if labels.multi_label:
        return jax.nn.sigmoid(logits)
    return jax.nn.softmax(answerable(logits, labels.ignore_index))


def counts_as_image(item: Sample | Part) -> int:
    """1 for an image or its first block, and 0 for a later one."""
    return int(not isinstance(item, Part) or item.first)


def headline_of(metrics: Mapping[str, Any]) -> str:
    return f"mIoU {metrics['miou']:.2%}, pixel accuracy {metrics['pixel_accuracy']:.2%}"


class SceneScorer(Scorer):
    goal = "miou"
    higher_is_better = True

    def __init__(self, labels: Labels) -> None:
        self._names = labels.names
        self._ignore_index = labels.ignore_index
        self.observe: Callable[[Sample, np.ndarray], None] = lambda *_: None  # It is shown each confusion matrix.
        self.scores_boundaries = False  # That takes time, and whole images, which training's scores may not have.

    def infer(self, model: Any, rows: Rows, mode: Mode) -> Rows:
        return self.outputs(model(rows["image"], mode, rows["inside"]), rows)

    def outputs(self, logits: jax.Array, rows: Rows) -> Rows:
        return {
            "classes": best_class(logits, self._ignore_index),
            "loss": pixel_losses(logits, rows["mask"], self._ignore_index).sum((1, 2)),
        }

    def score(self, item: Sample, row: Row, output: Row | None) -> tuple[Sums, str]:
        if output is None:
            return {}, ""
        confusion = confusion_matrix(row["mask"], output["classes"], len(self._names), self._ignore_index)
        self.observe(item, confusion)
        sums: Sums = {"confusion": confusion, "loss": float(output["loss"]), "images": counts_as_image(item)}
        sums["loss_size"] = int(confusion.sum())
        if self.scores_boundaries:
            truth, predicted = (mask[: item.height, : item.width] for mask in (row["mask"], output["classes"]))
            sums["boundary"] = boundary_counts(truth, predicted, len(self._names), self._ignore_index)
        return sums, ""

    def count(self, truth: np.ndarray, probabilities: np.ndarray) -> Sums:
        """The sums that the scores come from, for some pixels."""
        return {"confusion": confusion_matrix(truth, probabilities.argmax(-1), len(self._names), self._ignore_index)}

    def metrics(self, totals: Sums) -> dict[str, Any]:
        confusion = totals["confusion"] + np.zeros((len(self._names), len(self._names)), np.int64)
        iou = class_iou(confusion)
        pixels = max(int(confusion.sum()), 1)
        return {
            "miou": mean_of(iou),
            "pixel_accuracy": int(np.trace(confusion)) / pixels,
            "images": totals["images"],
            "loss": totals["loss"] / max(totals.get("loss_size", pixels), 1),
            "commonest_class": self._names[confusion.sum(0).argmax()],
            "commonest_share": int(confusion.sum(0).max()) / pixels,
            "iou": dict(zip(self._names, iou, strict=True)),
            **(self._boundary_scores(totals) if self.scores_boundaries else {}),
        }

    def _boundary_scores(self, totals: Sums) -> dict[str, Any]:
        counts = totals["boundary"] + np.zeros((2, len(self._names)), np.int64)
        scores = [hits / union if union else None for hits, union in counts.T.tolist()]
        return {"boundary_iou": dict(zip(self._names, scores, strict=True)), "mboundary_iou": mean_of(scores)}

    def headline(self, metrics: Mapping[str, Any]) -> str:
        return headline_of(metrics)

    def collapse(self, metrics: Mapping[str, Any]) -> str:
        found = [name for name, iou in metrics["iou"].items() if iou]
        if metrics["commonest_share"] < _COLLAPSED or len(found) > 1 or metrics["miou"] == 1:
            return ""
        return (
            f"the model predicts one class, {metrics['commonest_class']!r}, for nearly every pixel.\n"
            "  That is usual in the first steps, so first train for longer. If it lasts, lower --learning_rate,\n"
            "  start from pretrained weights, and see the class shares with `python -m segmentation.check`."
        )
