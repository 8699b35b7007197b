"""The scores of classes that may overlap, and the tuning of their thresholds. A class is found at or above its own.

`tables` are (classes, 2, 2) int64: for each class, the pixels by whether they have it and whether it was found.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from common.data.plans import Row
from common.layers.mode import Mode
from common.task import Rows, Scorer, Sums
from segmentation.datasets import Sample
from segmentation.images.labels import Labels
from segmentation.loss.sigmoid import binary_losses
from segmentation.metrics.boundary import boundary_counts
from segmentation.metrics.iou import confusion_matrix, counts_as_image, headline_of, mean_of

UNTUNED = 0.5
THRESHOLDS = [number / 20 for number in range(1, 20)]  # Those that are tried.


def tables_at(histogram: np.ndarray, thresholds: Sequence[float]) -> np.ndarray:
    """From `histogram`, (classes, 2, bins): the pixels by whether they have it and how many THRESHOLDS they reach."""
    first_bins = np.array([THRESHOLDS.index(threshold) + 1 for threshold in thresholds])
    found = (histogram * (np.arange(histogram.shape[2]) >= first_bins[:, None, None])).sum(2)
    return np.stack([histogram.sum(2) - found, found], 2)


def tuned_thresholds(histogram: np.ndarray) -> list[float]:
    """For each class, the one with the highest IoU, and of equals the nearest to a half. That is an absent class's."""
    candidates = sorted(THRESHOLDS, key=lambda threshold: abs(threshold - UNTUNED))
    scores = [[iou or 0 for iou in layer_iou(tables_at(histogram, [one] * len(histogram)))] for one in candidates]
    return [candidates[best] for best in np.argmax(scores, 0)]


def layer_iou(tables: np.ndarray) -> list[float | None]:
    """None for a class that is neither present nor found, which the mean leaves out."""
    return _ratios(tables[:, 1, 1], tables.sum((1, 2)) - tables[:, 0, 0])


def wrong_share(tables: np.ndarray) -> float:
    """Of the answers, one for each class of each labelled pixel."""
    return float((tables[:, 0, 1] + tables[:, 1, 0]).sum() / max(tables.sum(), 1))


class ThresholdScorer(Scorer):
    """For training. Its scores are at the thresholds that suit the set best, which are among its metrics."""

    goal = "miou"
    higher_is_better = True

    def __init__(self, labels: Labels) -> None:
        self._names = labels.names
        self._ignore_index = labels.ignore_index

    def infer(self, model: Any, rows: Rows, mode: Mode) -> Rows:
        return self.outputs(model(rows["image"], mode, rows["inside"]), rows)

    def outputs(self, logits: jax.Array, rows: Rows) -> Rows:
        losses = binary_losses(logits, rows["mask"], self._ignore_index)
        return {"probabilities": jax.nn.sigmoid(logits), "loss": losses.sum((1, 2, 3))}

    def score(self, item: Any, row: Row, output: Row | None) -> tuple[Sums, str]:
        if output is None:
            return {}, ""
        sums = self.count(row["mask"], output["probabilities"])
        sums["loss_size"] = int(sums["histogram"].sum())
        return sums | {"loss": float(output["loss"]), "images": counts_as_image(item)}, ""

    def count(self, truth: np.ndarray, probabilities: np.ndarray) -> Sums:
        """The sums that the scores come from, for some pixels."""
        edges = np.array(THRESHOLDS, np.float32)
        bins = len(edges) + 1
        histogram = np.zeros((len(self._names), 2, bins), np.int64)
        for number in range(len(self._names)):
            layer = truth[..., number]
            labelled = layer != self._ignore_index
            reached = np.searchsorted(edges, probabilities[..., number][labelled], side="right")
            histogram[number] = np.bincount(reached + bins * layer[labelled], minlength=2 * bins).reshape(2, bins)
        return {"histogram": histogram}

    def metrics(self, totals: Sums) -> dict[str, Any]:
        histogram = totals["histogram"] + np.zeros((len(self._names), 2, len(THRESHOLDS) + 1), np.int64)
        thresholds = tuned_thresholds(histogram)
        scores = _scores(tables_at(histogram, thresholds), thresholds, self._names)
        return scores | {"images": totals["images"], "loss": totals["loss"] / max(totals["loss_size"], 1)}

    def headline(self, metrics: Mapping[str, Any]) -> str:
        return headline_of(metrics)

    def collapse(self, metrics: Mapping[str, Any]) -> str:
        if metrics["miou"]:
            return ""
        return (
            "the model finds no class where the masks have it, at any threshold.\n"
            "  That is usual in the first steps, so first train for longer. If it lasts, add --config.loss.dice=1\n"
            "  or --config.loss.balance=mild, and see the class shares with `python -m segmentation.check`."
        )


class DecisionScorer(Scorer):
    """For a trained model, whose output `classes` is (height, width, classes) bool at its stored `thresholds`."""

    def __init__(
        self, labels: Labels, thresholds: Sequence[float], observe: Callable[[Sample, np.ndarray], None]
    ) -> None:
        """`observe` is shown each image's tables."""
        self._names = labels.names
        self._ignore_index = labels.ignore_index
        self._thresholds = thresholds
        self._observe = observe

    def score(self, item: Sample, row: Row, output: Row | None) -> tuple[Sums, str]:
        if output is None:
            return {}, ""
        layers = [(row["mask"][..., number], output["classes"][..., number]) for number in range(len(self._names))]
        tables = np.stack([confusion_matrix(*pair, 2, self._ignore_index) for pair in layers])
        boundary = np.stack([boundary_counts(*pair, 2, self._ignore_index)[:, 1] for pair in layers], 1)
        self._observe(item, tables)
        return {"tables": tables, "boundary": boundary, "images": 1}, ""

    def metrics(self, totals: Sums) -> dict[str, Any]:
        tables = totals["tables"] + np.zeros((len(self._names), 2, 2), np.int64)
        boundary = totals["boundary"] + np.zeros((2, len(self._names)), np.int64)
        hits = tables[:, 1, 1]
        true = tables[:, 1].sum(1)
        found = tables[:, :, 1].sum(1)
        scores = {
            "precision": _ratios(hits, found),
            "recall": _ratios(hits, true),
            "dice": _ratios(2 * hits, true + found),
            "boundary_iou": _ratios(*boundary),
        }
        return {
            **_scores(tables, self._thresholds, self._names),
            **{kind: dict(zip(self._names, each, strict=True)) for kind, each in scores.items()},
            "mdice": mean_of(scores["dice"]),
            "mboundary_iou": mean_of(scores["boundary_iou"]),
            "images": totals["images"],
            "confusions": [],  # No class is taken for another.
        }


def _scores(tables: np.ndarray, thresholds: Sequence[float], names: Sequence[str]) -> dict[str, Any]:
    iou = layer_iou(tables)
    return {
        "miou": mean_of(iou),
        "pixel_accuracy": 1 - wrong_share(tables),
        "iou": dict(zip(names, iou, strict=True)),
        "thresholds": dict(zip(names, thresholds, strict=True)),
    }


def _ratios(tops: np.ndarray, bottoms: np.ndarray) -> list[float | None]:
    return [top / bottom if bottom else None for top, bottom in zip(tops.tolist(), bottoms.tolist(), strict=True)]
