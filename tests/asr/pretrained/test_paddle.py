"""Paddle's models and command line, against what Paddle itself computed."""

import json
import shutil

import jax
import jiwer
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr import evaluate, train, transcribe
from asr.audio.features import build_frontend
from asr.audio.files import read_audio
from asr.corpus import Utterance
from asr.data.statistics import measure_statistics, read_statistics
from asr.loss.objective import speech_loss
from asr.loss.sequence import ctc_loss
from asr.pretrained import paddle
from asr.pretrained.sources import open_model
from common.io.errors import Refusal
from common.layers.mode import Mode
from tests.toy import metrics_lines

RECIPE = "--config=configs/ds2_paddle.py"
REPORTED = """--batch_size=8 --num_epoch=2 --num_conv_layers=2 --num_rnn_layers=2 --rnn_layer_size=16
--num_iter_print=1 --save_epoch=1 --num_samples=2 --learning_rate=5e-3 --max_duration=45.0 --min_duration=0.0
--test_off=False --use_sortagrad=True --use_gru=True --use_gpu=True --is_local=True --share_rnn_weights=False
--specgram_type=linear --shuffle_method=batch_shuffle_clipped"""


@pytest.fixture(scope="module")
def folder(real_data):
    return real_data / "paddle-ds2"


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder / "gru", tmp_path / "gru", copy_function=shutil.copyfile)


@pytest.fixture
def data(folder, tmp_path):
    manifest = folder / "manifest.jsonl"
    return f"--train_manifest={manifest}", f"--dev_manifest={manifest}", f"--output_model_dir={tmp_path / 'run'}"


def test_features_equal_paddles(folder):
    model, expected = open_model(str(folder / "gru")), np.load(folder / "expected.npz")
    frontend = build_frontend(**model.config.features, statistics=model.assets["statistics"])
    for clip in "clip0", "clip1":
        samples = read_audio(str(folder / f"{clip}.wav"), 16000)
        np.testing.assert_allclose(frontend.levels(samples).T, expected[f"{clip}_spectrogram"], atol=2e-3)
        np.testing.assert_allclose(frontend(samples).T, expected[f"{clip}_features"], atol=1e-3)
    measured = measure_statistics([Utterance(str(folder / f"clip{n}.wav")) for n in (0, 1)], frontend)
    both = np.hstack([expected["clip0_spectrogram"], expected["clip1_spectrogram"]])
    np.testing.assert_allclose([measured["mean"], measured["std"]], [both.mean(1), both.std(1)], atol=1e-3)


@pytest.mark.parametrize("variant", ["gru", "rnn", "rnn_shared"])
def test_probabilities_and_losses_equal_paddles(keel, folder, tmp_path, variant):
    clips, expected = [folder / "clip0.wav", folder / "clip1.wav"], np.load(folder / "expected.npz")
    result = keel(transcribe, f"--model={folder / variant}", f"--emissions_dir={tmp_path}", "--json", *clips).json
    assert result["symbols"][:-1] == (folder / variant / "vocab.txt").read_text().splitlines()
    for clip in clips:
        emissions, labels = np.load(tmp_path / f"{clip.stem}.npy"), expected[f"{clip.stem}_labels"]
        np.testing.assert_allclose(np.exp(emissions), expected[f"{variant}_{clip.stem}_probs"], atol=1e-3)
        loss = ctc_loss(emissions[None], np.array([len(emissions)]), labels[None], np.array([len(labels)]), 28)
        assert loss[0] == pytest.approx(expected[f"{variant}_{clip.stem}_ctc_loss"].item(), rel=1e-3)


def test_evaluation_in_a_batch_has_paddles_loss(keel, folder):
    scores = keel(evaluate, f"--model={folder / 'gru'}", f"--manifest={folder / 'manifest.jsonl'}", "--json").json
    expected = np.load(folder / "expected.npz")
    assert 33 * scores["loss"] == pytest.approx(sum(expected[f"gru_clip{n}_ctc_loss"].item() for n in (0, 1)), rel=1e-3)


def test_the_reported_command_fine_tunes_and_resumes_without_the_source(keel, copy, data, tmp_path):
    files = f"--mean_std_path={copy / 'mean_std.npz'}", f"--vocab_path={copy / 'vocab.txt'}"
    flags = RECIPE, *REPORTED.split(), *data, *files, f"--init_from_pretrained_model={copy}", "--freeze=convs,rnns.0"
    ran, before = keel(train, *flags), open_model(str(copy))
    assert "--is_local=True changes nothing" in ran.err and "vocabulary differs" not in ran.err
    assert "--use_sortagrad=True changes nothing" in ran.err and "random start" not in ran.err
    after = open_model(f"{tmp_path / 'run'}:last")
    assert after.config.batch_size == 8 * jax.device_count() and after.assets == before.assets
    for name, array in before.arrays.items():
        change = np.abs(after.arrays[name] - array).max()
        assert (change == 0) == name.startswith(("convs.", "rnns.0.")), name
        assert change < 0.011 or name.endswith(("mean", "variance"))
    rates = [line["learning_rate"] for line in metrics_lines(tmp_path / "run", "train")]
    assert rates == pytest.approx([5e-3, 5e-3 * 0.83]) and len(metrics_lines(tmp_path / "run", "eval")) == 2
    (copy / "params.pdparams").unlink()
    assert "Already trained" in keel(train, *flags, "--devices=0,1", "--config.eval_every=5").err
    assert "other layers frozen" in keel(train, *flags, "--freeze=convs", "--allow_config_change", status=2).err
    other = f"--init_from_pretrained_model={tmp_path / 'run'}", "--allow_config_change"
    assert "would go on from its checkpoint" in keel(train, *flags, *other, status=2).err


def test_any_recipe_takes_the_architecture_and_each_symbol_keeps_its_weights(keel, folder, data, tmp_path):
    symbols = ["é", *"ywtsronihgeda "]
    (tmp_path / "vocab.txt").write_text("\n".join(symbols) + "\n")
    flags = f"--init_from_pretrained_model={folder / 'rnn'}", f"--vocab_path={tmp_path / 'vocab.txt'}"
    ran = keel(train, *data, *flags, "--total_step=1", "--learning_rate=1e-9", "--config.data.buckets=1")
    assert "starting afresh: 'é'" in ran.err and "model.cell=paddle_rnn" in ran.err
    before, after = open_model(str(folder / "rnn")), open_model(str(tmp_path / "run"))
    for name in "output.kernel", "output.bias":
        old, new = (dict(zip(m.assets["symbols"], m.arrays[name].T, strict=True)) for m in (before, after))
        for symbol in ["<blank>", *symbols[1:]]:
            np.testing.assert_allclose(new[symbol], old[symbol], atol=1e-6)


@pytest.mark.parametrize(
    ("variant", "flag"),
    [
        *(("gru", flag) for flag in ["--rnn_layer_size=1024", "--num_rnn_layers=3", "--num_conv_layers=3"]),
        *(("gru", flag) for flag in ["--use_gru=False", "--specgram_type=mfcc", "--config.model.residual=True"]),
        ("rnn", "--share_rnn_weights=True"),
    ],
)
def test_a_flag_that_disagrees_with_the_model_is_refused_by_name(keel, folder, data, variant, flag):
    assert flag in keel(train, RECIPE, *data, f"--init_from_pretrained_model={folder / variant}", flag, status=2).err


def test_a_checkpoint_borrows_the_runs_vocabulary_and_statistics(folder, copy, caplog):
    (copy / "vocab.txt").unlink()
    with pytest.raises(Refusal, match=r"has no vocab\.txt"):
        open_model(str(copy))
    assert paddle.open_paddle(str(copy), str(folder / "gru/vocab.txt")).assets == open_model(str(folder / "gru")).assets
    assert "in that order" in caplog.text
    (copy / "vocab.txt").write_text("a\nb\n")
    with pytest.raises(Refusal, match=r"has 2 symbols, but .* on 28"):
        open_model(str(copy))


def test_a_file_cut_anywhere_is_refused(copy):
    whole = (copy / "params.pdparams").read_bytes()
    first_record, last_record = 20 + 4 + 4 * 32, 20 + 6 + 4 * 32 * 29
    for size in 0, 7, 22, first_record, len(whole) // 2, len(whole) - last_record, len(whole) - 1:
        (copy / "params.pdparams").write_bytes(whole[:size])
        with pytest.raises(Refusal, match=r"params\.pdparams.* truncated"):
            open_model(str(copy))


@given(st.lists(st.sampled_from([bytes(16), b"\4\0\0\0", b"\x08\x05\x10\x01"]) | st.binary(max_size=8), max_size=9))
def test_any_other_bytes_are_refused(tmp_path_factory, parts):
    file = tmp_path_factory.getbasetemp() / "params.pdparams"
    file.write_bytes(b"".join(parts))
    for read in open_model, lambda path: read_statistics(path, 161):
        with pytest.raises(Refusal, match=r"params\.pdparams"):
            read(str(file))


def test_the_gradient_is_the_sum_of_each_utterances_over_its_frames_and_the_loss_is_not():
    class Identity:
        subsampling = 1

        def __call__(self, features, frames, mode):
            return features

    logits = np.random.default_rng(0).standard_normal((2, 9, 4), np.float32)
    rows = {"frames": np.array([9, 5]), "labels": np.array([[0, 1], [2, 0]]), "label_count": np.array([2, 1])}

    def mean(features):
        term = speech_loss(Identity(), rows | {"features": features}, Mode(), 3, "paddle", 2).terms["ctc"]
        return term.total / term.size

    value, gradient = jax.jit(jax.value_and_grad(mean))(logits)
    assert value == pytest.approx(ctc_loss(logits, *rows.values(), 3).mean().item(), rel=1e-6)
    expected = jax.jit(jax.grad(lambda x: ctc_loss(x, *rows.values(), 3).sum()))(logits) / rows["frames"][:, None, None]
    np.testing.assert_allclose(gradient, expected, atol=1e-6)


def test_mfcc_trains_from_scratch_with_all_seven_augmentations(keel, folder, data, tmp_path):
    params = {
        "volume": {"min_gain_dBFS": -10, "max_gain_dBFS": 10},
        "shift": {"min_shift_ms": -5, "max_shift_ms": 5},
        "speed": {"min_speed_rate": 0.95, "max_speed_rate": 1.05},
        "resample": {"new_sample_rate": 8000},
        "bayesian_normal": {"target_db": -20, "prior_db": -20, "prior_samples": 100},
        "noise": {"min_snr_dB": 40, "max_snr_dB": 50, "noise_manifest_path": str(folder / "manifest.jsonl")},
        "impulse": {"impulse_manifest_path": str(folder / "manifest.jsonl")},
    }
    file = tmp_path / "augmentation.config"
    file.write_text(json.dumps([{"type": kind, "params": each, "prob": 1.0} for kind, each in params.items()]))
    flags = RECIPE, *data, "--specgram_type=mfcc", "--rnn_layer_size=8", "--num_rnn_layers=1", "--num_conv_layers=1"
    flags += f"--augment_conf_path={file}", "--total_step=1", "--config.data.buckets=1"
    keel(train, *flags)
    assert metrics_lines(tmp_path / "run", "train")[0]["loss"] > 0
    assert len(open_model(str(tmp_path / "run")).assets["statistics"]["mean"]) == 39
    file.write_text("[]")
    assert "config.augment.effects" in keel(train, *flags, status=2).err


def test_mxnets_recipe_trains_on_bigraphemes_and_counts_errors_in_characters(keel, folder, data, tmp_path):
    small = "--config.model.rnn_layers=1", "--config.model.rnn_width=8", "--config.model.conv_channels=2"
    keel(train, "--config=configs/ds2_mxnet.py", *data, *small, "--total_step=1", "--config.data.buckets=1")
    assets = open_model(str(tmp_path / "run")).assets
    assert assets["blank"] == 0 and {"ge", "or", "w", " "} <= set(assets["symbols"])
    heard = keel(transcribe, f"--model={tmp_path / 'run'}", "--json", folder / "clip0.wav", folder / "clip1.wav")
    texts = ["george nodded", "now why is that otto"], [result["text"] for result in heard.json["results"]]
    assert metrics_lines(tmp_path / "run", "eval")[0]["cer"] == pytest.approx(jiwer.cer(*texts))
