"""ONNX models that take audio, in onnxruntime, against Keel's own features and outputs. The weights are random."""

import json
import shutil

import jiwer
import numpy as np
import onnx
import onnxruntime
import pytest
import soundfile

import asr
from asr import export
from asr.audio.features import build_frontend
from asr.inference import exporting, recognizer
from asr.inference.graph_features import features_of
from asr.text.vocabulary import Vocabulary
from common.exporting import to_onnx
from common.layers.network import Weights
from tests.asr.pretrained.test_wav2vec2 import SAMPLES
from tests.test_onnx import CONFORMER, DS2, STATISTICS, WAV2VEC2, random_model

HISS = np.random.default_rng(0).normal(0, 0.003, 9000).astype(np.float32)
CLIPS = [SAMPLES[4000:13000] + HISS, SAMPLES[9000:12201] + HISS[:3201], HISS[:90], np.zeros(2000, np.float32)]
LENGTHS = np.array(list(map(len, CLIPS)), np.int32)
BATCH = {"audio": np.stack([np.pad(one, (0, 9000 - len(one)), constant_values=9) for one in CLIPS]), "lengths": LENGTHS}
ASSETS = Vocabulary.from_texts(["ab c"]).assets()
FAMILIES = {
    "deepspeech2": ("ds2", DS2),
    "conformer": ("conformer", CONFORMER),
    "parakeet": ("parakeet", CONFORMER),
    "streaming": ("conformer:streaming", CONFORMER | dict(layers=2)),
    "wavlm": ("wav2vec2", WAV2VEC2 | dict(relative_buckets=8, relative_distance=20, adapter_width=3)),
}
FRONTENDS = [(convention, kind) for convention in ("librosa", "paddle") for kind in ("mel", "linear", "mfcc")]
FRONTENDS += [("nemo", "mel"), ("causal", "mel"), ("causal", "linear"), ("librosa", "waveform"), ("librosa", "raw")]


@pytest.mark.parametrize(("convention", "kind"), FRONTENDS)
def test_the_graphs_features_equal_the_hosts(tmp_path, convention, kind):
    frontend = build_frontend(convention, kind=kind, sample_rate=16000, window_ms=25, hop_ms=10, mels=20)
    frontend.statistics = {"mean": [-9.0] * frontend.bins, "std": [5.0] * frontend.bins}
    inputs = {"audio": ("batch, samples", np.float32), "lengths": ("batch", np.int32)}
    signature = to_onnx.Signature(inputs, {"features": "batch, frames, bins", "frames": "batch"})
    file = to_onnx.write_onnx(tmp_path, lambda _, __, *x: features_of(frontend, *x), Weights({}, {}), signature, {})
    for clip, features, frames in zip(CLIPS, *onnxruntime.InferenceSession(file).run(None, BATCH), strict=True):
        np.testing.assert_allclose(features[:frames], frontend(clip), atol=2e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_that_takes_audio_gives_keels_emissions(tmp_path, family):
    assets = ASSETS | STATISTICS if family == "streaming" else ASSETS
    folder = random_model(tmp_path / "model", *FAMILIES[family], assets, recognizer.restore)
    (file,) = exporting.as_onnx(str(folder), tmp_path, audio_input=True)
    onnx.checker.check_model(file)
    session = onnxruntime.InferenceSession(file)
    model = asr.load(folder)
    for clip, log_probs, frames in zip(CLIPS, *session.run(None, BATCH), strict=True):
        np.testing.assert_allclose(log_probs[:frames], model.emissions(clip), atol=2e-3)
    log_probs, frames = session.run(None, {"audio": CLIPS[2][None], "lengths": LENGTHS[2:3]})
    np.testing.assert_allclose(log_probs[0, : frames[0]], model.emissions(CLIPS[2]), atol=2e-3)


def test_weights_past_the_limit_lie_beside_the_file_until_a_smaller_model_replaces_it(tmp_path, monkeypatch):
    folder = str(random_model(tmp_path / "model", *FAMILIES["parakeet"], ASSETS, recognizer.restore))
    with monkeypatch.context() as patch:
        patch.setattr(to_onnx, "_MOST_BYTES", 1000)
        files = exporting.as_onnx(folder, tmp_path / "onnx", audio_input=True)
    assert [file.name for file in files] == ["model.onnx", "model.onnx.data"]
    assert files[1].stat().st_mode == files[0].stat().st_mode
    apart = onnxruntime.InferenceSession(files[0]).run(None, BATCH)
    assert exporting.as_onnx(folder, tmp_path / "onnx", audio_input=True) == list((tmp_path / "onnx").iterdir())
    np.testing.assert_equal(onnxruntime.InferenceSession(files[0]).run(None, BATCH), apart)


@pytest.mark.parametrize(("family", "audio_input"), [("deepspeech2", False), ("parakeet", True), ("wavlm", True)])
def test_int8_stays_near_float32_and_both_are_scored_as_jiwer_does(keel, tmp_path, family, audio_input):
    folder = random_model(tmp_path / "model", *FAMILIES[family], ASSETS, recognizer.restore)
    model = asr.load(folder)
    soundfile.write(tmp_path / "a.wav", CLIPS[0], 16000, "FLOAT")
    (tmp_path / "m.jsonl").write_text(json.dumps({"audio_filepath": "a.wav", "text": "ab c ba"}))
    flags = f"--model={folder}", f"--output_dir={tmp_path / 'int8'}", "--format=onnx", f"--audio_input={audio_input}"
    told = keel(export, *flags, "--quantize=int8", f"--manifest={tmp_path / 'm.jsonl'}", "--json").json
    (file,) = (tmp_path / "int8").iterdir()
    assert told["files"] == [str(file)] and told["int8"]["bytes"] == file.stat().st_size

    graph = onnx.load(file).graph
    assert {"MatMulInteger"} == {node.op_type for node in graph.node} & {"MatMulInteger", "ConvInteger"}
    session = onnxruntime.InferenceSession(file)
    assert json.loads(session.get_modelmeta().custom_metadata_map["symbols"]) == ASSETS["symbols"]
    given = CLIPS[0] if audio_input else model.frontend(CLIPS[0])
    inputs = {graph.input[0].name: given[None], "lengths": np.array([len(given)], np.int32)}
    log_probs, frames = session.run(None, inputs)
    rounded = log_probs[0, : frames[0]]
    exact = model.emissions(CLIPS[0])
    assert 0 < np.abs(rounded - exact).mean() < 0.1 * exact.std()
    for form, emissions in ("float32", exact), ("int8", rounded):
        assert told[form]["cer"] == pytest.approx(jiwer.cer("ab c ba", model.decode(emissions)))


def test_with_no_corpus_int8_is_only_timed(keel, tmp_path):
    folder = random_model(tmp_path / "model", *FAMILIES["deepspeech2"], ASSETS, recognizer.restore)
    result = keel(export, f"--model={folder}", f"--output_dir={tmp_path}", "--format=onnx", "--quantize=int8", "--json")
    assert result.json["int8"].keys() == result.json["float32"].keys() == {"bytes", "seconds"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--audio_input"], "--audio_input has no effect without --format=onnx"),
        (["--quantize=int8", "--format=transformers"], "--quantize has no effect without --format=onnx"),
        (["--format=onnx", "--manifest=m.jsonl"], "--manifest has no effect without --quantize=int8"),
    ],
)
def test_a_flag_with_no_effect_is_refused(keel, tmp_path, flags, message):
    assert message in keel(export, "--model=m", f"--output_dir={tmp_path}", *flags, status=2).err


def test_a_folder_for_transformers_opens_in_keel_and_replaces_nothing(keel, tmp_path):
    folder = random_model(tmp_path / "model", "wav2vec2", WAV2VEC2, ASSETS, recognizer.restore)
    flags = f"--model={folder}", f"--output_dir={tmp_path / 'out'}", "--format=transformers"
    keel(export, *flags)
    expected = asr.load(folder).emissions(CLIPS[0])
    np.testing.assert_allclose(asr.load(tmp_path / "out").emissions(CLIPS[0]), expected, atol=1e-4)
    assert "is not empty" in keel(export, *flags, status=2).err
    shutil.rmtree(tmp_path / "out")
    keel(export, *flags)
