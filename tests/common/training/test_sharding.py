"""Sharded state against pmap, which `test_step.py` checks against the plain global loss."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.experimental import io_callback
from ml_collections import ConfigDict

import common
from common import use
from common.data import batches
from common.hardware import sharding
from common.hardware.devices import Hardware
from common.layers import Dense
from common.task import Losses, Term
from common.training import memory
from common.training.memory.layout import Layout
from common.training.program import Program
from tests import toy

SHARDED = "optimizer", "weights"


class Counting(nnx.Module):
    """A layer whose state is a matrix, which is sharded as the weights are."""

    def __init__(self, rngs):
        self.dense = Dense(8, 8, rngs=rngs)
        self.seen = nnx.BatchStat(jnp.zeros((4, 8)))

    def __call__(self, x, mode):
        if mode.training:
            self.seen[...] += jax.lax.pmean(x.mean(0), mode.axis) * jnp.arange(4)[:, None]
        return jnp.tanh(self.dense(x))


class Model(nnx.Module):
    def __init__(self, rngs):
        self.frozen = Dense(3, 8, rngs=rngs)
        self.flax_norm = nnx.BatchNorm(8, rngs=rngs)
        self.counting = Counting(rngs)
        self.odd = Dense(8, 3, rngs=rngs)
        self.whole = Dense(3, 3, rngs=rngs)  # Four devices divide neither axis.
        self.rest = toy.Model(True, rngs)

    def __call__(self, x, mode):
        x = mode.run(self.counting, self.flax_norm(self.frozen(x)))
        return mode.run(self.rest, jnp.tanh(self.whole(jnp.tanh(self.odd(x)))))


class Taught(toy.Task):
    def build_model(self, rngs):
        return Model(rngs)

    def teach(self, teacher, rows, mode):
        return {"taught": teacher(rows["x"], mode)}

    def loss(self, model, rows, mode):
        error = model(rows["x"], mode) - rows["y"] - rows["taught"]
        return Losses({"square": Term(jnp.square(error).sum(where=mode.real), mode.real.sum())})


def three_steps(config, level):
    """The state after them, on the devices, and their reports."""
    task = Taught(config)
    devices = jax.devices()
    program = Program(task, config, Hardware(devices))
    program.lay_out(Layout(devices, level))
    weights = toy.some_weights(program.network).replacing({"flax_norm.var": np.ones(8, np.float32)})
    state = program.layout.place(jax.device_get(program.initial_state(weights)))
    reports = []
    for index in range(3):
        old = state
        batch = batches.assemble(task.batches, index, devices, config.micro_batches).placed
        state, report = program.train_step(config.remat)(state, batch)
        assert all(leaf.is_deleted() for leaf in jax.tree.leaves(old)), "the old state was not donated"
        reports.append(jax.device_get(report))
    return state, reports


@pytest.mark.parametrize(
    ("optimizer", "micro_batches", "remat"),
    [
        ("sgd", 1, False),
        ("lamb", 2, True),
        ("muon", 1, True),
        (use(optax.adafactor, min_dim_size_to_factor=2), 2, False),
    ],
    ids=["sgd", "lamb", "muon", "adafactor"],
)
def test_sharding_changes_only_rounding(optimizer, micro_batches, remat):
    config = toy.get_config()
    config.update(batch_size=16, micro_batches=micro_batches, remat=remat, freeze=("frozen",))
    config.data.examples = 48
    config.data.poisoned = (toy.Task(config).batches.plan(1).items[0].number,)
    config.optimizer.update(name=optimizer, clip_norm=0.1)
    config.average.ema = 0.9
    expected = jax.device_get(three_steps(config, "none"))
    assert [bool(report.applied) for report in expected[1]] == [True, False, True]
    for level in SHARDED:
        state, reports = three_steps(config, level)
        assert not reports[1].applied
        toy.assert_close((sharding.to_host(state), reports[::2]), (expected[0], expected[1][::2]), 1e-3)

        def held(array):
            return array.addressable_shards[0].data.size / array.size

        assert held(state.optimizer["average"]["odd.kernel"]) == 1 / 4
        assert held(state.weights.params["whole.kernel"]) == 1
        share = 1 / 4 if level == "weights" else 1
        assert held(state.weights.params["odd.kernel"]) == held(state.weights.stats["frozen.kernel"]) == share


def test_a_run_resumes_under_each_layout_and_ends_as_an_unbroken_one(toy_train, tmp_path):
    ema = "--config.average.ema=0.9"
    toy_train(ema, name="unbroken")
    for flags in ["--config.sharding=weights"], [], ["--config.sharding=optimizer", "--devices=0,1"]:
        ran = toy_train(ema, *flags, "--max_minutes=1e-9", status=75)
        assert ("Sharding" in ran.err) == bool(flags)
    assert "Sharding the weights" in toy_train(ema, "--config.sharding=weights").err
    toy.assert_close(toy.last_weights(tmp_path / "run"), toy.last_weights(tmp_path / "unbroken"))
    for ours, unbroken in zip(*(toy.untimed_lines(tmp_path / name) for name in ("run", "unbroken")), strict=True):
        assert ours == {name: pytest.approx(x, rel=1e-4) if isinstance(x, float) else x for name, x in unbroken.items()}


def test_one_device_has_nothing_to_shard(toy_train):
    plan = toy_train("--config.sharding=weights", "--devices=0", "--dry_run", "--json").json["memory"]
    assert plan["sharding"] == "none"


def test_the_trial_step_blames_a_piece_and_leaves_the_state_as_it_was(tmp_path):
    def fit(name, optimizer, level):
        config = toy.get_config()
        config.update(workdir=str(tmp_path / name), total_step=2, sharding=level)
        config.optimizer.name = use(optimizer)
        common.fit(config, toy.Task)
        return toy.last_weights(tmp_path / name)

    def broken(learning_rate):
        return optax.scale(np.nan)

    toy.assert_close(fit("sharded", optax.lars, "weights"), fit("plain", optax.lars, "none"))
    with pytest.raises(common.Refusal, match="NaN or infinity in the first update"):
        fit("broken", broken, "weights")


class Deep(nnx.Module):
    """Its weights take 4 MiB, which is nearly all of a step's memory."""

    def __init__(self, norm, rngs):
        self.first = Dense(3, 256, rngs=rngs)
        self.layers = nnx.List([Dense(256, 256, rngs=rngs) for _ in range(16)])

    def __call__(self, x, mode):
        x = self.first(x)
        for layer in self.layers:
            x = jnp.tanh(layer(x))
        return x.mean(-1)


def test_the_plan_shards_before_it_refuses_and_a_resumed_run_keeps_that(toy_train, monkeypatch):
    monkeypatch.setattr(toy, "Model", Deep)
    # With Adam's moments and the gradients, it is 16 MiB whole, 7 with the optimiser's state sharded, and else 4.
    stopped = toy_train("--memory_limit=15MiB", "--max_minutes=1e-9", status=75)
    assert "No plan fits with sharding=none" in stopped.err and "Sharding the optimiser's state" in stopped.err
    assert toy_train("--dry_run", "--json").json["memory"]["sharding"] == "optimizer"
    refusal = toy_train("--memory_limit=3MiB", name="other", status=2).err
    assert "alone need 4.0" in refusal and "even when sharded" in refusal


def test_state_that_is_already_placed_moves_to_the_layout_that_fits(toy_train, monkeypatch, tmp_path):
    toy_train(name="plain")
    fit = memory.Planner.fit
    limits = iter([2**60, 2**60, 0])

    def only_the_last_fits(self, *arguments):
        size = next(limits)
        monkeypatch.setattr(memory, "step_bytes", lambda compiled: size)
        return fit(self, *arguments)

    monkeypatch.setattr(memory.Planner, "fit", only_the_last_fits)
    assert "Sharding the weights" in toy_train().err
    toy.assert_close(toy.last_weights(tmp_path / "run"), toy.last_weights(tmp_path / "plain"))


def test_a_run_from_one_device_is_sharded_as_asked_once_it_has_more():
    stored = {"asked_sharding": "weights", "sharding": "none"}
    config = ConfigDict({"sharding": "weights"})
    assert memory.least_sharded(lambda layout, _: layout.level, config, jax.devices()[:2], stored) == "weights"


def test_a_side_effect_under_sharded_weights_is_refused(toy_train, monkeypatch):
    loss = toy.Task.loss

    def logged(*arguments):
        io_callback(lambda: None, None)
        return loss(*arguments)

    monkeypatch.setattr(toy.Task, "loss", logged)
    assert "no side effect" in toy_train("--config.sharding=weights", "--devices=0,1", status=2).err
