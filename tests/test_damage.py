"""Whatever is done to a field of a stored file, a command ends with status 0 or 2, and never with a traceback."""

import contextlib
import io
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import asr
import segmentation
from asr import train, transcribe
from asr.decoding.options import Search
from asr.decoding.stored import write_search
from asr.inference import recognizer
from asr.text.vocabulary import Vocabulary
from common import report
from common.cli import command
from common.io.errors import Refusal
from common.runs import averaging
from common.runs.checkpoint import Checkpoint, Checkpoints
from common.runs.stored import read_weights
from segmentation import predict
from segmentation import train as train_scenes
from tests import toy
from tests.asr.test_commands import CLIPS
from tests.models import scenes_export, speech_export
from tests.test_onnx import CONFORMER, DS2, WAV2VEC2, random_model

CLIP = CLIPS[0]["audio_filepath"]
GONE, DEEP = "<gone>", "<deep>"
VALUES = [
    *(GONE, DEEP, None, True, 0, -1, 3, 10**9, 10**400, 0.5, -0.5, 1e300, float("nan"), float("inf")),
    *("", "16", "a.b:c", "\0", "\ud800", "~no-such-user/a", "n" * 300),
    *([], [0], ["a"], [[]], [None], {}, {"a": 1}, {"a.b": 1}),
]


def places(value, path=()):
    """Of the value itself and all that is in it, and of a new key in each object. A list's first item stands for it."""
    yield path
    if isinstance(value, dict):
        yield (*path, "extra")
        for key, item in value.items():
            yield from places(item, (*path, key))
    elif isinstance(value, list) and value:
        yield from places(value[0], (*path, 0))


def damage(file, path, value):
    parent = holder = [json.loads(file.read_text())]
    *above, last = 0, *path
    for key in above:
        parent = parent[key]
    parent[last] = value
    if value == GONE:
        del parent[last]
    text = json.dumps(holder[0]) if holder else ""
    file.write_text(text.replace(f'"{DEEP}"', "[" * 100_000 + "]" * 100_000))


@contextlib.contextmanager
def damaged(original, data):
    """A copy, with one field of one file changed."""
    files = sorted(str(file.relative_to(original)) for file in original.rglob("*.json"))
    file = data.draw(st.sampled_from([file for file in files if "/weights/" not in file and "/optimizer/" not in file]))
    path = data.draw(st.sampled_from(list(places(json.loads((original / file).read_text())))))
    with tempfile.TemporaryDirectory() as parent:
        folder = shutil.copytree(original, Path(parent, "model"))
        damage(folder / file, path, data.draw(st.sampled_from(VALUES)))
        yield folder


def status(module, *argv):
    """A bug's exception comes through."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return command.run(module.main, module.FLAGS, "", list(map(str, argv)), takes_arguments=True)


def as_workdir(export, folder):
    """With two scored checkpoints, of which one has a config of its own, and their mean."""
    shutil.copytree(export, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    damage(folder / "model.json", ["weights_sha256"], GONE)
    damage(folder / "config.json", ["average", "best"], 2)
    checkpoints = Checkpoints(folder)
    for step in 1, 2:
        checkpoints.save(Checkpoint(step, {"weights": read_weights(export)}, {"score": step, "metrics": {}}), 2)
    checkpoints.wait()
    shutil.copy(folder / "config.json", folder / "checkpoints/2")
    averaging.write_record(folder, [2, 1], {"score": 3, "metrics": {}})


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    speech_export(folder / "speech-export")
    scenes_export(folder / "scenes-export")
    (folder / "words.txt").write_text("ab\nc\n")
    write_search(folder / "speech-export/decoder", Search(lexicon=str(folder / "words.txt"), hotwords=("c",)), {})
    labels = {"names": ["a", "b", "c"], "ignore_index": 9, "table": {"1": 0}, "palette": ["#000000"] * 3}
    damage(folder / "scenes-export/model.json", ["assets", "labels"], labels)
    for task in "speech", "scenes":
        as_workdir(folder / f"{task}-export", folder / f"{task}-workdir")
    Image.fromarray(np.zeros((20, 20, 3), np.uint8)).save(folder / "image.png")
    return folder


@pytest.fixture(scope="module")
def finished_run(keel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy") / "run"
    keel(toy.train, f"--workdir={folder}", "--total_step=1", "--devices=0")
    return folder


@pytest.mark.parametrize("name", ["speech-export", "speech-workdir", "scenes-export", "scenes-workdir"])
def test_opening_and_using_a_damaged_model(models, name):
    def use(folder):
        if name.startswith("speech"):
            return status(transcribe, f"--model={folder}", CLIP)
        return status(predict, f"--model={folder}", f"--output_dir={models / 'out'}", models / "image.png")

    @settings(max_examples=20)
    @given(st.data())
    def holds(data):
        with damaged(models / name, data) as folder:
            assert use(folder) in (0, 2)

    assert use(models / name) == 0
    holds()


def test_resuming_and_reporting_a_damaged_run(toy_train, tmp_path):
    flags = "--total_step=3", "--config.eval_every=1", "--config.average.best=2", "--devices=0"
    toy_train(*flags)
    assert (tmp_path / "run/average.json").exists()

    @settings(max_examples=12)
    @given(st.data(), st.booleans())
    def holds(data, longer):
        with damaged(tmp_path / "run", data) as folder:
            assert status(report, folder, f"--output={tmp_path / 'report.html'}") in (0, 2)
            more = ["--total_step=4"] if longer else []
            assert status(toy.train, f"--workdir={folder}", *flags, *more) in (0, 2)

    holds()


@pytest.mark.parametrize(
    ("file", "path", "value"),
    [
        ("model.json", ["examples"], GONE),
        ("model.json", ["total_steps"], "16"),
        ("model.json", ["memory", "micro_batches"], None),
        ("config.json", ["init_from_pretrained_model"], GONE),
        ("checkpoints/1/checkpoint.json", ["notes", "score"], "16"),
        ("checkpoints/1/checkpoint.json", ["notes", "metrics", "error"], GONE),
    ],
)
def test_resuming_names_the_damaged_file(toy_train, finished_run, tmp_path, file, path, value):
    folder = shutil.copytree(finished_run, tmp_path / "run")
    damage(folder / file, path, value)
    error = toy_train("--total_step=1", "--devices=0", status=2).err
    assert Path(file).name in error and "damaged" in error


@pytest.mark.parametrize("task", ["speech", "scenes"])
@pytest.mark.parametrize("kind", ["export", "workdir"])
@pytest.mark.parametrize(
    ("file", "path", "value", "message"),
    [
        ("config.json", [], {}, "it has no task"),
        ("config.json", ["model"], GONE, "it has no model"),
        ("config.json", ["model", "dropout"], "16", 'model.dropout must be a number, not "16"'),
        ("config.json", ["model"], DEEP, "nested over 32 deep"),
        ("config.json", ["extra"], json.loads("[" * 40 + "]" * 40), "nested over 32 deep"),
        ("model.json", ["assets"], GONE, "it has no assets"),
        ("model.json", ["assets"], {}, "it has no assets."),
    ],
    ids=["empty", "no model", "text for a number", "very deep", "deep", "no assets", "empty assets"],
)
def test_the_refusal_names_the_file_and_the_field(keel, models, tmp_path, task, kind, file, path, value, message):
    folder = shutil.copytree(models / f"{task}-{kind}", tmp_path / "model")
    for copy in folder.rglob(file):
        damage(copy, path, value)
    with pytest.raises(Refusal, match=f"{file}.* is damaged: .*{message}"):
        (asr if task == "speech" else segmentation).load(folder)
    flags = [train] if task == "speech" else [train_scenes, "--dataset_path=."]
    error = keel(*flags, f"--init_from_pretrained_model={folder}", f"--workdir={tmp_path / 'new'}", status=2).err
    assert file in error and message in error


def test_a_fine_tuning_run_does_not_follow_its_own_damaged_config(keel, models, tmp_path):
    folder = shutil.copytree(models / "scenes-workdir", tmp_path / "run")
    damage(folder / "config.json", ["init_from_pretrained_model"], "gone")
    damage(folder / "config.json", ["model", "pixel_std"], [])
    flags = f"--workdir={folder}", "--init_from_pretrained_model=gone", "--dataset_path=."
    assert "is damaged: config.model.pixel_std must be" in keel(train_scenes, *flags, status=2).err


def test_a_sentencepiece_model_must_be_that_of_the_symbols(tmp_path):
    assets = Vocabulary.from_texts(["one two three"], "sentencepiece", size=16).assets()
    folder = random_model(tmp_path / "model", "ds2", DS2, assets, recognizer.restore)
    assert asr.load(folder).vocabulary.model
    for value in "", "not base64", assets["sentencepiece"][:200]:
        damage(folder / "model.json", ["assets", "sentencepiece"], value)
        with pytest.raises(Refusal, match=r"assets\.sentencepiece must be"):
            asr.load(folder)


def test_a_users_class_that_fails_on_a_damaged_field_is_refused(models, tmp_path):
    folder = shutil.copytree(models / "speech-export", tmp_path / "model")
    damage(folder / "config.json", ["model", "name"], "asr.models:DeepSpeech2")
    damage(folder / "config.json", ["model", "conv_kernels"], [[5.0, 5.0], [5.0, 5.0]])
    with pytest.raises(Refusal, match=r"DeepSpeech2 can't be made from the config\.json"):
        asr.load(folder)


@pytest.mark.parametrize(("recipe", "fields"), [("conformer", CONFORMER), ("wav2vec2", WAV2VEC2), ("semi_an4", DS2)])
def test_the_other_families_fields_are_checked_too(tmp_path, recipe, fields):
    assets = Vocabulary.from_texts(["ab c"]).assets()
    config = random_model(tmp_path / "model", recipe, fields, assets, recognizer.restore) / "config.json"
    whole = config.read_text()
    assert asr.load(config.parent).config.model.name == json.loads(whole)["model"]["name"]
    for field in json.loads(whole)["model"]:
        config.write_text(whole)
        damage(config, ["model", field], {"a": 1})
        with pytest.raises(Refusal, match=f"model.{field} must be"):
            asr.load(config.parent)
