import json
import shutil

import numpy as np
import pytest

from common.io.errors import Refusal
from common.runs.stored import open_model
from tests.toy import assert_close, last_weights, metrics_lines, saved_steps

EVERY = "--config.checkpoint_every=1", "--config.keep_checkpoints=9"


def test_the_model_is_the_moving_average_of_the_weights_that_training_would_have_had_anyway(toy_train, tmp_path):
    toy_train("--total_step=6", *EVERY, name="plain")
    toy_train("--total_step=6", *EVERY, "--config.average.ema=0.3")
    expected = open_model(f"{tmp_path / 'run'}:1", "toy").arrays
    for step in range(2, 7):
        decay = min(0.3, step / (9 + step))
        now = open_model(f"{tmp_path / 'plain'}:{step}", "toy").arrays
        expected = {name: decay * expected[name] + (1 - decay) * now[name] for name in now}
    assert_close(last_weights(tmp_path / "run"), expected, 1e-5)
    assert metrics_lines(tmp_path / "run", "eval") != metrics_lines(tmp_path / "plain", "eval")


def test_a_run_with_a_moving_average_resumes_exactly(toy_train, tmp_path):
    flags = "--total_step=6", "--config.average.ema=0.9"
    toy_train(*flags, name="whole")
    for _ in range(2):
        toy_train(*flags, "--max_minutes=1e-9", status=75)
    toy_train(*flags)
    np.testing.assert_equal(last_weights(tmp_path / "run"), last_weights(tmp_path / "whole"))


def test_the_best_checkpoints_are_kept_and_their_mean_is_the_model_only_if_it_does_as_well(toy_train, tmp_path):
    flags = "--total_step=9", "--config.eval_every=1", "--config.keep_checkpoints=1", "--config.average.best=3"
    data = toy_train(*flags, "--json").json
    run = tmp_path / "run"
    best = sorted(line["step"] for line in sorted(metrics_lines(run, "eval"), key=lambda line: line["error"])[:3])
    assert data["average"]["steps"] == best and set(saved_steps(run)) == {*best, 9}
    each = [open_model(f"{run}:{step}", "toy").arrays for step in best]
    mean = {name: np.mean([arrays[name] for arrays in each], 0) for name in each[0]}
    assert_close(open_model(f"{run}:average", "toy").arrays, mean, 1e-6)
    assert data["average"]["used"] == (data["average"]["metrics"]["error"] <= data["error"])
    record = json.loads((run / "average.json").read_text())
    for score, name in (0, "average"), (-99, data["best_step"]):
        (run / "average.json").write_text(json.dumps(record | {"score": score}))
        assert open_model(str(run), "toy").name == f"{run}:{name}"


def test_one_best_checkpoint_has_no_mean(toy_train, tmp_path):
    toy_train("--total_step=2")
    with pytest.raises(Refusal, match=r"average\.best"):
        open_model(f"{tmp_path / 'run'}:average", "toy")


def test_a_damaged_checkpoint_costs_only_the_mean(toy_train, tmp_path):
    flags = "--total_step=3", "--config.eval_every=1", "--config.average.best=3"
    toy_train(*flags)
    shutil.rmtree(tmp_path / "run/checkpoints/1/weights")
    assert "are not averaged" in toy_train(*flags).err
