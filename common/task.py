"""What a task gives the engine. The engine alone owns gradients, randomness, checkpoints and logs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from common.config.editing import Given
from common.data.findings import Findings
from common.data.plans import Batches, FixedSizing, Row, Sizing
from common.hardware.devices import Hardware
from common.io.console import log
from common.io.errors import Refusal
from common.io.outcome import Outcome
from common.layers.mode import Mode
from common.layers.network import Weights

Rows = dict[str, jax.Array]  # A batch's arrays on one device, with rows along the first axis.
Sums = dict[str, Any]  # Numbers or NumPy arrays that add up over examples.

_TEACHER_DECAY = 0.99


class Term(NamedTuple):
    """A part of the loss: weight * total / size, once each is pooled over the global batch."""

    total: jax.Array
    size: jax.Array  # What `total` is a sum over: labels, pixels. Padding rows add to neither.
    weight: jax.Array | float = 1.0


class Losses(NamedTuple):
    terms: dict[str, Term]
    # Events for the log, such as rows that could not be used. Each is a whole number, or a vector of them.
    counts: Mapping[str, jax.Array] = {}


class Logged(NamedTuple):
    """What a line of the training log shows of the counts."""

    fields: Mapping[str, Any]
    warning: str = ""  # It is given once two lines in a row have it, or on the last.


class Scorer:
    """Evaluation: a stage on the devices, then one on the host that keeps exact totals."""

    goal: str  # The metric that picks the best checkpoint.
    higher_is_better: bool = False

    def infer(self, model: Any, rows: Rows, mode: Mode) -> Rows:
        """Outputs for each row."""
        raise NotImplementedError

    def score(self, item: Any, row: Row, output: Row | None) -> tuple[Sums, str]:
        """One example's sums, and a line that shows it. `output` is None if its file is broken."""
        raise NotImplementedError

    def metrics(self, totals: Sums) -> dict[str, Any]:
        """The named metrics, from the sums of a whole set."""
        raise NotImplementedError

    def headline(self, metrics: Mapping[str, Any]) -> str:
        return f"{self.goal} {metrics[self.goal]:.4g}"

    def collapse(self, metrics: Mapping[str, Any]) -> str:
        """If the model gives one answer whatever the input: what that means, and what to try."""
        return ""


class Gallery:
    """How the report shows an evaluation. It draws with `common.tag`, and a plain string is shown as text."""

    title: str  # Over the worst examples.

    def badness(self, sums: Sums) -> float:
        """Of one example. At 0 it is not shown."""
        raise NotImplementedError

    def draw(self, item: Any, row: Row, output: Row) -> Any:
        raise NotImplementedError

    def overview(self, totals: Sums) -> list[Any]:
        """Sections about the whole set."""
        return []


class Task:
    """Training needs `batches`, `build_model` and `loss`. All else is optional."""

    @functools.cached_property
    def batches(self) -> Batches:
        """The training set. Like each property here, it may simply be assigned in `__init__`."""
        raise NotImplementedError("a task needs `batches`.")

    def build_model(self, rngs: nnx.Rngs) -> nnx.Module:
        raise NotImplementedError

    def loss(self, model: Any, rows: Rows, mode: Mode) -> Losses:
        raise NotImplementedError

    # Scoring. Without it, the model is the last checkpoint.

    scorer: Scorer | None = None

    def dev_sets(self, devices: int, share: float = 1.0) -> Mapping[str, Batches]:
        """By name, in batches of `share` of the usual size. The first picks the best checkpoint."""
        return {}

    # Reporting.

    summary: Sequence[str] = ()  # Lines about the data, for the start of the run.
    gallery: Gallery | None = None

    @functools.cached_property
    def findings(self) -> Findings:
        """What the checks of the data found."""
        plans = map(self.batches.plan, range(len(self.batches)))
        return Findings(usable=sum(len(plan.items) for plan in plans))

    def log_counts(self, counts: Sums) -> Logged:
        """`counts` has the totals of `Losses.counts` since the last line. By default they are logged as they are."""
        return Logged({name: np.asarray(total).tolist() for name, total in counts.items()})

    # What is stored with the model.

    assets: Mapping[str, Any] = {}  # What inference needs besides the config and weights, as JSON.
    kept: Mapping[str, Any] = {}  # JSON for model.json, which the task can read back when the run resumes.
    finish: Callable[[Hardware], Outcome] | None = None  # Completes the trained model, as by tuning a decoder.

    # More ways to train.

    @functools.cached_property
    def sizing(self) -> Sizing:
        """How the memory plan may make examples smaller."""
        return FixedSizing(self.batches)

    def warm_start(self, weights: Weights, source: str) -> Weights:
        """`weights`, with what the pretrained model `source` can supply."""
        raise Refusal(f"this task can't start from {source}. Give it a warm_start method.")

    def teach(self, teacher: Any, rows: Rows, mode: Mode) -> Rows:
        """More arrays for the rows of a step, from the model with averaged weights. No gradient flows through them."""
        return {}


def provide_teacher(config: ConfigDict, given: Mapping[str, Given]) -> None:
    """For a task that will `teach`: turns the moving average on, unless the recipe or the user has set it."""
    if not config.average.ema and "average.ema" not in given:
        log.info(f"Note: the teacher of pseudo-labels is a moving average, so config.average.ema is {_TEACHER_DECAY}.")
        config.average.ema = _TEACHER_DECAY


def require_teacher(config: ConfigDict, weight: str) -> None:
    """`weight` is the field that turns the task's pseudo-labels off."""
    if not config.average.ema:
        raise Refusal(
            "the teacher of pseudo-labels is a moving average of the weights. "
            f"Add --config.average.ema={_TEACHER_DECAY}, or --config.{weight}=0."
        )
