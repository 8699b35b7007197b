"""The Cityscapes benchmark's own scores: IoU by category, and iIoU, in which each instance weighs alike."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common.data.plans import Row
from common.io.console import count, log
from common.io.errors import BadFile
from common.task import Sums
from segmentation.datasets import Sample
from segmentation.datasets.published import LABEL_IDS, PUBLISHED
from segmentation.images.files import read_mask
from segmentation.images.labels import Labels
from segmentation.metrics.iou import SceneScorer, class_iou, mean_of

NAMES = PUBLISHED["cityscapes"].names

_CATEGORIES = "flat", "construction", "object", "nature", "sky", "human", "vehicle"
_CATEGORY_OF = np.repeat(range(len(_CATEGORIES)), (2, 3, 3, 2, 1, 2, 6))  # For each class.
# The benchmark's mean size, in pixels, for each class that has instances.
_USUAL_SIZES = {
    "person": 3462.4756337644,
    "rider": 3930.4788056518,
    "car": 12794.0202738185,
    "truck": 27855.1264367816,
    "bus": 35732.1511111111,
    "train": 67583.7075812274,
    "motorcycle": 6298.7200839748,
    "bicycle": 4672.3249222261,
}
# From the label id of each to its class.
_COUNTED = {LABEL_IDS[NAMES.index(name)]: NAMES.index(name) for name in _USUAL_SIZES}
_MEANS = {"category_iou": "category_miou", "iiou": "miiou", "category_iiou": "category_miiou"}
_MASK_NAME = re.compile(r"(?<=_gt)(Fine|Coarse)_label(Train)?Ids(?=\.\w+$)")


def has_its_classes(labels: Labels) -> bool:
    """Nineteen classes with no names are taken for the train ids."""
    return labels.may_equal(PUBLISHED["cityscapes"])


def scorer_for(labels: Labels, samples: Sequence[Sample]) -> SceneScorer:
    own_masks = all(_MASK_NAME.search(sample.mask) for sample in samples)
    official = labels.names == NAMES or (own_masks and has_its_classes(labels))
    return CityscapesScorer(labels) if official else SceneScorer(labels)


class CityscapesScorer(SceneScorer):
    """It gives iIoU only if every image has its `instanceIds` file, since a part would not be the benchmark's."""

    def __init__(self, labels: Labels) -> None:
        super().__init__(labels)
        self._faults: list[BadFile] = []

    def score(self, item: Sample, row: Row, output: Row | None) -> tuple[Sums, str]:
        sums, line = super().score(item, row, output)
        if output is not None:
            try:
                predicted = output["classes"][: item.height, : item.width]
                sums |= {"instances": _instance_confusion(_read_instances(item), predicted), "with_instances": 1}
            except BadFile as fault:
                self._faults.append(fault)
        return sums, line

    def metrics(self, totals: Sums) -> dict[str, Any]:
        empty = np.zeros((len(NAMES), len(NAMES)))  # A total is 0 if nothing was added to it.
        confusion = totals["confusion"] + empty
        instances = totals["instances"] + empty
        scores = {"category_iou": dict(zip(_CATEGORIES, class_iou(_by_category(confusion)), strict=True))}
        if not self._faults:
            by_class = _instance_iou(confusion, instances)
            by_category = _instance_iou(_by_category(confusion), _by_category(instances))
            scores["iiou"] = {self._names[n]: by_class[n] for n in _COUNTED.values()}
            scores["category_iiou"] = dict(zip(_CATEGORIES[-2:], by_category[-2:], strict=True))
        elif totals["with_instances"] or any(fault.kind != "missing file" for fault in self._faults):
            lacking = count(len(self._faults), "instance file")
            log.warning(f"there is no iIoU, because {lacking} can't be used. The first is {self._faults[0]}")
        means = {_MEANS[name]: mean_of(each.values()) for name, each in scores.items()}
        return super().metrics(totals) | means | scores


def _read_instances(sample: Sample) -> np.ndarray:
    """An instance's pixels hold 1000 times its label id, plus its number."""
    path, named = _MASK_NAME.subn(r"\1_instanceIds", sample.mask)
    if not named:
        raise BadFile(sample.mask, "missing file", "it is not named as Cityscapes' masks are.")
    instances = read_mask(str(Path(path).with_suffix(".png"))).values
    if instances.shape != (sample.height, sample.width):
        raise BadFile(path, "size mismatch", "it is not of its image's size. Copy it again.")
    return instances


def _instance_confusion(instances: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """(true class, predicted class) of the instances' pixels, as if each instance had its class's usual size."""
    confusion = np.zeros((len(NAMES), len(NAMES)))
    inside = instances > 1000
    ids, places = np.unique(instances[inside], return_inverse=True)
    pixels = np.bincount(places * len(NAMES) + predicted[inside], minlength=len(ids) * len(NAMES))
    for number, counts in zip(ids.tolist(), pixels.reshape(-1, len(NAMES)), strict=True):
        true = _COUNTED.get(number // 1000)
        if true is not None:
            confusion[true] += counts * (_USUAL_SIZES[NAMES[true]] / counts.sum())
    return confusion


def _instance_iou(confusion: np.ndarray, instances: np.ndarray) -> list[float | None]:
    """True positives and false negatives are weighted. False positives belong to no instance, so they are not."""
    unions = instances.sum(1) + confusion.sum(0) - np.diag(confusion)
    return [float(hit / union) if union else None for hit, union in zip(np.diag(instances), unions, strict=True)]


def _by_category(confusion: np.ndarray) -> np.ndarray:
    member = np.eye(len(_CATEGORIES))[_CATEGORY_OF]
    return member.T @ confusion @ member
