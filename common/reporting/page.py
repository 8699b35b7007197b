"""The charts and the figures on the page of one run. Its layout is `templates/run.html`."""

import collections
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from common.hardware.capacity import format_size
from common.io.console import count
from common.reporting.charts import Points, chart
from common.reporting.markup import Html, render_page
from common.reporting.runs import RATES, Run, title_of

_MOST_FINDINGS = 200


class _Findings(NamedTuple):
    kinds: str  # As "3 x missing file, 1 x not audio".
    rows: list[list[str]]
    unlisted: int


def run_page(run: Run, outcome: Sequence[str], summary: Sequence[str], exhibits: Sequence[Html]) -> bytes:
    """`outcome` and `summary` are lines of text, and `exhibits` the task's sections."""
    outside_durations = run.data.get("outside_duration_range")
    return render_page(
        "run.html",
        title=run.name,
        outcome=outcome,
        learning_charts=_learning_charts(run),
        speed=_speed(run),
        speed_charts=_speed_charts(run),
        setup=[summary[0], _memory_plan(run.model["memory"]), *summary[1:]],
        problems=_findings(run.data.get("problems", [])),
        warnings=_findings(run.data.get("warnings", [])),
        outside_durations=count(outside_durations, "clip") if outside_durations else "",
        exhibits=exhibits,
    )


def _learning_charts(run: Run) -> list[Html]:
    def on_dev(field: str) -> dict[str, Points]:
        return {name: run.curve(field, "eval", name) for name in run.sets}

    losses = {"training": run.curve("loss")}
    losses |= {f"dev: {name}": curve for name, curve in on_dev("loss").items()}
    terms = {name.removeprefix("loss_"): run.curve(name) for name in run.fields("train") if name.startswith("loss_")}
    return [
        chart("Loss", losses, logarithmic=True),
        *(chart(title_of(name), on_dev(name), percent=name in RATES) for name in run.metrics),
        chart("Terms of the loss, unweighted", terms, logarithmic=True),
        chart("Learning rate", {"training": run.curve("learning_rate")}),
        chart("Gradient norm", {"before clipping": run.curve("grad_norm")}, logarithmic=True),
    ]


def _speed(run: Run) -> str:
    """Empty if no step has been logged."""
    if not run.curve("step_seconds"):
        return ""
    step = statistics.median(value for _, value in run.curve("step_seconds"))
    wait = statistics.median(value for _, value in run.curve("data_wait_seconds"))
    text = f"The median step takes {step:.3g} s, of which {wait / step:.1%} is waiting for data."
    if wait > 0.1 * step:
        text += " More --config.loader.workers may help."
    return text


def _speed_charts(run: Run) -> list[Html]:
    durations = run.curve("step_seconds")
    batch_sizes = dict(run.curve("batch_size"))
    throughput = [(step, batch_sizes[step] / seconds) for step, seconds in durations if step in batch_sizes]
    times = {"step, with any compiling": durations, "data wait": run.curve("data_wait_seconds")}
    return [chart("Examples a second", {"training": throughput}), chart("Seconds", times, logarithmic=True)]


def _memory_plan(plan: Mapping[str, Any]) -> str:
    micro_batches = plan["micro_batches"]
    measures = ["1 micro-batch" if micro_batches == 1 else f"{micro_batches:,} micro-batches"]
    if plan["remat"]:
        measures.append("rematerialising")
    if plan.get("sharding", "none") != "none":
        measures.append(f"sharding={plan['sharding']}")
    if plan["eval_share"] < 1:
        measures.append("smaller evaluation batches")
    sizes = f"about {format_size(plan['need'])} a device, of {format_size(plan['available'])}"
    return f"Memory plan: {sizes}; {', '.join(measures)}"


def _findings(findings: list[dict[str, str]]) -> _Findings:
    counts = collections.Counter(finding["kind"] for finding in findings)
    kinds = ", ".join(f"{number:,} x {kind}" for kind, number in counts.items())
    rows = [[finding["file"], finding["where"], finding["reason"]] for finding in findings[:_MOST_FINDINGS]]
    return _Findings(kinds, rows, len(findings) - len(rows))
