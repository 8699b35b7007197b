"""Status 0 means that the model opens in a new process, and scores what the run said that it scores.

Each task's run goes through one accident after another. Whenever it ends with status 0, its workdir and its data are
copied, and at the end a new process evaluates every copy.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from asr import lm as build_lm
from asr import train as speech_train
from benchmarks import drill, drill_data
from segmentation import train as scene_train
from tests.toy import on_step, saved_steps

EVALUATE_EACH = """
import importlib, json, sys
from common import command
evaluate = importlib.import_module(sys.argv[1] + ".evaluate")
for argv in json.loads(sys.argv[2]):
    assert command.run(evaluate.main, evaluate.FLAGS, "", [*argv, "--json"]) == 0
"""


class Story:
    def __init__(self, keel, monkeypatch, folder, train, flags):
        self.keel = keel
        self.monkeypatch = monkeypatch
        self.folder = folder
        self.train = train
        self.workdir = folder / "run[lr=1e-3]"
        self.task = train.__name__.partition(".")[0]
        fields = [*drill.SMALL[self.task], "eval_every=2", "data.outage_seconds=0", "loader.prefetch=1"]
        self.flags = [f"--workdir={self.workdir}", "--batch_size=3", "--devices=0", "--json", *flags]
        self.flags += [f"--config.{field}" for field in fields]
        self.claims = []

    def fails(self, *flags, accident):
        """The `accident` comes at step 3. Returns the message."""
        with self.monkeypatch.context() as patch:
            on_step(patch, 3, accident)
            return self.keel(self.train, *self.flags, *flags, status=2).json["error"]

    def succeeds(self, *flags, dev, accident=lambda: None):
        """`dev` is the flag that evaluates on the run's first dev set, within the data's folder."""
        with self.monkeypatch.context() as patch:
            on_step(patch, 3, accident)
            said = self.keel(self.train, *self.flags, *flags).json
        copy = self.folder / f"copy[{len(self.claims)}]"
        shutil.copytree(self.workdir, copy / "run")
        shutil.copytree(self.folder / "data", copy / "data")
        argv = [f"--model={copy / 'run'}", dev.format(data=copy / "data"), "--devices=0"]
        if "decoder" in said:
            self.claims.append((argv, said["decoder"]))
            argv = [*argv, "--decoder=greedy"]
        self.claims.append((argv, {name: said[name] for name in ("wer", "cer", "miou", "loss") if name in said}))
        return said

    def check_claims(self):
        command = [sys.executable, "-c", EVALUATE_EACH, self.task, json.dumps([argv for argv, _ in self.claims])]
        ran = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
        assert ran.returncode == 0, ran.stderr
        for line, (argv, said) in zip(ran.stdout.splitlines(), self.claims, strict=True):
            assert {name: json.loads(line)[name] for name in said} == pytest.approx(said, rel=1e-4), argv


def test_speech(keel, monkeypatch, tmp_path):
    data = tmp_path / "data"
    train_flag, dev_flag = drill_data.write_speech(data)
    (data / "other.jsonl").write_text("".join((data / "train.jsonl").read_text().splitlines(keepends=True)[:4]))
    other_flag = f"--dev_manifest={data / 'other.jsonl'}"
    lm = tmp_path / "lm.arpa"
    keel(build_lm, f"--manifest={data / 'train.jsonl'}", f"--output={lm}")
    story = Story(keel, monkeypatch, tmp_path, speech_train, [train_flag, "--config.decoder.beam=2"])
    on_dev = "--manifest={data}/dev.jsonl"
    on_other = "--manifest={data}/other.jsonl"

    with_lm = f"--config.decoder.lm={lm}", "--config.decoder.tune=false", "--total_step=4"
    assert "decoder" in story.succeeds(*with_lm, dev_flag, other_flag, dev=on_dev, accident=lambda: lm.write_text("?"))

    swapped = other_flag, dev_flag, "--allow_config_change"
    assert "decoder" in story.succeeds(*swapped, "--total_step=4", dev=on_other)

    resampled = story.succeeds(*swapped, "--total_step=6", "--config.features.sample_rate=8000", dev=on_other)
    assert resampled["best_step"] == 6

    shutil.rmtree(story.workdir / "checkpoints")
    clip = next(data.glob("audio/dev-*"))
    again = dev_flag, "--total_step=4"
    assert clip.name in story.fails(*again, accident=lambda: clip.rename(tmp_path / "away"))
    (tmp_path / "away").rename(clip)
    assert "decoder" not in story.succeeds(*again, dev=on_dev)
    story.check_claims()


def test_segmentation(keel, monkeypatch, tmp_path):
    data = tmp_path / "data"
    flags = [*drill_data.write_scenes(data), "--config.model.backbone=benchmarks.drill_data:Backbone"]
    story = Story(keel, monkeypatch, tmp_path, scene_train, flags)
    on_val = "--dataset_path={data}"

    def lose_three_of_four():
        for file in data.glob("*/val/drill/*_00000[123]_*"):
            file.unlink()

    assert "a dev example broke" in story.fails("--total_step=4", accident=lose_three_of_four)
    assert saved_steps(story.workdir) == [2, 4]
    assert story.succeeds("--total_step=4", "--allow_config_change", dev=on_val)["images"] == 1

    recoloured = "--config.model.pixel_mean=0.1,0.2,0.9", "--allow_config_change"
    assert story.succeeds("--total_step=6", *recoloured, dev=on_val)["best_step"] == 6
    story.check_claims()
