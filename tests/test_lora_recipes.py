"""LoRA from end to end, on a tiny Parakeet and a tiny DINOv2."""

import json

import numpy as np
import pytest
from PIL import Image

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
from segmentation import train as train_scenes
from segmentation.inference import segmenter
from tests import toy
from tests.test_onnx import LABELS, VIT, random_model


def changed_between(source, run, task):
    before, after = (open_model(str(folder), task).arrays for folder in (source, run))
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

    changed = changed_between(source, tmp_path / "run", "asr")
    kernels = {
        name for name in network.shapes.params if name.endswith("kernel") and name.startswith(("first", "second"))
    }
    depthwise = {f"{half}.blocks.convolution.kernel" for half in ("first", "second")}
    assert changed == kernels - depthwise | {"output.kernel", "output.bias"}

    export = tmp_path / "export"
    keel(export_speech, f"--model={tmp_path / 'run'}", f"--output_dir={export}")
    assert json.loads((export / "config.json").read_text())["lora"]["rank"] == 0
    assert not changed_between(export, tmp_path / "run", "asr")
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


def test_dinov2_trains_its_heads_whole_and_adapts_the_layers_that_are_not_frozen(keel, tmp_path):
    fields = dict(name="mlp", vit=VIT, width=8, detail=2)
    source = random_model(tmp_path / "source", "dinov2_camvid", fields, {"labels": LABELS.to_json()}, segmenter.restore)
    rng = np.random.default_rng(0)
    for split in "train", "val":
        Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).save(tmp_path / f"{split}.png")
        Image.fromarray(rng.integers(0, 3, (32, 32), np.uint8)).save(tmp_path / f"{split}_mask.png")
        (tmp_path / f"{split}.txt").write_text(f"{split}.png {split}_mask.png\n" * 2)
    flags = "--config=configs/dinov2_camvid.py", f"--init_from_pretrained_model={source}", "--config.lora.rank=2"
    flags += "--config.model.name=mlp", "--config.model.width=8", "--config.model.detail=2"
    flags += "--freeze=backbone.embedding,backbone.layers.0", "--config.augment.crop_size=32", "--batch_size=2"
    keel(
        train_scenes,
        *flags,
        f"--dataset_path={tmp_path}",
        f"--workdir={tmp_path / 'run'}",
        "--total_step=2",
        "--devices=0",
    )

    changed = changed_between(source, tmp_path / "run", "segmentation")
    layers = "attention.query", "attention.key", "attention.value", "attention.out", "expand", "contract"
    heads = {name for name in open_model(str(source), "segmentation").arrays if not name.startswith("backbone.")}
    assert changed == heads | {f"backbone.layers.1.{layer}.kernel" for layer in layers}
