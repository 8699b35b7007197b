"""A hybrid on three streams, through the engine and the commands."""

import shutil

import jax
import numpy as np
import pytest

import asr
from asr import evaluate, export, train, transcribe
from asr.task import SpeechTask
from common.config.editing import set_field
from common.config.recipes import load_recipe
from common.data.examples import ExampleIndex
from common.layers.mode import Mode
from common.layers.network import Network
from common.runs.stored import describe_model
from tests import toy
from tests.asr.test_commands import CLIPS, manifest

FIELDS = {"model.conv_channels": 4, "model.rnn_width": 16, "model.rnn_layers": 2, "data.buckets": 1, "hybrid.width": 16}
FIELDS |= {"hybrid.location_reach": 2, "model.conv_strides": "(4,4),", "model.conv_kernels": "(5,5),"}
TINY = [f"--config.{name}={value}" for name, value in FIELDS.items()] + ["--devices=0"]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    (folder / "audio").mkdir()
    for clip in CLIPS[6:9]:
        shutil.copy(clip["audio_filepath"], folder / "audio")
    (folder / "text.txt").write_text("\n".join(clip["text"] for clip in CLIPS[9:]))
    return manifest(folder / "paired.jsonl", CLIPS[:3]), folder / "audio", folder / "text.txt"


@pytest.fixture(scope="module")
def flags(sources):
    paired, audio, text = sources
    data = (
        f"--train_manifest={paired}",
        f"--dev_manifest={paired}",
        f"--unpaired_speech={audio}",
        f"--unpaired_text={text}",
    )
    fields = "unpaired.pseudo=0.1", "unpaired.start=0.9", "unpaired.confidence=0.3", "log_every=20", "augment.speeds=1"
    length = (
        "--total_step=300",
        "--learning_rate=0.02",
        "--config.augment.time_masks=0.3",
        "--config.model.dropout=0.02",
    )
    return ["--config=configs/semi_an4.py", *data, *TINY, *length, *(f"--config.{field}" for field in fields)]


@pytest.fixture(scope="module")
def run(keel, flags, tmp_path_factory):
    """It has learnt three clips by heart."""
    keel(train, *flags, f"--workdir={(folder := tmp_path_factory.mktemp('hybrid') / 'run')}")
    return folder


def test_supervised_training_comes_first_and_then_each_term_is_logged(run):
    *_, before, mixed, last = toy.metrics_lines(run, "train")
    assert {name for name in before if name.startswith("loss_")} == {"loss_ctc", "loss_attention"}
    assert before["loss"] == pytest.approx((before["loss_ctc"] + before["loss_attention"]) / 2, rel=1e-4)
    weights = dict(ctc=0.5, attention=0.5, text=0.5, domain=1, pseudo_ctc=0.05, pseudo_attention=0.05)
    assert last["loss"] == pytest.approx(sum(w * last[f"loss_{name}"] for name, w in weights.items()), rel=1e-4)
    assert last["pseudo_kept"] > 0 and last["pseudo_kept"] + last["pseudo_rejected"] == 60
    # The new terms were there for half of this line's steps, and are means over those.
    halved = {name: w / (1 if name in ("ctc", "attention") else 2) for name, w in weights.items()}
    assert mixed["loss"] == pytest.approx(sum(w * mixed[f"loss_{name}"] for name, w in halved.items()), rel=1e-4)


def test_a_run_that_is_stopped_while_retraining_ends_the_same(keel, flags, run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        toy.on_step(patch, 275, lambda: patch.setattr("common.cluster.stopping.StopRequest.__bool__", lambda _: True))
        keel(train, *flags, f"--workdir={tmp_path}", status=75)
    assert "Resuming from step 275" in keel(train, *flags, f"--workdir={tmp_path}").err
    assert toy.untimed_lines(tmp_path) == toy.untimed_lines(run)
    np.testing.assert_equal(toy.last_weights(tmp_path, "asr"), toy.last_weights(run, "asr"))


def test_changed_text_is_another_experiment(keel, flags, sources, run):
    before = sources[2].read_text()
    sources[2].write_text(before.rpartition("\n")[0])
    assert "no longer used" in keel(train, *flags, f"--workdir={run}", status=2).err
    sources[2].write_text(before)


def test_a_run_that_is_made_longer_does_not_go_back_to_supervised_training(run):
    config = describe_model(str(run), "asr").config
    config.total_step = 3000
    assert SpeechTask(config, ExampleIndex("resumed", on_change=len)).batches.plan(270).items[0].sound


def test_the_commands_and_an_export_search_jointly_unless_told(keel, run, sources, tmp_path):
    flags = f"--model={run}", f"--manifest={sources[0]}", "--json", "--devices=0"
    scored = keel(evaluate, *flags).json
    assert scored["decoder"].startswith("joint") and scored["cer"] == toy.metrics_lines(run, "eval")[-1]["cer"] < 0.1
    assert "--lm is for a search of CTC" in keel(evaluate, *flags, "--decoder=joint", "--lm=x", status=2).err
    file = CLIPS[0]["audio_filepath"]
    (result,) = keel(transcribe, f"--model={run}", "--nbest=2", f"--emissions_dir={tmp_path}", "--json", file).json[
        "results"
    ]
    assert result["text"] == CLIPS[0]["text"] != result["nbest"][1]["text"] and result["words"]
    np.testing.assert_allclose(np.exp(np.load(next(tmp_path.glob("*.npy")))).sum(1), 1, rtol=1e-4)
    keel(export, f"--model={run}", f"--output_dir={tmp_path / 'out'}")
    assert asr.load(tmp_path / "out", beam=2).joint.beam == 2 and not asr.load(tmp_path / "out", "greedy").joint


def test_a_plain_ctc_model_takes_pseudo_labels_and_a_hybrids_encoder(keel, run, sources, tmp_path):
    data = f"--train_manifest={sources[0]}", f"--dev_manifest={sources[0]}", f"--unpaired_speech={sources[1]}"
    fields = "--config.hybrid.attention=0", "--config.unpaired.start=0", "--config.unpaired.confidence=0.1"
    flags = f"--init_from_pretrained_model={run}", "--total_step=2", "--devices=0", "--config.data.buckets=1"
    ran = keel(train, *data, *fields, *flags, f"--workdir={tmp_path}")
    assert "attention decoder is dropped" in ran.err and "config.average.ema is 0.99" in ran.err
    (line,) = toy.metrics_lines(tmp_path, "train")
    assert line["loss"] == pytest.approx(line["loss_ctc"] + line["loss_pseudo_ctc"]) and line["pseudo_kept"] > 0


def task_for(sources, recipe="configs/semi_an4.py", fields=FIELDS):
    config = load_recipe(recipe)
    for name, value in {"unpaired.start": 0.0, "unpaired.domain": 1.0, "hybrid.attention": 0.5, **fields}.items():
        set_field(config, name, value)
    config.data.update(train_manifest=(str(sources[0]),), dev_manifest=(str(sources[0]),))
    config.unpaired.update(speech=(str(sources[1]),), sentences=(str(sources[2]),))
    return SpeechTask(config, ExampleIndex()), config


def test_one_and_four_devices_agree_on_every_term(sources):
    """Three rows, so that one device holds only padding."""
    task, config = task_for(sources)
    one, four = (jax.device_get(toy.one_step(task, config, devices)) for devices in (1, 4))
    assert set(one[0].terms) == {"ctc", "attention", "text", "domain"}
    assert one[0].applied and all(np.abs(gradient).max() > 0 for gradient in one[1].values())
    toy.assert_close(four, one, 5e-4)


@pytest.mark.parametrize(
    ("recipe", "fields"),
    [
        ("conformer", {"model.layers": 2, "unpaired.distance": "gaussian_kl"}),
        ("wav2vec2", {"model.layers": 2, "average.ema": 0.9}),
    ],
)
def test_the_other_encoders_take_every_term_in_bfloat16(sources, recipe, fields):
    task, _ = task_for(sources, f"configs/{recipe}.py", fields)
    network = Network(task.build_model)

    def terms(weights, rows):
        model, mode = network.bind(weights), Mode(True, "bfloat16", None, jax.random.key(0), np.arange(2))
        losses = task.loss(model, rows | task.teach(model, rows, Mode(dtype="bfloat16")), mode)
        return {name: term.total for name, term in losses.terms.items()}

    rows = {name: np.stack([array] * 2) for name, array in task.sizing.largest.items()}
    found = jax.eval_shape(terms, network.shapes, rows)
    assert {"ctc", "attention", "text", "domain", "pseudo_ctc"} <= found.keys()
    assert all(term.dtype == np.float32 for term in found.values())


def test_the_attention_is_in_the_memory_plan_and_is_fitted(keel, sources, tmp_path):
    data = f"--train_manifest={sources[0]}", f"--dev_manifest={sources[0]}", "--config.hybrid.attention=0.5"
    flags = *data, *TINY, "--config.model.rnn_layers=2", "--config.hybrid.attention_width=2048", "--dry_run", "--json"
    # The energies alone are 3 rows x 40 labels x 50 frames x 2,048 floats, or more: 47 MiB.
    plan = keel(train, *flags, f"--workdir={tmp_path}", "--memory_limit=45MiB", "--config.decoder.joint.beam=1").json[
        "memory"
    ]
    assert plan["remat"] and plan["need"] <= 45 * 2**20
