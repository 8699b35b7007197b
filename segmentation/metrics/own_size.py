"""Training's scores at the images' own size, for a model that sees them at another."""

import collections
from collections.abc import Mapping
from typing import Any

from common.data.plans import Row
from common.io.console import log
from common.io.errors import BadFile
from common.layers.mode import Mode
from common.task import Rows, Scorer, Sums
from segmentation.data.batches import Part, sample_and_block, working_shape
from segmentation.data.resizing import LastPair
from segmentation.data.splits import Reader
from segmentation.datasets import Sample
from segmentation.images.labels import Labels
from segmentation.images.resolution import Resolution
from segmentation.metrics.iou import SceneScorer, class_probabilities
from segmentation.metrics.multi_label import ThresholdScorer


class OwnSizeScorer(Scorer):
    """The devices hold only the working resolution, at which the loss stays. The host enlarges their probabilities."""

    def __init__(
        self, scorer: SceneScorer | ThresholdScorer, labels: Labels, read: Reader, resolution: Resolution
    ) -> None:
        self.goal = scorer.goal
        self.higher_is_better = scorer.higher_is_better
        self._scorer = scorer
        self._labels = labels
        self._read = LastPair(read)
        self._resolution = resolution

    def infer(self, model: Any, rows: Rows, mode: Mode) -> Rows:
        logits = model(rows["image"], mode, rows["inside"])
        return self._scorer.outputs(logits, rows) | {"probabilities": class_probabilities(logits, self._labels)}

    def score(self, item: Sample | Part, row: Row, output: Row | None) -> tuple[Sums, str]:
        if output is None:
            return {}, ""
        sample, block = sample_and_block(item)
        try:
            _, truth = self._read(sample)
        except BadFile as fault:  # It broke just after the loader read it. The next evaluation will report it.
            log.warning(f"{fault} It is not in this score.")
            return {}, ""
        height, width = working_shape(item, self._resolution)
        counts: Sums = collections.defaultdict(int)
        for area, probabilities in block.at_own_size(output["probabilities"][:height, :width]):
            for name, value in self._scorer.count(truth[area], probabilities).items():
                counts[name] += value
        sums, line = self._scorer.score(item, row, output)  # type: ignore[arg-type]
        return sums | counts, line

    def metrics(self, totals: Sums) -> dict[str, Any]:
        return self._scorer.metrics(totals)

    def headline(self, metrics: Mapping[str, Any]) -> str:
        return self._scorer.headline(metrics)

    def collapse(self, metrics: Mapping[str, Any]) -> str:
        return self._scorer.collapse(metrics)
