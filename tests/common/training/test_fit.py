"""`fit` from a program: what it returns, what it leaves alone, and the pieces that it takes."""

import gc
import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import common
from common import ArrayBatches, Losses, Refusal, Stopped, Task, use
from common.config import recipes
from common.config.pieces import Piece
from common.data.transforms import apply_transforms
from common.io.console import log
from common.runs import journal
from common.training import trial
from common.training.terms import add_terms
from configs import base
from examples.own_task import Sine, wave
from tests import toy

ROOT = Path(__file__).parents[3]


@pytest.fixture
def config(tmp_path):
    config = base.get_config()
    config.update(workdir=str(tmp_path / "run"), total_step=8, learning_rate=0.02, checkpoint_every=4, log_every=4)
    config.loss = dict(terms={})
    return config


class WithTerms(Sine):
    def __init__(self, config, examples):
        super().__init__(config, examples)
        self.pieces = config.loss.terms

    def loss(self, model, rows, mode):
        terms = super().loss(model, rows, mode).terms
        return Losses(add_terms(terms, self.pieces, model(rows["x"]), rows, mode=mode))


def lion(learning_rate, decay):
    return optax.chain(optax.clip_by_global_norm(1.0), optax.lion(learning_rate, weight_decay=decay))


def size(outputs, rows, mode):
    return common.Term(jnp.abs(outputs[:, 0]).sum(where=mode.real), mode.real.sum())


def place(function, line=0):
    return f"{__file__}:{function.__code__.co_firstlineno + line}"


def test_the_example_learns_away_from_the_checkout_with_no_flags_parsed(tmp_path):
    program = [sys.executable, ROOT / "examples/own_task.py"]
    ran = subprocess.run(
        program, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    error, at_one = ran.stdout.split(maxsplit=1)
    assert float(error) < 0.1 and abs(float(at_one.strip("[]\n")) - np.sin(1)) < 0.1
    assert "Trained for 500 steps" in ran.stderr
    assert len((ROOT / "examples/own_task.py").read_text().splitlines()) < 60


def test_the_model_has_the_metrics_and_nothing_global_changes(config):
    def globals_():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        loggers = [(list(one.handlers), one.level, one.propagate) for one in (log, logging.getLogger())]
        return dict(os.environ), dict(jax.config.values), handlers, loggers, config.to_dict()

    before = globals_()
    run = common.fit(config, Sine)
    assert globals_() == before
    dev = wave(64, seed=1)
    assert run.metrics["error"] == pytest.approx(np.abs(run.model(dev["x"])[:, 0] - dev["y"]).mean(), rel=1e-4)
    assert (run.workdir, run.step) == (config.workdir, 8)


def test_a_task_needs_no_scorer(config):
    class Bare(Task):
        build_model = Sine.build_model
        loss = Sine.loss

        def __init__(self, config, examples):
            self.batches = ArrayBatches(wave(40, 0), config.batch_size)

    run = common.fit(config, Bare)
    assert (run.metrics, run.best_step) == ({}, 8) and run.model(jnp.ones((2, 1))).shape == (2, 1)


def test_a_task_written_for_the_first_release_still_trains(config):
    class Old:
        def __init__(self, config, index):
            new = toy.Task(config)
            for name in "findings summary assets batches sizing scorer build_model loss dev_sets".split():  # noqa: SIM905
                setattr(self, name, getattr(new, name))

    old = toy.get_config()
    old.workdir = config.workdir
    assert common.fit(old, Old).metrics["marks"] == 2**11 - 1


def test_a_stop_raises_with_status_75_and_resuming_equals_an_unbroken_run(config, tmp_path, monkeypatch):
    config.optimizer.name = use(lion, decay=0.1)
    config.loss.terms = {"size": use(size, weight=0.1)}
    config.update(micro_batches=2)
    config.average.ema = 0.9
    with monkeypatch.context() as patch, pytest.raises(Stopped) as stop:
        toy.on_step(patch, 3, lambda: signal.raise_signal(signal.SIGTERM))
        common.fit(config, WithTerms)
    assert stop.value.code == 75 and toy.saved_steps(tmp_path / "run") == [3]
    common.fit(config, WithTerms)
    config.workdir = str(tmp_path / "unbroken")
    common.fit(config, WithTerms)
    jax.tree.map(
        np.testing.assert_array_equal, *(toy.last_weights(tmp_path / name, "own") for name in ("run", "unbroken"))
    )
    line = toy.metrics_lines(tmp_path / "run", "train")[-1]
    assert line["loss"] == pytest.approx(line["loss_square"] + 0.1 * line["loss_size"], rel=1e-5)


def test_the_record_names_each_piece_and_another_is_refused(config):
    config.optimizer.name = use(lion, decay=0.1)
    common.fit(config, WithTerms)
    record = json.loads((Path(config.workdir) / "config.json").read_text())
    assert record["optimizer"].keys() == {"name"}, "the fields that it doesn't read"
    piece = record["optimizer"]["name"]
    assert piece["use"].endswith(":lion") and piece["arguments"] == {"decay": 0.1} and len(piece["sha256"]) == 64
    assert record["git"].keys() >= {"commit", "dirty"}
    config.total_step = 12
    config.optimizer.name.decay = 0.2
    with pytest.raises(Refusal, match=r"optimizer.name.decay: 0.1 -> 0.2"):
        common.fit(config, WithTerms)
    config.optimizer.name.decay = 0.1
    config.loss.terms = {"size": use(size)}
    with pytest.raises(Refusal, match=r"loss.terms.size: none -> "):
        common.fit(config, WithTerms)


def per_row(outputs, rows):
    return common.Term(outputs[:, 0], 1)


def bare(outputs, rows):
    return outputs.sum()


def missing(outputs, rows):
    return common.Term(rows["speaker"].sum(), 1)


def logarithm(outputs, rows):
    return common.Term(jnp.log(-jnp.abs(outputs)).sum(), 1)


def steep(outputs, rows):
    return common.Term(jnp.sqrt(outputs - outputs).sum(), 1)


@pytest.mark.parametrize(
    ("term", "line", "words"),
    [
        (per_row, 0, "total has shape"),
        (bare, 0, "must return Term"),
        (missing, 1, "KeyError: 'speaker'"),
        (logarithm, 0, "gave NaN"),
        (steep, 0, "has a gradient"),
    ],
)
def test_a_mistake_in_a_term_is_found_before_step_1_and_named(config, term, line, words):
    config.loss.terms = {"good": use(size), "bad": use(term)}
    with pytest.raises(Refusal) as refusal:
        common.fit(config, WithTerms)
    assert str(refusal.value).startswith(place(term, line)) and words in str(refusal.value)
    assert not Path(config.workdir, "metrics.jsonl").exists()


def exploding(learning_rate):
    return optax.scale(jnp.inf)


def no_optimiser(learning_rate):
    return optax.adam


@pytest.mark.parametrize(
    ("optimiser", "words"), [(exploding, "NaN or infinity"), (no_optimiser, "must return an optax")]
)
def test_a_mistake_in_an_optimiser_is_named(config, optimiser, words):
    config.optimizer.name = use(optimiser)
    with pytest.raises(Refusal, match=f"{place(optimiser)}: .*{words}"):
        common.fit(config, Sine)


@pytest.mark.parametrize("name", ["noisy_sgd", use(optax.adam, mu_dtype="bfloat16")], ids=["keys", "bfloat16"])
def test_any_state_is_saved_and_resumed(config, name):
    config.optimizer.name = name
    common.fit(config, Sine)
    config.total_step = 10
    assert common.fit(config, Sine).step == 10


def test_a_transform_is_cast_back_and_leaves_its_input_and_the_other_draws_alone():
    def brighter(example, rng):
        example["mask"][0] = 9
        return example | {"image": example["image"] * 1.5 + 0 * rng.random(), "gain": 1.5}

    example = {"image": np.array([1, 101, 200], np.uint8), "mask": np.zeros(2, np.int32)}
    rng = np.random.default_rng(0)
    result = apply_transforms([use(brighter)], example, rng)
    assert result["image"].tolist() == [2, 152, 255] and result["image"].dtype == np.uint8
    assert result["gain"].dtype == np.float32 and not example["mask"].any()
    assert rng.random() == np.random.default_rng(0).random()


@pytest.mark.parametrize(
    ("transform", "words"),
    [
        (lambda example, rng: None, "must return the example"),
        (lambda example, rng: {}, "without 'x'"),
        (lambda example, rng: {"x": example["x"] * np.nan}, "NaN"),
        (lambda example, rng: {"x": example["x"][None]}, "changed the shape"),
        (lambda example, rng: example | {"who": "me"}, "no array of numbers"),
    ],
)
def test_a_mistake_in_a_transform_is_named(transform, words):
    with pytest.raises(Refusal, match=f"{place(transform)}: .*{words}"):
        apply_transforms([use(transform)], {"x": np.ones(2, np.float32)}, np.random.default_rng(0))


def test_a_transform_that_workers_cannot_get_is_named():
    lock = threading.Lock()

    def locked(example, rng):
        with lock:
            return example

    piece: Piece = use(locked)
    with pytest.raises(Refusal, match=f"{place(locked)}: locked can't be pickled"):
        trial.require_picklable({"augment.transforms.0": piece})


class FlaxNorm(Sine):
    def build_model(self, rngs):
        return nnx.Sequential(nnx.BatchNorm(1, momentum=0.5, rngs=rngs), nnx.Linear(1, 1, rngs=rngs))


def test_flaxs_batch_norm_is_scored_with_the_running_statistics_that_are_stored(config, caplog):
    run = common.fit(config, FlaxNorm)
    assert "Flax's BatchNorm" in caplog.text
    dev = wave(64, seed=1)
    one_by_one = np.concatenate([run.model(x[None])[0] for x in dev["x"]])
    assert run.metrics["error"] == pytest.approx(np.abs(one_by_one - dev["y"]).mean(), rel=1e-5)
    assert run.model.layers[0].var[...] > 1.5  # It starts at 1, and the data's is 3.


def test_flaxs_dropout_is_refused_with_what_to_use(config):
    class FlaxDropout(Sine):
        def build_model(self, rngs):
            return nnx.Sequential(nnx.Linear(1, 1, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))

    with pytest.raises(Refusal, match=r"random key in layers\.1.*common\.layers\.dropout"):
        common.fit(config, FlaxDropout)


def test_the_manual_shows_the_example_task_as_it_is():
    assert toy.manual_code("docs/research.md", "class Sine") in (ROOT / "examples/own_task.py").read_text()


def test_a_runs_model_is_its_own_after_the_workdir_has_trained_on(config):
    first = common.fit(config, Sine)
    config.total_step = 16
    assert common.fit(config, Sine).best_step == 16
    dev = wave(64, seed=1)
    assert np.abs(first.model(dev["x"])[:, 0] - dev["y"]).mean() == pytest.approx(first.metrics["error"], rel=1e-5)


def test_a_signal_after_the_last_step_still_stops_the_program(config, monkeypatch):
    read_back = journal.read_back
    monkeypatch.setattr(journal, "read_back", lambda *given: signal.raise_signal(signal.SIGTERM) or read_back(*given))
    with pytest.raises(common.Stopped, match="is finished"):
        common.fit(config, Sine)


def test_a_fault_in_the_loader_saves_the_steps_before_it(config):
    class Failing(common.ArrayBatches):
        def plan(self, index):
            if index == 6 and Path(config.workdir, "config.json").exists():
                raise Refusal("my transform failed.")
            return super().plan(index)

    def make_task(config, examples):
        task = Sine(config, examples)
        task.batches = Failing(wave(512, seed=0), 16)
        return task

    with pytest.raises(Refusal, match="my transform failed"):
        common.fit(config, make_task)
    assert max(toy.saved_steps(Path(config.workdir))) == 6


def test_a_name_can_replace_a_piece_and_the_fields_beside_it_keep_their_types(config):
    config.optimizer.name = use(lion, decay=0.1)
    config.optimizer.name = "sgd"
    config.optimizer.no_decay = "*.bias"
    with pytest.raises(Refusal, match=r"config.optimizer.no_decay must be a list"):
        common.fit(config, Sine)


def test_a_misspelt_field_of_an_unlocked_config_is_refused(config):
    config.learning_rte = 0.5
    with pytest.raises(Refusal, match=r"Did you mean config.learning_rate\?"):
        common.fit(config, Sine)


def test_a_section_that_is_assigned_in_part_gets_the_other_defaults_and_no_misspelt_field(config):
    config.optimizer = dict(name="lion")
    assert recipes.from_program(config)[0].optimizer.clip_norm == 5
    config.average = dict(emma=0.9, best=1)
    with pytest.raises(Refusal, match=r"Did you mean config.average.ema\?"):
        recipes.from_program(config)


def test_another_task_in_the_same_workdir_gets_a_warning(config, caplog):
    common.fit(config, Sine)
    common.fit(config, WithTerms)
    assert re.search("trained by the task Sine .*, and this one is WithTerms", caplog.text)


def test_the_runs_of_a_sweep_leave_no_compiled_step_behind(config, tmp_path):
    counts = []
    for seed in range(2):
        config.update(seed=seed, workdir=str(tmp_path / str(seed)))
        common.fit(config, Sine)
        gc.collect()
        counts.append(len(jax.devices()[0].client.live_executables()))
    assert counts[1] <= counts[0]
