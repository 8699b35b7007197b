"""Times steps in turn, each side in a process of its own so that its memory is its own."""

import contextlib
import multiprocessing
import os
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks.workloads import Step, Workload, keel_step

WARM_UP = 5

_step: Step  # In a side's process.


def time_steps(workload: Workload, steps: int, platform: str, sides: tuple[str, ...]) -> dict[str, dict[str, Any]]:
    """For each of `sides`: "keel", "pytorch" or "torch.compile". They alternate, so drift hits them alike."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # They may share a GPU.
    with contextlib.ExitStack() as cleanup:
        spawn = multiprocessing.get_context("spawn")
        pools = {side: cleanup.enter_context(ProcessPoolExecutor(1, spawn)) for side in sides}
        results = {side: pool.submit(_start, side, workload, platform).result() for side, pool in pools.items()}
        rounds = [[pool.submit(_time_one).result() for pool in pools.values()] for _ in range(steps)]
        for (side, pool), seconds in zip(pools.items(), zip(*rounds, strict=True), strict=True):
            peak = pool.submit(_peak_bytes).result()
            results[side] |= {"step_seconds": statistics.median(seconds), "each": seconds, "peak_bytes": peak}
    return results


def ratios(results: dict[str, dict[str, Any]], peer: str = "pytorch") -> dict[str, Any]:
    """Keel's figures over a peer's. The spread is the least and the greatest of the pairs of steps."""
    ours = results["keel"]
    theirs = results[peer]
    pairs = [one / other for one, other in zip(ours["each"], theirs["each"], strict=True)]
    return {
        "ratio": statistics.median(pairs),
        "ratio_spread": [min(pairs), max(pairs)],
        "memory_ratio": ours["peak_bytes"] / theirs["peak_bytes"],
    }


def _start(side: str, workload: Workload, platform: str) -> dict[str, Any]:
    global _step
    if side == "keel":
        _step = keel_step(workload, platform)
    else:
        from benchmarks.torch_models import torch_step

        _step = torch_step(workload, platform, eager=side == "pytorch")
    began = time.perf_counter()
    reports = [_step.run()]
    first = time.perf_counter() - began
    reports += [_step.run() for _ in range(WARM_UP - 2)]
    facts = {"parameters": _step.parameters, "operations": _step.operations, "reports": reports}
    return facts | {"compile_seconds": _step.compiling + max(first - _time_one(), 0)}


def _time_one() -> float:
    time.sleep(0.05)  # The other side's threads spin for a while before they rest.
    began = time.perf_counter()
    _step.run()
    return time.perf_counter() - began


def _peak_bytes() -> int:
    """The device's, or on a CPU the whole process's, with its libraries and its compiler."""
    return _step.device_peak() or 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
