"""What a task gives the engine. The engine alone owns gradients, randomness, checkpoints and logs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from flax import nnx

from common.data.findings import Findings
from common.layers.mode import Mode
from common.layers.network import Weights

Row = dict[str, np.ndarray]  # One example's arrays.
Rows = dict[str, jax.Array]  # The same on a device, with rows along the first axis.
Sums = dict[str, Any]  # Numbers or NumPy arrays that add up over examples.


class Plan(NamedTuple):
    """One batch, before any file is read."""

    items: Sequence[Any]  # The examples. Each has a `file` that names it in messages.
    rows: int  # The global batch size, at least len(items).
    blank: Row  # A padding row. It sets the shapes, and fills whatever an example leaves over.


class Batches(Protocol):
    def __len__(self) -> int:
        """Batches in one pass over the examples."""

    def plan(self, index: int) -> Plan:
        """A pure function of `index`, which in training runs on through the epochs."""

    @property
    def load(self) -> Callable[[Any, np.random.Generator], Row]:
        """Reads one example, no larger than the plan's blank row, or raises BadFile. Workers get it pickled."""


class Term(NamedTuple):
    """A part of the loss: weight * total / count, once each is pooled over the global batch."""

    total: jax.Array
    size: jax.Array  # What `total` is a sum over: labels, pixels. Padding rows add to neither.
    weight: jax.Array | float = 1.0


class Losses(NamedTuple):
    terms: dict[str, Term]
    counts: Mapping[str, jax.Array] = {}  # Events for the log, such as rows that could not be used.


class Scorer(Protocol):
    """Evaluation: a stage on the devices, then one on the host that keeps exact totals."""

    goal: str  # The metric that picks the best checkpoint.
    higher_is_better: bool

    def infer(self, model: Any, rows: Rows, mode: Mode) -> Rows:
        """Outputs for each row."""

    def score(self, item: Any, row: Row, output: Row | None) -> tuple[Sums, str]:
        """One example's sums, and a line that shows it. `output` is None if its file is broken."""

    def metrics(self, totals: Sums) -> dict[str, Any]: ...

    def headline(self, metrics: Mapping[str, Any]) -> str: ...

    def collapse(self, metrics: Mapping[str, Any]) -> str:
        """If the model gives one answer whatever the input: what that means, and what to try."""


class Gallery(Protocol):
    """How the report shows an evaluation. What it draws is `common.reporting.markup.Html`."""

    title: str  # Over the worst examples.

    def badness(self, sums: Sums) -> float:
        """Of one example. At 0 it is not shown."""

    def draw(self, item: Any, row: Row, output: Row) -> Any: ...

    def overview(self, totals: Sums) -> list[Any]:
        """Sections about the whole set."""


class Sizing(Protocol):
    """What the memory plan needs to know of an example's size. Rows here are blank ones."""

    global_batch: str  # For the summary.
    largest: Row  # In training.
    most_micro_batches: int  # Before BatchNorm's groups become too small.

    @property
    def shapes(self) -> Sequence[Plan]:
        """A plan with no items for each shape of training batch. The last is that of `largest`."""

    def shrink(self, row: Row, scale: float) -> Row:
        """One with about `scale` of the data, but no less than the least that is useful."""

    def describe(self, row: Row) -> str:
        """Its size in the user's units, such as seconds."""

    def flag(self, row: Row) -> str:
        """The flag that keeps training to this size."""


class Task(Protocol):
    """It may also have these:

    - `teach(teacher, rows, mode)` gives more arrays for the rows of a step, from the model with averaged weights.
    - `kept` is JSON for `model.json`, which the task can read back when the run resumes.
    - `gallery` is a `Gallery`.
    - `finish(hardware)` completes the trained model, and returns an `Outcome` to print.
    """

    findings: Findings
    summary: list[str]  # Lines about the data, for the start of the run.
    assets: dict[str, Any]  # What inference needs besides the config and weights, as JSON.

    @property
    def batches(self) -> Batches: ...

    @property
    def sizing(self) -> Sizing: ...

    @property
    def scorer(self) -> Scorer: ...

    def build_model(self, rngs: nnx.Rngs) -> nnx.Module: ...

    def warm_start(self, weights: Weights, source: str) -> Weights:
        """`weights`, with what the pretrained model `source` can supply."""

    def loss(self, model: Any, rows: Rows, mode: Mode) -> Losses: ...

    def dev_sets(self, devices: int, share: float = 1.0) -> Mapping[str, Batches]:
        """By name, in batches of `share` of the usual size. The first picks the best checkpoint."""
