"""The scores of a model on one split: of the whole, and of each image."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from common.data.findings import Findings
from common.training.evaluation import Evaluation
from segmentation.datasets import Sample
from segmentation.metrics.iou import class_iou, error_rate, mean_of
from segmentation.metrics.multi_label import layer_iou, wrong_share

EACH_IMAGE = "each_image"  # The key of the examples in `Scores.evaluation.metrics`.


class Scores(NamedTuple):
    evaluation: Evaluation
    findings: Findings  # Its `problems` are the files that are not in the scores.

    @property
    def metrics(self) -> dict[str, Any]:
        """Of the whole split: `miou`, `pixel_accuracy`, each class's `iou`, `precision` and `recall`, and more."""
        return {name: value for name, value in self.evaluation.metrics.items() if name != EACH_IMAGE}

    @property
    def examples(self) -> list[dict[str, Any]]:
        """For each image, in the split's order, what `image_scores` gives."""
        return self.evaluation.metrics[EACH_IMAGE]


def image_scores(sample: Sample, confusion: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    """`iou` and `miou` cover the classes that the image has or is predicted to have.

    An image with no labelled pixel has None for `pixel_accuracy` and `miou`.
    """
    return _of_image(sample, int(confusion.sum()), error_rate(confusion), class_iou(confusion), names)


def layer_scores(sample: Sample, tables: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    """The same for classes that overlap, where `error` is a share of the answers for every class."""
    return _of_image(sample, int(tables.sum((1, 2)).max()), wrong_share(tables), layer_iou(tables), names)


def _of_image(
    sample: Sample, pixels: int, error: float, scores: Sequence[float | None], names: Sequence[str]
) -> dict[str, Any]:
    iou = {name: score for name, score in zip(names, scores, strict=True) if score is not None}
    return {
        "file": sample.file,
        "mask": sample.mask,
        "pixels": pixels,
        "error": error,
        "pixel_accuracy": 1 - error if pixels else None,
        "miou": mean_of(iou.values()) if iou else None,
        "iou": iou,
    }
