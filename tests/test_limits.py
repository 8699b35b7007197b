"""Small inputs that would take gigabytes are refused by name, and long ones show progress."""

import logging
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import tifffile
from PIL import Image

import asr
import segmentation
from asr import check, train, transcribe
from asr.audio import files as audio
from asr.data.batches import EvaluationBatches
from asr.data.datasets import read_references
from common.io import heartbeat
from common.io.errors import Refusal
from segmentation import evaluate, predict
from segmentation import train as train_scenes
from segmentation.data.blocks import Blocks
from segmentation.inference.predictor import Inference
from tests.asr.test_commands import CLIPS, manifest
from tests.conftest import ROOT
from tests.models import scenes_export, speech_export


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    return speech_export(tmp_path_factory.mktemp("speech") / "model")


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return scenes_export(tmp_path_factory.mktemp("scenes") / "model")


def test_audio_that_claims_one_hertz(keel, speech, tmp_path):
    soundfile.write(tmp_path / "slow.wav", np.zeros(30), 1)
    error = keel(transcribe, f"--model={speech}", tmp_path / "slow.wav", status=2).err
    assert "slow.wav: its header states a sample rate of 1 Hz, outside the limits of 1,000 to" in error
    with pytest.raises(Refusal, match="sample rate of 16 Hz"):
        asr.load(speech).transcribe(np.zeros(30), sample_rate=16)


def test_a_transcript_that_no_one_could_say_in_the_time(keel, speech, tmp_path):
    good = manifest(tmp_path / "train.jsonl", CLIPS[:2])
    dev = manifest(tmp_path / "dev.jsonl", [CLIPS[2], CLIPS[3] | {"text": "ab" * 450_000}])
    error = keel(check, f"--manifest={good}", f"--dev_manifest={dev}", status=2).err
    assert "dev.jsonl:2" in error and "900,000 characters, over the limit of 1," in error

    # Where a set may have one such, it is counted, but no batch makes room for it.
    model = asr.load(speech)
    utterances, _ = read_references(str(dev), model.config.data, model.normalize)
    batches = EvaluationBatches(utterances, model.frontend, model.vocabulary, buckets=1, devices=1)
    assert len(batches.plan(0).blank["labels"]) < 100


def test_an_image_of_one_vast_side(keel, scenes, tmp_path):
    Image.new("L", (3_000_000, 1)).save(tmp_path / "strip.png")
    error = keel(predict, f"--model={scenes}", f"--output_dir={tmp_path / 'out'}", tmp_path / "strip.png", status=2).err
    assert "strip.png: 3,000,000 x 1 is over the limit of 200,000 pixels a side" in error
    with pytest.raises(Refusal, match="200,000 pixels a side"):
        segmentation.load(scenes).predict(np.zeros((1, 200_001), np.uint8))


def vast_tiff(path, **tags):
    """A few bytes whose header claims more."""
    tifffile.imwrite(path, np.zeros((16, 16, 2), np.uint16), planarconfig="contig", tile=(16, 16), metadata=None)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for name, value in tags.items():
            tiff.pages.first.tags[name].overwrite(value)


def test_vast_images_and_labels_are_refused_under_a_cap_on_memory(tmp_path):
    images = {
        "over the limit of 150,000,000 pixels": dict(ImageWidth=60_000, ImageLength=60_000),
        "over the limit of 1,024 bands": dict(SamplesPerPixel=5000, BitsPerSample=16),
        "over the limit of 2,000,000,000 values": dict(
            ImageWidth=9000, ImageLength=9000, SamplesPerPixel=200, BitsPerSample=16
        ),
        "its tiles are larger": dict(TileWidth=2**16, TileLength=2**16),
    }
    labels = {
        "nested over 32 deep": ("1.json", '{"shapes": ' + "[" * 10**6),
        "over the limit of 2,000,000,000 for JSON": ("1.json", None),
        "longer than 1,000,000 characters": ("1.txt", "0" + " 0.5" * 10**6),
    }
    for number, tags in enumerate(images.values()):
        (tmp_path / str(number)).mkdir()
        vast_tiff(tmp_path / f"{number}/1.tif", **tags)
        Image.new("L", (16, 16)).save(tmp_path / f"{number}/1_mask.png")
    for number, (name, text) in enumerate(labels.values(), len(images)):
        (tmp_path / str(number)).mkdir()
        Image.new("L", (16, 16)).save(tmp_path / f"{number}/1.jpg")
        with (tmp_path / str(number) / name).open("w") as file:
            file.write(text) if text else file.truncate(2**31)  # Sparse.
    program = f"""
import resource, psutil
from configs import deeplab
from segmentation.data.splits import load_data

most = psutil.Process().memory_info().data + 2**28
resource.setrlimit(resource.RLIMIT_DATA, (most, most))
for number in range({len(images) + len(labels)}):
    settings = deeplab.get_config().data
    settings.path = f"{tmp_path}/{{number}}"
    print(load_data(settings).findings.problems[0])
"""
    ran = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    for cause, line in zip(images | labels, ran.stdout.splitlines(), strict=True):
        assert cause in line


def test_a_thin_image_goes_in_blocks_by_the_size_that_it_is_padded_to():
    assert Blocks().are_needed(1, 200_000) and not Blocks().are_needed(1, 100_000)


def test_a_vast_window(keel, scenes, tmp_path):
    flags = f"--model={scenes}", "--window=100000"
    assert "at most 4,096" in keel(predict, *flags, f"--output_dir={tmp_path}", "image.png", status=2).err
    assert "--window=100000 can't be used" in keel(evaluate, *flags, f"--dataset_path={tmp_path}", status=2).err


@pytest.mark.parametrize(
    ("command", "field"),
    [
        (train, "features.sample_rate"),
        (train, "features.window_ms"),
        (train, "features.mels"),
        (train, "model.rnn_layers"),
        (train, "data.buckets"),
        (train, "augment.time_masks"),
        (train_scenes, "inference.window"),
        (train_scenes, "model.vit.layers"),
        (train_scenes, "model.rates"),
    ],
)
def test_a_vast_setting(keel, command, field):
    error = keel(command, f"--config.{field}=1000000000", status=2).err
    assert f"config.{field} must be" in error and "at most" in error


@pytest.mark.parametrize(("limit", "used", "option"), [("RLIMIT_AS", "vms", "-v"), ("RLIMIT_DATA", "data", "-d")])
def test_the_room_under_ulimit_is_what_can_be_allocated(limit, used, option):
    program = f"""
import mmap, resource, psutil
from common.hardware.capacity import host_room

most = psutil.Process().memory_info().{used} + 2**27
resource.setrlimit(resource.{limit}, (most, most))
room = host_room()
mmap.mmap(-1, room.size - 2**22, mmap.MAP_PRIVATE).close()
print(room.source)
mmap.mmap(-1, room.size + 2**22, mmap.MAP_PRIVATE)
"""
    ran = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert f"ulimit {option}" in ran.stdout and "Cannot allocate memory" in ran.stderr


@pytest.fixture
def progress(monkeypatch, caplog):
    monkeypatch.setattr(heartbeat, "QUIET_SECONDS", 0)
    caplog.set_level(logging.INFO, "keel")
    return caplog


@pytest.mark.parametrize("window", [(), (16, 24)])
def test_a_long_prediction_counts_its_passes(progress, window):
    shapes = []

    def run(image, shape):
        shapes.append(shape)
        return np.ones((*image.shape[:2], 2), np.float32)

    inference = Inference(window, scales=(0.5, 1.0), flip=True, model=Blocks(5000, 64, 4))
    inference.classify(run, np.zeros((70, 150, 3), np.uint8))
    assert len(progress.messages) == len(shapes) > 8
    assert progress.messages[-1] == f"Image of 150 x 70: {len(shapes)}/{len(shapes)} passes  ETA 0:00:00"


def test_long_audio_counts_its_seconds(progress, tmp_path):
    soundfile.write(tmp_path / "talk.wav", np.zeros(16000 * 100, np.int16), 16000)
    list(audio.stream_clip(audio.Clip(str(tmp_path / "talk.wav")), 16000))
    assert ["talk.wav: 66/100 s of audio" in line for line in progress.messages] == [True, False]
