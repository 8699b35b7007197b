"""The scores of a model on one split: of the whole, and of each image."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from common.data.batches import one_ahead
from common.data.findings import Finding, Findings
from common.data.plans import Row
from common.io.console import Progress, count, log
from common.io.errors import BadFile
from common.task import Scorer, Sums
from common.training.evaluation import Evaluation
from segmentation.data.splits import Split
from segmentation.datasets import Sample
from segmentation.images.labels import Labels
from segmentation.inference.devices import in_order
from segmentation.inference.predictor import Inference
from segmentation.inference.submission import Submission
from segmentation.metrics.cityscapes import scorer_for
from segmentation.metrics.iou import SceneScorer, breakdown, class_iou, dice_scores, error_rate, mean_of
from segmentation.metrics.multi_label import DecisionScorer, layer_iou, wrong_share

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


@dataclasses.dataclass
class Scoring:
    """Scores a split: in batches if the model can and each image is run whole and once, and else image by image."""

    model_name: str
    labels: Labels
    inference: Inference
    classify: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # An image's classes and their confidence.
    score_in_batches: Callable[[Split, SceneScorer, Callable[[Sample, Row], None]], Evaluation] | None = None

    def score(self, data: Split, submission: Submission | None = None) -> Scores:
        data.findings.raise_refusal()
        in_blocks = self._count_in_blocks(data)
        how = f"Inference: {self.inference}"
        if in_blocks:
            how += f". For its size, {count(in_blocks, 'image')} will go in blocks."
        log.info("\n".join([f"Model: {self.model_name}", how, *data.notes]))

        examples: dict[Sample, dict[str, Any]] = {}
        if self.labels.multi_label:
            evaluation = self._score_layers(data, examples)
        else:
            evaluation = self._score_classes(data, examples, submission)
        evaluation.metrics[EACH_IMAGE] = [examples[sample] for sample in data.samples if sample in examples]
        evaluation.metrics["images_in_blocks"] = in_blocks
        data.findings.problems += [Finding(fault.file, fault.kind, fault.reason) for fault in evaluation.broken]
        return Scores(evaluation, data.findings)

    def _count_in_blocks(self, data: Split) -> int:
        return sum(self.inference.needs_blocks(sample.height, sample.width) for sample in data.samples)

    def _score_classes(self, data: Split, examples: dict[Sample, Any], submission: Submission | None) -> Evaluation:
        """For one class a pixel. It adds each image's scores to `examples`."""
        names = self.labels.names
        confusion = np.zeros((len(names), len(names)), np.int64)

        def observe(sample: Sample, own_confusion: np.ndarray) -> None:
            confusion[:] += own_confusion
            examples[sample] = image_scores(sample, own_confusion, names)

        def keep(sample: Sample, output: Row) -> None:
            if submission:
                submission.write(sample.image, output["classes"][: sample.height, : sample.width])

        scorer = scorer_for(self.labels, data.samples)
        scorer.observe = observe
        scorer.scores_boundaries = True
        if self.score_in_batches and self.inference.is_plain and not self._count_in_blocks(data):
            evaluation = self.score_in_batches(data, scorer, keep)
        else:
            evaluation = self._score_in_turn(data, scorer, keep)
        evaluation.metrics.update(breakdown(confusion, names) | dice_scores(confusion, names))
        return evaluation

    def _score_layers(self, data: Split, examples: dict[Sample, Any]) -> Evaluation:
        """The same for classes that overlap."""

        def observe(sample: Sample, tables: np.ndarray) -> None:
            examples[sample] = layer_scores(sample, tables, self.labels.names)

        return self._score_in_turn(
            data, DecisionScorer(self.labels, self.inference.thresholds, observe), lambda *_: None
        )

    def _score_in_turn(self, data: Split, scorer: Scorer, keep: Callable[[Sample, Row], None]) -> Evaluation:
        """Each image as `predict` goes, while the next is read. That gives no loss."""

        def classify(read: Future[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray] | BadFile:
            try:
                image, mask = read.result()
            except BadFile as fault:
                return fault
            return mask, self.classify(image)[0]

        # An image for each device, unless some are so large that their own blocks keep the devices busy.
        at_once = 1 if self._count_in_blocks(data) else self.inference.devices
        results = in_order(classify, one_ahead(data.read, data.samples), at_once)
        totals: Sums = collections.defaultdict(int)
        broken = []
        with Progress("image", len(data.samples)) as progress:
            for sample, result in zip(data.samples, results, strict=True):
                if isinstance(result, BadFile):
                    broken.append(result)
                    continue
                mask, classes = result
                output = {"classes": classes, "loss": np.array(np.nan)}
                keep(sample, output)
                sums, _ = scorer.score(sample, {"mask": mask}, output)
                for name, value in sums.items():
                    totals[name] += value
                progress.advance()
        return Evaluation(scorer.metrics(totals), [], broken)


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
