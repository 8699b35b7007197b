"""A task of one's own: fitting a sine wave. Run it as `python -m examples.own_task [WORKDIR]`."""

import sys

import jax.numpy as jnp
import numpy as np
from flax import nnx

import common
from common import ArrayBatches, Losses, Scorer, Task, Term
from configs import base


def wave(size, seed):
    x = np.random.default_rng(seed).uniform(-3, 3, (size, 1))
    return {"x": x, "y": np.sin(x[:, 0])}


class MeanError(Scorer):
    goal = "error"

    def infer(self, model, rows, mode):  # On the devices.
        return {"y": model(rows["x"])[:, 0]}

    def score(self, item, row, output):  # On the host, for one example.
        return {"error": float(abs(output["y"] - row["y"])), "points": 1}, ""

    def metrics(self, totals):
        return {"error": totals["error"] / totals["points"]}


class Sine(Task):
    scorer = MeanError()

    def __init__(self, config, examples):
        self.batches = ArrayBatches(wave(512, seed=0), config.batch_size, config.seed)

    def build_model(self, rngs):
        return nnx.Sequential(nnx.Linear(1, 32, rngs=rngs), jnp.tanh, nnx.Linear(32, 1, rngs=rngs))

    def loss(self, model, rows, mode):  # mode.real is False for the rows that only pad a batch.
        squares = jnp.square(model(rows["x"])[:, 0] - rows["y"])
        return Losses({"square": Term(squares.sum(where=mode.real), mode.real.sum())})

    def dev_sets(self, devices, share=1.0):
        return {"dev": ArrayBatches(wave(64, seed=1), 64)}


if __name__ == "__main__":
    config = base.get_config()
    config.update(workdir=sys.argv[1] if sys.argv[1:] else "runs/sine", total_step=500, learning_rate=0.02)
    run = common.fit(config, Sine)
    print(run.metrics["error"], run.model(jnp.array([[1.0]])))
