"""Compares the memory plan's estimate with the peak that real training steps reach.

    python -m benchmarks.memory

Each case runs in a process of its own. On an accelerator the peak is the allocator's. On a CPU, under
Linux, it is the growth of the resident set during the steps, plus the state that was resident before.
It fails if an estimate is more than 20% off.
"""

import multiprocessing
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from absl import flags

from common.cli import command
from common.config.editing import set_field
from common.config.recipes import load_recipe
from common.hardware.capacity import format_size
from common.io.console import log
from common.io.errors import CRASHED, DONE

FLAGS = command.new_flags()

_SPEECH = {"batch_size": 32, "model.rnn_width": 512, "data.buckets": 1}
_SCENES = {"augment.crop_size": 256}
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "speech": ("asr", _SPEECH),
    "speech, --memory_limit=400MiB": ("asr", _SPEECH | {"memory_limit": "400MiB"}),
    "segmentation": ("segmentation", _SCENES),
    "segmentation, --memory_limit=500MiB": ("segmentation", _SCENES | {"memory_limit": "500MiB"}),
}
STEPS = 5
TOLERANCE = 0.2


def resident(field: str) -> int:
    """A size from /proc/self/status, such as VmRSS, in bytes."""
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure(task_name: str, fields: dict[str, Any]) -> dict[str, Any]:
    import jax

    from asr import demo
    from asr.task import SpeechTask
    from common.data import batches
    from common.hardware import allocator, devices
    from common.runs.workdir import Workdir
    from common.training import memory
    from common.training.trainer import Trainer
    from segmentation.demo import make_demo
    from segmentation.task import SegmentationTask

    flags.FLAGS.mark_as_parsed()
    speech = task_name == "asr"
    config = load_recipe("configs/ds2.py" if speech else "configs/deeplab.py")
    data = {"data.train_manifest": (str(demo.TRAIN),)} if speech else {"data.path": str(make_demo())}
    for name, value in (fields | data).items():
        set_field(config, name, value)
    hardware = devices.start(chosen=(0,))
    with tempfile.TemporaryDirectory() as config.workdir, Workdir(config) as workdir:
        task = (SpeechTask if speech else SegmentationTask)(config, workdir.examples)
        trainer = Trainer(task, config, hardware, workdir)
        layout = hardware.devices, trainer.memory.plan.micro_batches
        batches.assemble(task.batches, 0, *layout)  # Loads the readers' libraries.
        allocator.release_freed_memory()  # Or the steps would reuse what the compiler freed.
        before = resident("VmRSS") - memory.tree_bytes(trainer.state)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        with batches.stream(task.batches, range(STEPS), *layout, prefetch=config.loader.prefetch) as loader:
            for loaded in loader:
                trainer.state, _ = trainer.train_step(trainer.state, loaded.placed)
        jax.block_until_ready(trainer.state)
        peak = (hardware.devices[0].memory_stats() or {}).get("peak_bytes_in_use") or resident("VmHWM") - before
    need = trainer.memory.training_need
    return trainer.memory.to_json() | {"need": need, "peak": peak, "ratio": need / peak}


def main(_: list[str]) -> command.Outcome:
    results = {}
    lines = []
    for name, case in CASES.items():
        log.info(f"Measuring {name}")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            result = process.submit(measure, *case).result()
        results[name] = result
        lines.append(
            f"{name}: estimate {format_size(result['need'])}, peak {format_size(result['peak'])}, "
            f"ratio {result['ratio']:.2f} (remat {result['remat']}, {result['micro_batches']} micro-batches)"
        )
    close = all(abs(result["ratio"] - 1) <= TOLERANCE for result in results.values())
    return command.Outcome(results, "\n".join(lines), DONE if close else CRASHED)


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
