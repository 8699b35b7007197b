"""The writer's three commands, on papers whose abstracts repeat a word that only their title has."""

import importlib.util
import json
import math
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from common import Refusal
from examples.paper_writer import evaluate, recipe, train, write
from examples.paper_writer.flags import open_writer, writer_flags
from tests import toy

ROOT = Path(__file__).parents[2]
TINY = (
    "--lower 1 --word_dim 16 --hop 1 --freq 3 --config.model.attention_width=8 --config.data.buckets=1 --batch_size=8"
)
SHORT = "--num_epochs 12 --lr_rate 0.03 --config.eval_epochs=0 --config.checkpoint_every=30 --gpu 0 --devices=0,1"
UNUSED = "--h 8 --pre_emb vectors.txt --load --cont --model best.pth.tar"
BAD_LINE = 41
KILLED_AT_STEP_35 = """
import os, runpy, signal, sys, time
from common.training.log_interval import LogInterval

def add(self, step, *rest, add=LogInterval.add):
    while step == 35:
        if os.path.isdir(sys.argv[-1] + "/checkpoints/30"):
            signal.raise_signal(signal.SIGKILL)
        time.sleep(0.01)
    add(self, step, *rest)

LogInterval.add = add
runpy.run_module("examples.paper_writer.train", run_name="__main__")
"""


def paper(drug):
    return {"title": ["Does", drug, "work", "?"], "terms": ["Humans"], "abs": ["We", "think", drug, "works", "."]}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("papers")
    for split, count in ("train", BAD_LINE - 1), ("valid", 2), ("test", 2):  # One a device, as for a title: one shape.
        lines = [json.dumps(paper(f"<i>{split}{number}")) for number in range(count)]
        (folder / f"{split}.txt").write_text("\n".join(lines + ["{"] * (split == "train")))
    return folder


@pytest.fixture(scope="module")
def flags(data):
    return ["--data_path", str(data), *TINY.split(), *SHORT.split()]


@pytest.fixture(scope="module")
def trained(keel, flags, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("writer")
    return workdir, keel(train, *flags, *UNUSED.split(), "--model_dp", workdir, "--json")


def as_in_the_manual(module, **paths):
    """The manual's arguments for a command, with other values for the flags that name paths."""
    line = re.search(f"^python -m {module.__name__} (.*)", (ROOT / "docs/paper-writer.md").read_text(), re.M)[1]
    return [*shlex.split(line), *(f"--{flag}={path}" for flag, path in paths.items())]


def test_training_names_the_device_and_the_bad_line_and_writes_a_report(trained, data):
    workdir, ran = trained
    assert "Devices: 2 CPU devices" in ran.err
    assert f"{data}/train.txt:{BAD_LINE}: it is not JSON" in ran.err
    assert ran.json["step"] == 60 and ran.json["perplexity"] < 1.2
    assert re.findall(r"Note: --(\w+)=.* changes nothing", ran.err) == ["cont", "model", "load", "h", "pre_emb"]
    page = (workdir / "report.html").read_text()
    assert "unigram_perplexity" in page and "<p>we think &lt;i&gt;valid1 works .</p>" in page


def test_a_killed_run_resumes_bit_identically(keel, trained, flags, tmp_path):
    arguments = [*flags, "--model_dp", str(tmp_path)]
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_STEP_35, *arguments], cwd=ROOT, timeout=300)
    assert killed.returncode == -signal.SIGKILL
    assert "Resuming from step 30" in keel(train, *arguments, "--cont").err
    weights = [toy.last_weights(workdir, "paper_writer") for workdir in (tmp_path, trained[0])]
    jax.tree.map(np.testing.assert_array_equal, *weights)


def test_changed_data_and_wrong_flags_are_refused(keel, trained, flags, data, tmp_path):
    (tmp_path / "valid.txt").write_text(json.dumps(paper("other")))
    (tmp_path / "train.txt").write_text((data / "train.txt").read_text())
    assert "new or changed" in keel(train, *flags, "--data_path", tmp_path, "--model_dp", trained[0], status=2).err
    arguments = as_in_the_manual(train, data_path=data, model_dp=tmp_path / "run")
    assert f"train.txt:{BAD_LINE}" in keel(train, *arguments, "--config.data.max_unusable=0", status=2).err
    assert "--hop=0 can't be used" in keel(train, *arguments, "--hop=0", status=2).err
    assert "given as --data_path" in keel(train, status=2).err
    assert "--config.model.copy=True" in keel(train, "--help").out


def test_a_title_with_an_invented_word_yields_a_text_that_uses_it(keel, trained):
    arguments = [*as_in_the_manual(write, model=trained[0]), "--devices=0,1"]
    assert keel(write, *arguments, "--title=Does Zorblax work?", "--terms=Humans").out == "we think zorblax works .\n"
    assert "--title has no words" in keel(write, *arguments, "--title= ", status=2).err


@pytest.mark.parametrize(
    ("mean", "given", "limits"),
    [
        (42, [], (21, 150)),
        (5, [], (4, 150)),
        (42, ["--max_len=20"], (10, 20)),
        (42, ["--min_len=0"], (0, 150)),
        (42, ["--min_len=151"], None),
    ],
)
def test_a_text_has_at_least_half_the_words_of_the_mean_abstract(monkeypatch, mean, given, limits):
    stored = SimpleNamespace(config=recipe.get_config(), assets={"counts": [10, 7, 10 * mean - 7]})
    monkeypatch.setattr("common.cli.load", lambda *_: stored)
    values = writer_flags()
    values(["write", "--model=m", *given])
    if limits:
        assert open_writer(values)[1] == (4, *limits)
    else:
        with pytest.raises(Refusal, match="--min_len=151 is more than"):
            open_writer(values)


def test_evaluate_scores_the_texts_and_the_baselines(keel, trained, data):
    pytest.importorskip("sacrebleu")
    arguments = as_in_the_manual(evaluate, model=trained[0], data_path=data)
    scores = keel(evaluate, *arguments, "--devices=0,1").json
    assert (scores["papers"], scores["bleu"], scores["rouge_l"]) == pytest.approx((2, 1, 1))
    assert scores["title_rouge_l"] == pytest.approx(4 / 9)  # Two words of four, and of five.
    assert scores["perplexity"] == pytest.approx(trained[1].json["perplexity"], rel=1e-4)
    assert scores["unigram_perplexity"] == pytest.approx((6 * 40 + 10) / 41)
    assert (
        f"train.txt:{BAD_LINE}: it is not JSON" in keel(evaluate, *arguments, "--split=train", status=2).json["error"]
    )


def test_bleu_and_rouge_are_those_of_a_worked_case_in_any_script():
    pytest.importorskip("sacrebleu")
    scores = evaluate.overlap(["α β γ δ ζ".split()], ["α β γ δ ε ζ".split()])  # noqa: SIM905
    bleu = math.exp(1 - 6 / 5) * (5 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** (1 / 4)
    assert scores == pytest.approx({"bleu": bleu, "rouge_l": 2 * 5 / (5 + 6)})


def test_evaluate_names_the_extra_that_it_needs(keel, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "'.[writer]'" in keel(evaluate, "--model=m", "--data_path=d", status=2).err
