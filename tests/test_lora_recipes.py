"""What LoRA trains in each family of model, and a tiny Parakeet's run from end to end."""

import json

import numpy as np
import pytest

from asr import demo, models
from asr import evaluate as evaluate_speech
from asr import export as export_speech
from asr import train as train_speech
from asr.inference import recognizer
from asr.text.vocabulary import Vocabulary
from common.config.recipes import load_recipe
from common.exporting.folders import write_export
from common.layers.lora import Lora
from common.layers.network import Network
from common.runs.stored import StoredModel, open_model
from segmentation.models import SegmentationModel
from tests import toy
from tests.test_onnx import VIT


def changed_between(source, run):
    before, after = (open_model(str(folder), "asr").arrays for folder in (source, run))
    assert before.keys() == after.keys()
    return {name for name in before if not np.array_equal(before[name], after[name])}


def test_parakeet_changes_only_its_blocks_linear_layers_and_output_and_exports_merged(keel, tmp_path):
    fields = dict(layers=2, width=8, heads=2, hidden=8, conv_channels=2, subsampling=2)
    assets = Vocabulary.from_texts(["abcdefghijklm nopqrstuvwxyz'"]).assets()
    config = load_recipe("configs/parakeet.py")
    config.model.update(fields)
    config.tokens.kind = "characters"
    network = recognizer.restore(StoredModel("", config, assets, {}))[-1]
    source = tmp_path / "source"
    source.mkdir()
    write_export(source, config, assets, toy.some_weights(network).named())
    clips = tmp_path / "clips.jsonl"
    clips.write_text(demo.DEV.read_text().splitlines()[0])
    flags = f"--train_manifest={clips}", f"--dev_manifest={clips}", f"--config.data.root={demo.FOLDER}"
    flags += "--config=configs/parakeet.py", f"--init_from_pretrained_model={source}", "--config.lora.rank=2"
    flags += "--total_step=2", "--batch_size=1", "--learning_rate=0.01", "--config.data.buckets=1", "--devices=0"
    said = keel(train_speech, *flags, f"--workdir={tmp_path / 'run'}", "--json").json

    changed = changed_between(source, tmp_path / "run")
    kernels = {
        name for name in network.shapes.params if name.endswith("kernel") and name.startswith(("first", "second"))
    }
    depthwise = {f"{half}.blocks.convolution.kernel" for half in ("first", "second")}
    assert changed == kernels - depthwise | {"output.kernel", "output.bias"}

    export = tmp_path / "export"
    keel(export_speech, f"--model={tmp_path / 'run'}", f"--output_dir={export}")
    assert json.loads((export / "config.json").read_text())["lora"]["rank"] == 0
    assert not changed_between(export, tmp_path / "run")
    flags = f"--model={export}", f"--manifest={clips}", f"--data_root={demo.FOLDER}", "--devices=0", "--json"
    assert keel(evaluate_speech, *flags).json["loss"] == pytest.approx(said["loss"], rel=1e-4)


def test_a_hybrids_attention_decoder_is_trained_whole():
    config = load_recipe("configs/semi_an4.py")

    def build(rngs):
        return models.build_model(**config.model, hybrid=config.hybrid, bins=8, symbols=5, rngs=rngs)

    whole = {name for name in Network(build).shapes.params if name.startswith(("speller.", "output."))}
    learned = Network(build, lora=Lora(2, 2.0)).shapes.params
    assert {name for name in learned if not name.startswith("rnns.") and ".lora_" not in name} == whole
    assert "speller.output.kernel" in whole


def test_wav2vec2_and_its_relatives_have_an_adapter_on_every_linear_layer_but_the_output():
    config = load_recipe("configs/wav2vec2.py")
    config.model.update(layers=2, relative_buckets=8, adapter_width=4)

    def build(rngs):
        return models.build_model(**config.model, hybrid=config.hybrid, bins=1, symbols=5, rngs=rngs)

    plain = Network(build).shapes.params
    linear = {name.removesuffix(".kernel") for name in plain if name.endswith(".kernel") and plain[name].ndim == 2}
    adapted = Network(build, lora=Lora(2, 2.0))
    assert set(adapted.adapted) == linear - {"output"}
    assert adapted.base == plain.keys() - {"output.kernel", "output.bias"}


def test_dinov2_trains_its_heads_whole_and_adapts_the_layers_that_are_not_frozen():
    config = load_recipe("configs/dinov2_camvid.py")
    config.model.update(vit=VIT, auxiliary=0.4)

    def build(rngs):
        return SegmentationModel(**config.model, classes=3, rngs=rngs)

    heads = {name for name in Network(build).shapes.params if not name.startswith("backbone.")}
    learned = Network(build, ("backbone.embedding", "backbone.layers.0"), lora=Lora(2, 2.0)).shapes.params
    layers = "attention.query", "attention.key", "attention.value", "attention.out", "expand", "contract"
    assert learned.keys() == heads | {f"backbone.layers.1.{layer}.lora_{half}" for layer in layers for half in "ab"}
    assert {name.partition(".")[0] for name in heads} == {"head", "detail", "auxiliary"}
