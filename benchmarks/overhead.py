"""Compares a step's wall time in the real training loop with the bare step's, on the same batches.

    python -m benchmarks.overhead --config=configs/ds2_an4.py --data=an4/etc/an4_train.fileids --steps=53
    python -m benchmarks.overhead --config=configs/deeplab_camvid.py --data=camvid

The two alternate. The loop's time is the `step_seconds` that it logs, so it leaves out evaluation. The bare step
gets batches that are already on the device. The first round compiles, and is not counted.
"""

import json
import statistics
import sys
import tempfile
import time
from unittest import mock

import jax
from absl import flags

from asr.task import SpeechTask
from common.cli import command
from common.cluster.stopping import StopRequest
from common.config.recipes import load_recipe
from common.data import batches
from common.hardware import devices, sharding
from common.runs.logs.writers import METRICS
from common.runs.workdir import Workdir
from common.training.trainer import Trainer
from segmentation.task import SegmentationTask

FLAGS = command.new_flags()
flags.DEFINE_string("config", None, "The recipe.", required=True, flag_values=FLAGS)
flags.DEFINE_string("data", None, "Its training manifest or data set.", required=True, flag_values=FLAGS)
flags.DEFINE_integer("steps", 12, "In a round. The first must meet every shape.", lower_bound=1, flag_values=FLAGS)
flags.DEFINE_integer("rounds", 11, "How many to count.", lower_bound=1, flag_values=FLAGS)


def bare_seconds(trainer: Trainer, indices: range) -> float:
    layout = trainer.devices, trainer.memory.plan.micro_batches, trainer.config.seed
    placed = [batches.assemble(trainer.task.batches, index, *layout).placed for index in indices]
    state = jax.block_until_ready(sharding.replicate(trainer.state, trainer.devices))
    began = time.perf_counter()
    for batch in placed:
        state, _ = trainer.train_step(state, batch)
    jax.block_until_ready(state)
    return (time.perf_counter() - began) / len(placed)


def loop_seconds(trainer: Trainer, indices: range) -> float:
    trainer.total_steps = indices.stop
    with StopRequest() as stop, mock.patch.object(trainer, "_evaluate", return_value={}):  # It would only delay.
        trainer.run(stop)
    lines = map(json.loads, (trainer.workdir.path / METRICS).read_text().splitlines())
    return [line["step_seconds"] for line in lines if line["split"] == "train"][-1]


def main(_: list[str]) -> command.Outcome:
    config = load_recipe(FLAGS.config)
    hardware = devices.start()
    speech = config.task == "asr"
    config.data.update({"train_manifest": (FLAGS.data,)} if speech else {"path": FLAGS.data})
    config.update(log_every=0, eval_every=0, checkpoint_every=0)
    with tempfile.TemporaryDirectory() as config.workdir, Workdir(config) as workdir:
        task = (SpeechTask if speech else SegmentationTask)(config, workdir.examples)
        trainer = Trainer(task, config, hardware, workdir)
        rounds = [range(n * FLAGS.steps, (n + 1) * FLAGS.steps) for n in range(FLAGS.rounds + 1)]
        pairs = [(loop_seconds(trainer, indices), bare_seconds(trainer, indices)) for indices in rounds][1:]
    loop, bare = map(statistics.median, zip(*pairs, strict=True))
    ratios = [one / other for one, other in pairs]
    data = {"loop_seconds": loop, "bare_seconds": bare, "ratio": statistics.median(ratios), "ratios": ratios}
    text = f"loop {loop:.3f} s, bare {bare:.3f} s: ratio {data['ratio']:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    return command.Outcome(data, text)


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
