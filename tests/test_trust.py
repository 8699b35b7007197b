"""Code that came inside a model's folder runs only if the user says so."""

import gzip
import importlib
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import asr
import segmentation
from asr import align, check, evaluate, export, train, transcribe, tune
from asr.task import SpeechTask
from common.config import classes, trust
from common.config.trust import UntrustedCode
from common.data.examples import ExampleIndex
from common.io.errors import Refusal
from common.runs.stored import open_model
from configs import ds2
from segmentation import evaluate as evaluate_scenes
from segmentation import export as export_scenes
from segmentation import predict
from segmentation import train as train_scenes
from tests import toy
from tests.asr.test_commands import CLIPS, manifest
from tests.models import scenes_export, speech_export

CLIP = CLIPS[0]["audio_filepath"]
CODE = """
import os
from asr.models import DeepSpeech2 as Speech
from segmentation.models import MLP as Head

os.environ["KEEL_TEST_RAN"] = __file__
"""


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    speech_export(folder / "speech")
    scenes_export(folder / "scenes")
    return folder


@pytest.fixture(autouse=True)
def ran(tmp_path, monkeypatch):
    """Tells which copy of the code has been imported, if any."""
    monkeypatch.setenv("KEEL_TEST_RAN", "")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend("")  # As `python -m` does.
    monkeypatch.setattr(sys, "path_importer_cache", {})
    yield lambda: os.environ["KEEL_TEST_RAN"]
    classes.import_source.cache_clear()
    for name in [name for name in sys.modules if name.split(".")[0] in ("m", "theirs", "sub")]:
        del sys.modules[name]


def name_class(folder, name, field="name"):
    config = json.loads((folder / "config.json").read_text())
    config["model"][field] = name
    (folder / "config.json").write_text(json.dumps(config))


def write_code(path):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(CODE)
    importlib.invalidate_caches()
    return path.absolute()


@pytest.fixture
def theirs(exports, tmp_path):
    return shutil.copytree(exports / "speech", tmp_path / "theirs")


@pytest.mark.parametrize(
    ("source", "file", "working_folder"),
    [
        ("{theirs}/m.py", "m.py", "."),
        ("theirs/m.py", "m.py", "."),
        ("{theirs}/sub/../m.py", "m.py", "."),
        ("theirs/sub/m.py", "sub/m.py", "."),
        ("link/m.py", "m.py", "."),
        ("theirs.m", "m.py", "."),
        ("theirs.sub.m", "sub/m.py", "."),
        ("theirs", "__init__.py", "."),
        ("m.py", "m.py", "theirs"),
        ("m", "m.py", "theirs"),
        ("m", "m/__init__.py", "theirs"),
        ("../m.py", "m.py", "theirs/sub"),
        ("/their/machine/m.py", "m.py", "theirs"),
        ("/their/machine/m.py", "m/__init__.py", "theirs"),
        ("/their/machine/m.py", "m.py", "."),
        ("m", "m.py", "."),
    ],
)
def test_however_the_config_names_it(theirs, tmp_path, monkeypatch, ran, source, file, working_folder):
    (theirs / "sub").mkdir()
    (tmp_path / "link").symlink_to(theirs)
    code = write_code(theirs / file)
    name_class(theirs, f"{source.format(theirs=theirs)}:Speech")
    monkeypatch.chdir(working_folder)
    for spec in theirs, tmp_path / "link", f"file://{theirs}":
        with pytest.raises(UntrustedCode, match=rf"(?s){Path(file).name}.*--trust_code.*trust_code=True"):
            asr.load(spec)
    assert not ran()
    asr.load(theirs, trust_code=True)
    assert code.samefile(ran())
    with pytest.raises(UntrustedCode):
        asr.load(theirs)


def test_through_links_in_either_direction(theirs, tmp_path, ran):
    (theirs / "m.py").symlink_to(write_code("unpacked/m.py"))
    (tmp_path / "through.py").symlink_to(theirs / "m.py")
    (tmp_path / "into.py").symlink_to(write_code(theirs / "sub/m.py"))
    for source in "theirs/m.py", "through.py", "into.py":
        name_class(theirs, f"{source}:Speech")
        with pytest.raises(UntrustedCode):
            asr.load(theirs)
    assert not ran()


@pytest.mark.parametrize("source", ["{here}/m.py", "m.py", "m", "/old/machine/m.py", "theirs-code/m.py"])
def test_a_users_own_code_needs_no_flag_and_wins_over_a_copy_inside(theirs, tmp_path, ran, source):
    for folder in tmp_path, tmp_path / "theirs-code", theirs:
        write_code(folder / "m.py")
    name_class(theirs, f"{source.format(here=tmp_path)}:Speech")
    asr.load(theirs)
    assert ran() and not Path(ran()).absolute().is_relative_to(theirs)


@pytest.mark.parametrize("field", ["name", "backbone"])
def test_a_segmenters_head_and_backbone(exports, tmp_path, ran, field):
    folder = shutil.copytree(exports / "scenes", tmp_path / "theirs")
    name_class(folder, f"{write_code(folder / 'm.py')}:Head", field)
    with pytest.raises(UntrustedCode, match=f"config.model.{field}"):
        segmentation.load(folder)
    assert not ran()
    if field == "name":
        assert segmentation.load(folder, trust_code=True).labels.names and ran()


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        (transcribe, f"--model=theirs {CLIP}"),
        (align, f"--model=theirs --text=a {CLIP}"),
        (evaluate, "--model=theirs --manifest=clips.jsonl"),
        (tune, "--model=theirs --manifest=clips.jsonl"),
        (export, "--model=theirs --output_dir=out"),
        (check, "--manifest=clips.jsonl --config.init_from_pretrained_model=theirs"),
        (train, "--init_from_pretrained_model=theirs"),
        (predict, "--model=theirs --output_dir=out image.png"),
        (evaluate_scenes, "--model=theirs --dataset_path=."),
        (export_scenes, "--model=theirs --output_dir=out"),
        (train_scenes, "--init_from_pretrained_model=theirs --dataset_path=."),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_every_command_refuses_and_has_the_flag(keel, exports, tmp_path, ran, command, flags):
    folder = shutil.copytree(exports / ("speech" if command.__name__.startswith("asr") else "scenes"), "theirs")
    name_class(Path(folder), f"{write_code('theirs/m.py')}:Speech")
    manifest(tmp_path / "clips.jsonl", CLIPS[:1])
    error = keel(command, *flags.split(), status=2).err
    assert "m.py" in error and "--trust_code" in error and not ran()
    assert "trust_code" in command.FLAGS


def test_the_flag_lasts_for_one_command(keel, theirs, ran):
    name_class(theirs, f"{write_code(theirs / 'm.py')}:Speech")
    keel(export, "--model=theirs", "--output_dir=out", "--trust_code")
    assert ran()
    keel(export, "--model=theirs", "--output_dir=out", status=2)


def test_a_workdirs_checkpoints_and_resuming_it(toy_train, tmp_path):
    toy_train("--total_step=4")
    run = tmp_path / "run"
    code = write_code(run / "m.py")
    shutil.copy(run / "config.json", run / "checkpoints/4")
    name_class(run / "checkpoints/4", f"{code}:Speech")
    for suffix in "", ":best", ":last", ":4":
        with pytest.raises(UntrustedCode):
            open_model(f"{run}{suffix}", "toy")
    assert "--trust_code" in toy_train("--total_step=4", status=2).err
    with trust.trusting(True):
        assert open_model(str(run), "toy").config.model.name == f"{code}:Speech"


def test_a_run_whose_own_recipe_lies_in_its_workdir_needs_no_flag(toy_train, tmp_path):
    recipe = tmp_path / "run/recipe.py"
    recipe.parent.mkdir()
    recipe.write_text(Path(toy.__file__).read_text().replace('name="toy"', 'name=f"{__file__}:Model"'))
    toy_train(f"--config={recipe}", "--total_step=4")
    moved = recipe.parent.rename(tmp_path / "moved")
    assert "Already trained" in toy_train(f"--config={moved}/recipe.py", "--total_step=4", name="moved").err
    with pytest.raises(UntrustedCode):
        open_model(str(moved), "toy")


def test_a_tokeniser_is_vetted_whatever_task_the_config_claims(tmp_path):
    write_code("theirs/m.py")
    with pytest.raises(UntrustedCode):
        trust.admit_classes(tmp_path / "theirs", {"task": "other", "tokens": {"kind": "theirs/m.py:Tokens"}})


def test_a_models_config_cannot_allow_the_commands_of_a_list(theirs):
    config = json.loads((theirs / "config.json").read_text())
    config["data"]["allow_commands"] = True
    (theirs / "config.json").write_text(json.dumps(config))
    Path("dev").mkdir()
    Path("dev/wav.scp").write_text("one touch marker |\n")
    Path("dev/text").write_text("one a\n")
    with pytest.raises(Refusal, match="allow_commands"):
        asr.load(theirs).evaluate("dev")
    assert not Path("marker").exists()


@pytest.mark.parametrize(
    ("change", "message"), [({"file": "touch marker", "command": True}, "allow_commands"), ({"what": 1}, "damaged")]
)
def test_a_stored_index_of_examples_runs_no_command(tmp_path, change, message):
    config = ds2.get_config()
    clips = (str(manifest(tmp_path / "clips.jsonl", CLIPS[:2])),)
    config.data.update(train_manifest=clips, dev_manifest=clips)
    SpeechTask(config, index := ExampleIndex())
    lines = gzip.decompress(index.contents()).decode().splitlines()
    name, fields = json.loads(lines[0])
    stored = "\n".join([*lines, json.dumps([name, fields | change])])
    with pytest.raises(Refusal, match=message):
        SpeechTask(config, ExampleIndex("another", lambda: stored))
    assert not Path("marker").exists()
