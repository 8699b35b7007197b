"""The speech commands, as a user runs them."""

import json
import re
import shutil
from pathlib import Path

import jax
import jiwer
import numpy as np
import pytest
import soundfile
import soxr

from asr import check, demo, evaluate, train, transcribe
from common.data import workers
from common.runs.stored import open_model
from tests.toy import metrics_lines, on_step

TINY = [
    f"--config.{field}"
    for field in ["model.conv_channels=4", "model.rnn_width=32", "model.rnn_layers=1", "data.buckets=1"]
]
CLIPS = [
    clip | {"audio_filepath": str(demo.FOLDER / clip["audio_filepath"])}
    for clip in map(json.loads, demo.TRAIN.read_text().splitlines()[:12])
]


def manifest(path, clips):
    path.write_text("".join(json.dumps(clip) + "\n" for clip in clips))
    return path


@pytest.fixture(scope="module")
def run(keel, tmp_path_factory):
    """A model that has learnt six clips by heart, from two sets, and is also scored on six others."""
    folder = tmp_path_factory.mktemp("speech")
    parts = {"a": CLIPS[:2], "b": CLIPS[2:6], "seen": CLIPS[:6], "unseen": CLIPS[6:]}
    a, b, seen, unseen = (manifest(folder / f"{name}.jsonl", clips) for name, clips in parts.items())
    ran = keel(
        train,
        *TINY,
        *[f"--train_manifest={a}", f"--train_manifest={b}", "--train_weights=1,2"],
        *[f"--dev_manifest={seen}", f"--dev_manifest={unseen}", f"--workdir={folder / 'run'}"],
        *["--total_step=300", "--batch_size=6", "--learning_rate=0.02", "--config.augment.speeds=1"],
    )
    assert "Train: a, 2 utterances" in ran.err and "33% of each epoch" in ran.err
    assert "label: " in ran.err and "blank frames" in ran.err and "predicts almost nothing" not in ran.err
    return folder / "run"


def test_each_dev_set_is_scored_on_its_own(run):
    seen, unseen = metrics_lines(run, "eval")[-2:]
    assert (seen["set"], unseen["set"], seen["step"], unseen["step"]) == ("seen", "unseen", 300, 300)
    assert seen["cer"] < 0.1 < unseen["cer"]


def test_evaluate_scores_the_same_through_workers(keel, run, tmp_path, monkeypatch):
    arguments = evaluate, f"--model={run}", f"--manifest={manifest(tmp_path / 'm.jsonl', CLIPS[6:])}", "--json"
    alone = keel(*arguments).json
    monkeypatch.setattr(workers, "suitable_count", lambda *_: 2)  # As on an accelerator.
    monkeypatch.delattr(workers, "read_here")  # Only a worker can read now.
    assert keel(*arguments).json == alone


def test_evaluate_agrees_with_training_and_with_jiwer_on_the_transcripts(keel, run, tmp_path):
    shouted = manifest(tmp_path / "m.jsonl", [clip | {"text": clip["text"].upper() + "."} for clip in CLIPS[6:]])
    scores = keel(evaluate, f"--model={run}:last", f"--manifest={shouted}", "--json").json
    files = [clip["audio_filepath"] for clip in CLIPS[6:]]
    results = keel(transcribe, f"--model={run}:last", "--json", *files).json["results"]
    assert [result["file"] for result in results] == files
    texts = [clip["text"] for clip in CLIPS[6:]], [result["text"] for result in results]
    assert (scores["wer"], scores["cer"], scores["utterances"]) == pytest.approx(
        (jiwer.wer(*texts), jiwer.cer(*texts), 6)
    )
    assert scores["cer"] == metrics_lines(run, "eval")[-1]["cer"]


def test_a_reference_without_audio_counts_as_errors(keel, run, tmp_path):
    lost = {"audio_filepath": "lost.wav", "text": "one two three"}
    whole, holed = (
        keel(evaluate, f"--model={run}", f"--manifest={manifest(tmp_path / 'm.jsonl', clips)}", "--json")
        for clips in (CLIPS, [*CLIPS, lost])
    )
    words = sum(len(clip["text"].split()) for clip in CLIPS)
    assert holed.json["wer"] == pytest.approx((whole.json["wer"] * words + 3) / (words + 3))
    assert holed.json["utterances"] == 13 and "lost.wav" in holed.err


def test_transcribe_takes_any_rate_and_goes_on_past_a_bad_file(keel, run, tmp_path):
    samples, rate = soundfile.read(CLIPS[0]["audio_filepath"])
    soundfile.write(tmp_path / "stereo.flac", np.stack([soxr.resample(samples, rate, 44100)] * 2, 1), 44100)
    files = tmp_path / "gone.wav", tmp_path / "stereo.flac", CLIPS[0]["audio_filepath"]
    ran = keel(transcribe, f"--model={run}", *files, status=2)
    resampled, original = (line.split("\t")[1] for line in ran.out.splitlines())
    assert resampled == original and jiwer.cer(CLIPS[0]["text"], original) < 0.2
    assert "1 of 3 files can't be read" in ran.err and "gone.wav" in ran.err


def test_fine_tuning_follows_each_symbol_to_its_new_place(keel, run, tmp_path):
    other = manifest(tmp_path / "m.jsonl", [clip | {"text": f"0 {clip['text']}"} for clip in CLIPS[:3]])
    flags = (
        f"--train_manifest={other}",
        f"--init_from_pretrained_model={run}",
        "--total_step=1",
        "--learning_rate=1e-9",
    )
    assert "starting afresh: '0'" in keel(train, TINY[-1], *flags, f"--workdir={tmp_path / 'tuned'}").err
    old, new = (open_model(str(path), "asr") for path in (run, tmp_path / "tuned"))
    places = [model.assets["symbols"].index("e") for model in (old, new)]
    assert places[0] != places[1] or len(old.assets["symbols"]) != len(new.assets["symbols"])
    np.testing.assert_allclose(
        old.arrays["output.kernel"][:, places[0]], new.arrays["output.kernel"][:, places[1]], atol=1e-6
    )
    np.testing.assert_allclose(old.arrays["rnns.0.kernel"], new.arrays["rnns.0.kernel"], atol=1e-6)
    wider = keel(train, *flags, "--config.model.rnn_width=64", f"--workdir={tmp_path / 'wide'}", status=2)
    assert "--config.model.rnn_width=64, but it has config.model.rnn_width=32" in wider.err


def test_the_demo_says_what_it_is_and_what_to_run_next(keel, tmp_path):
    ran = keel(train, *TINY, f"--workdir={tmp_path}", "--total_step=2")
    assert "synthetic" in ran.err and ran.out.count("heard:") == 4 and "--train_manifest=" in ran.out


def test_the_demo_is_small_and_its_dev_sentences_are_held_out():
    assert sum(path.stat().st_size for path in demo.FOLDER.rglob("*") if path.is_file()) < 3e6
    training, dev = (
        {json.loads(line)["text"] for line in path.read_text().splitlines()} for path in (demo.TRAIN, demo.DEV)
    )
    assert len(dev) == 60 and not training & dev


def test_awkward_clips_train_with_every_step_finite(keel, tmp_path):
    """45 s with 700 labels, silence, an empty transcript and one frame. An hour of blanks is explained."""
    noise = 0.1 * np.random.default_rng(0).standard_normal(45 * 16000)
    texts = {"long": ("abcdef " * 100)[:-1] + "a", "silent": "a b", "wordless": "", "frame": "a"}
    audio = {"long": noise, "silent": np.zeros(16000), "wordless": noise[:9000], "frame": noise[:100]}
    for name, samples in audio.items():
        soundfile.write(tmp_path / f"{name}.wav", samples, 16000)
    clips = manifest(
        tmp_path / "m.jsonl",
        [{"audio_filepath": f"{name}.wav", "text": text} for name, text in texts.items()],
    )
    flags = f"--train_manifest={clips}", f"--dev_manifest={clips}", f"--workdir={tmp_path / 'run'}"
    assert "Train: m, 4 utterances" in keel(train, *TINY, *flags, "--total_step=3", "--config.log_every=1").err
    for line in metrics_lines(tmp_path / "run", "train"):
        assert line["loss"] > 0 and line["skipped_steps"] == line["unalignable"] == 0


def test_an_all_blank_model_is_explained(keel, tmp_path):
    clips = manifest(tmp_path / "m.jsonl", [clip | {"text": "" if n else clip["text"]} for n, clip in enumerate(CLIPS)])
    flags = f"--train_manifest={clips}", f"--dev_manifest={manifest(tmp_path / 'dev.jsonl', CLIPS[1:])}"
    ran = keel(train, *TINY, *flags, f"--workdir={tmp_path / 'run'}", "--total_step=12", "--learning_rate=0.03")
    assert "predicts almost nothing: 100% of its frames are blank" in ran.err


def test_check_and_training_agree_on_what_is_usable(keel, tmp_path):
    wordy = CLIPS[0] | {"text": "far too many words " * 5}
    mostly, hardly = (
        manifest(tmp_path / "mostly.jsonl", [*CLIPS[1:], wordy]),
        manifest(tmp_path / "hardly.jsonl", [CLIPS[1], wordy]),
    )
    report = keel(check, f"--manifest={mostly}", "--json").json
    assert (report["usable"], report["subsampling"]) == (11, 4)
    assert [problem["file"] for problem in report["problems"]] == [wordy["audio_filepath"]]
    assert "subsampling by 4" in keel(check, f"--manifest={mostly}").out
    ran = keel(train, *TINY, f"--train_manifest={mostly}", f"--workdir={tmp_path / 'run'}", "--dry_run")
    assert "held out" in ran.err.lower() or "holding out" in ran.err.lower()
    assert json.loads((tmp_path / "run/data_report.json").read_text())["problems"] == report["problems"]

    assert keel(check, f"--manifest={hardly}", "--json", status=2).json["usable"] == 1
    assert "1 of 2 examples" in keel(train, f"--train_manifest={hardly}", f"--workdir={tmp_path / 'no'}", status=2).err
    assert keel(check, f"--manifest={hardly}", "--config.model.conv_strides=(1,2),(1,2)", "--json").json["usable"] == 2


def test_an4_and_librispeech_train_together(keel, real_data, tmp_path):
    an4, librispeech = real_data / "an4/etc/an4_train.fileids", real_data / "librispeech/dev-clean"
    flags = (
        f"--train_manifest={an4}",
        f"--train_manifest={librispeech}",
        "--max_duration=4",
        "--total_step=20",
    )
    keel(train, *TINY, *flags, f"--workdir={tmp_path}", "--config.log_every=10")
    first, last = metrics_lines(tmp_path, "train")
    assert last["loss"] < first["loss"] and metrics_lines(tmp_path, "eval")[0]["utterances"] > 10


def test_a_resumed_run_keeps_its_examples_when_a_file_breaks_and_refuses_new_ones(keel, tmp_path):
    clips = [clip | {"audio_filepath": shutil.copy(clip["audio_filepath"], tmp_path)} for clip in CLIPS]
    clips[5]["text"] += " q"  # The only one with this letter.
    flags = *TINY, f"--train_manifest={manifest(tmp_path / 'm.jsonl', clips)}", f"--workdir={tmp_path / 'run'}"
    flags += f"--dev_manifest={demo.DEV}", "--total_step=4"
    keel(train, *flags, "--max_minutes=1e-9", status=75)
    Path(clips[5]["audio_filepath"]).write_bytes(b"")

    manifest(tmp_path / "m.jsonl", [clips[0] | {"text": "call four"}, *clips[1:]])
    assert "1 example new or changed" in keel(train, *flags, status=2).err
    manifest(tmp_path / "m.jsonl", clips[1:])
    assert "no longer used" in keel(train, *flags, status=2).err
    manifest(tmp_path / "m.jsonl", clips)
    ran = keel(train, *flags)
    assert "Train: m, 12 utterances" in ran.err and "Resuming from step 1" in ran.err


def test_a_step_that_is_too_large_is_made_to_fit_and_the_plan_is_kept(keel, tmp_path):
    def plan(*flags, status=0):
        ran = keel(
            train, *TINY, "--devices=0", "--total_step=2", f"--workdir={tmp_path}", "--json", *flags, status=status
        )
        return ran, ran.json.get("memory") or json.loads((tmp_path / "model.json").read_text())["memory"]

    _, roomy = plan("--dry_run")
    assert (roomy["remat"], roomy["micro_batches"], roomy["eval_share"]) == (False, 1, 1)
    limit = roomy["need"] // 2
    ran, tight = plan(f"--memory_limit={limit}", "--max_minutes=1e-9", status=75)
    assert tight["remat"] and tight["micro_batches"] > 1 and tight["need"] <= limit
    assert "The global batch is still 16, but BatchNorm sees" in ran.err
    assert plan()[1]["micro_batches"] == tight["micro_batches"]


def test_a_clip_that_cannot_fit_is_refused_with_a_duration_that_does(keel, tmp_path):
    soundfile.write(tmp_path / "long.wav", 0.1 * np.random.default_rng(0).standard_normal(40 * 16000), 16000)
    clips = manifest(tmp_path / "m.jsonl", [*CLIPS[:3], {"audio_filepath": "long.wav", "text": "call four " * 50}])
    flags = *TINY, f"--train_manifest={clips}", f"--dev_manifest={demo.DEV}", f"--workdir={tmp_path / 'run'}"
    flags += "--batch_size=1", "--devices=0", "--memory_limit=12MiB", "--dry_run"
    refusal = keel(train, *flags, status=2).err
    assert re.search(r"44\.\d s needs [\d.]+ MiB a device, and there is 12 MiB \(--memory_limit\)", refusal)
    keel(train, *flags, re.search(r"--max_duration=[\d.]*\d", refusal)[0])
    assert "weights, gradients and optimiser state alone" in keel(train, *flags, "--memory_limit=100KiB", status=2).err


def test_nothing_is_traced_or_compiled_once_every_shape_has_been_seen(keel, tmp_path, monkeypatch):
    events, seen = [], []

    def listen(event, *_, **__):
        events.extend([event] if "/core/compile/" in event else [])

    flags = *TINY, f"--train_manifest={manifest(tmp_path / 'm.jsonl', CLIPS)}", f"--dev_manifest={tmp_path / 'm.jsonl'}"
    flags += "--config.data.buckets=2", "--config.data.batch_seconds=12", "--config.loader.workers=1", "--devices=0"
    on_step(monkeypatch, 9, lambda: seen.append(len(events)))
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        keel(train, *flags, "--total_step=20", "--config.eval_every=8", f"--workdir={tmp_path / 'run'}")
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert seen == [len(events)] and events
