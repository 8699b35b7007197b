"""Tries a user's pieces before step 1, for the mistakes that compiling them doesn't show."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import cloudpickle
import jax
import numpy as np

from common.config.pieces import Piece
from common.data.batches import Batch
from common.layers.mode import Mode
from common.runs.state import State
from common.task import Losses, Rows, Task
from common.training.program import Program
from common.training.step import Report

_TERMS = "loss.terms."


def require_picklable(pieces: Mapping[str, Piece]) -> None:
    """Of `pieces`, by their fields, those that run in the loader."""
    for piece in _in_fields(pieces, "augment.", "unlabelled.", "tokens."):
        try:
            cloudpickle.dumps(piece)
        except Exception as error:  # Pickling runs the code of whatever the piece refers to.
            raise piece.mistake(
                f"can't be pickled for the loader's workers: {error}. "
                "Make that object inside the function, or set --config.loader.workers=0."
            ) from error


class Trial:
    """Takes the first step on a copy of the state. If it is not finite, it finds the piece that is to blame."""

    def __init__(self, task: Task, program: Program, remat: bool, state: State) -> None:
        """`state` is on the host."""
        self._task = task
        self._program = program
        self._remat = remat
        self._state = state

    def run(self, pieces: Mapping[str, Piece], batch: Batch) -> None:
        """`pieces` are by their fields. A step that fails without them is left to the loop, which skips it."""
        report = self._take(self._program.train_step(self._remat), batch)
        if report.applied:
            return
        if _is_finite(report):
            self._blame(_in_fields(pieces, "optimizer.", "model."), "gave NaN or infinity in the first update.")
            return
        terms = {name: pieces[_TERMS + name] for name in report.terms if _TERMS + name in pieces}
        if not terms or not _is_finite(self._with_only(report.terms.keys() - terms.keys(), batch)):
            self._blame(_in_fields(pieces, "model."), "gave NaN or infinity, or such gradients, on the first batch.")
            return
        for name, piece in terms.items():
            if not np.isfinite(report.terms[name]):
                raise piece.mistake("gave NaN or infinity on the first batch. Leave padding out with outputs.mask.")
        for name, piece in terms.items():
            if len(terms) == 1 or not _is_finite(self._with_only([name], batch)):
                raise piece.mistake(
                    "has a gradient or a weight that is NaN or infinite on the first batch. "
                    "Look for a square root, a logarithm or a division at 0, even one that is masked afterwards."
                )

    def _with_only(self, names: Collection[str], batch: Batch) -> Report:
        def loss(model: Any, rows: Rows, mode: Mode) -> Losses:
            terms = self._task.loss(model, rows, mode).terms
            return Losses({name: term for name, term in terms.items() if name in names})

        return self._take(self._program.step_for(loss, self._remat), batch)

    def _take(self, step: Any, batch: Batch) -> Report:
        state = self._program.layout.place(jax.tree.map(np.copy, self._state))  # A step uses its state up.
        return jax.device_get(step(state, batch)[1])

    @staticmethod
    def _blame(suspects: Iterable[Piece], what: str) -> None:
        suspects = list(suspects)
        if suspects:
            others = "".join(f" Or else {other.short_name} did." for other in suspects[1:])
            raise suspects[0].mistake(what + others)


def _is_finite(report: Report) -> bool:
    return bool(np.isfinite(report.loss) and np.isfinite(report.grad_norm))


def _in_fields(pieces: Mapping[str, Piece], *prefixes: str) -> list[Piece]:
    return [piece for prefix in prefixes for name, piece in pieces.items() if name.startswith(prefix)]
