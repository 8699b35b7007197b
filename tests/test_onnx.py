"""Each family's ONNX file, in onnxruntime, against Keel's own outputs at two sizes. The weights are random."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
import tifffile

import asr
import segmentation
from asr import export as asr_export
from asr.inference import recognizer
from asr.text.vocabulary import Vocabulary
from common.config.recipes import load_recipe
from common.exporting.folders import write_export
from common.exporting.to_onnx import Signature, write_onnx
from common.io.errors import Refusal
from common.layers.network import Weights
from common.runs.stored import StoredModel
from segmentation import export as segmentation_export
from segmentation.data.batches import padded_shape
from segmentation.images.labels import Labels
from segmentation.inference import segmenter
from segmentation.models import xception
from tests.toy import manual_code, some_weights

DS2 = dict(conv_channels=4, rnn_width=8, rnn_layers=2)
CONFORMER = dict(layers=4, width=16, hidden=16, heads=2, conv_channels=4)
WAV2VEC2 = dict(layers=2, width=16, heads=2, hidden=16, position_size=8, position_groups=4)
WAV2VEC2["convolutions"] = ((8, 10, 5), (8, 3, 2), (8, 2, 2))
SPEECH = {
    "gru": ("ds2", DS2),
    "lstm": ("ds2", DS2 | dict(cell="lstm", dense_width=8, conv_strides=((3, 2), (1, 2)))),
    "paddle_gru": ("ds2", DS2 | dict(cell="paddle_gru")),
    "paddle_rnn": ("ds2", DS2 | dict(cell="paddle_rnn", share_inputs=True)),
    "hybrid": ("semi_an4", DS2),
    "rotary": ("conformer", CONFORMER),
    "relative": ("conformer", CONFORMER | dict(attention="relative", subsampling=8)),
    "streaming gru": ("ds2:streaming", DS2),
    "wav2vec2": ("wav2vec2", WAV2VEC2),
    "wav2vec2 large": ("wav2vec2", WAV2VEC2 | dict(conv_norm="layer", norm_first=True, conv_bias=True)),
}
VIT = dict(width=16, layers=2, heads=2, hidden=16, patch=14, grid=5, epsilon=1e-6)
SCENES = {
    "resnet deeplab": dict(output_stride=32, auxiliary=0.4),
    "resnet unet": dict(name="unet", backbone="resnet50", norm="gn", detail=4, output_stride=8),
    "xception": dict(backbone="xception65", align_corners=True),
    "dinov2": dict(name="mlp", backbone="dinov2", vit=VIT, zoom=1.3, output_stride=8),
    "subpixel": dict(name="subpixel", backbone="dinov2", vit=VIT, zoom=1.75, width=8),
}
LABELS = Labels(("sky", "road", "car"))
STATISTICS = {"statistics": {"mean": [-40.0] * 40, "std": [10.0] * 40}}  # For causal features.


def random_model(folder, recipe, fields, assets, restore):
    name, colon, variant = recipe.partition(":")
    config = load_recipe(f"configs/{name}.py{colon}{variant}")
    config.model.update(fields)
    network = restore(StoredModel("", config, assets, {}))[-1]
    folder.mkdir()
    write_export(folder, config, assets, some_weights(network).named(), [])
    return folder


def exported(keel, command, folder):
    flags = f"--model={folder}", f"--output_dir={folder.parent / 'onnx'}", "--format=onnx", "--json"
    (file,) = keel(command, *flags).json["files"]
    onnx.checker.check_model(file)
    assert [path.name for path in Path(file).parent.iterdir()] == ["model.onnx"]
    return onnxruntime.InferenceSession(file)


@pytest.mark.parametrize("family", SPEECH)
def test_speech(keel, tmp_path, family):
    assets = Vocabulary.from_texts(["ab c"]).assets()
    if family.startswith("streaming"):
        assets |= STATISTICS
    folder = random_model(tmp_path / "model", *SPEECH[family], assets, recognizer.restore)
    session, model, rng = exported(keel, asr_export, folder), asr.load(folder), np.random.default_rng(0)
    assert json.loads(session.get_modelmeta().custom_metadata_map["symbols"]) == assets["symbols"]
    for lengths in [7001], [15_555, 3210, 9000]:
        clips = [rng.standard_normal(length).astype(np.float32) for length in lengths]
        features = list(map(model.frontend, clips))
        frames = np.array(list(map(len, features)), np.int32)
        padded = np.stack([np.pad(one, [(0, frames.max() - len(one)), (0, 0)], constant_values=9) for one in features])
        log_probs, counts = session.run(None, {"features": padded, "lengths": frames})
        for clip, theirs, count in zip(clips, log_probs, counts, strict=True):
            ours = model.emissions(clip)
            assert ours.std(0).max() > 0.01
            np.testing.assert_allclose(theirs[:count], ours, atol=1e-3)


@pytest.mark.parametrize("family", SCENES)
def test_segmentation(keel, tmp_path, monkeypatch, family):
    monkeypatch.setattr(xception, "_MIDDLE_BLOCKS", 2)
    monkeypatch.setattr("segmentation.models.resnet.ResNet50.depths", (1, 1, 1, 1))
    monkeypatch.setattr("segmentation.models.resnet.ResNet18.depths", (1, 1, 1, 1))
    monkeypatch.setattr("jax.lax.platform_dependent", lambda *x, default, **_: default(*x))  # It compiles faster.
    assets = {"labels": LABELS.to_json()}
    folder = random_model(tmp_path / "model", "deeplab", SCENES[family] | {"width": 8}, assets, segmenter.restore)
    session, model = exported(keel, segmentation_export, folder), segmentation.load(folder)
    for rows, *size in (1, 37, 64), (2, 75, 101):
        images = np.random.default_rng(0).integers(256, size=(rows, *size, 3), dtype=np.uint8)
        (logits,) = session.run(None, {"images": images})
        for image, theirs in zip(images, logits, strict=True):
            ours = model._run(image, padded_shape(*size))
            assert ours.std((0, 1)).max() > 1e-3
            np.testing.assert_allclose(jax.nn.softmax(theirs), ours, atol=2e-4)


def test_the_manuals_preprocessing_gives_keels_features():
    exec(manual_code("docs/export.md", "def log_mel"), names := {})
    samples = np.random.default_rng(0).standard_normal(5000).astype(np.float32) * np.linspace(0, 0.1, 5000)
    frontend = recognizer.build_frontend(**load_recipe("configs/ds2.py").features)
    np.testing.assert_allclose(names["log_mel"](samples), frontend(samples), atol=1e-3)


@pytest.mark.parametrize(("function", "message"), [(jnp.sort, "JAX's sort"), (lambda x: x * len(x), "free sizes")])
def test_what_cannot_be_written_is_refused_by_name(tmp_path, function, message):
    signature = Signature({"x": ("batch", np.float32)}, {"y": "batch"})
    with pytest.raises(Refusal, match=message):
        write_onnx(tmp_path, lambda _, sizes, x: function(x), Weights({}, {}), signature, {})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("bands", [0, 4])
def test_int8_segmentation_is_smaller_and_is_scored_as_evaluate_does(keel, tmp_path, monkeypatch, bands):
    monkeypatch.setattr("jax.lax.platform_dependent", lambda *x, default, **_: default(*x))
    assets = {"labels": LABELS.to_json()}
    if bands:
        assets["bands"] = dict(count=bands, depth="16 bits", picked=[4, 2], mean=[128, 128], std=[70, 70])
    fields = SCENES["dinov2"] | {"width": 32, "vit": VIT | dict(width=64, hidden=256)}
    folder = random_model(tmp_path / "model", "deeplab", fields, assets, segmenter.restore)
    model = segmentation.load(folder)
    patches = np.random.default_rng(0).integers(256, size=(4, 4, bands or 3), dtype=np.uint16 if bands else np.uint8)
    image = patches.repeat(16, 0).repeat(16, 1)
    tifffile.imwrite(tmp_path / "a.tif", image, photometric="minisblack" if bands else "rgb", planarconfig="contig")
    classes = model.predict(tmp_path / "a.tif").copy()
    assert len(np.unique(classes)) > 1
    classes[:16] = 1
    tifffile.imwrite(tmp_path / "mask.tif", classes.astype(np.uint8))
    (tmp_path / "val.txt").write_text("a.tif mask.tif\n")

    flags = f"--model={folder}", f"--output_dir={tmp_path / 'int8'}", "--format=onnx", "--quantize=int8", "--json"
    told = keel(segmentation_export, *flags, f"--dataset_path={tmp_path}").json
    assert told["float32"]["miou"] == pytest.approx(model.evaluate(tmp_path).metrics["miou"], abs=2e-3)
    assert told["int8"]["miou"] == pytest.approx(told["float32"]["miou"], abs=0.1)
    assert told["int8"]["bytes"] < 0.6 * told["float32"]["bytes"]  # So small a file is much graph.
    if bands:
        assert keel(segmentation_export, *flags).json["int8"].keys() == {"bytes", "seconds"}
