"""The two pages: of one run, and of several side by side."""

import collections
import json
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from common.hardware.capacity import format_size
from common.io.console import count
from common.reporting.charts import chart, grid
from common.reporting.markup import Html, document, note, section, table, tag
from common.reporting.runs import RATES, TITLES, Run, shown

_MOST_FINDINGS = 200


def run_page(run: Run, outcome: Sequence[str], summary: Sequence[str], exhibits: Sequence[Html]) -> bytes:
    """`outcome` and `summary` are lines of text, and `exhibits` the task's sections."""
    top = section("Outcome", tag("p", outcome[0], class_="outcome"), *(tag("p", line) for line in outcome[1:]))
    return document(run.name, [top, _learning(run), _speed(run), _setup(run, summary), _left_out(run), *exhibits])


def comparison_page(runs: Sequence[Run]) -> bytes:
    def each(field: str, split: str = "train") -> dict[str, Any]:
        return {run.name: run.curve(field, split, *run.sets[: split == "eval"]) for run in runs}

    curves = [chart(TITLES.get(name, name), each(name, "eval"), percent=name in RATES) for name in _metrics(runs)]
    curves += [chart("Loss", each("loss"), logarithmic=True), chart("Dev loss", each("loss", "eval"), logarithmic=True)]
    curves += [
        chart("Learning rate", each("learning_rate")),
        chart("Seconds a step", each("step_seconds"), logarithmic=True),
    ]
    changed = [[name, *map(as_text, values)] for name, values in differing(runs).items()]
    settings = table(["field", *(run.name for run in runs)], changed) if changed else note("None.")
    header, *rows = outcomes(runs)
    parts = section("Outcome", table(header, rows)), section("Fields that differ", settings)
    return document(f"Comparison of {count(len(runs), 'run')}", [*parts, section("Curves, by step", grid(curves))])


def outcomes(runs: Sequence[Run]) -> list[list[str]]:
    """A header, and a row for each run."""
    metrics = _metrics(runs)
    rows = [["run", "steps", "dev set", "best step", *(TITLES.get(name, name) for name in metrics), "s/step"]]
    for run in runs:
        best, seconds = run.best(), [value for _, value in run.curve("step_seconds")]
        steps = f"{run.step:,} of {run.model.get('total_steps', run.step):,}"
        scores = [shown(name, best.get(name)) for name in metrics]
        pace = f"{statistics.median(seconds):.3g}" if seconds else ""
        rows.append([run.name, steps, best.get("set", ""), f"{best['step']:,}" if best else "", *scores, pace])
    return rows


def differing(runs: Sequence[Run]) -> dict[str, list[Any]]:
    """Each run's value of the fields that they don't all share. None where a run has no such field."""
    names = dict.fromkeys(name for run in runs for name in run.config if name != "workdir")
    values = {name: [run.config.get(name) for run in runs] for name in names}
    return {name: row for name, row in values.items() if any(value != row[0] for value in row)}


def as_text(value: Any) -> str:
    return "-" if value is None else json.dumps(value, ensure_ascii=False)


def _metrics(runs: Sequence[Run]) -> list[str]:
    return list(dict.fromkeys(name for run in runs for name in run.metrics))


def _learning(run: Run) -> Html:
    def on_dev(field: str) -> dict[str, Any]:
        return {name: run.curve(field, "eval", name) for name in run.sets}

    terms = {name.removeprefix("loss_"): run.curve(name) for name in run.fields("train") if name.startswith("loss_")}
    losses = {"training": run.curve("loss")} | {f"dev: {name}": curve for name, curve in on_dev("loss").items()}
    charts = [chart("Loss", losses, logarithmic=True)]
    charts += [chart(TITLES.get(name, name), on_dev(name), percent=name in RATES) for name in run.metrics]
    charts += [
        chart("Terms of the loss, unweighted", terms, logarithmic=True),
        chart("Learning rate", {"training": run.curve("learning_rate")}),
        chart("Gradient norm", {"before clipping": run.curve("grad_norm")}, logarithmic=True),
    ]
    return section("Curves, by step", grid(charts))


def _speed(run: Run) -> Html:
    steps, waits = run.curve("step_seconds"), run.curve("data_wait_seconds")
    if not steps:
        return section("Throughput and data wait", note("No step has been logged yet."))
    step, wait = (statistics.median(value for _, value in curve) for curve in (steps, waits))
    text = f"The median step takes {step:.3g} s, of which {wait / step:.1%} is waiting for data."
    text += " More --config.loader.workers may help." * (wait > 0.1 * step)
    sizes = dict(run.curve("batch_size"))
    charts = [
        chart("Examples a second", {"training": [(at, sizes[at] / took) for at, took in steps if at in sizes]}),
        chart("Seconds", {"step, with any compiling": steps, "data wait": waits}, logarithmic=True),
    ]
    return section("Throughput and data wait", tag("p", text), grid(charts))


def _setup(run: Run, summary: Sequence[str]) -> Html:
    plan: Mapping[str, Any] = run.model["memory"]
    ways = [count(plan["micro_batches"], "micro-batch").replace("chs", "ches")]
    ways += ["rematerialising"] * plan["remat"] + ["smaller evaluation batches"] * (plan["eval_share"] < 1)
    memory = f"Memory plan: about {format_size(plan['need'])} a device, of {format_size(plan['available'])}; "
    lines = [summary[0], memory + ", ".join(ways), *summary[1:]]
    return section("Devices, memory and data", *(tag("p", line) for line in lines))


def _left_out(run: Run) -> Html:
    def listed(findings: list[dict[str, str]]) -> list[Html]:
        rows = [[one["file"], one["where"], one["reason"]] for one in findings[:_MOST_FINDINGS]]
        more = [note(f"And {len(findings) - len(rows):,} more, in data_report.json.")] * (len(findings) > len(rows))
        return [table(["file", "listed at", "reason"], rows), *more]

    def kinds(findings: list[dict[str, str]]) -> str:
        return ", ".join(f"{n:,} x {kind}" for kind, n in collections.Counter(one["kind"] for one in findings).items())

    problems, warnings = run.data.get("problems", []), run.data.get("warnings", [])
    parts = [tag("p", kinds(problems)), *listed(problems)] if problems else [tag("p", "No example is unusable.")]
    if outside := run.data.get("outside_duration_range"):
        parts.append(tag("p", f"Outside --min_duration and --max_duration: {count(outside, 'clip')}."))
    if warnings:
        parts.append(tag("details", tag("summary", f"Used, with a warning: {kinds(warnings)}"), *listed(warnings)))
    return section("Examples left out", *parts)
