"""The train steps that are timed, on random data. JAX is imported late, to keep it out of PyTorch's process."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from configs import conformer, deeplab, ds2

CLASSES = 19
SYMBOLS = 29
BINS = 161


class Workload(NamedTuple):
    model: str  # ds2, conformer, or a backbone.
    batch: int
    size: int  # Hundredths of a second, or the side of a crop.
    width: int = 256  # Of a recurrent direction.
    precision: str = "float32"


WORKLOADS = {
    "ds2": Workload("ds2", 8, 500),
    "conformer": Workload("conformer", 16, 800),
    "resnet18": Workload("resnet18", 4, 257),
    "xception": Workload("xception65", 2, 257),
}


class Step(NamedTuple):
    run: Callable[[], list[float]]  # Takes one step and waits. It returns the loss, and for Keel the gradient's norm.
    parameters: int
    device_peak: Callable[[], int]  # In bytes. 0 on a CPU.
    operations: int = 0  # Floating-point ones, where they are counted.
    predicted_peak: Callable[[], int] = lambda: 0  # In bytes, by the compiler. Only Keel has one.
    compiling: float = 0  # Seconds spent on that before the first step.


def label_count(frames: int) -> int:
    return frames * 12 // 100


def recipe(workload: Workload) -> ConfigDict:
    """The task's `:large` recipe, at the peer's shapes. The Conformer is the small recipe's own."""
    if workload.model == "conformer":
        return conformer.get_config()
    if workload.model == "ds2":
        config = ds2.get_config("large")
        config.model.rnn_width = workload.width
    else:
        config = deeplab.get_config("large")
        config.model.update(backbone=workload.model, output_stride=16, rates=(6, 12, 18))
    return config


def random_job(config: ConfigDict, batch: int, size: int) -> tuple[Callable, Callable, dict[str, np.ndarray]]:
    """The recipe's model and loss, and rows for them."""
    rng = np.random.default_rng(0)
    if config.task == "asr":
        from asr.audio.features import build_frontend
        from asr.loss.objective import speech_loss
        from asr.models import build_model

        frontend = build_frontend(**config.features)
        bins = frontend.bins
        frames = size * frontend.sample_rate // (100 * frontend.hop)
        views = ["features", "second_view"] if config.loss.consistency else ["features"]
        rows = {
            **{view: rng.standard_normal((batch, frames, bins), np.float32) for view in views},
            "frames": np.full(batch, frames, np.int32),
            "labels": rng.integers(1, SYMBOLS, (batch, label_count(size)), np.int32),
            "label_count": np.full(batch, label_count(size), np.int32),
        }
        terms = dict(config.loss, attention=config.hybrid.attention)
        fields: dict[str, Any] = dict(config.model, hybrid=config.hybrid, bins=bins, symbols=SYMBOLS)
        loss = functools.partial(speech_loss, per=config.loss_per, batch=batch, **terms)
        return lambda rngs: build_model(**fields, rngs=rngs), loss, rows

    from segmentation.loss.objective import make_objective
    from segmentation.loss.terms import scene_loss
    from segmentation.models import SegmentationModel

    images = rng.integers(0, 256, (batch, size, size, 3), np.uint8)
    rows = {"image": images, "mask": rng.integers(0, CLASSES, images.shape[:3], np.int32)}
    loss = functools.partial(scene_loss, objective=make_objective(config.loss, np.ones(CLASSES)))
    return lambda rngs: SegmentationModel(**config.model, classes=CLASSES, rngs=rngs), loss, rows


def as_batch(rows: dict[str, np.ndarray], devices: int = 1, micro_batches: int = 1) -> Any:
    from common.data.batches import Batch
    from common.hardware.sharding import row_grid

    grid = row_grid(len(next(iter(rows.values()))), devices, micro_batches)
    return Batch({name: array[grid] for name, array in rows.items()}, np.ones(grid.shape, bool), grid)


def keel_step(workload: Workload, platform: str) -> Step:
    """Keel's train step, put together as the trainer does it. Like the peer's, it keeps no moving average."""
    from common.hardware import allocator, devices, sharding
    from common.layers.network import Network
    from common.training import memory, optim
    from common.training.memory.layout import Layout
    from common.training.step import initial_state, make_train_step

    hardware = devices.start(platform, workload.precision, (0,))
    config = recipe(workload)
    build, loss, rows = random_job(config, workload.batch, workload.size)
    network = Network(build)
    optimizer = optim.make_optimizer(config, 1000)
    layout = Layout(hardware.devices)
    step = make_train_step(network, loss, optimizer, config.seed, hardware.dtype, config.remat, layout=layout)
    parallel = sharding.parallel_step(step, hardware.devices)
    state = sharding.replicate(initial_state(network.initial_weights(config.seed), optimizer), hardware.devices)
    batch = sharding.split(as_batch(rows), hardware.devices)
    began = time.perf_counter()
    compiled = parallel.lower(state, batch).compile()  # type: ignore[attr-defined]
    seconds = time.perf_counter() - began
    take_step = allocator.reusing_scratch(parallel) if platform == "cpu" else parallel

    def run() -> list[float]:
        nonlocal state
        state, report = take_step(state, batch)
        return [float(report.loss), float(report.grad_norm)]

    def device_peak() -> int:
        return (hardware.devices[0].memory_stats() or {}).get("peak_bytes_in_use", 0)

    return Step(run, network.size, device_peak, predicted_peak=lambda: memory.step_bytes(compiled), compiling=seconds)
