"""Scores a run's weights on its dev sets: those in training, and those of its checkpoints."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from common import cluster
from common.data.loader import Loader
from common.io.console import log
from common.layers.network import Arrays, Weights
from common.reporting.gallery import Worst
from common.reporting.reporter import Reporter
from common.runs import averaging
from common.runs.checkpoint import Checkpoints, Damaged
from common.runs.journal import Journal
from common.runs.workdir import Workdir
from common.task import Scorer
from common.training.evaluation import Evaluation, Evaluator
from common.training.memory.layout import Layout


class DevScores:
    """A score is always that of a whole set. Each method returns notes for a checkpoint: `metrics` and `score`."""

    def __init__(
        self, scorer: Scorer, evaluator: Evaluator, layout: Layout, loader: Loader, heed_stop: Callable[[], None]
    ) -> None:
        """`heed_stop()` is called after each batch, and may raise to end the evaluation."""
        self._scorer = scorer
        self._evaluator = evaluator
        self._layout = layout
        self._loader = loader
        self._heed_stop = heed_stop
        self._first = next(iter(loader.dev_sets))  # The set that ranks the checkpoints.

    def of_step(self, step: int, weights: Weights, record: Journal, reporter: Reporter) -> dict[str, Any]:
        """Scores and logs every dev set."""
        worst = reporter.watcher()
        results = {
            name: self._evaluate(weights, name, worst if name == self._first else None)
            for name in self._loader.dev_sets
        }
        reporter.keep(worst, step, self._first)
        for name, result in results.items():
            record.write(step, "eval", result.metrics, name)
            headline = f"eval at step {step:,} on {name}: {self._scorer.headline(result.metrics)}"
            log.info("\n".join([headline, *result.samples]))
        record.flush()  # The report is drawn from the log.
        return self._notes(results[self._first].metrics)

    def of_mean(self, workdir: Workdir, steps: Sequence[int], like: Weights, otherwise: str) -> dict[str, Any]:
        """Scores the mean of these checkpoints. If one is damaged, it warns with `otherwise` and returns nothing."""
        mean: Arrays = {}
        try:
            if cluster.is_leader():
                mean = averaging.mean_of(Checkpoints(workdir.path), steps)
        except Damaged as fault:
            log.warning(f"{fault} {otherwise}")
        # This also waits, however long the leader takes.
        shapes = cluster.from_leader(lambda: {name: array.shape for name, array in mean.items()})
        if not shapes:
            return {}
        if not cluster.is_leader():
            mean = {name: np.zeros(shapes[name], array.dtype) for name, array in like.only(shapes).items()}
        weights = like.replacing(self._layout.from_leader({name: mean[name] for name in like.only(shapes)}))
        return self._notes(self._evaluate(weights, self._first).metrics)

    def _evaluate(self, weights: Weights, name: str, worst: Worst | None = None) -> Evaluation:
        with self._loader.evaluation(name) as batches:
            return self._evaluator.score(weights, batches, self._heed_stop, worst)

    def _notes(self, metrics: dict[str, Any]) -> dict[str, Any]:
        sign = 1 if self._scorer.higher_is_better else -1  # A higher score is always the better.
        score = sign * metrics[self._scorer.goal]
        if math.isnan(score):  # It has no rank.
            return {"metrics": metrics}
        return {"metrics": metrics, "score": score}
