"""Writes each record to `metrics.jsonl` and to TensorBoard."""

import json
import math
from pathlib import Path
from typing import Any, Self

from tensorboardX import SummaryWriter

from common.files import write_atomically

METRICS = "metrics.jsonl"


class Writers:
    """Opening at `step` drops what an earlier job wrote after it, since those steps run again."""

    def __init__(self, workdir: Path, step: int) -> None:
        path = workdir / METRICS
        if path.exists():
            lines = path.read_text(encoding="utf-8", errors="replace").splitlines(keepends=True)
            write_atomically(path, "".join(line for line in lines if _step_of(line) <= step))
        self._file = path.open("a", encoding="utf-8")
        self._board = SummaryWriter(str(workdir), purge_step=step + 1 if step else 0, flush_secs=30)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
        self._board.close()

    def write(self, step: int, split: str, values: dict[str, Any], set_name: str = "") -> None:
        record = {"step": step, "split": split} | ({"set": set_name} if set_name else {})
        # JSON has no NaN.
        record |= {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()}
        self._file.write(json.dumps(record) + "\n")
        self._file.flush()
        for name, value in values.items():
            if isinstance(value, int | float) and math.isfinite(value):
                self._board.add_scalar("/".join(filter(None, [split, set_name, name])), value, step)


def _step_of(line: str) -> float:
    """Infinite for the half line that a killed job leaves."""
    try:
        return json.loads(line)["step"] if line.endswith("\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf
