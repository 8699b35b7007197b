"""The loop, through the toy task's command."""

import json
import os
import signal
import struct

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

from common.io.errors import Refusal
from common.runs import stored
from tests import toy
from tests.toy import last_weights, on_step, saved_steps


def test_a_run_learns_and_leaves_a_whole_workdir(toy_train, tmp_path):
    ran = toy_train("--total_step=61", "--config.eval_every=30", "--config.log_every=20", "--json")
    assert ran.json["step"] == 61 and ran.json["error"] < 0.8
    for expected in ["4 CPU devices, float32", "49 parameters", "Global batch: 6", "step 40/61", "ETA"]:
        assert expected in ran.err
    assert "\x1b" not in ran.err and "\r" not in ran.err

    lines, evaluations = (toy.metrics_lines(tmp_path / "run", split) for split in ("train", "eval"))
    assert [line["step"] for line in evaluations] == [30, 60, 61] and lines[-1]["step"] == 61
    assert lines[-2]["loss"] < lines[0]["loss"] / 2  # BatchNorm on six rows leaves a floor of noise.
    for line in lines:
        assert line["loss"] == pytest.approx(line["loss_square"] + 0.5 * line["loss_positive"], rel=1e-5)
        assert min(line[name] for name in ("step_seconds", "data_wait_seconds", "learning_rate", "grad_norm")) > 0
    config = json.loads((tmp_path / "run/config.json").read_text())
    assert config["total_step"] == 61 and "jax" in config["versions"]

    records = next((tmp_path / "run").glob("events.out.*")).read_bytes()
    board = {}
    while records:
        (size,) = struct.unpack_from("<Q", records)
        event = Event.FromString(records[12 : 12 + size])
        records = records[16 + size :]
        board |= {(value.tag, event.step): value.simple_value for value in event.summary.value}
    assert board["train/loss", 61] == pytest.approx(lines[-1]["loss"])
    assert board["eval/dev/error", 30] == pytest.approx(evaluations[0]["error"])


@pytest.mark.parametrize(("flags", "steps"), [(["--num_epoch=2"], 8), (["--num_epoch=3", "--batch_size=50"], 3)])
def test_epochs_replace_the_recipes_length_even_for_a_set_under_one_batch(toy_train, flags, steps):
    assert toy_train("--json", *flags).json["step"] == steps


def test_the_last_few_and_the_best_are_kept_and_each_can_be_named(toy_train, tmp_path, monkeypatch):
    errors = iter([5.0, 1.0, 4.0, 3.0, 2.0, 6.0])
    monkeypatch.setattr(toy.Scorer, "metrics", lambda *_: {"error": next(errors)})
    ran = toy_train("--config.eval_every=2", "--config.checkpoint_every=2", "--config.keep_checkpoints=2", "--json")
    run = tmp_path / "run"
    assert saved_steps(run) == [4, 10, 12] and ran.json["best_step"] == 4
    names = [stored.open_model(f"{run}{choice}", "toy").name for choice in ("", ":last", ":10")]
    assert names == [f"{run}:4", f"{run}:12", f"{run}:10"]
    assert not np.array_equal(
        stored.open_model(str(run), "toy").arrays["output.kernel"], last_weights(run)["output.kernel"]
    )
    with pytest.raises(Refusal, match=r"no checkpoint '8'\. Choose from: best, last, 4, 10, 12"):
        stored.open_model(f"{run}:8", "toy")
    with pytest.raises(Refusal, match="a model for toy, not asr"):
        stored.open_model(str(run), "asr")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP])
def test_a_signal_saves_and_the_same_command_ends_as_an_unbroken_run(toy_train, tmp_path, monkeypatch, number):
    monkeypatch.setattr(signal, "getsignal", lambda _: signal.SIG_DFL)  # The tests may run under nohup.
    toy_train(name="unbroken")
    on_step(monkeypatch, 5, lambda: os.kill(os.getpid(), number))
    toy_train(status=75)
    assert saved_steps(tmp_path / "run")[-1] == 5
    assert "Resuming from step 5" in toy_train().err
    np.testing.assert_equal(last_weights(tmp_path / "run"), last_weights(tmp_path / "unbroken"))
    assert toy.untimed_lines(tmp_path / "run") == toy.untimed_lines(tmp_path / "unbroken")
    assert "Already trained" in toy_train().err


def test_a_crash_costs_only_the_steps_since_the_checkpoint_and_repeats_no_line(toy_train, tmp_path, monkeypatch):
    toy_train(name="unbroken")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        on_step(patch, 7, lambda: 1 / 0)
        toy_train()
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "spl')
    assert "Resuming from step 4" in toy_train().err
    assert toy.untimed_lines(tmp_path / "run") == toy.untimed_lines(tmp_path / "unbroken")


def test_another_experiment_does_not_resume_the_first(toy_train, tmp_path):
    toy_train()
    before = (tmp_path / "run/config.json").read_text()
    assert "config.learning_rate: 0.05 -> 0.1" in toy_train("--learning_rate=0.1", status=2).err
    assert "12 -> 8 steps" in toy_train("--total_step=8", status=2).err
    assert (tmp_path / "run/config.json").read_text() == before
    assert "Resuming from step 12" in toy_train("--total_step=14", "--config.log_every=1").err
    assert "Resuming from step 14" in toy_train("--total_step=16", "--seed=1", "--allow_config_change").err


def test_a_dry_run_takes_no_step_and_blocks_no_later_run(toy_train, tmp_path):
    toy_train("--dry_run")
    assert json.loads((tmp_path / "run/data_report.json").read_text())["usable"] == 22
    assert not (tmp_path / "run/checkpoints").exists() and not (tmp_path / "run/metrics.jsonl").exists()
    toy_train("--seed=3")


def test_a_non_finite_step_is_not_applied_and_names_its_examples(toy_train, tmp_path):
    ran = toy_train("--config.data.poisoned=7")
    warnings = [line for line in ran.err.splitlines() if "was not applied" in line]
    assert len(warnings) == 3 and all("point7.txt" in line for line in warnings)
    assert sum(line["skipped_steps"] for line in toy.metrics_lines(tmp_path / "run", "train")) == 3
    assert all(np.isfinite(array).all() for array in last_weights(tmp_path / "run").values())


def test_a_run_of_non_finite_steps_stops_the_job_and_spares_the_checkpoints(toy_train, tmp_path):
    toy_train()
    good = last_weights(tmp_path / "run")
    every = ",".join(map(str, range(22)))
    flags = f"--config.data.poisoned={every}", "--allow_config_change", "--config.keep_checkpoints=1"
    assert "10 steps in a row were not finite" in toy_train("--total_step=50", *flags, status=2).err
    assert saved_steps(tmp_path / "run")[-1] == 12
    np.testing.assert_equal(last_weights(tmp_path / "run"), good)


def test_a_file_that_breaks_is_reported_once_and_too_many_stop_the_run(toy_train, tmp_path):
    assert toy_train("--config.data.broken=3").err.count("warning: point3.txt") == 1
    problems = json.loads((tmp_path / "run/data_report.json").read_text())["problems"]
    assert [(problem["file"], problem["reason"]) for problem in problems] == [("point3.txt", "it is gone.")]
    assert "of 22 examples broke" in toy_train("--config.data.broken=1,2,3,4", name="worse", status=2).err


def test_collapse_is_explained_when_it_lasts(toy_train, monkeypatch):
    verdicts = iter(["all alike", "", "all alike", "all alike", "all alike", ""])
    monkeypatch.setattr(toy.Scorer, "collapse", lambda *_: next(verdicts))
    before, after = toy_train("--config.eval_every=2").err.split("warning: all alike")
    assert "eval at step 8" in before and "eval at step 10" in after


def test_profile_writes_a_trace(toy_train, tmp_path):
    assert "A trace from step 11 on" in toy_train("--profile", "--total_step=20").err
    (trace,) = tmp_path.glob("run/profile/**/*.xplane.pb")
    assert trace.stat().st_size > 1000


def test_freezing_takes_whole_names_and_warns_of_random_weights(toy_train):
    assert "Did you mean hidden?" in toy_train("--freeze=hidde", status=2).err
    assert "nothing to train" in toy_train("--freeze=*", status=2).err
    assert "hidden.kernel at its random start" in toy_train("--freeze=hidden", "--dry_run").err
