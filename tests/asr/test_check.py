"""What `asr.check` shows and warns of, on small corpora in the forms that people have."""

import json

import numpy as np
import pytest
import soundfile

from asr import check, evaluate, lm, train, transcribe
from asr.corpus import read_corpus
from tests.asr.audio.test_audio import encoded
from tests.asr.test_commands import TINY
from tests.models import speech_export

A = "enter six two four"
B = "five five three five"
SOUND_A = np.random.default_rng(0).normal(0, 0.066, 27200)
SOUND_B = np.random.default_rng(1).normal(0, 0.066, 30400)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "wavs").mkdir()
    sounds = {
        "wavs/a": SOUND_A,
        "wavs/b": SOUND_B,
        "long": np.concatenate([SOUND_A, SOUND_B]),
        "call": np.stack([np.pad(SOUND_A, (0, 3200)), SOUND_B], axis=1),
        "inverted": np.stack([SOUND_A, -0.99 * SOUND_A], axis=1),
    }
    for name, samples in sounds.items():
        soundfile.write(tmp_path / f"{name}.flac", samples, 16000)
    (tmp_path / "a.txt").write_text(A.upper())
    (tmp_path / "b.txt").write_text(B.upper() + "\n")
    return tmp_path


def listing(folder, content):
    (folder / "train.csv").write_text(content, "utf-8")
    return f"--manifest={folder / 'train.csv'}"


def with_texts(folder, first, second):
    return listing(folder, f"wav\ttext\nwavs/a.flac\t{first}\nwavs/b.flac\t{second}")


@pytest.mark.parametrize(
    "content",
    [
        "wavs/a.flac,a.txt\nwavs/b.flac,b.txt",
        f"a|{A}\nb|{B}",
        f"ID,duration,wav,spk_id,wrd\nu0,1.7,wavs/a.flac,s0,{A.upper()}\nu1,1.9,wavs/b.flac,s1,{B.upper()}",
        f"ID,duration,wav,start,stop,text\nu0,1.7,long.flac,0,27200,{A}\nu1,1.9,long.flac,27200,57600,{B}",
        f"audio,channel,start,end,text\ncall.flac,0,0,1.7,{A}\ncall.flac,1,0,1.9,{B}",
    ],
)
def test_it_shows_what_training_reads(keel, folder, content):
    report = keel(check, listing(folder, content), "--json", "--show=5").json
    assert [(one["text"], one["duration"]) for one in report["shown"]] == [(A, 1.7), (B, 1.9)]
    assert not report["warnings"]
    for utterance, sound in zip(read_corpus(str(folder / "train.csv")), [SOUND_A, SOUND_B], strict=True):
        np.testing.assert_allclose(utterance.read(16000), sound, atol=1e-4)


def test_the_first_examples_are_printed_unasked(keel, folder):
    flag = listing(folder, f"{A}|ann|a\n{B}|bob|b")
    assert f"wavs/b.flac, 1.90 s, speaker 'bob'\n    '{B}'" in keel(check, flag).out
    shown = keel(check, flag, "--show=1", "--columns=_,text,audio", "--json").json["shown"]
    assert shown == [{"file": str(folder / "wavs/a.flac"), "text": "ann", "duration": 1.7}]


@pytest.mark.parametrize(
    ("first", "second", "said"),
    [
        ("text/a.trn", "b.json", "look like paths"),
        ("27200", "30400", "look like counts"),
        ("spk_01", "an4-0002", "look like ids"),
        ("English", "English", "all 2 transcripts are 'English'"),
        (f"{A} <PERIOD>", "[noise] five <unk>", "'<PERIOD>' x 1, '[noise]' x 1, '<unk>' x 1. They are dropped"),
        ("IŞIK yandı", "evet", "--config.text.language=tr"),
        ("oʻzbek", "o'zbek", "one of uz"),
    ],
)
def test_transcripts_that_need_a_look_get_one_warning(keel, folder, first, second, said):
    (warning,) = keel(check, with_texts(folder, first, second), "--json").json["warnings"]
    assert said in warning["reason"]


def test_speakers_in_the_place_of_transcripts_get_a_warning(keel, folder):
    assert (
        "one of 2 words, as speakers are"
        in keel(check, listing(folder, "wavs/a.flac|ann\nwavs/b.flac|bob\nlong.flac|ann")).out
    )


def test_a_name_in_a_list_cannot_drive_the_terminal(keel, folder):
    ran = keel(check, listing(folder, f"\x1b[2Ja.wav|{A}"), status=2)
    assert "\\x1b[2Ja.wav" in ran.err and "\x1b" not in ran.out + ran.err


def test_a_language_ends_its_hint(keel, folder):
    report = keel(check, with_texts(folder, "IŞIK yandı", "evet"), "--config.text.language=tr", "--json").json
    assert not report["warnings"] and report["shown"][0]["text"] == "ışık yandı"


def test_channels_that_cancel_get_a_warning_and_a_flag(keel, folder):
    flag = listing(folder, f"inverted.flac|{A}")
    (warning,) = keel(check, flag, "--json").json["warnings"]
    assert "cancel" in warning["reason"] and "--channel=0" in warning["reason"]
    report = keel(check, flag, "--channel=0", "--json").json
    assert not report["warnings"] and list(report["shown"][0]) == ["file", "text", "duration"]
    assert "1.70 s, channel 0" in keel(check, flag, "--channel=0").out
    (utterance,) = read_corpus(str(folder / "train.csv"), channel=1)
    assert utterance.read(16000).std() == pytest.approx(0.066, abs=0.002)


def test_the_other_commands_take_columns_and_a_channel(keel, folder):
    flag = listing(folder, "inverted.flac|one three|two <unk>")
    model = f"--model={speech_export(folder / 'model')}"
    assert "--columns=" in keel(evaluate, model, flag, status=2).err
    assert "cancel" in keel(evaluate, model, flag, "--columns=audio,_,text").err
    ran = keel(evaluate, model, flag, "--columns=audio,_,text", "--channel=1", f"--hypotheses={folder / 'heard'}")
    assert "cancel" not in ran.err and json.loads((folder / "heard").read_text())["reference"] == "two"
    assert "no channel 2" in keel(transcribe, model, "--channel=2", folder / "inverted.flac", status=2).err
    keel(lm, flag, "--columns=audio,_,text", f"--output={folder / 'lm'}")
    assert "two <unk>" in (folder / "lm").read_text()


def test_a_run_of_the_first_release_resumes_with_its_own_examples(keel, folder):
    (folder / "zero.wav").write_bytes(encoded(SOUND_A[::-1])[:40] + bytes(4) + encoded(SOUND_A[::-1])[44:])
    manifest = listing(folder, "wav|text\nwavs/a.flac|[noise] пʼять\nwavs/b.flac|go <PERIOD>\nzero.wav|go")
    assert keel(check, manifest, "--json").json["usable"] == 3
    flags = [*TINY, manifest.replace("--", "--train_", 1), f"--workdir={folder / 'run'}", "--batch_size=2"]
    flags.append("--config.data.max_unusable=0.5")
    first = {"text.version": 1, "text.markers": "text", "data.ffmpeg": False}
    keel(train, *flags, "--total_step=1", *(f"--config.{name}={value}" for name, value in first.items()))
    assert {"<", "ʼ"} <= set(json.loads((folder / "run/model.json").read_text())["assets"]["symbols"])

    config = json.loads((folder / "run/config.json").read_text())
    for name in *first, "data.columns", "data.channel":
        section, field = name.split(".")
        del config[section][field]
    (folder / "run/config.json").write_text(json.dumps(config))
    assert "1 x needs FFmpeg" in keel(train, *flags, "--total_step=2", "--dry_run").err
    assert "text.markers" in keel(train, *flags, "--total_step=2", "--config.text.markers=drop", status=2).err
