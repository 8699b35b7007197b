"""Reading, checking, withholding and batching unpaired data."""

import collections
import dataclasses
import json
import shutil

import numpy as np
import pytest

from asr import check, demo, train
from asr.corpus import Utterance
from asr.corpus.untranscribed import read_untranscribed
from asr.data.unpaired import withhold
from asr.task import SpeechTask
from asr.unpaired.teacher import greedy_labels
from common.config.recipes import load_recipe
from common.data.examples import ExampleIndex
from tests.asr.test_commands import CLIPS, manifest

SOURCE = {"type": "file", "channels": [0], "source": "{0}"}
CUT = json.dumps({"start": 0, "duration": 1.5, "supervisions": [], "recording": {"sources": [SOURCE]}})


@pytest.fixture
def paired(tmp_path):
    return manifest(tmp_path / "paired.jsonl", CLIPS[:4])


def test_audio_gets_the_checks_of_paired_clips_as_a_folder_or_a_manifest(keel, paired, tmp_path):
    (folder := tmp_path / "audio").mkdir()
    files = [shutil.copy(clip["audio_filepath"], folder) for clip in CLIPS[4:8]]
    (folder / "empty.wav").touch()
    listed = manifest(tmp_path / "audio.jsonl", [{"audio_filepath": file} for file in [*files, "gone.wav"]])
    dev = f"--dev_manifest={manifest(tmp_path / 'dev.jsonl', CLIPS[7:9])}"
    for source, bad in (folder, "empty.wav"), (listed, "gone.wav"):
        flags = f"--manifest={paired}", f"--unpaired_speech={source}", dev, "--json"
        assert "1 of 5 examples" in keel(check, *flags, status=2).err
        report = keel(check, *flags, "--config.data.max_unusable=0.3").json
        assert [problem["file"].rpartition("/")[2] for problem in report["problems"]] == [bad]
        assert {warning["kind"] for warning in report["warnings"]} - {"characters outside the vocabulary"} == {
            "train/dev overlap"
        }
        assert [one["utterances"] for one in report["sets"] if one["split"] == "unpaired_speech"] == [4]


@pytest.mark.parametrize(
    ("files", "source", "length"),
    [
        ({"list.csv": "path,duration\n{0},9"}, "list.csv", None),
        ({"wav.scp": "a {0}"}, "wav.scp", None),
        ({"wav.scp": "a {0}", "segments": "u a 0 1.5"}, "", 1.5),
        ({"cuts.jsonl": CUT}, "cuts.jsonl", 1.5),
    ],
)
def test_a_list_of_audio_needs_no_text(tmp_path, files, source, length):
    for name, text in files.items():
        (tmp_path / name).write_text(text.replace("{0}", CLIPS[0]["audio_filepath"]))
    (sound,) = read_untranscribed(str(tmp_path / source))
    assert (sound.file, sound.length, sound.fault) == (CLIPS[0]["audio_filepath"], length, None)


def test_text_is_normalised_and_checked_line_by_line(keel, paired, tmp_path):
    (vocabulary := tmp_path / "symbols.txt").write_text("\n".join(["<space>", *"'abcdefghijklmnopqrstuvwxyz"]))
    lines = ["One, two; three FOUR!", "", "?!", "naïve", "on " * 200, "one two three four", "so it goes"]
    (text := tmp_path / "text.txt").write_text("\r\n".join(lines), "utf-16")
    flags = f"--manifest={paired}", f"--unpaired_text={text}", f"--vocab_path={vocabulary}", "--json"
    assert "2 of 6 examples" in keel(check, *flags, "--config=configs/semi_an4.py", status=2).err
    report = keel(check, *flags, "--config=configs/semi_an4.py", "--config.data.max_unusable=0.6").json
    found = {one["where"].rpartition(":")[2]: one["kind"] for one in report["problems"] + report["warnings"]}
    assert found == {
        "3": "empty sentence",
        "4": "characters outside the vocabulary",
        "5": "long sentence",
        "6": "duplicate",
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--unpaired_text={}/empty.txt"], "is empty"),
        (["--unpaired_text={}/paired.jsonl"], "looks like a manifest"),
        (["--unpaired_text={}/table.tsv"], "looks like a manifest"),
        (["--unpaired_text={}"], "takes a text file"),
        (["--unpaired_text={}/gone.txt"], "does not exist"),
        (["--unpaired_speech={}"], "holds no audio"),
        (["--unpaired_text={}/empty.txt", "--config.hybrid.attention=0"], "this model has none"),
        (["--config.unpaired.distance=l2"], "mmd or gaussian_kl"),
        (["--config.unpaired.pseudo=1", "--config.average.ema=0"], "teacher"),
    ],
)
def test_a_slip_is_refused_before_the_first_step(keel, paired, tmp_path, flags, message):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "table.tsv").write_text("path\tsentence\na.mp3\thello")
    run = "--config=configs/semi_an4.py", f"--train_manifest={paired}", f"--workdir={tmp_path / 'run'}"
    assert message in keel(train, *run, *(flag.format(tmp_path) for flag in flags), status=2).err


def test_withholding_deals_whole_speakers_and_no_utterance_twice():
    corpus = [Utterance(f"{n}.wav", f"text {n}", 1.0, speaker=f"s{n % 16}") for n in range(80)]
    paired, sounds, sentences, _ = withhold({"all": corpus}, 0.25)
    speakers = [{int(one.file[:-4]) % 16 for one in part} for part in (paired["all"], sounds, sentences)]
    assert list(map(len, speakers)) == [4, 6, 6] and len(set.union(*speakers)) == 16
    assert set(withhold({"all": corpus[::-1]}, 0.25)[1]) == set(sounds)
    assert len(withhold({"all": [dataclasses.replace(one, speaker="") for one in corpus]}, 0.25)[0]["all"]) == 20


def test_streams_are_a_function_of_the_step_fit_their_shapes_and_draw_every_example():
    config = load_recipe("configs/semi_an4.py")
    config.total_step, config.data.train_manifest, config.unpaired.paired_share = 100, (str(demo.DEV),), 0.5
    config.data.dev_manifest, config.batch_size = config.data.train_manifest, 4
    task, again = (SpeechTask(config, ExampleIndex()) for _ in range(2))
    assert not any(item.sound or item.sentence for step in range(40) for item in task.batches.plan(step).items)
    plans = [task.batches.plan(step) for step in range(40, 640)]
    assert again.batches.plan(77).items == plans[37].items
    assert not any(item.sound.utterance.text for item in plans[0].items)
    assert len({id(plan.blank) for plan in plans}) <= 3
    for plan in plans:
        for item in plan.items:
            assert item.sound.frames <= len(plan.blank["sound"]) and len(item.sentence) <= len(plan.blank["sentence"])
    drawn = collections.Counter(item.sound.file for plan in plans for item in plan.items)
    assert len(drawn) == len(task._data.untranscribed["withheld"]) and max(drawn.values()) < 3 * min(drawn.values())

    smaller = task.sizing.shrink(task.sizing.largest, 0.5)
    assert all(len(smaller[name]) < len(task.sizing.largest[name]) for name in ("features", "sound", "sentence"))
    assert "--max_duration=" in task.sizing.flag(smaller) and "max_labels=" in task.sizing.flag(smaller)


def test_greedy_labels_and_their_confidence_in_a_worked_case():
    best, sure = np.array([1, 1, 0, 1, 2, 0, 2]), np.array([0.9, 0.7, 0.5, 0.8, 0.6, 0.99, 0.4])
    probabilities = np.where(np.eye(3)[best], sure[:, None], (1 - sure[:, None]) / 2)
    labels, count, confidence = greedy_labels(np.log([probabilities] * 2), np.array([6, 0]), 0)
    assert labels[0, :3].tolist() == [1, 1, 2] and count.tolist() == [3, 0]
    np.testing.assert_allclose(confidence, [0.75, 0], rtol=1e-5)
