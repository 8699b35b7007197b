"""Averaged weights: a moving average during a run, and the mean of its best checkpoints after it."""

import json
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from common.io import json_checks, storage
from common.layers import lora
from common.layers.network import Arrays, Weights
from common.runs.checkpoint import Checkpoints

RECORD = "average.json"


def moving_part(weights: Weights) -> Arrays:
    """The arrays that the moving average (EMA) covers. Frozen weights would only take their memory twice."""
    return weights.params | {name: x for name, x in weights.stats.items() if name.endswith((".mean", ".variance"))}


def follow(average: Arrays, weights: Weights, decay: float, step: jax.Array) -> Arrays:
    """One update of the moving average. The decay warms up, so that the random start is soon forgotten."""
    rate = 1 - jnp.minimum(decay, (1 + step) / (10 + step))
    now = weights.named()
    return {name: old + rate * (now[name] - old) for name, old in average.items()}


def mean_of(checkpoints: Checkpoints, steps: Sequence[int]) -> Arrays:
    """The mean of these checkpoints' weights.

    It holds two checkpoints at a time, and leaves a weight that never changed exactly as it was.
    Adapters are joined into wider ones, since the product of their means is not the mean of the models.
    """
    mean = checkpoints.read(steps[0], ["weights"]).items["weights"]
    adapters = [_take_adapters(mean)]
    for seen, step in enumerate(steps[1:], 2):
        arrays = checkpoints.read(step, ["weights"]).items["weights"]
        adapters.append(_take_adapters(arrays))
        for name in list(arrays):
            array = arrays.pop(name)
            mean[name] = np.asarray(mean[name] + (array - mean[name]) / seen, array.dtype)
    return mean | lora.mean_adapters(adapters)


def _take_adapters(arrays: Arrays) -> Arrays:
    return {name: arrays.pop(name) for name in list(arrays) if lora.is_adapter(name)}


def write_record(workdir: storage.AnyPath, steps: Sequence[int], notes: dict[str, Any]) -> None:
    """Records how the mean of `steps` did. `notes` has its `score` and `metrics`, as a checkpoint's do."""
    storage.write_file(workdir / RECORD, json.dumps({"steps": list(steps), **notes}, indent=1).encode())


def winning_steps(workdir: storage.AnyPath, best: int) -> list[int]:
    """The steps of the `best` checkpoints, if their mean was scored and did no worse than any. Otherwise []."""
    checkpoints = Checkpoints(workdir)
    steps = checkpoints.scored()[:best]
    try:
        record = json_checks.parse((workdir / RECORD).read_bytes())
        wins = record["steps"] == steps and record["score"] >= checkpoints.notes(steps[0])["score"]
        return steps if wins else []
    except (OSError, ValueError, LookupError, TypeError):
        return []
