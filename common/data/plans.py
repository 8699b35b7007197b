"""How a task describes its batches to the loader and to the memory plan."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

Row = dict[str, np.ndarray]  # One example's arrays.


class Plan(NamedTuple):
    """One batch, before any file is read."""

    items: Sequence[Any]  # The examples. Each has a `file` that names it in messages.
    rows: int  # The global batch size, at least len(items).
    blank: Row  # A padding row. It sets the shapes, and fills whatever an example leaves over.


class Batches(Protocol):
    """A data set, as a sequence of batches."""

    def __len__(self) -> int:
        """Batches in one pass over the examples."""

    def plan(self, index: int) -> Plan:
        """A pure function of `index`, which in training runs on through the epochs."""

    @property
    def load(self) -> Callable[[Any, np.random.Generator], Row]:
        """Reads one example, no larger than the plan's blank row, or raises BadFile. Workers get it pickled."""


class Sizing(Protocol):
    """What the memory plan needs to know of an example's size. Rows here are blank ones."""

    global_batch: str  # For the summary.
    largest: Row  # In training.
    most_micro_batches: int  # Before BatchNorm's groups become too small.

    @property
    def shapes(self) -> Sequence[Plan]:
        """A plan with no items for each shape of training batch. The last is that of `largest`."""

    def shrink(self, row: Row, scale: float) -> Row:
        """A blank row with about `scale` times the data of `row`, but no less than a useful minimum."""

    def describe(self, row: Row) -> str:
        """The row's size in the user's units, such as seconds or pixels."""

    def flag(self, row: Row) -> str:
        """The flag that keeps training to this size."""


class FixedSizing:
    """The sizing of batches whose examples can't be made smaller. It looks at one epoch's plans."""

    def __init__(self, batches: Batches) -> None:
        plans = (batches.plan(index) for index in range(len(batches)))
        shapes = {shape_of(plan): plan._replace(items=()) for plan in plans}
        self.shapes = sorted(shapes.values(), key=lambda plan: sum(array.nbytes for array in plan.blank.values()))
        self.largest = self.shapes[-1].blank
        self.most_micro_batches = max(min(plan.rows for plan in self.shapes) // 2, 1)
        self.global_batch = str(max(plan.rows for plan in self.shapes))

    def shrink(self, row: Row, scale: float) -> Row:
        return row

    def describe(self, row: Row) -> str:
        return ", ".join(f"{name} {array.shape}" for name, array in row.items())

    def flag(self, row: Row) -> str:
        return "a smaller --batch_size"


def shape_of(plan: Plan) -> tuple:
    """A plan's batch size and array shapes. Plans that agree in these share a compiled step."""
    return plan.rows, *(array.shape for array in plan.blank.values())
