"""Every `python -m` command of the manual, as it is typed, among tiny stand-ins for the files that it names.

A page's commands share a folder, and go in the page's order. `is_run` says which are run, and which are only read.
"""

import functools
import importlib
import inspect
import json
import re
import shlex
import shutil
import socket
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import soundfile
from PIL import Image

import asr
from asr import demo
from asr.audio.files import read_audio
from asr.inference import recognizer
from asr.text.vocabulary import Vocabulary
from common.cli import command as cli
from segmentation.datasets.published import PUBLISHED
from segmentation.images.labels import Labels
from segmentation.inference import segmenter
from tests import toy
from tests.conftest import ROOT
from tests.test_onnx import DS2, STATISTICS, VIT, WAV2VEC2, random_model

PAGES = sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))
NOT_KEELS = "pip", "uv"
NEVER_RUN = "benchmarks.", "examples.", "asr.prepare", "asr.serve"
ELSEWHERE = "--target", "--platform", "--coordinator_address", "--wandb_project", "://"

SPEECH = DS2 | {"rnn_layers": 1}
SCENES = dict(name="mlp", backbone="dinov2", width=8, vit=VIT)
CLASSES = "background", "field", "road"
CLIP = json.loads(demo.TRAIN.read_text().splitlines()[0])
SAMPLES = read_audio(str(demo.FOLDER / CLIP["audio_filepath"]), 16000)

SHORT = ["--total_step=2", "--devices=0", "--batch_size=2"]
TINY = {
    "asr.train": [*SHORT, "--config.data.buckets=1", *(f"--config.model.{k}={v}" for k, v in SPEECH.items())],
    "asr.tune": ["--beam=2"],
    "segmentation.train": SHORT,
}


class Command(NamedTuple):
    module: str
    argv: list[str]

    def __str__(self):
        return shlex.join([self.module, *self.argv])


def commands_in(text):
    """Those in blocks, sentences and tables. One ends with its line, its backquote, a comment, or the shell's next."""
    found = []
    for line in re.findall(r"\bpython3? -m ([^`\n]+)", text.replace("\\\n", " ")):
        if line.split()[0] in NOT_KEELS:
            continue
        line = re.split(r" [|&;>#]", line)[0]
        if line.count("'") % 2:  # It is the end of a quoted script.
            line = line.removesuffix("'")
        module, *argv = shlex.split(line)
        found.append(Command(module, [word for word in argv if word != "..."]))
    return found


def is_run(command, page):
    """Not if it is a benchmark or an example, downloads, listens, or needs another machine. Only the README trains."""
    if command.module.startswith(NEVER_RUN) or any(mark in str(command) for mark in ELSEWHERE):
        return False
    return page == "README.md" or not command.module.endswith(".train")


def run(command):
    module = importlib.import_module(command.module)
    return _call(module, module.main, [*command.argv, *TINY.get(command.module, [])])


def read(command):
    """Parses the flags, and loads a trainer's recipe with them. A benchmark with none is only named, so gets --help."""
    module = importlib.import_module(command.module)

    def read_config(_):
        if hasattr(module, "CONFIG"):
            module.CONFIG.read()
        return cli.Outcome({}, "")

    is_named = command.module.startswith("benchmarks.") and not command.argv
    return _call(module, read_config, ["--help"] if is_named else command.argv)


def _call(module, main, argv):
    takes_arguments = "_" not in inspect.signature(module.main).parameters
    return cli.run(main, module.FLAGS, module.__doc__, argv, takes_arguments=takes_arguments)


def write_audio(path):
    soundfile.write(path, SAMPLES, 16000)


def write_image(path, seed=0):
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(48, 64, 3), dtype=np.uint8)).save(path)


def write_corpus(path):
    """Two clips, in the form that the name implies."""
    if path.suffix == ".fileids":
        path.write_text("0\n1\n")
        path.with_suffix(".transcription").write_text(f"{CLIP['text']} (0)\n{CLIP['text']} (1)\n")
        folder = path.parent.parent / "wav"
    elif path.suffix:
        folder = Path("clips").absolute()
        clips = [{"audio_filepath": str(folder / f"{number}.wav"), "text": CLIP["text"]} for number in (0, 1)]
        path.write_text("\n".join(map(json.dumps, clips)))
    else:
        folder = path
    folder.mkdir(exist_ok=True)
    for number in 0, 1:
        soundfile.write(folder / f"{number}.wav", SAMPLES[number:], 16000)
        (folder / f"{number}.txt").write_text(CLIP["text"])


def write_hypotheses(path):
    path.write_text("".join(f'{{"audio_filepath": "{number}.wav", "pred_text": "a b"}}\n' for number in (0, 1)))


def write_data_set(path):
    """LabelMe's shapes, which serve with and without --multi_label."""
    boxes = {"field": [[0, 0], [40, 30]], "road": [[30, 20], [63, 47]]}
    shapes = [{"label": name, "shape_type": "rectangle", "points": points} for name, points in boxes.items()]
    for number, split in enumerate(["train", "train", "val", "test"]):
        (path / split).mkdir(parents=True, exist_ok=True)
        write_image(path / split / f"{number}.jpg", number)
        drawing = {"shapes": shapes, "imagePath": f"{number}.jpg", "imageHeight": 48, "imageWidth": 64}
        (path / split / f"{number}.json").write_text(json.dumps(drawing))


def write_cityscapes(path):
    """Its test split, whose masks are void."""
    for part in "leftImg8bit", "gtFine":
        (path / part / "test/bonn").mkdir(parents=True)
    write_image(path / "leftImg8bit/test/bonn/bonn_000000_000019_leftImg8bit.png")
    Image.new("L", (64, 48)).save(path / "gtFine/test/bonn/bonn_000000_000019_gtFine_labelIds.png")


def write_input(path, command):
    """One recording or image, or a folder with one."""
    is_speech = command.module.startswith("asr.")
    if not path.suffix:
        path.mkdir()
        path /= "first.wav" if is_speech else "first.jpg"
    (write_audio if is_speech else write_image)(path)


def write_text(path, command):
    """For a recording, what the model hears in it, since a random one would find no other text there."""
    flags = dict(word.split("=", 1) for word in command.argv if "=" in word)
    path.write_text(asr.load(flags["--model"]).transcribe(flags["--audio"]) if "--audio" in flags else "ab c\nc ab\n")


def write_recipe(path):
    """The pieces that docs/research.md starts with, in a recipe."""
    path.write_text(
        toy.manual_code("docs/research.md", "def entropy")
        + "def get_config():\n"
        + "    config = ds2.get_config()\n"
        + "    config.loss.terms = {'entropy': use(entropy, weight=0.1)}\n"
        + "    return config\n"
    )


@pytest.fixture(scope="module")
def write_model(tmp_path_factory):
    """Copies the random model that suits a command. Each is made once."""
    symbols = Vocabulary.from_texts(["ab c"]).assets()
    kinds = {
        "speech": ("ds2:streaming", SPEECH, symbols | STATISTICS, recognizer.restore),
        "wav2vec2": ("wav2vec2", WAV2VEC2, symbols, recognizer.restore),
        "scenes": ("deeplab", SCENES, {"labels": Labels(CLASSES).to_json()}, segmenter.restore),
        "streets": ("deeplab", SCENES, {"labels": PUBLISHED["cityscapes"].to_json()}, segmenter.restore),
    }

    @functools.cache
    def model(kind):
        return random_model(tmp_path_factory.mktemp(kind) / "model", *kinds[kind])

    def write(path, command):
        if command.module.startswith("asr."):
            kind = "wav2vec2" if "--format=transformers" in command.argv else "speech"
        else:
            kind = "streets" if "--submission_dir" in str(command) else "scenes"
        shutil.copytree(model(kind), path)

    return write


@pytest.fixture
def follow(write_model, toy_train, tmp_path, monkeypatch, capsys):
    """Takes a page's commands through, in an empty working folder from which no address can be reached."""

    def no_network(*address):
        pytest.fail(f"a command of the manual tried to use the network: {address}")

    def stand_in(flag, path, command):
        match command.module, flag:
            case _, "--model" | "--init_from_pretrained_model":
                write_model(path, command)
            case _, "--manifest" | "--train_manifest" | "--dev_manifest":
                write_corpus(path)
            case _, "--dataset_path":
                (write_cityscapes if "--submission_dir" in str(command) else write_data_set)(path)
            case _, "--text":
                write_text(path, command)
            case "asr.score", "--hypotheses":
                write_hypotheses(path)
            case "common.report", "":
                toy_train("--total_step=2", "--devices=0", name=path)
            case _, "" | "--audio" | "--unlabelled":
                write_input(path, command)

    def lay_out(command):
        """Makes each input that no earlier command wrote. A hub name becomes a folder, so nothing is fetched."""
        for word in command.argv:
            flag, _, value = word.partition("=") if word.startswith("--") else ("", "", word)
            path = Path(value)
            assert path.resolve().is_relative_to(tmp_path) and "~" not in value, f"{word} is outside the working folder"
            if value != "-" and not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                stand_in(flag, path, command)

    def follow(page):
        commands = commands_in((ROOT / page).read_text())
        for command in commands:
            if is_run(command, page):
                lay_out(command)
                with Path("stdin.wav").open() as stdin:
                    monkeypatch.setattr(sys, "stdin", stdin)
                    status = run(command)
            else:
                status = read(command)
            assert status == 0, f"{page}: {command}\n{capsys.readouterr().err}"
        return commands

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket, "getaddrinfo", no_network)
    for method in "bind", "connect", "connect_ex":
        monkeypatch.setattr(socket.socket, method, no_network)
    write_audio("stdin.wav")
    write_recipe(Path("my_recipe.py"))
    return follow


@pytest.mark.parametrize("page", [page for page in PAGES if commands_in((ROOT / page).read_text())])
def test_a_pages_commands_work(follow, page):
    follow(page)


def test_commands_are_found_wherever_they_stand():
    text = """Run `python -m a.b` or `mpirun python -m a.c ...`, but `python -m` alone is none.
    X=1 python -m a.d --title="Two words" \\
        --more    # It's a comment.
    arecord | python3 -m a.e - | head
    ssh host 'python -m pip install . &&
      python -m a.f --last'
    """
    assert list(map(str, commands_in(text))) == ["a.b", "a.c", "a.d '--title=Two words' --more", "a.e -", "a.f --last"]


@pytest.mark.parametrize(
    "line",
    [
        "asr.train --config.model.rnn_widht=8",
        "asr.train --config=configs/ds2.py:huge",
        "asr.serve --model=runs/speech --prot=80",
        "asr.check --manifest=train.jsonl --vocab_path=has_no_stand_in.txt",
    ],
)
def test_a_wrong_command_fails(follow, tmp_path, line):
    (tmp_path / "page.md").write_text(f"python -m {line}")
    with pytest.raises(AssertionError, match=r"page\.md: asr"):
        follow(tmp_path / "page.md")


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in [ROOT / name for name in ("README.md", *PAGES)]:
        prose = re.sub("```.*?```", "", page.read_text(), flags=re.S)
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, file, anchor)
    assert sorted(re.findall(r"^\| \[.*?\]\((docs/.*?)\) \|", (ROOT / "README.md").read_text(), re.M)) == PAGES
