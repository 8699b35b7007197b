"""The measurements of `benchmarks.accelerator`. Each runs in a process of its own, and prints its result as JSON."""

import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from absl import flags

from benchmarks.kill_and_resume import kill_and_resume
from benchmarks.timing import WARM_UP
from benchmarks.workloads import Step, Workload, keel_step

_FIRST_STEPS = 4


def first_steps(workload: Sequence[Any], platform: str) -> list[list[float]]:
    """Each one's loss and gradient norm. The weights and data are the same on any platform."""
    step = keel_step(Workload(*workload), platform)
    return [step.run() for _ in range(_FIRST_STEPS)]


def peak_memory(workload: Sequence[Any], platform: str) -> dict[str, Any]:
    """Run it once the step is in the compilation cache, since autotuning's buffers would count towards the peak.

    A CPU reports no peak.
    """
    step = keel_step(Workload(*workload), platform)
    predicted = step.predicted_peak()
    before = step.device_peak()
    for _ in range(_FIRST_STEPS):
        step.run()
    return {"predicted_bytes": predicted, "peak_bytes": step.device_peak() or None, "peak_before_steps": before or None}


def time_keel(workload: Sequence[Any], platform: str, steps: int) -> dict[str, Any]:
    return _time(keel_step(Workload(*workload), platform), steps)


def time_pytorch(workload: Sequence[Any], platform: str, steps: int, eager: bool) -> dict[str, Any]:
    import torch

    from benchmarks.torch_models import torch_step

    return _time(torch_step(Workload(*workload), platform, eager), steps) | {"version": torch.__version__}


def _time(step: Step, steps: int) -> dict[str, Any]:
    seconds = []
    for _ in range(WARM_UP + steps):
        began = time.perf_counter()
        loss = step.run()[0]
        seconds.append(time.perf_counter() - began)
    return {
        "step_seconds": statistics.median(seconds[WARM_UP:]),
        "each": seconds[WARM_UP:],
        "first_step_seconds": step.compiling + seconds[0],
        "last_loss": loss,
        "parameters": step.parameters,
        "peak_bytes": step.device_peak() or None,
    }


_PARTS: list[Callable[..., Any]] = [first_steps, peak_memory, time_keel, time_pytorch, kill_and_resume]


def command_for(part: Callable[..., Any], *arguments: Any) -> list[str]:
    """The command that prints `part(*arguments)`. The arguments must be JSON."""
    return [sys.executable, "-m", "benchmarks.parts", part.__name__, json.dumps(arguments)]


def main(name: str, arguments: str) -> None:
    flags.FLAGS.mark_as_parsed()  # Grain and Orbax read global flags, at their defaults.
    by_name = {part.__name__: part for part in _PARTS}
    print(json.dumps(by_name[name](*json.loads(arguments))))


if __name__ == "__main__":
    main(*sys.argv[1:])
