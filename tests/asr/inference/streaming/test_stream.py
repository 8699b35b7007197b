"""Streams against the whole clip's pass, and through the commands. The weights are random."""

import functools
import gc
import io
import json
import sys
import tracemalloc

import jax
import jiwer
import numpy as np
import pytest
import soundfile
import soxr

import asr
from asr import demo, evaluate, export, train, transcribe
from asr.audio.files import Clip, read_audio
from asr.audio.piped import Pcm
from asr.inference import recognizer
from asr.inference.segmenting.recordings import hear
from asr.inference.streaming import advance, warm_up
from asr.inference.streaming.recordings import utterances_of
from asr.inference.transcripts import joined
from asr.models.streaming import chunk_mask
from asr.text.vocabulary import Vocabulary
from common.io.errors import BadFile, Refusal
from common.layers.mode import Mode
from common.layers.network import Network
from tests.models import speech_export
from tests.test_onnx import CONFORMER, DS2, STATISTICS, random_model
from tests.toy import manual_code

CLIPS = [json.loads(line) for line in demo.TRAIN.read_text().splitlines()[:3]]
SPEECH = np.concatenate([read_audio(str(demo.FOLDER / clip["audio_filepath"]), 16000) for clip in CLIPS])[:30_000]
PCM = (SPEECH * 30_000).astype(np.int16)
SMALL = CONFORMER | dict(layers=3, kernel_size=5, left_context=6)
FAMILIES = {
    "rotary": ("conformer:streaming", SMALL),
    "relative": ("conformer:streaming", SMALL | dict(layers=2, attention="relative", subsampling=2)),
    "lstm": ("ds2:streaming", DS2 | dict(cell="lstm", conv_kernels=((11, 3), (5, 3)), conv_strides=((2, 2), (1, 2)))),
}


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    @functools.cache
    def load(family):
        assets = Vocabulary.from_texts(["ab c"]).assets() | STATISTICS
        folder = tmp_path_factory.mktemp(family) / "model"
        return asr.load(random_model(folder, *FAMILIES[family], assets, recognizer.restore))

    return load


@pytest.fixture(scope="module")
def model(opened):
    return opened("rotary")


def recording(stream):
    """The list that its emissions go into."""
    parts = []
    stream.on_emissions = parts.append
    return parts


def streamed(model, pieces, chunk_ms=160, **options):
    stream = model.stream(chunk_ms, **options)
    parts = recording(stream)
    for piece in pieces:
        stream.feed(piece)
    text = stream.finish()
    transcript = joined(stream.take_utterances())
    assert transcript.text == text
    return np.concatenate(parts), transcript


@pytest.mark.parametrize("family", FAMILIES)
def test_a_stream_equals_the_chunk_masked_pass(opened, family):
    model = opened(family)
    chunk = round(0.16 / model.frame_seconds)

    @jax.jit
    def masked(features, frames):
        encoder = model.network.bind(model.weights)
        if family == "lstm":
            return jax.nn.log_softmax(encoder(features, frames, Mode()))
        return jax.nn.log_softmax(encoder.in_chunks(features, frames, chunk, Mode()))

    for length in 30_000, 5 * 2560, 5 * 2560 - 1, 1:  # Among them, the end of a chunk.
        features = model.frontend(SPEECH[:length])
        padded = np.pad(features, [(0, 220 - len(features)), (0, 0)])
        expected = masked(padded[None], np.array([len(features)]))[0, : -(-len(features) * chunk // 16)]
        emissions, _ = streamed(model, [SPEECH[:length]])
        assert length == 1 or emissions.std(0).max() > 0.01
        np.testing.assert_allclose(emissions, expected, atol=1e-4)


def test_the_mask_is_as_defined():
    visible = chunk_mask(np.arange(9) < np.array([[8], [9]]), np.array([3, 2**30]), 2)
    for query, key in np.ndindex(9, 9):
        assert visible[0, query, key] == (key < 8 and key // 3 <= query // 3 and key >= query - query % 3 - 2)
    assert visible[1].all()


def test_training_masks_each_row_by_its_own_draw(model):
    def build(rngs):
        fields = model.config.model.to_dict() | dict(dropout=0.0, chunk_frames=(2, 5), full_context=0.25)
        return asr.models.build_model(**fields, bins=40, symbols=5, rngs=rngs)

    network = Network(build, freeze_statistics=["first", "second"])
    encoder = network.bind(model.weights)
    draw = jax.jit(lambda key, rows: encoder.draw_chunks(Mode(True, key=jax.random.key(key), row_numbers=rows)))
    chunks = np.asarray(draw(0, np.arange(1000)))
    sizes, counts = np.unique(chunks, return_counts=True)
    assert sizes.tolist() == [2, 3, 4, 5, 2**30]
    np.testing.assert_allclose(counts, [187, 187, 187, 187, 250], atol=45)
    assert (draw(0, np.arange(1000)[::-1]) == chunks[::-1]).all()  # Whichever device a row is on.
    assert (draw(1, np.arange(1000)) != chunks).any()

    rows = np.array([np.argmax(chunks == 3), np.argmax(chunks == 2**30)])
    inputs = np.stack([model.frontend(SPEECH)] * 2), np.array([212, 212])
    mode = Mode(True, key=jax.random.key(0), row_numbers=rows)
    trained = jax.jit(lambda: jax.nn.log_softmax(network.bind(model.weights, training=True)(*inputs, mode)))()
    np.testing.assert_allclose(trained[0], streamed(model, [SPEECH], 120)[0], atol=1e-4)
    np.testing.assert_allclose(trained[1], model.emissions(SPEECH), atol=1e-4)
    assert np.abs(trained[0] - trained[1]).max() > 0.01


@pytest.mark.parametrize("rate", [16000, 8000, 22050, 44100])
def test_not_a_bit_depends_on_how_the_samples_were_divided(model, rate):
    samples = soxr.resample(SPEECH, 16000, rate)
    whole, transcript = streamed(model, [samples], sample_rate=rate)
    assert transcript.words and transcript.words[-1].end <= 1.875
    cuts = np.sort(np.random.default_rng(0).integers(len(samples), size=40))
    for pieces in np.split(samples, [0, 1, 2, 2, *cuts]), np.array_split(samples, 700):
        emissions, other = streamed(model, pieces, sample_rate=rate)
        np.testing.assert_array_equal(emissions, whole)
        assert other == transcript
    np.testing.assert_allclose(whole, streamed(model, [soxr.resample(samples, rate, 16000)])[0], atol=1e-3)


def test_a_chunk_runs_as_soon_as_its_last_sample_has_come(model):
    stream = model.stream(160)
    samples = PCM[:2560].copy()
    stream.push(samples[:-1])
    assert not stream.ready
    stream.push(samples[-1:])
    assert stream.ready and stream.seconds_waiting == 0.16
    samples[:] = 0  # A recorder uses its buffer again.
    parts = recording(stream)
    stream.finish()
    np.testing.assert_array_equal(np.concatenate(parts), streamed(model, [PCM[:2560] / 32768])[0])


def test_not_a_bit_depends_on_the_neighbours_and_nothing_more_is_compiled(model):
    for chunk_ms in 160, 120:
        warm_up(model, chunk_ms, 9)
    compiled = model.steps._step._cache_size()
    settings = [(120 if n % 4 == 3 else 160, [16000, 8000][n % 2], SPEECH[2000 * n :] / (n + 1)) for n in range(9)]
    streams = [model.stream(chunk_ms, sample_rate=rate) for chunk_ms, rate, _ in settings]
    heard = list(map(recording, streams))
    for stream, (*_, samples) in zip(streams, settings, strict=True):
        stream.push(samples)
        stream.close()
        advance(streams)  # So they differ in age.
    while any(stream.ready for stream in streams):
        advance(streams[::-1])
    for stream, parts, (chunk_ms, rate, samples) in zip(streams, heard, settings, strict=True):
        emissions, transcript = streamed(model, [samples], chunk_ms, sample_rate=rate)
        np.testing.assert_array_equal(np.concatenate(parts), emissions)
        assert stream.text == transcript.text
    assert model.steps._step._cache_size() == compiled == 2


def test_an_old_stream_hears_as_a_young_one_does_and_holds_no_more(model):
    stream = model.stream(160)
    period = SPEECH[: 8 * 2560]
    latest = {}
    stream.on_emissions = lambda emissions: latest.update(emissions=emissions)

    def play(times):
        for _ in range(times):
            stream.feed(period)
            stream.take_utterances()
        gc.collect()  # It empties Python's free lists, which would look like growth.
        return latest["emissions"], tracemalloc.get_traced_memory()[0]

    young, _ = play(4)
    tracemalloc.start()
    try:
        _, before = play(20)
        old, after = play(40)
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(old, young)
    assert after - before < 60_000  # The audio in between was 3 MB, and its features 800 kB.


def test_whole_clips_end_before_the_silence_that_is_added(model, tmp_path):
    soundfile.write(tmp_path / "a.wav", PCM, 16000)
    clip = Clip(str(tmp_path / "a.wav"))
    assert 1.875 - 0.08 <= hear(model, model.listen(clip)).seconds <= 1.875
    assert model.align(clip, "ab " * 17).words[-1].end == 1.88  # The text needs all but three of the frames.


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), BadFile("-", "truncated audio", "it is truncated.")])
def test_live_audio_that_breaks_off_keeps_its_open_utterance(model, fault):
    def blocks():
        yield SPEECH
        raise fault

    texts = []
    with pytest.raises(type(fault)):
        texts.extend(one.text for one in utterances_of(model, Pcm(16000, blocks()), 160))
    assert " ".join(texts) == model.stream(160).feed(SPEECH) != ""


def test_the_loudest_samples_that_are_taken_give_finite_emissions(model):
    loudest = np.sign(SPEECH) * 0.99e15
    assert np.isfinite(streamed(model, [loudest])[0]).all()
    with pytest.raises(Refusal, match="far too large"):
        model.transcribe(2 * loudest)


def test_no_audio_gives_no_text(model):
    stream = model.stream()
    assert stream.chunk_ms == 640
    assert stream.feed(np.zeros(0)) == stream.finish() == stream.finish() == ""
    with pytest.raises(Refusal, match="has ended"):
        stream.feed(SPEECH)


@pytest.mark.parametrize("samples", [np.zeros((9, 2)), b"ab", np.full(9, np.nan), np.full(9, 1e30), np.arange(9)])
def test_bad_samples_are_refused_and_harm_nothing(model, samples):
    stream = model.stream(160)
    stream.feed(SPEECH[:5000])
    with pytest.raises(Refusal):
        stream.feed(samples)
    stream.feed(SPEECH[5000:])
    assert stream.finish() == streamed(model, [SPEECH])[1].text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *((dict(chunk_ms=size), "frame of 40 ms.*such as 640") for size in (0, -40, 650, 20_000, np.nan, "640")),
        *((dict(sample_rate=rate), "whole Hz") for rate in (0, 16, 16000.5, np.nan)),
        (dict(pause_seconds=0), "above 0"),
    ],
)
def test_bad_settings_are_refused(model, options, message):
    with pytest.raises(Refusal, match=message):
        model.stream(**options)


def test_another_model_is_refused_with_the_recipe_to_use(keel, tmp_path):
    folder = speech_export(tmp_path / "model")
    assert not asr.load(folder).streams
    for command, flag in (transcribe, "missing.wav"), (evaluate, "--manifest=missing.jsonl"):
        assert "configs/ds2.py:streaming" in keel(command, f"--model={folder}", "--chunk_ms=640", flag, status=2).err


def test_the_commands_use_the_stream(keel, model, tmp_path, monkeypatch):
    monkeypatch.setattr(recognizer, "Recognizer", lambda *_: model)  # Its steps are compiled.
    lengths = [30_000, 9000, 100, 20_000, 12_000, 5000]
    expected = [streamed(model, [PCM[:length]]) for length in lengths]
    for length in lengths:
        soundfile.write(tmp_path / f"{length}.wav", PCM[:length], 16000)
    lines = [json.dumps({"audio_filepath": f"{name}.wav", "text": "ab c"}) for name in [*lengths, "missing"]]
    (tmp_path / "m.jsonl").write_text("\n".join(lines * 3))
    model.config.data.max_unusable = 0.5
    flags = "--model=m", "--chunk_ms=160"

    outputs = f"--hypotheses={tmp_path / 'h.jsonl'}", "--json"
    scores = keel(evaluate, *flags, f"--manifest={tmp_path / 'm.jsonl'}", *outputs).json
    rows = list(map(json.loads, (tmp_path / "h.jsonl").read_text().splitlines()))
    texts = [*(transcript.text for _, transcript in expected), ""] * 3
    assert [row["hypothesis"] for row in rows] == texts
    assert scores["cer"] == pytest.approx(jiwer.cer(["ab c"] * len(texts), texts))
    assert [" ".join(word["word"] for word in row["delays"]) for row in rows] == texts
    assert scores["delay_median"] == np.median([word["delay"] for row in rows for word in row["delays"]])

    emissions, transcript = expected[0]
    (result,) = keel(transcribe, *flags, tmp_path / "30000.wav", f"--emissions_dir={tmp_path}", "--json").json[
        "results"
    ]
    assert result["words"] == transcript.to_json()["words"]
    np.testing.assert_array_equal(np.load(tmp_path / "30000.npy"), emissions)

    def piped(data, *flags):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        return " ".join(line.removeprefix("-\t") for line in keel(transcribe, *flags, "-").out.splitlines())

    soundfile.write(tmp_path / "a.flac", PCM, 16000)
    for name in "30000.wav", "a.flac":
        assert piped((tmp_path / name).read_bytes(), *flags) == transcript.text
        assert piped((tmp_path / name).read_bytes(), "--model=m") == model.transcribe(PCM)
    assert piped(PCM.tobytes(), *flags, "--sample_rate=8000") == streamed(model, [PCM], sample_rate=8000)[1].text


def test_a_run_resumes_exports_and_streams_as_the_manual_says(keel, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [json.dumps(clip | {"audio_filepath": str(demo.FOLDER / clip["audio_filepath"])}) for clip in CLIPS]
    (tmp_path / "m.jsonl").write_text("\n".join(lines))
    fields = ["data.buckets=1", *(f"model.{name}={value}" for name, value in (DS2 | {"rnn_layers": 1}).items())]
    flags = ["--config=configs/ds2.py:streaming", "--train_manifest=m.jsonl", "--dev_manifest=m.jsonl", "--devices=0"]
    flags += ["--total_step=2", "--batch_size=3", *(f"--config.{field}" for field in fields)]
    assert "=causal" in keel(train, *flags, "--config.features.convention=librosa", status=2).err
    keel(train, *flags, "--max_minutes=1e-9", status=75)
    keel(train, *flags)
    keel(export, "--model=runs/ds2-streaming", "--output_dir=runs/live")
    soundfile.write("talk.wav", soxr.resample(SPEECH, 16000, 8000), 8000)
    exec(manual_code("docs/streaming.md", "stream.feed"), names := {})
    model = names["model"]
    assert names["text"] == model.transcribe(*soundfile.read("talk.wav", dtype="int16")) != ""
    levels = [model.frontend.levels(read_audio(json.loads(line)["audio_filepath"], 16000)) for line in lines]
    np.testing.assert_allclose(model.frontend.statistics["mean"], np.concatenate(levels).mean(0), atol=0.01)
