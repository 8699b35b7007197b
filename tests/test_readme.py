"""The README's commands as it types them, in an empty folder, with flags added that make training tiny.

A tiny model of Keel's own lies on disk under each hub name, so nothing is fetched.
"""

import importlib
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image

from asr import demo
from asr.audio.files import read_audio
from asr.inference import recognizer
from asr.text.vocabulary import Vocabulary
from segmentation.inference import segmenter
from tests.conftest import ROOT
from tests.test_onnx import DS2, LABELS, VIT, random_model
from tests.toy import manual_code

SCENES = dict(name="mlp", backbone="dinov2", width=8, vit=VIT)
SHORT = ["--total_step=2", "--devices=0", "--batch_size=2"]
TINY = {
    "asr.train": [
        *SHORT,
        "--config.data.buckets=1",
        *(f"--config.model.{k}={v}" for k, v in (DS2 | {"rnn_layers": 1}).items()),
    ],
    "segmentation.train": [
        *SHORT,
        *(f"--config.model.{name}={SCENES[name]}" for name in ("name", "backbone", "width")),
    ],
}


def lay_out_a_users_files():
    clips = [json.loads(line) for line in demo.TRAIN.read_text().splitlines()[:4]]
    lines = [json.dumps(clip | {"audio_filepath": str(demo.FOLDER / clip["audio_filepath"])}) for clip in clips]
    Path("train.jsonl").write_text("\n".join(lines[:3]))
    Path("test.jsonl").write_text(lines[3])
    for name in "one.wav", "two.mp3", "talk.mp3":
        soundfile.write(name, read_audio(str(demo.FOLDER / clips[0]["audio_filepath"]), 16000), 16000)
    (data := Path("data/mine")).mkdir(parents=True)
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(4, 48, 64, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(data / f"{number}.jpg")
        Image.fromarray(pixels[..., 0] // 100).save(data / f"{number}.png")
    (data / "train.txt").write_text("0.jpg 0.png\n1.jpg 1.png\n2.jpg 2.png")
    (data / "val.txt").write_text("3.jpg 3.png")
    shutil.copy(data / "0.jpg", "one.jpg")
    Path("facebook").mkdir(), Path("timm").mkdir()
    symbols = Vocabulary.from_texts(["ab c"]).assets()
    random_model(Path("facebook/wav2vec2-base-960h"), "ds2", DS2 | {"rnn_layers": 1}, symbols, recognizer.restore)
    random_model(Path("timm/resnet18.a1_in1k"), "deeplab", SCENES, {"labels": LABELS.to_json()}, segmenter.restore)


def test_every_command_runs_and_so_does_the_python(keel, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lay_out_a_users_files()
    lines = re.findall(r"^python -m .*", (ROOT / "README.md").read_text().replace("\\\n", ""), re.M)
    assert len(lines) >= 12
    for _, _, module, *argv in (shlex.split(line, comments=True) for line in lines):
        assert keel(importlib.import_module(module), *argv, *TINY.get(module, [])).out
    for made in "runs/speech/report.html", "runs/images/report.html", "comparison.html", "out/one.png":
        assert Path(made).stat().st_size
    exec(manual_code("README.md", "asr.load"), names := {})
    assert isinstance(names["text"], str)
    np.testing.assert_array_equal(names["classes"], Image.open("out/one.png"))


def test_every_link_in_the_manual_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        prose = re.sub("```.*?```", "", page.read_text(), flags=re.S)
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, file, anchor)
