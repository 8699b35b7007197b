"""What a workdir says of its run, for a page. It needs no device and no data."""

import contextlib
import dataclasses
import json
import math
from typing import Any

from common.config.upgrades import upgraded
from common.config.values import fields
from common.io import storage
from common.io.errors import Refusal
from common.reporting.charts import Points
from common.runs.checkpoint import Checkpoints
from common.runs.logs.writers import METRICS
from common.runs.workdir import CONFIG, DATA_REPORT, MODEL, read_json, read_model_file

RATES = "wer", "cer", "miou", "pixel_accuracy"  # The metrics that are shown as percentages.
TITLES = {"wer": "WER", "cer": "CER", "miou": "mIoU", "pixel_accuracy": "Pixel accuracy", "loss": "Dev loss"}


@dataclasses.dataclass(frozen=True)
class Run:
    name: str
    config: dict[str, Any]  # By dotted name.
    model: dict[str, Any]  # model.json.
    lines: list[dict[str, Any]]  # metrics.jsonl.
    data: dict[str, Any]  # data_report.json.
    best_step: int | None
    best_metrics: dict[str, Any] = dataclasses.field(default_factory=dict)  # The log's may be on other data.

    @property
    def step(self) -> int:
        return max((line["step"] for line in self.lines), default=0)

    @property
    def sets(self) -> list[str]:
        """The dev sets. The first picks the best checkpoint."""
        lines = [line for line in self.lines if line["split"] == "eval"]
        latest_first = sorted(lines, key=lambda line: -line["step"])  # The sets may have changed places.
        return list(dict.fromkeys(line.get("set", "") for line in latest_first))

    def of(self, split: str, name: str = "") -> list[dict[str, Any]]:
        return [line for line in self.lines if line["split"] == split and line.get("set", "") == name]

    def curve(self, field: str, split: str = "train", name: str = "") -> Points:
        return [(line["step"], line[field]) for line in self.of(split, name) if is_number(line.get(field))]

    def fields(self, split: str) -> list[str]:
        lines = (line for line in self.lines if line["split"] == split)
        return list(dict.fromkeys(field for line in lines for field, value in line.items() if is_number(value)))

    @property
    def metrics(self) -> list[str]:
        """Those worth a chart: the rates, or for a task of the user's own every number."""
        logged = self.fields("eval")
        return [name for name in RATES if name in logged] or [name for name in logged if name not in ("step", "loss")]

    def best(self) -> dict[str, Any]:
        """The best checkpoint's line on the first dev set. Nothing, if none has been scored."""
        lines = (line for line in self.lines if line["split"] == "eval" and line["step"] == self.best_step)
        line = next(lines, {})
        return line and line | {"set": self.sets[0]} | self.best_metrics


def read_run(spec: str) -> Run:
    path = storage.open_path(spec)
    if not ((path / MODEL).is_file() and (path / METRICS).is_file()):
        cause = f"it lacks {MODEL} or {METRICS}" if path.exists() else "there is no such folder"
        raise Refusal(f"{spec} is not a Keel run: {cause}. Name the --workdir of one that has started.")
    with storage.reading(path / METRICS):
        texts, lines = (path / METRICS).read_bytes().splitlines(), []
    for text in texts:
        with contextlib.suppress(ValueError, TypeError, KeyError):  # A run may be writing its last line.
            if is_number((line := json.loads(text))["step"]) and line["split"]:
                lines.append(line)
    data = read_json(path / DATA_REPORT) if (path / DATA_REPORT).exists() else {}
    config = dict(fields(upgraded(read_json(path / CONFIG))))
    checkpoints = Checkpoints(path)
    best_step = next(iter(checkpoints.scored()), None)
    best_metrics = {} if best_step is None else checkpoints.notes(best_step)["metrics"]
    return Run(spec, config, read_model_file(path), lines, data, best_step, best_metrics)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def shown(metric: str, value: Any) -> str:
    return "" if not is_number(value) else f"{value:.2%}" if metric in RATES else f"{value:.4g}"
