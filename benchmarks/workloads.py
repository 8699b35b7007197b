"""The train steps that are timed, on random data, in Keel and in PyTorch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

CLASSES, SYMBOLS, BINS = 19, 29, 161


class Workload(NamedTuple):
    model: str  # ds2, or a backbone.
    batch: int
    size: int  # Frames, or the side of a crop.
    width: int = 256  # Of a recurrent direction.
    precision: str = "float32"

    @property
    def labels(self) -> int:
        return self.size * 12 // 100


WORKLOADS = {
    "ds2": Workload("ds2", 8, 500),
    "resnet18": Workload("resnet18", 4, 257),
    "xception": Workload("xception65", 2, 257),
}


class Step(NamedTuple):
    run: Callable[[], float]  # Takes one step, waits for it, and returns its loss.
    parameters: int
    compiled: Any = None


def keel_step(workload: Workload, platform: str = "auto") -> Step:
    """Built as the trainer builds it, from the task's `:large` recipe with the workload's shapes."""
    from common import allocator, devices, optim, sharding
    from common.batches import Batch
    from common.network import Network
    from common.step import initial_state, make_train_step

    hardware = devices.start(platform, workload.precision, (0,))
    config, build, loss, rows = (_speech if workload.model == "ds2" else _scenes)(workload, np.random.default_rng(0))
    network, optimizer = Network(build), optim.make_optimizer(config, 1000)
    step = make_train_step(network, loss, optimizer, config.seed, hardware.dtype, config.remat)
    step = sharding.parallel_step(step, hardware.devices)
    state = sharding.replicate(initial_state(network.initial_weights(config.seed), optimizer), hardware.devices)
    grid = sharding.row_grid(workload.batch, 1)
    rows = {name: array[None, None] for name, array in rows.items()}
    batch = sharding.split(Batch(rows, np.ones(grid.shape, bool), grid), hardware.devices)

    take = allocator.reusing_scratch(step) if hardware.devices[0].platform == "cpu" else step

    def run() -> float:
        nonlocal state
        state, report = take(state, batch)
        return float(report.loss)

    return Step(run, network.size, lambda: step.lower(state, batch).compile())  # type: ignore[attr-defined]


def _speech(workload: Workload, rng: np.random.Generator) -> tuple:
    from asr.models import build_model
    from asr.task import speech_loss
    from configs import ds2

    config, batch = ds2.get_config("large"), workload.batch
    config.model.rnn_width = workload.width
    rows = {
        "features": rng.standard_normal((batch, workload.size, BINS), np.float32),
        "frames": np.full(batch, workload.size, np.int32),
        "labels": rng.integers(1, SYMBOLS, (batch, workload.labels), np.int32),
        "label_count": np.full(batch, workload.labels, np.int32),
    }
    build = functools.partial(build_model, **config.model, bins=BINS, symbols=SYMBOLS)
    return config, lambda rngs: build(rngs=rngs), speech_loss, rows


def _scenes(workload: Workload, rng: np.random.Generator) -> tuple:
    from configs import deeplab
    from segmentation.models import SegmentationModel
    from segmentation.task import scene_loss

    config, shape = deeplab.get_config("large"), (workload.batch, workload.size, workload.size)
    config.model.update(backbone=workload.model, output_stride=16, rates=(6, 12, 18))
    rows = {"image": rng.integers(0, 256, (*shape, 3), np.uint8), "mask": rng.integers(0, CLASSES, shape, np.int32)}
    return config, lambda rngs: SegmentationModel(**config.model, classes=CLASSES, rngs=rngs), scene_loss, rows
