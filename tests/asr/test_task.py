"""The real train and evaluation steps, on clips of the demo."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from asr import demo
from asr.task import SpeechTask
from common.data.batches import assemble
from common.data.examples import ExampleIndex
from common.hardware.devices import Hardware
from common.layers.network import Network
from common.training.evaluation import Evaluator
from common.training.memory.layout import Layout
from common.training.program import Program
from configs import base, ds2
from tests import toy


@pytest.fixture
def config(tmp_path):
    clips = [json.loads(line) for line in demo.DEV.read_text().splitlines()[:11]]
    lines = [json.dumps(clip | {"audio_filepath": str(demo.FOLDER / clip["audio_filepath"])}) for clip in clips]
    (tmp_path / "clips.jsonl").write_text("\n".join(lines))
    config = ds2.get_config()
    config.batch_size = 6
    manifests = (str(tmp_path / "clips.jsonl"),)
    config.data.update(train_manifest=manifests, dev_manifest=manifests, buckets=1)
    config.model.update(conv_channels=4, rnn_width=8, rnn_layers=2, dropout=0.3)
    return config


@pytest.mark.parametrize(("index", "micro_batches"), [(0, 1), (1, 1), (1, 2)])
def test_one_and_four_devices_give_the_same_loss_gradients_and_statistics(config, index, micro_batches):
    """Batches of 6 and 5 rows, so that one of the four devices holds only padding."""
    config.micro_batches = micro_batches
    one, four = (
        jax.device_get(toy.one_step(SpeechTask(config, ExampleIndex()), config, devices, index)) for devices in (1, 4)
    )
    assert one[0].applied and all(np.abs(gradient).max() > 0 for gradient in one[1].values())
    toy.assert_close(four, one, 2e-4)


@pytest.mark.parametrize("recompute", [False, True])
def test_recompute_scores_reaches_the_attention_layers(config, recompute):
    base.set_model(config, "conformer")
    config.recompute_scores = recompute
    task = SpeechTask(config, ExampleIndex())
    model = nnx.eval_shape(lambda: task.build_model(nnx.Rngs(0)))
    assert {half.blocks.attention.heads.recompute_scores for half in (model.first, model.second)} == {recompute}


def test_one_and_four_devices_give_the_same_metrics(config):
    task = SpeechTask(config, ExampleIndex())
    network = Network(task.build_model)
    one, four = (
        Evaluator(network, task.scorer, Hardware(jax.devices()[:devices]))(
            toy.some_weights(network), task.dev_sets(devices)["clips"]
        )
        for devices in (1, 4)
    )
    assert one.metrics["utterances"] == 11 and one.metrics["length_ratio"] > 0
    assert four.metrics == pytest.approx(one.metrics, rel=1e-5)


def test_a_row_that_cannot_be_aligned_is_counted_and_changes_nothing_else(config, monkeypatch):
    task = SpeechTask(config, ExampleIndex())
    plan, load = task.batches.plan(0), task.batches.load
    with monkeypatch.context() as patch:
        patch.setattr(task.batches, "plan", lambda _: plan._replace(items=plan.items[:-1]))
        without, without_gradients, without_state = toy.one_step(task, config, 4)

    def load_too_short(clip, rng):
        return load(clip, rng) | ({"frames": np.array(20, np.int32)} if clip == plan.items[-1] else {})

    monkeypatch.setattr(task.batches, "load", load_too_short)
    report, gradients, state = toy.one_step(task, config, 4)
    assert (without.counts, report.counts) == ({"unalignable": 0}, {"unalignable": 1})
    toy.assert_close((report.loss, gradients, state), (without.loss, without_gradients, without_state), 1e-6)


def test_bfloat16_keeps_the_loss_and_the_weights_in_float32(config):
    half, full = (
        toy.one_step(SpeechTask(config, ExampleIndex()), config, 1, dtype=dtype)
        for dtype in (jnp.bfloat16, jnp.float32)
    )
    assert {leaf.dtype for leaf in jax.tree.leaves((half[0].loss, half[1], half[2].weights))} == {np.dtype("float32")}
    assert half[0].loss != full[0].loss and half[0].loss == pytest.approx(full[0].loss, rel=0.02)


def test_sharding_the_weights_changes_nothing(config):
    config.update(remat=True, micro_batches=2)
    task = SpeechTask(config, ExampleIndex())
    report, gradients, _ = toy.one_step(task, config, 4)
    program = Program(task, config, Hardware(jax.devices()))
    program.lay_out(Layout(jax.devices(), "weights"))
    state = program.layout.place(jax.device_get(program.initial_state(toy.some_weights(program.network))))
    batch = assemble(task.batches, 0, jax.devices(), 2, config.seed).placed
    state, sharded = jax.device_get(program.train_step(True)(state, batch))
    toy.assert_close((sharded.loss, state.optimizer["moments"].trace), (report.loss, gradients), 2e-4)


def test_rematerialising_changes_nothing(config):
    kept = jax.device_get(toy.one_step(SpeechTask(config, ExampleIndex()), config, 4))
    config.remat = True
    toy.assert_close(jax.device_get(toy.one_step(SpeechTask(config, ExampleIndex()), config, 4)), kept, 2e-4)
