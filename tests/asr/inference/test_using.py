"""A Conformer with subwords and a stored decoder, through the commands that use a model."""

import json
import shutil

import jiwer
import numpy as np
import pytest
import soundfile

from asr import align, evaluate, lm, train, transcribe, tune
from asr.audio.files import read_audio
from asr.inference.recognizer import Recognizer
from asr.metrics.comparison import interval, show_pairs, word_pairs
from tests.asr.test_commands import CLIPS, manifest
from tests.toy import metrics_lines

FIELDS = ["model.layers=2", "model.width=32", "model.hidden=32", "model.conv_channels=4", "data.buckets=1"]
FIELDS += ["tokens.kind=sentencepiece", "tokens.size=40", "loss.consistency=0.1", "augment.speeds=1", "average.best=2"]
FIELDS += ["decoder.lm=transcripts", "eval_every=60", "augment.time_masks=0.5", "decoder.window_seconds=4"]
FIRST = CLIPS[0]["audio_filepath"]


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("conformer")
    seen = manifest(folder / "seen.jsonl", CLIPS[:6])
    return [
        f"--workdir={folder / 'run'}",
        *["--config=configs/conformer.py", f"--train_manifest={seen}", f"--dev_manifest={seen}", "--devices=0"],
        *["--total_step=180", "--batch_size=6", "--learning_rate=0.01", *(f"--config.{field}" for field in FIELDS)],
    ]


@pytest.fixture(scope="module")
def run(keel, flags, tmp_path_factory):
    """It has learnt six clips by heart."""
    keel(train, *flags, "--max_minutes=1e-9", status=75)
    data = keel(train, *flags, "--json").json
    assert data["decoder"]["wer"] == 0 and len(data["average"]["steps"]) == 2
    return tmp_path_factory.getbasetemp() / data["workdir"]


def test_each_term_is_logged(run):
    line = metrics_lines(run, "train")[-1]
    weighted = 0.7 * line["loss_ctc"] + 0.3 * line["loss_inter_ctc"] + 0.1 * line["loss_consistency"]
    assert line["loss"] == pytest.approx(weighted, rel=1e-4)


def test_evaluate_uses_the_stored_decoder_and_counts_errors_as_jiwer_does(keel, run, tmp_path):
    flags = f"--model={run}", f"--manifest={manifest(tmp_path / 'm.jsonl', CLIPS)}"
    data = keel(evaluate, *flags, f"--hypotheses={tmp_path / 'heard.jsonl'}", "--json").json
    rows = [json.loads(line) for line in (tmp_path / "heard.jsonl").read_text().splitlines()]
    files = [clip["audio_filepath"] for clip in CLIPS]
    results = keel(transcribe, flags[0], "--json", *files).json["results"]
    assert [(row["file"], row["hypothesis"]) for row in rows] == [(one["file"], one["text"]) for one in results]
    expected = jiwer.process_words([clip["text"] for clip in CLIPS], [row["hypothesis"] for row in rows])
    for name in "wer", "substitutions", "insertions", "deletions":
        assert data[name] == pytest.approx(getattr(expected, name))
    assert data["wer_interval"][0] < data["wer"] < data["wer_interval"][1] and "lm_weight" in data["decoder"]
    assert data["worst"][0]["word_errors"] == max(row["word_errors"] for row in rows)
    ran = keel(evaluate, *flags, "--decoder=greedy", "--worst=2")
    assert "Decoder: greedy" in ran.err and ran.out.count("label:") == 2 and "95% intervals" in ran.out
    assert "overwrite the input" in keel(evaluate, *flags, f"--hypotheses={tmp_path / 'm.jsonl'}", status=2).err


def test_the_interval_is_that_of_a_binomial_and_errors_are_lined_up():
    errors = np.arange(400) < 100
    assert interval(errors, np.ones(400)) == pytest.approx(0.25 + np.array([-1.96, 1.96]) * 0.02165, abs=0.005)
    assert show_pairs(word_pairs("a big red cat sat", "big red hat sat down")) == [
        "  label: a big red cat sat ****",
        "  heard: * big red hat sat down",
        "         D         S       I",
    ]


def test_transcribe_takes_a_folder_and_writes_each_format(keel, run, tmp_path):
    (tmp_path / "in/deep").mkdir(parents=True)
    shutil.copy(FIRST, tmp_path / "in/deep/one.opus")
    (tmp_path / "in/notes.txt").write_text("Not audio.")
    for kind in "text", "json", "srt", "vtt":
        keel(transcribe, f"--model={run}", f"--format={kind}", f"--output_dir={tmp_path / 'out'}", tmp_path / "in")
    files = {path.name: path.read_text() for path in (tmp_path / "out").iterdir()}
    words = json.loads(files["one.json"])["words"]
    assert [word["word"] for word in words] == CLIPS[0]["text"].split() == files["one.txt"].split()
    times = [time for word in words for time in (word["start"], word["end"])]
    assert times == sorted(times) and times[-1] <= CLIPS[0]["duration"] + 0.05
    assert all(0.3 < word["confidence"] <= 1 for word in words)
    assert files["one.srt"].startswith("1\n00:00:0") and files["one.vtt"].startswith("WEBVTT\n\n00:00:0")
    assert "--output_dir" in keel(transcribe, f"--model={run}", "--format=srt", FIRST, FIRST, status=2).err
    shutil.copy(FIRST, tmp_path / "in/notes.opus")
    assert (
        "overwrite"
        in keel(transcribe, f"--model={run}", f"--output_dir={tmp_path / 'in'}", tmp_path / "in", status=2).err
    )
    assert "holds no audio" in keel(transcribe, f"--model={run}", tmp_path / "out", status=2).err


def test_nbest_lists_different_texts_in_order(keel, run):
    result = keel(transcribe, f"--model={run}", "--nbest=3", "--json", CLIPS[8]["audio_filepath"]).json["results"][0]
    texts, scores = zip(*(one.values() for one in result["nbest"]), strict=True)
    assert len(set(texts)) == 3 and texts[0] == result["text"] and list(scores) == sorted(scores, reverse=True)


def test_align_gives_the_times_that_transcribe_gives(keel, run, tmp_path):
    heard = keel(transcribe, f"--model={run}", "--json", FIRST).json["results"][0]["words"]
    (tmp_path / "said.txt").write_text(CLIPS[0]["text"].upper().replace(" ", ",\n", 1))
    flags = f"--model={run}", "--json"
    assert keel(align, *flags, f"--text_file={tmp_path / 'said.txt'}", FIRST).json["results"][0]["words"] == heard
    clips = [CLIPS[0], CLIPS[1] | {"text": "no 7"}, CLIPS[2] | {"text": CLIPS[0]["text"] * 40}]
    good, digit, long = keel(align, *flags, f"--manifest={manifest(tmp_path / 'm.jsonl', clips)}", status=2).json[
        "results"
    ]
    assert good["words"] == heard and "lacks '7'" in digit["error"] and "frames" in long["error"]


def test_long_audio_is_heard_in_windows_with_each_frame_once(keel, run, tmp_path):
    samples = np.concatenate([read_audio(clip["audio_filepath"], 16000) for clip in CLIPS[:6]] * 11)[: 100 * 16000 - 1]
    soundfile.write(tmp_path / "long.wav", samples, 16000)
    ran = keel(transcribe, f"--model={run}", f"--emissions_dir={tmp_path}", "--json", tmp_path / "long.wav")
    result = ran.json["results"][0]
    assert len(np.load(tmp_path / "long.npy")) == 2500 and result["words"][-1]["end"] > 95
    assert [word["word"] for word in result["words"]] == result["text"].split()
    long = manifest(tmp_path / "m.jsonl", [{"audio_filepath": "long.wav", "text": result["text"]}])
    assert keel(evaluate, f"--model={run}", f"--manifest={long}", "--json").json["wer"] == 0


def test_tune_stores_the_best_and_training_again_leaves_it(keel, run, flags, tmp_path, monkeypatch):
    run = shutil.copytree(run, tmp_path / "run")
    dev = f"--manifest={manifest(tmp_path / 'dev.jsonl', CLIPS[6:])}"
    keel(lm, dev, f"--output={tmp_path / 'lm.arpa'}")
    data = keel(tune, f"--model={run}", dev, f"--lm={tmp_path / 'lm.arpa'}", "--json").json
    assert data["wer"] == min(trial["wer"] for trial in data["trials"]) < data["greedy"]["wer"]
    (tmp_path / "lm.arpa").unlink()
    assert "that asr.tune stored stays" in keel(train, *flags[1:], f"--workdir={run}").out
    assert keel(evaluate, f"--model={run}", dev, "--json").json["wer"] == data["wer"]
    monkeypatch.setattr(Recognizer, "listen", None)  # The emissions have to come from the cache.
    keel(tune, f"--model={run}", dev, "--lm_weight_grid=0.3", "--word_bonus=0", f"--output_dir={tmp_path / 'd'}")
    assert len(list((run / "decoder").iterdir())) == 2
    assert "word_bonus 0," in keel(evaluate, f"--model={run}", dev, f"--decoder={tmp_path / 'd'}").err


def test_a_missing_language_model_is_refused_before_the_first_step(keel, flags, tmp_path):
    flags = [flag.replace("=transcripts", "=gone.arpa") for flag in flags[1:]]
    assert "gone.arpa" in keel(train, *flags, f"--workdir={tmp_path}", status=2).err
    assert not (tmp_path / "checkpoints").exists()
