"""Reads a run's config, log and scores from its workdir. It needs no device and no data."""

import contextlib
import dataclasses
import json
import math
from typing import Any

from common.config.changes import RECORDS, settings
from common.config.upgrades import upgraded
from common.config.values import fields
from common.io import json_checks, storage
from common.io.errors import Refusal
from common.reporting.charts import Points
from common.runs import averaging, validation
from common.runs.checkpoint import OWES_EVALUATION, Checkpoints
from common.runs.logs.writers import METRICS
from common.runs.workdir import CONFIG, DATA_REPORT, MODEL, read_json, read_model_file

TRAIN_LOSS = "train_loss"
RATES = "wer", "cer", "miou", "pixel_accuracy"  # The metrics that are shown as percentages.
TITLES = {
    "wer": "WER",
    "cer": "CER",
    "miou": "mIoU",
    "pixel_accuracy": "Pixel accuracy",
    "loss": "Dev loss",
    TRAIN_LOSS: "Last training loss",
}


@dataclasses.dataclass(frozen=True)
class Run:
    """What a workdir holds. The run may still be going."""

    name: str  # The workdir, as it was given.
    config: dict[str, Any]  # By dotted name. A piece gives its short name, its arguments and its source's hash.
    model: dict[str, Any]  # model.json.
    lines: list[dict[str, Any]]  # metrics.jsonl.
    data: dict[str, Any]  # data_report.json.
    best_step: int | None
    best_metrics: dict[str, Any] = dataclasses.field(default_factory=dict)  # The log's may be on other data.
    average_metrics: dict[str, Any] = dataclasses.field(default_factory=dict)  # If a mean of checkpoints is the model.
    finished: bool = False

    @property
    def step(self) -> int:
        return max((line["step"] for line in self.lines), default=0)

    @property
    def total_steps(self) -> int:
        return self.model.get("total_steps", self.step)

    @property
    def sets(self) -> list[str]:
        """The dev sets. The first picks the best checkpoint."""
        lines = [line for line in self.lines if line["split"] == "eval"]
        latest_first = sorted(lines, key=lambda line: -line["step"])  # The sets may have changed places.
        return list(dict.fromkeys(line.get("set", "") for line in latest_first))

    def of(self, split: str, name: str = "") -> list[dict[str, Any]]:
        """The log's lines of `split`, which is train or eval, and of the dev set `name`."""
        return [line for line in self.lines if line["split"] == split and line.get("set", "") == name]

    def curve(self, field: str, split: str = "train", name: str = "") -> Points:
        return [(line["step"], line[field]) for line in self.of(split, name) if is_number(line.get(field))]

    def fields(self, split: str) -> list[str]:
        """The names of the numbers that were logged."""
        lines = (line for line in self.lines if line["split"] == split)
        return list(dict.fromkeys(field for line in lines for field, value in line.items() if is_number(value)))

    @property
    def metrics(self) -> list[str]:
        """Those worth a chart: the rates, or for a task of the user's own every number."""
        logged = self.fields("eval")
        rates = [name for name in RATES if name in logged]
        return rates or [name for name in logged if name not in ("step", "loss")]

    def best(self) -> dict[str, Any]:
        """The best checkpoint's line on the first dev set. Empty if none has been scored."""
        for line in self.lines:
            if line["split"] == "eval" and line["step"] == self.best_step:
                return line | {"set": self.sets[0]} | self.best_metrics
        return {}

    def results(self) -> dict[str, float]:
        """The finite numbers among the model's metrics, as `fit` returns them, and the last training loss."""
        results = dict(self.average_metrics or self.best_metrics)
        training = self.of("train")
        if training:
            results.setdefault(TRAIN_LOSS, training[-1].get("loss"))
        return {name: value for name, value in results.items() if is_number(value)}


def read_run(spec: str) -> Run:
    path = storage.open_path(spec)
    if not ((path / MODEL).is_file() and (path / METRICS).is_file()):
        cause = f"it lacks {MODEL} or {METRICS}" if path.exists() else "there is no such folder"
        raise Refusal(f"{spec} is not a Keel run: {cause}. Name the --workdir of one that has started.")
    stored = upgraded(read_json(path / CONFIG))
    with json_checks.checking(path / CONFIG):
        validation.check_config(stored)
    records = {name: value for name, value in fields(stored) if name.split(".")[0] in RECORDS}
    config = settings(stored) | records
    model = read_model_file(path)
    checkpoints = Checkpoints(path)
    best_step = next(iter(checkpoints.scored()), None)
    is_averaged = averaging.winning_steps(path, config["average.best"])
    return Run(
        name=spec,
        config=config,
        model=model,
        lines=_read_log(path / METRICS),
        data=read_json(path / DATA_REPORT) if (path / DATA_REPORT).exists() else {},
        best_step=best_step,
        best_metrics={} if best_step is None else checkpoints.notes(best_step)["metrics"],
        average_metrics=read_json(path / averaging.RECORD).get("metrics", {}) if is_averaged else {},
        finished=_is_finished(checkpoints, model.get("total_steps")),
    )


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def title_of(metric: str) -> str:
    return TITLES.get(metric, metric)


def shown(metric: str, value: Any) -> str:
    if not is_number(value):
        return ""
    return f"{value:.2%}" if metric in RATES else f"{value:.4g}"


def _read_log(path: storage.AnyPath) -> list[dict[str, Any]]:
    with storage.reading(path):
        texts = path.read_bytes().splitlines()
    lines = []
    for text in texts:
        with contextlib.suppress(ValueError, TypeError, KeyError):  # A run may be writing its last line.
            line = json.loads(text)
            if is_number(line["step"]) and line["split"]:
                lines.append(line)
    return lines


def _is_finished(checkpoints: Checkpoints, total_steps: int | None) -> bool:
    """The log can't tell: it also reaches the last step of a run that then diverges, or is stopped while scoring."""
    steps = checkpoints.steps()
    return total_steps in steps and not any(checkpoints.notes(step).get(OWES_EVALUATION) for step in steps)
