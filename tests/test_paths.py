"""Paths that the operating system refuses give one message, in every command and in Python."""

import errno
import os

import pytest

import asr
import segmentation
from asr import align, check, evaluate, export, lm, train, transcribe, tune
from common import report
from common.io import os_errors
from common.io.errors import Refusal
from segmentation import check as check_scenes
from segmentation import evaluate as evaluate_scenes
from segmentation import export as export_scenes
from segmentation import predict
from segmentation import train as train_scenes
from tests.asr.test_commands import CLIPS, manifest
from tests.models import scenes_export, speech_export

CLIP = CLIPS[0]["audio_filepath"]
COMMANDS = [
    (transcribe, "--model=BAD CLIP"),
    (transcribe, "--model=speech BAD"),
    (transcribe, "--model=speech --output_dir=BAD CLIP"),
    (transcribe, "--model=speech --lm=BAD CLIP"),
    (transcribe, "--model=speech --decoder=BAD CLIP"),
    (align, "--model=speech --text_file=BAD CLIP"),
    (evaluate, "--model=speech --manifest=BAD"),
    (evaluate, "--model=speech --manifest=clips.jsonl --hypotheses=BAD"),
    (tune, "--model=BAD --manifest=clips.jsonl"),
    (lm, "--text=BAD --output=lm.arpa"),
    (export, "--model=speech --output_dir=BAD"),
    (check, "--manifest=BAD"),
    (check, "--manifest=clips.jsonl --config=BAD"),
    (train, "--workdir=BAD"),
    (train, "--init_from_pretrained_model=BAD"),
    (predict, "--model=BAD --output_dir=out image.png"),
    (predict, "--model=scenes --output_dir=BAD image.png"),
    (predict, "--model=scenes --output_dir=out BAD"),
    (evaluate_scenes, "--model=scenes --dataset_path=BAD"),
    (export_scenes, "--model=BAD --output_dir=out"),
    (check_scenes, "--dataset_path=BAD"),
    (train_scenes, "--dataset_path=. --workdir=BAD"),
    (report, "BAD"),
]
BAD_PATHS = {"long": "./" + "n" * 300 + "/a", "no such user": "~no-such-user/a", "loop": "./loop/a"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paths")
    speech_export(folder / "speech")
    scenes_export(folder / "scenes")
    manifest(folder / "clips.jsonl", CLIPS[:1])
    (folder / "loop").symlink_to("loop")
    return folder


@pytest.mark.parametrize(("command", "flags"), COMMANDS, ids=lambda value: getattr(value, "__name__", value))
def test_every_command_names_a_path_that_cannot_be_used(keel, folder, monkeypatch, command, flags):
    monkeypatch.chdir(folder)
    for path, part in zip(BAD_PATHS.values(), ["n" * 100, "no-such-user", "loop"], strict=True):
        argv = [flag.replace("BAD", path).replace("CLIP", CLIP) for flag in flags.split()]
        error = keel(command, *argv, status=2).err
        assert part in error and error.count("error: ") == 1


@pytest.mark.parametrize("path", [*BAD_PATHS.values(), "a\0b"], ids=[*BAD_PATHS, "NUL"])
def test_so_does_python(folder, monkeypatch, path):
    monkeypatch.chdir(folder)
    for call in asr.load, segmentation.load, asr.load("speech").transcribe, segmentation.load("scenes").predict:
        with pytest.raises(Refusal):
            call(path)


@pytest.mark.skipif(os.getuid() != 0, reason="it becomes another user")
def test_a_model_under_a_folder_that_cannot_be_entered(folder):
    folder.chmod(0o700)
    asr.load(folder / "speech")  # Everything is imported while it can be read.
    os.seteuid(65534)
    try:
        with pytest.raises(Refusal, match=r"speech.*Permission denied"):
            asr.load(folder / "speech")
    finally:
        os.seteuid(0)


@pytest.mark.parametrize("bug", [OSError(errno.EBADF, "Bad file descriptor"), ValueError("x"), RuntimeError("x")])
def test_a_bug_keeps_its_traceback(bug):
    with pytest.raises(type(bug)), os_errors.as_refusals():
        raise bug
