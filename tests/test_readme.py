"""The README's commands, trainers included, and its Python. `.ci/wheel` also runs this, on a wheel with no extras."""

import runpy
from pathlib import Path

import numpy as np
from PIL import Image

import asr
from tests.test_manual import SPEECH, Command, follow, is_run, write_corpus, write_model  # noqa: F401
from tests.toy import manual_code


def test_every_command_runs_and_so_does_the_python(follow, write_model):  # noqa: F811
    write_model(Path("facebook/dinov2-small"), Command("segmentation.train", []))  # configs/auto.py chooses it.
    commands = follow("README.md")
    assert sum(is_run(command, "README.md") for command in commands) >= 12
    for made in "runs/speech/report.html", "runs/images/report.html", "comparison.html", "out/one.png":
        assert Path(made).stat().st_size
    exec(manual_code("README.md", "asr.load"), names := {})
    assert isinstance(names["text"], str)
    np.testing.assert_array_equal(names["classes"], Image.open("out/one.png"))


def test_the_research_example_trains_with_its_term(tmp_path, monkeypatch, capsys):
    def tiny_fit(config, fit=asr.fit):
        config.update(total_step=2, batch_size=2, devices=(0,))
        config.model.update(SPEECH)
        config.data.update(train_manifest=["train.jsonl"], buckets=1)
        return fit(config)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(asr, "fit", tiny_fit)
    write_corpus(Path("train.jsonl"))
    Path("research.py").write_text(manual_code("README.md", "asr.fit"))
    runpy.run_path("research.py", run_name="__main__")
    assert float(capsys.readouterr().out) >= 0
    assert "loss_blank" in Path("runs/blank/metrics.jsonl").read_text()
