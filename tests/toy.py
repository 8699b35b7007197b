"""A regression task that compiles in a moment, and helpers for driving the engine."""

import json
import re
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import common
from common.cli import command, launch
from common.cli import config_flags as settings
from common.data import batches, sampling
from common.data.findings import Findings
from common.data.plans import Plan
from common.hardware import sharding
from common.io.errors import BadFile
from common.layers import BatchNorm, Dense, dropout
from common.layers.network import Network, replace_weights
from common.runs.stored import open_model
from common.task import Losses, Term
from common.training import optim
from common.training.log_interval import LogInterval
from common.training.memory.layout import Layout
from common.training.step import initial_state, make_train_step
from configs import base


def get_config():
    config = base.get_config()
    config.update(task="toy", batch_size=6, total_step=12, learning_rate=0.05)
    config.update(log_every=2, eval_every=4, checkpoint_every=4)
    config.model = dict(name="toy", norm=True)
    config.data.update(examples=22, broken=(), poisoned=(), outage_seconds=0.0)
    config.data.update(folder="", dev_examples=11)  # With a folder, each point needs its file there.
    return config


class Point(NamedTuple):
    file: str
    number: int


def point(number):
    x = np.random.default_rng(number).standard_normal(3).astype(np.float32)
    return {"x": x, "y": np.array(x @ [1, -2, 0.5], np.float32)}


class Points:
    largest = {"x": np.zeros(3, np.float32), "y": np.zeros((), np.float32)}  # noqa: RUF012

    def __init__(self, size, rows, seed=None, broken=(), poisoned=(), folder=""):
        self.folder = folder
        self.size, self.rows, self.seed, self.broken, self.poisoned = size, rows, seed, broken, poisoned
        self.shapes = [Plan((), rows, self.largest)]
        self.most_micro_batches, self.global_batch = rows // 2, str(rows)

    def __len__(self):
        return sampling.batch_count(self.size, self.rows)

    def plan(self, index):
        epoch, place = divmod(index, len(self))
        order = sampling.epoch_examples([self.size], (), self.seed or 0, epoch)
        items = [Point(f"point{n}.txt", int(n)) for n in sampling.deal(order, self.rows)[place]]
        return Plan(items, self.rows, self.largest)

    def shrink(self, row, scale):
        return row

    def describe(self, row):
        return "one point"

    def flag(self, row):
        return "--smaller"

    def load(self, item, rng):
        if item.number in self.broken:
            raise BadFile(item.file, "missing file", "it is gone.")
        if self.folder and not (Path(self.folder) / item.file).exists():
            raise BadFile(item.file, "missing file", "it is gone.")
        row = point(item.number)
        if self.seed is not None:
            row["x"] += np.nan if item.number in self.poisoned else 0.01 * rng.standard_normal(3)
        return row


class Model(nnx.Module):
    def __init__(self, norm, rngs):
        self.hidden, self.output = Dense(3, 8, bias=False, rngs=rngs), Dense(8, 1, rngs=rngs)
        self.norm = BatchNorm(8) if norm else None

    def __call__(self, x, mode):
        x = self.hidden(x)
        x = x if self.norm is None else self.norm(x, mode)
        return self.output(dropout(jnp.tanh(x), 0.1, mode, "hidden"))[:, 0]


class Scorer(common.Scorer):
    goal, higher_is_better = "error", False

    def infer(self, model, rows, mode):
        return {"y": model(rows["x"], mode)}

    def score(self, item, row, output):
        if output is None:
            return {}, ""
        return {"error": float(abs(output["y"] - row["y"])), "points": 1, "marks": 2**item.number}, item.file

    def metrics(self, totals):
        return {"error": totals["error"] / totals["points"], "marks": totals["marks"]}

    def headline(self, metrics):
        return f"error {metrics['error']:.3f}"

    def collapse(self, metrics):
        return ""


class Task(common.Task):
    def __init__(self, config, index=None):
        data = config.data
        self.norm, self.scorer, self.summary, self.assets = config.model.norm, Scorer(), [], {}
        train_folder = data.folder and f"{data.folder}/train"
        self.batches = Points(data.examples, config.batch_size, config.seed, data.broken, data.poisoned, train_folder)
        self.sizing = self.batches
        self.dev = Points(data.dev_examples, 5, folder=data.folder and f"{data.folder}/dev")
        self.findings = Findings(usable=data.examples)

    def build_model(self, rngs):
        return Model(self.norm, rngs)

    def loss(self, model, rows, mode):
        """Two terms with different sizes, so that pooling each by its own matters."""
        error, positive = model(rows["x"], mode) - rows["y"], mode.real & (rows["y"] > 0)
        square = Term(jnp.square(error).sum(where=mode.real), mode.real.sum())
        return Losses({"square": square, "positive": Term(abs(error).sum(where=positive), positive.sum(), 0.5)})

    def dev_sets(self, devices, share=1.0):
        return {"dev": self.dev}

    def warm_start(self, weights, source):
        return replace_weights(weights, open_model(source, "toy").arrays, source)


class train:
    """The toy's `train` command."""

    FLAGS = command.new_flags()
    CONFIG = settings.define_training_flags(FLAGS, "toy", __file__, {}, {})

    @classmethod
    def main(cls, _):
        return launch.train(cls.FLAGS, cls.CONFIG.read, Task)


def one_step(task, config, devices, index=0, dtype=jnp.float32):
    """(report, gradients, new state) of the real train step on batch `index`."""
    config.optimizer.update(name="sgd", clip_norm=0.0, weight_decay=0.0)  # Its trace is then the gradient.
    network, optimizer, devices = Network(task.build_model), optim.make_optimizer(config, 10), jax.devices()[:devices]
    step = make_train_step(network, task.loss, optimizer, config.seed, dtype, config.remat, layout=Layout(devices))
    step = sharding.parallel_step(step, devices)
    state = sharding.replicate(initial_state(some_weights(network), optimizer), devices)
    batch = batches.assemble(task.batches, index, devices, config.micro_batches, config.seed).placed
    old, (state, report) = state, step(state, batch)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(old)), "the old state was not donated"
    return jax.device_get(report), jax.device_get(state.optimizer["moments"].trace), state


def some_weights(network):
    """Random weights with no zeros in them, which would hide whole branches from a comparison."""
    rng = np.random.default_rng(0)

    def draw(path, shape):
        if path[-1].key.endswith("kernel"):
            return (rng.standard_normal(shape.shape) / np.sqrt(np.prod(shape.shape[:-1]))).astype(np.float32)
        centre = path[-1].key.endswith(("scale", "variance"))
        return (centre + rng.uniform(-0.3, 0.3, shape.shape)).astype(np.float32)

    return jax.tree.map_with_path(draw, network.shapes)


def assert_close(actual, expected, tolerance=1e-4):
    """Each array within `tolerance` of its own size."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, one), other in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        one, other = np.asarray(one, np.float64), np.asarray(other, np.float64)
        assert np.linalg.norm(one - other) <= tolerance * np.linalg.norm(other) + 1e-6, path


def metrics_lines(workdir, split):
    lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["split"] == split]


def untimed_lines(workdir):
    lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in line.items() if "seconds" not in name} for line in lines]


def last_weights(workdir, task="toy"):
    return open_model(f"{workdir}:last", task).arrays


def manual_code(page, containing, language="python"):
    """The first block of a page of the docs with that text in it."""
    text = (Path(__file__).parent.parent / page).read_text()
    return next(code for code in re.findall(f"```{language}\n(.*?)```", text, re.S) if containing in code)


def write_points(folder, size=22):
    """The files for `config.data.folder`. Returns the flag that names it."""
    for split, count in ("train", size), ("dev", 11):
        (folder / split).mkdir(parents=True)
        for number in range(count):
            (folder / split / f"point{number}.txt").touch()
    return f"--config.data.folder={folder}"


def saved_steps(workdir):
    return sorted(int(path.name) for path in (workdir / "checkpoints").glob("[0-9]*"))


def on_step(monkeypatch, number, action):
    """Calls `action` as the loop takes its `number`th step."""
    add = LogInterval.add

    def spy(self, step, *rest):
        if step == number:
            action()
        add(self, step, *rest)

    monkeypatch.setattr(LogInterval, "add", spy)


if __name__ == "__main__":
    sys.exit(command.run(train.main, train.FLAGS, __doc__))
