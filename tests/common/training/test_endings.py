"""Runs that must not end with status 0, and those that must in spite of an accident."""

import os
import pty
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from common.data import batches
from common.io.storage import open_path
from common.runs import checkpoint
from common.runs.checkpoint import Checkpoint, Checkpoints, Damaged
from common.runs.stored import open_model
from tests import toy
from tests.toy import on_step, saved_steps

ROOT = Path(__file__).parents[3]
ARRAYS = {f"layer{n}": np.random.default_rng(n).random(20_000) for n in range(40)}


def save(workdir, step=1):
    checkpoints = Checkpoints(workdir)
    checkpoints.save(Checkpoint(step, {"weights": ARRAYS}, {}), keep=1)
    checkpoints.wait()
    return checkpoints


@pytest.mark.parametrize("name", ["run[lr=1e-3]", "a\\b", "what? *#%41 {é}", "\udcff"])
def test_a_checkpoint_can_be_read_under_any_path(tmp_path, monkeypatch, name):
    (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / name)
    np.testing.assert_equal(save(Path("run")).read(1, ["weights"]).items["weights"], ARRAYS)


def test_a_bucket_with_brackets_works_and_spares_the_folder_that_it_matches(tmp_path):
    other = save(open_path(f"memory:/{tmp_path}/run1"))
    save(open_path(f"memory:/{tmp_path}/run[1]"))
    ours = save(open_path(f"memory:/{tmp_path}/run[1]"), 2)
    assert ours.steps() == [2] and other.steps() == [1]
    np.testing.assert_equal(ours.read(2, ["weights"]).items["weights"], ARRAYS)


def test_a_damaged_checkpoint_prints_no_traceback(tmp_path, capfd, caplog):
    checkpoints = save(tmp_path)
    for path in tmp_path.glob("checkpoints/1/weights/ocdbt*/d/*"):
        os.truncate(path, path.stat().st_size // 2)
    for _ in range(3):
        with pytest.raises(Damaged):
            checkpoints.read(1, ["weights"])
    assert not capfd.readouterr().err and not caplog.records


def test_saves_that_cannot_be_read_back_are_found_before_the_first_step_and_after_the_last(
    toy_train, tmp_path, monkeypatch
):
    def lose_saves():
        patch.setattr(checkpoint, "save_arrays", lambda folder, _: folder.mkdir())

    with monkeypatch.context() as patch:
        lose_saves()
        assert "can't be read back" in toy_train(status=2).err
    assert not (tmp_path / "run/metrics.jsonl").exists()
    with monkeypatch.context() as patch:
        on_step(patch, 12, lose_saves)
        assert "It is the run's last" in toy_train(status=2).err
    assert toy_train("--json").json["step"] == 12


def test_the_run_reports_the_checkpoint_that_will_open_if_its_best_was_lost(toy_train, tmp_path, monkeypatch):
    errors = iter([1.0, 2.0, 3.0])
    monkeypatch.setattr(toy.Scorer, "metrics", lambda *_: {"error": next(errors)})

    def lose():
        shutil.rmtree(tmp_path / "run/checkpoints/4/weights")
        (tmp_path / "run/model.json").unlink()

    on_step(monkeypatch, 9, lose)
    said = toy_train("--json").json
    assert (said["best_step"], said["error"]) == (8, 2.0)
    assert open_model(str(tmp_path / "run"), "toy").name.endswith(":8")


@pytest.mark.parametrize("steps", [2, 9])
def test_a_run_that_diverged_says_so_each_time(toy_train, tmp_path, steps):
    for _ in range(2):
        assert "the run diverged" in toy_train("--learning_rate=1e20", f"--total_step={steps}", status=2).err
    assert not saved_steps(tmp_path / "run")


@pytest.mark.parametrize(("factor", "steps", "status"), [(np.nan, 1, 0), (np.nan, 2, 2), (1e4, 2, 2), (5, 2, 0)])
def test_only_last_steps_that_diverge_spoil_a_run(toy_train, tmp_path, monkeypatch, factor, steps, status):
    """A signal comes between the last two steps, so that the next job has to remember."""
    assemble = batches.assemble

    def spoilt(points, index, devices, *options):
        loaded = assemble(points, index, devices, *options)
        if points.seed is None or index < 12 - steps:
            return loaded
        rows = loaded.placed.rows | {"y": loaded.placed.rows["y"] * factor}
        return loaded._replace(placed=loaded.placed._replace(rows=rows))

    monkeypatch.setattr(batches, "assemble", spoilt)
    on_step(monkeypatch, 11, lambda: signal.raise_signal(signal.SIGTERM))
    toy_train(status=75)
    assert ("the run diverged" in toy_train(status=status).err) == bool(status)
    assert 8 in saved_steps(tmp_path / "run")


def test_a_dev_score_that_is_no_number_is_never_the_best_and_ends_no_run_well(toy_train, tmp_path, monkeypatch):
    errors = iter([np.nan, 2.0, np.nan])
    monkeypatch.setattr(toy.Scorer, "metrics", lambda *_: {"error": next(errors)})
    assert "its dev error is nan" in toy_train(status=2).err
    assert Checkpoints(tmp_path / "run").scored() == [8]


def test_under_nohup_a_hangup_is_ignored(toy_train, monkeypatch):
    on_step(monkeypatch, 5, lambda: os.kill(os.getpid(), signal.SIGHUP))
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert toy_train("--json").json["finished"]
    finally:
        signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize("connect", [os.pipe, pty.openpty])
def test_a_lost_pipe_or_terminal_changes_no_status(connect):
    program = (
        "import sys; from common import command, console\n"
        "def main(_):\n"
        "    input()\n"
        "    with console.Progress('step', 2) as progress:\n"
        "        console.log.info('a message'); progress.note('a note')\n"
        "    return command.Outcome({}, 'Stopped and saved.', 75)\n"
        "sys.exit(command.run(main, command.new_flags(), ''))"
    )
    ours, theirs = connect()
    with subprocess.Popen(
        [sys.executable, "-c", program], cwd=ROOT, stdin=subprocess.PIPE, stdout=theirs, stderr=theirs
    ) as process:
        os.close(theirs)
        os.close(ours)
        process.communicate(b"\n")
    assert process.returncode == 75


def test_a_log_that_cannot_be_written_for_a_while_loses_no_step_and_no_line(toy_train, tmp_path, monkeypatch):
    toy_train(name="unbroken")
    log = tmp_path / "run/metrics.jsonl"

    def block():
        log.unlink()
        log.mkdir()

    on_step(monkeypatch, 3, block)
    on_step(monkeypatch, 9, log.rmdir)
    assert toy_train().err.count("Training goes on") == 1
    assert toy.untimed_lines(tmp_path / "run") == toy.untimed_lines(tmp_path / "unbroken")


def test_going_on_as_another_model_ranks_no_old_score_and_opens_old_weights_as_they_were(
    toy_train, tmp_path, monkeypatch
):
    errors = iter([1.0, 2.0, 3.0, 9.0])
    monkeypatch.setattr(toy.Scorer, "metrics", lambda *_: {"error": next(errors)})
    toy_train()
    change = "--config.model.name=other", "--allow_config_change"
    assert "none would train with the new settings" in toy_train(*change, status=2).err
    assert toy_train(*change, "--total_step=16", "--config.log_every=1", "--json").json["best_step"] == 16
    old, new = (open_model(f"{tmp_path / 'run'}:{step}", "toy").config for step in (12, 16))
    assert (old.model.name, new.model.name, old.log_every) == ("toy", "other", 1)


def test_another_learning_rate_keeps_the_scores_and_another_dev_set_makes_them_again(toy_train, tmp_path):
    checkpoints = Checkpoints(tmp_path / "run")
    toy_train("--total_step=8")
    flags = "--learning_rate=0.01", "--allow_config_change"
    before = checkpoints.notes(4)
    toy_train(*flags)
    assert checkpoints.notes(4) == before
    said = toy_train(*flags, "--config.data.dev_examples=3", "--json").json
    scores = [checkpoints.notes(step)["metrics"] for step in (4, 8, 12)]
    assert [metrics["marks"] for metrics in scores] == [0b111] * 3
    assert said["error"] == min(metrics["error"] for metrics in scores)


def test_a_new_run_inherits_nothing_from_the_one_whose_checkpoints_were_removed(toy_train, tmp_path):
    run = tmp_path / "run"
    toy_train("--config.average.best=2")
    (run / "decoder").mkdir()
    (run / "decoder/decoder.json").write_text("{}")
    (run / "notes.txt").write_text("mine")
    shutil.rmtree(run / "checkpoints")
    toy_train("--dry_run")
    assert (run / "decoder").exists()
    toy_train("--seed=1")
    assert not (run / "decoder").exists() and not (run / "average.json").exists()
    assert len(list(run.glob("events.out.*"))) == 1 and (run / "notes.txt").exists()


def test_damaged_metrics_of_a_checkpoint_are_refused_by_name(toy_train, tmp_path):
    toy_train("--total_step=1")
    checkpoints = Checkpoints(tmp_path / "run")
    checkpoints.replace_notes(1, checkpoints.notes(1) | {"metrics": {"error": "low"}})
    assert "checkpoints/1/checkpoint.json are damaged" in toy_train(status=2).err
