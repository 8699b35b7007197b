"""Data that goes away in the middle of a run, through the toy task's command."""

import os
import signal
import subprocess

import numpy as np
import pytest

from common.data import outages, workers
from common.io.errors import BadFile
from common.runs.checkpoint import Checkpoints
from common.training.log_interval import LogInterval
from tests import toy
from tests.toy import last_weights, on_step, saved_steps

PATIENT = "--config.data.outage_seconds=600"


def while_waiting(monkeypatch, *actions):
    """Each pause of a wait does the next of `actions`, and takes no time."""
    left = list(actions)

    def wait(_):
        left.pop(0)()
        return True

    monkeypatch.setattr(outages.Outage, "wait", wait)


def assert_same_end(tmp_path):
    np.testing.assert_equal(last_weights(tmp_path / "run"), last_weights(tmp_path / "unbroken"))
    assert toy.untimed_lines(tmp_path / "run") == toy.untimed_lines(tmp_path / "unbroken")


@pytest.mark.parametrize(("split", "message"), [("train", "204 of 204 examples broke"), ("dev", "a dev example broke")])
def test_lost_data_stops_the_run_with_a_checkpoint_and_it_ends_as_an_unbroken_one(
    toy_train, tmp_path, monkeypatch, split, message
):
    """All that the run reads is under a tenth of the corpus."""
    flags = toy.write_points(tmp_path / "data", 1200), "--config.data.examples=1200", "--json"
    expected = toy_train(*flags, name="unbroken").json
    with monkeypatch.context() as patch:
        on_step(patch, 5, lambda: (tmp_path / "data" / split).rename(tmp_path / "away"))
        assert message in toy_train(*flags, status=2).err
    assert 5 <= saved_steps(tmp_path / "run")[-1] < 12
    (tmp_path / "away").rename(tmp_path / "data" / split)
    assert toy_train(*flags).json == expected | {"workdir": str(tmp_path / "run")}
    assert_same_end(tmp_path)


@pytest.mark.parametrize("split", ["train", "dev"])
def test_a_short_outage_is_waited_out_even_if_the_files_come_back_one_by_one(toy_train, tmp_path, monkeypatch, split):
    flag = toy.write_points(tmp_path / "data")
    toy_train(flag, name="unbroken")
    files = sorted((tmp_path / "data" / split).iterdir())
    on_step(monkeypatch, 2, lambda: [file.unlink() for file in files])
    while_waiting(monkeypatch, *(file.touch for file in files))
    assert "waiting up to 600 s" in toy_train(flag, PATIENT).err
    assert_same_end(tmp_path)


def test_a_signal_ends_the_wait_with_a_checkpoint(toy_train, tmp_path, monkeypatch):
    flag = toy.write_points(tmp_path / "data")
    on_step(monkeypatch, 2, (tmp_path / "data/dev/point9.txt").unlink)
    while_waiting(monkeypatch, lambda: os.kill(os.getpid(), signal.SIGTERM))
    assert toy_train(flag, PATIENT, "--json", status=75).json["step"] == 4
    assert saved_steps(tmp_path / "run") == [4] and not Checkpoints(tmp_path / "run").scored()


def test_one_broken_file_weighs_as_many_examples_as_it_holds(toy_train, monkeypatch):
    load = toy.Points.load

    def from_one_recording(self, item, rng):
        if self.seed is not None and item.number < 8:
            raise BadFile("long.wav", "missing file", "it is gone.")
        return load(self, item, rng)

    monkeypatch.setattr(toy.Points, "load", from_one_recording)
    assert "8 of 22 examples broke" in toy_train(status=2).err


def test_a_batch_of_nothing_but_broken_files_is_not_a_step(toy_train, monkeypatch):
    add = LogInterval.add
    losses = []

    def spy(self, step, report, *rest):
        losses.append(float(report.loss))
        add(self, step, report, *rest)

    monkeypatch.setattr(LogInterval, "add", spy)
    toy_train("--batch_size=1", "--config.model.norm=false", "--config.data.broken=3", "--total_step=22", "--devices=0")
    assert len(losses) == 22 and min(losses) > 0


def test_training_and_every_evaluation_share_one_set_of_workers(toy_train, tmp_path, monkeypatch):
    toy_train(name="unbroken")
    started = []
    popen = subprocess.Popen

    def spy(command, **options):
        started.append(command)
        return popen(command, **options)

    monkeypatch.setattr(subprocess, "Popen", spy)
    monkeypatch.setattr(workers, "read_here", None)  # Nothing may be read in this process.
    toy_train("--config.loader.workers=1")
    assert sum("common.data.workers" in str(command) for command in started) == 1
    assert_same_end(tmp_path)
