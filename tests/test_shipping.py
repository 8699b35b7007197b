"""Exports, the Python interface, and a user's own model class."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import soxr
from PIL import Image

import asr
import segmentation
from asr import export, train, transcribe
from asr.audio.files import read_audio
from asr.decoding.options import Search
from asr.decoding.stored import write_search
from asr.inference import recognizer
from asr.text.vocabulary import Vocabulary
from common.io.errors import Refusal
from segmentation import export as export_scenes
from segmentation.inference import segmenter
from tests.asr.test_commands import CLIPS, manifest
from tests.conftest import ROOT
from tests.test_onnx import DS2, LABELS, VIT, random_model
from tests.toy import last_weights, manual_code

CLIP = CLIPS[0]["audio_filepath"]


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    assets = Vocabulary.from_texts(["ab c"]).assets()
    return random_model(tmp_path_factory.mktemp("speech") / "model", "ds2", DS2, assets, recognizer.restore)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    fields, assets = dict(name="mlp", backbone="dinov2", vit=VIT, width=8), {"labels": LABELS.to_json()}
    return random_model(tmp_path_factory.mktemp("scenes") / "model", "deeplab", fields, assets, segmenter.restore)


def test_a_file_and_its_samples_in_any_form_give_one_text(speech, tmp_path):
    model, pcm = asr.load(speech), (read_audio(CLIP, 16000) * 32767).astype(np.int16)
    soundfile.write(file := tmp_path / "clip.wav", pcm, 16000)
    assert (text := model.transcribe(file))
    assert model.transcribe([str(file), pcm, pcm / 32768, np.stack([pcm, pcm], 1)]) == [text] * 4
    soundfile.write(file, fast := soxr.resample(pcm / 32768, 16000, 44100), 44100, "FLOAT")
    assert model.transcribe(fast, sample_rate=44100) == model.transcribe(file)
    for bad, message in (np.stack([pcm, pcm]), "time, channels"), (pcm * np.nan, "finite"), ("gone.wav", "missing"):
        with pytest.raises(Refusal, match=message):
            model.transcribe(bad)
    with pytest.raises(Refusal, match="int64"):
        model.transcribe(pcm.astype(int))
    with pytest.raises(Refusal, match="Did you mean beam"):
        asr.load(speech, bem=3)


def test_an_image_and_its_pixels_give_one_prediction(keel, scenes, tmp_path):
    keel(export_scenes, f"--model={scenes}", f"--output_dir={tmp_path / 'out'}")
    pixels, model = np.random.default_rng(0).integers(256, size=(40, 50, 3), dtype=np.uint8), segmentation.load(scenes)
    Image.fromarray(pixels).save(file := tmp_path / "image.png")
    expected = model.predict(pixels)
    assert expected.shape == (40, 50) and expected.std() > 0
    rgba = np.dstack([pixels, pixels[..., 0]])
    for classes in segmentation.load(tmp_path / "out").predict([file, pixels.astype(float), rgba]):
        np.testing.assert_array_equal(classes, expected)
    for bad, message in (pixels / 255, "Scale them"), (pixels.T, "height, width, 3"):
        with pytest.raises(Refusal, match=message):
            model.predict(bad)


def test_an_export_takes_the_decoder_along_and_replaces_only_an_export(keel, speech, tmp_path):
    source, flag = shutil.copytree(speech, tmp_path / "source"), f"--output_dir={tmp_path / 'out'}"
    (words := tmp_path / "words.txt").write_text("ab\nc\n")
    write_search(source / "decoder", Search(lexicon=str(words), beam=7), {"tuned_on": str(tmp_path)})
    keel(export, f"--model={source}", flag)
    shutil.rmtree(source)
    assert str(asr.load(tmp_path / "out").decoder.options) == "beam 7, a lexicon"
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in tmp_path.glob("out/**/*.json"))
    keel(export, f"--model={speech}", flag)
    assert str(asr.load(tmp_path / "out").decoder) == "greedy"

    for name in "weights.safetensors", "config.json":
        (tmp_path / name).write_text("mine")
        assert f"{name} that is not" in keel(export, f"--model={speech}", f"--output_dir={tmp_path}", status=2).err
    assert "holds an exported model" in keel(train, f"--workdir={tmp_path / 'out'}", status=2).err
    assert (tmp_path / "config.json").read_text() == "mine"


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("weights.safetensors", lambda data: data[:-4] + b"0000", "damaged"),
        ("model.json", lambda data: data.replace(b'"format": 1', b'"format": 99'), "format 99"),
        ("config.json", lambda data: data[:50], "not JSON"),
        ("config.json", lambda data: data.replace(b'"deepspeech2"', b'"os:system"'), "no nnx.Module"),
    ],
)
def test_a_damaged_or_newer_export_is_refused(keel, speech, tmp_path, file, change, message):
    path = shutil.copytree(speech, tmp_path / "model") / file
    path.write_bytes(change(path.read_bytes()))
    assert message in keel(transcribe, f"--model={path.parent}", CLIP, status=2).err


def test_the_manuals_own_model_trains_ships_and_loads_without_a_trace(keel, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_recipe.py").write_text(manual_code("docs/research.md", "class Mixer"))
    clips = manifest(tmp_path / "clips.jsonl", CLIPS[:3])
    data = f"--train_manifest={clips}", f"--dev_manifest={clips}", "--config.data.buckets=1", "--devices=0"
    keel(train, "--config=my_recipe.py", *data, "--total_step=2")
    assert "dense.kernel" in last_weights("runs/my_recipe", "asr")
    keel(export, "--model=runs/my_recipe", "--output_dir=out")
    keel(export, "--model=out", "--output_dir=out", "--format=onnx")
    assert "clips.jsonl" not in (tmp_path / "out/config.json").read_text()
    (tmp_path / "moved").mkdir()
    moved = shutil.copy("my_recipe.py", "moved")
    assert "Already trained" in keel(train, f"--config={moved}", *data, "--total_step=2").err
    assert "Starting from out" in keel(train, "--init_from_pretrained_model=out", *data, "--dry_run").err

    # Elsewhere, the class is found beside the program, but never inside the export.
    (away := tmp_path / "away").mkdir()
    shutil.move("my_recipe.py", "out")
    assert "holds code" in keel(transcribe, "--model=out", CLIP, status=2).err
    shutil.move("out/my_recipe.py", away)
    program = f"""
import json, logging, sys
import asr, jax
from absl import flags
settings = dict(jax.config.values)
texts = [asr.load(path).transcribe({CLIP!r}) for path in ("../runs/my_recipe", "../out")]
keel = logging.getLogger("keel")
changed = [name for name, value in settings.items() if jax.config.values[name] != value]
print(json.dumps([texts, flags.FLAGS.is_parsed(), len(logging.root.handlers + keel.handlers), changed]))
"""
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    ran = subprocess.run(
        [sys.executable, "-c", program, "--not_ours"], cwd=away, env=env, capture_output=True, text=True
    )
    assert not ran.stderr
    texts, *traces = json.loads(ran.stdout)
    assert texts[0] == texts[1] != "" and traces == [False, 0, []]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gone.py:Net", "can't be loaded"),
        ("asr.models:Confomer", "Did you mean Conformer"),
        ("asr.models:Conformer", "Make the two agree"),
    ],
)
def test_a_class_that_will_not_do_is_refused(keel, tmp_path, name, message):
    assert message in keel(train, f"--config.model.name={name}", f"--workdir={tmp_path}", status=2).err
