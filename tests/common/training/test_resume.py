"""Damage, full disks, buckets and changing data, through the toy task's command."""

import errno
import json
import os
import shutil
import signal
import threading

import fsspec
import numpy as np
import orbax.checkpoint as ocp
import pytest

from common.io.errors import Refusal
from common.runs import stored
from common.runs.checkpoint import Checkpoints
from common.training import memory
from tests import toy
from tests.toy import last_weights, on_step, saved_steps


def flip_a_bit(checkpoint):
    """In every file that holds arrays, since not all of them are read."""
    for path in (checkpoint / "weights").rglob("d/*"):
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)


def wrong_checksum(checkpoint):
    record = json.loads((checkpoint / "checkpoint.json").read_text())
    record["checksums"]["optimizer"] ^= 1
    (checkpoint / "checkpoint.json").write_text(json.dumps(record))


def truncate(checkpoint):
    for path in checkpoint.rglob("*"):
        if path.is_file():
            os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize(
    "damage", [flip_a_bit, wrong_checksum, truncate, lambda path: shutil.rmtree(path / "optimizer")]
)
def test_a_damaged_newest_checkpoint_falls_back_to_the_one_before(toy_train, tmp_path, damage):
    toy_train()
    unbroken = last_weights(tmp_path / "run")
    lines = toy.untimed_lines(tmp_path / "run")
    damage(tmp_path / "run/checkpoints/12")
    ran = toy_train()
    assert "warning: the checkpoint" in ran.err and "Resuming from step 8" in ran.err
    np.testing.assert_equal(last_weights(tmp_path / "run"), unbroken)
    assert toy.untimed_lines(tmp_path / "run") == lines
    assert len(list(tmp_path.glob("run/checkpoints/damaged-12-*"))) == 1


def test_with_every_checkpoint_damaged_nothing_is_overwritten(toy_train, tmp_path):
    toy_train()
    truncate(tmp_path / "run/checkpoints")
    assert "So is every other" in toy_train(status=2).err
    assert saved_steps(tmp_path / "run") == [4, 8, 12] and toy.metrics_lines(tmp_path / "run", "eval")


@pytest.mark.parametrize("name", ["model.json", "checkpoints/12/checkpoint.json"])
def test_a_newer_format_is_refused_and_not_taken_for_damage(toy_train, tmp_path, name):
    toy_train()
    path = tmp_path / "run" / name
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    assert "has format 99" in toy_train(status=2).err
    with pytest.raises(Refusal, match="Upgrade Keel"):
        stored.open_model(str(tmp_path / "run"), "toy")


def test_a_full_disk_loses_nothing_already_saved(toy_train, tmp_path, monkeypatch):
    toy_train(name="unbroken")
    save = ocp.Checkpointer.save
    calls = iter(range(99))

    def fill_up(self, folder, **options):
        if next(calls) == 4:  # After the trial save, half-way through the second checkpoint.
            raise ValueError(f"RESOURCE_EXHAUSTED: Failed writing: {os.strerror(errno.ENOSPC)}")
        save(self, folder, **options)

    with monkeypatch.context() as patch:
        patch.setattr(ocp.Checkpointer, "save", fill_up)
        assert "Free some space" in toy_train("--config.keep_checkpoints=1", status=2).err
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["4"]
    toy_train()
    np.testing.assert_equal(last_weights(tmp_path / "run"), last_weights(tmp_path / "unbroken"))


def test_steps_go_on_while_a_checkpoint_is_written(toy_train, monkeypatch):
    save = ocp.Checkpointer.save
    stepped = threading.Event()

    def slow_save(self, folder, **options):
        assert "trial" in options["args"].item or stepped.wait(30)
        save(self, folder, **options)

    monkeypatch.setattr(ocp.Checkpointer, "save", slow_save)
    on_step(monkeypatch, 7, stepped.set)
    assert toy_train("--json").json["step"] == 12


def test_the_clock_takes_checkpoints_and_ends_a_job(toy_train, tmp_path):
    toy_train("--config.checkpoint_minutes=1e-9", "--config.keep_checkpoints=99", name="clocked")
    assert saved_steps(tmp_path / "clocked") == list(range(1, 13))
    assert [toy_train("--max_minutes=1e-9", "--json", status=75).json["step"] for _ in range(3)] == [1, 2, 3]
    toy_train()
    assert toy.untimed_lines(tmp_path / "run") == toy.untimed_lines(tmp_path / "clocked")


def test_a_run_resumes_on_other_devices_along_the_same_curve(toy_train, tmp_path):
    toy_train("--config.micro_batches=2", name="unbroken")
    for devices in "0", "0,1,2":
        toy_train("--config.micro_batches=2", f"--devices={devices}", "--max_minutes=1e-9", status=75)
    toy_train("--config.micro_batches=2", "--devices=2,3")
    toy.assert_close(last_weights(tmp_path / "run"), last_weights(tmp_path / "unbroken"))


def test_a_bucket_works_as_a_workdir(keel, toy_train, tmp_path):
    """fsspec's store in memory stands in for gs://, which goes through the same interface."""
    toy_train(name="unbroken")
    bucket = f"memory:/{tmp_path}/run"
    flags = f"--workdir={bucket}", "--config.keep_checkpoints=2"
    fsspec.filesystem("memory").pipe(f"{tmp_path}/run/checkpoints/1/weights/half-uploaded", b"")
    keel(toy.train, *flags, "--max_minutes=1e-9", status=75)
    fsspec.filesystem("memory").pipe(f"{tmp_path}/run/checkpoints/4/weights/half-uploaded", b"")
    assert "Resuming from step 1" in keel(toy.train, *flags).err
    np.testing.assert_equal(last_weights(bucket), last_weights(tmp_path / "unbroken"))
    fsspec.filesystem("memory").get(f"{tmp_path}/run", f"{tmp_path}/copy", recursive=True)
    assert toy.untimed_lines(tmp_path / "copy") == toy.untimed_lines(tmp_path / "unbroken")
    assert saved_steps(tmp_path / "copy") == [8, 12]


def test_memory_that_runs_out_all_the_same_is_explained(toy_train, tmp_path, monkeypatch):
    def exhaust():
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 123 bytes.")

    on_step(monkeypatch, 6, exhaust)
    ran = toy_train(status=2)
    assert "memory ran out, though a step was sized at about" in ran.err and "--memory_limit=" in ran.err
    assert saved_steps(tmp_path / "run") == [4]


@pytest.mark.parametrize("step", [4, 12])
def test_a_signal_cuts_an_evaluation_short_and_the_next_job_makes_it_up(toy_train, tmp_path, monkeypatch, step):
    expected = toy_train("--json", name="unbroken").json
    score = toy.Scorer.score
    scored = []

    def signal_on_the_way(self, *example):
        scored.append(example)
        if len(scored) == 11 * (step // 4 - 1) + 1:
            signal.raise_signal(signal.SIGTERM)
        return score(self, *example)

    with monkeypatch.context() as patch:
        patch.setattr(toy.Scorer, "score", signal_on_the_way)
        assert toy_train("--json", status=75).json["step"] == step
    assert len(scored) % 11 and saved_steps(tmp_path / "run")[-1] == step
    assert toy_train("--json").json == expected | {"workdir": str(tmp_path / "run")}
    assert toy.untimed_lines(tmp_path / "run") == toy.untimed_lines(tmp_path / "unbroken")
    assert "score" in Checkpoints(tmp_path / "run").notes(step)


def test_a_fault_of_the_disk_is_not_taken_for_damage(toy_train, tmp_path, monkeypatch):
    toy_train()

    def fail(*_, **__):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    monkeypatch.setattr(ocp.Checkpointer, "restore", fail)
    assert "Stale file handle" in toy_train(status=2).err and saved_steps(tmp_path / "run") == [4, 8, 12]


def test_a_step_that_the_compiler_gives_up_on_is_made_to_fit(toy_train, monkeypatch):
    sizes = memory.step_bytes
    calls = iter(range(99))

    def exhaust_twice(compiled):
        if next(calls) < 2:
            raise RuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm.")
        return sizes(compiled)

    monkeypatch.setattr(memory, "step_bytes", exhaust_twice)
    plan = toy_train("--dry_run", "--json", "--devices=0").json["memory"]
    assert plan["remat"] and plan["micro_batches"] > 1
