"""Writes each record to `metrics.jsonl` and to TensorBoard."""

import contextlib
import json
import math
import socket
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from common.io.console import log
from common.io.errors import Refusal
from common.io.storage import AnyPath, Log, reading
from common.runs.logs import events

METRICS = "metrics.jsonl"


class Writers:
    """A workdir's metrics.jsonl and TensorBoard file.

    Opening them at `step` drops what an earlier job wrote after it, since those steps run again. If that step's
    evaluation is still `owed`, any part of it goes too.
    """

    def __init__(self, workdir: AnyPath, step: int, owed: bool = False) -> None:
        path = workdir / METRICS
        with reading(path):
            lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        last_kept = (step, not owed)
        self._metrics = Log(path, b"".join(line for line in lines if _position(line) <= last_kept))
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
        self._events = Log(workdir / name, events.opening(step + 1))
        self._warned = False

    def write(self, step: int, split: str, values: dict[str, Any], set_name: str = "") -> None:
        line: dict[str, Any] = {"step": step, "split": split}
        if set_name:
            line["set"] = set_name
        for name, value in values.items():
            is_not_finite = isinstance(value, float) and not math.isfinite(value)
            line[name] = None if is_not_finite else value  # JSON has no NaN.
        with self._warning_on_failure():
            self._metrics.append(json.dumps(line).encode() + b"\n")
        with self._warning_on_failure():
            self._events.append(events.scalars(step, scalars(split, values, set_name)))

    def flush(self) -> None:
        for file in self._metrics, self._events:
            with self._warning_on_failure():
                file.flush()

    @contextlib.contextmanager
    def _warning_on_failure(self) -> Iterator[None]:
        """A failed write only warns, once. If the disk is at fault, the next checkpoint stops the job."""
        try:
            yield
        except Refusal as refusal:
            if not self._warned:
                cause = str(refusal).partition(" What was saved")[0]
                log.warning(f"{cause} Training goes on, and the log catches up once it can be written.")
            self._warned = True


def scalars(split: str, values: dict[str, Any], set_name: str) -> dict[str, float]:
    """The finite numbers, under names such as eval/dev/wer."""
    prefix = f"{split}/{set_name}" if set_name else split
    return {f"{prefix}/{name}": x for name, x in values.items() if isinstance(x, int | float) and math.isfinite(x)}


def kpis(workdir: AnyPath, devices: int) -> list[str]:
    """For Paddle's continuous evaluation: the mean seconds a step, and the last loss in the log."""
    with reading(workdir / METRICS):
        lines = map(json.loads, (workdir / METRICS).read_bytes().splitlines())
    trained = [line for line in lines if line["split"] == "train"]
    steps = np.diff([0, *(line["step"] for line in trained)])
    seconds = np.average([line["step_seconds"] for line in trained], weights=steps)
    figures = {"each_pass_duration": seconds, "train_loss": trained[-1]["loss"]}
    return [f"kpis\t{name}_card{devices}\t{value}" for name, value in figures.items()]


def _position(line: bytes) -> tuple[float, bool]:
    """A line's step, and whether it is an evaluation. The half line that a killed job leaves sorts last."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        if line.endswith(b"\n"):
            record = json.loads(line)
            return float(record["step"]), record["split"] == "eval"
    return math.inf, False
