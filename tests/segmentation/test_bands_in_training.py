"""Images of six 16-bit bands, from training to ONNX. Only band 5 shows the class, and only in its low byte."""

import base64
import io
import json
import re
import shutil

import numpy as np
import onnxruntime
import pytest
from flax import nnx
from PIL import Image

import segmentation
from common.config.editing import Given
from common.config.recipes import load_recipe
from common.data.examples import ExampleIndex
from common.io.errors import Refusal
from common.layers.mode import Mode
from common.layers.network import Network, Weights, within
from common.runs.stored import open_model
from segmentation import evaluate, predict, train
from segmentation.data.batches import padded_shape
from segmentation.images.bands import Bands, Form
from segmentation.images.labels import Labels
from segmentation.inference import exporting, segmenter
from segmentation.models import SegmentationModel
from segmentation.pretrained.sources import warm_start
from segmentation.task import SegmentationTask, configure
from tests.segmentation import tiny
from tests.segmentation.files import geotiff, write
from tests.test_onnx import LABELS, VIT, random_model
from tests.toy import some_weights

FLAGS = f"--config={tiny.__file__}", "--config.model.name=mlp", "--config.model.width=16", "--devices=0"
FLAGS += "--batch_size=6", "--train_crop_size=48", "--learning_rate=0.01", "--total_step=60"


def scene(seed):
    rng = np.random.default_rng(seed)
    mask = np.kron(rng.integers(0, 2, (3, 3)), np.ones((24, 24), int))[:64, :64].astype(np.uint8)
    image = 4096 * np.arange(1, 7) + 100 + rng.normal(0, 10, (64, 64, 6))
    image[..., 4] += 40 * mask
    image[:4] = 0
    return image.astype(np.uint16), mask


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bands")
    for seed in range(16):
        split = "train" if seed < 12 else "val"
        image, mask = scene(seed)
        geotiff(folder / f"x/{split}/{seed}.tif", image, no_data=0)
        write(folder / f"y/{split}/{seed}_cls.png", mask)
    return folder


def globs(folder):
    return f"--images={folder}/x/*/*.tif", f"--masks={folder}/y/*/*_cls.png"


@pytest.fixture(scope="module")
def run(keel, folder, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    keel(train, *FLAGS, *globs(folder), f"--workdir={workdir}")
    return workdir


def test_a_class_that_only_band_five_shows_is_learned(keel, folder, run):
    scores = keel(evaluate, f"--model={run}", *globs(folder), "--devices=0", "--json").json
    assert scores["images"] == 4 and scores["miou"] > 0.9
    with_data = np.stack([scene(seed)[0][4:] for seed in range(12)])
    stored = open_model(str(run), "segmentation").assets["bands"]
    assert stored["mean"] == pytest.approx(with_data.mean((0, 1, 2))) and stored["std"] == pytest.approx(
        with_data.std((0, 1, 2))
    )


def test_prediction_and_the_report_follow(keel, run, tmp_path):
    image, mask = scene(12)
    reordered = geotiff(tmp_path / "a.tif", np.dstack([mask, image[..., ::-1]]), no_data=0)
    flags = f"--model={run}", f"--output_dir={tmp_path / 'out'}", "--confidence", "--devices=0", reordered
    assert "it has 7 bands of 16 bits, where the training images have 6" in keel(predict, *flags, status=2).err
    keel(predict, "--bands=7,6,5,4,3,2", *flags)
    classes, confidence = (np.asarray(Image.open(tmp_path / "out" / name)) for name in ("a.png", "confidence/a.png"))
    assert (classes == mask)[4:].mean() > 0.95 and not confidence[:4].any() and confidence[4:].all()
    pictures = re.findall(r"image/jpeg;base64,([^\"]+)", (run / "report.html").read_text())
    assert np.asarray(Image.open(io.BytesIO(base64.b64decode(pictures[0])))).std() > 20


def resumed_task(run, folder):
    config = load_recipe(tiny.__file__)
    config.update(workdir=str(run))
    config.data.update(images=f"{folder}/x/*/*.tif", masks=f"{folder}/y/*/*_cls.png")
    configure(config, {"data.images": Given("", "")})
    return SegmentationTask(config, ExampleIndex("another digest", on_change=lambda lines: None))


def test_a_run_resumes_with_its_statistics_though_a_file_has_broken(folder, run, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "x/train/3.tif").write_bytes(b"")
    assert resumed_task(run, copy).assets == open_model(str(run), "segmentation").assets
    assert resumed_task(tmp_path / "new", copy).assets != open_model(str(run), "segmentation").assets


def test_a_workdir_older_than_bands_goes_on_reading_rgb(run, tmp_path):
    old = shutil.copytree(run, tmp_path / "old")
    config = json.loads((old / "config.json").read_text())
    for name in "images", "masks", "bands", "no_data", "rgb", "trust_layout":
        del config["data"][name]
    write(old / "config.json", config)
    image = scene(0)[0][..., :3]
    geotiff(tmp_path / "x/train/1.tif", image)
    write(tmp_path / "y/train/1_cls.png", scene(0)[1])
    write(tmp_path / "classes.txt", "soil\ncrop")
    task = resumed_task(old, tmp_path)
    assert task.assets == {"labels": {"names": ["0", "1"], "ignore_index": 255}}
    np.testing.assert_array_equal(task._data.read(task._data.train[0])[0], (image >> 8).astype(np.uint8), strict=True)


def bands_of(count):
    return Bands(form=Form(count, "floats"), mean=(0.0,) * count, std=(1.0,) * count)


@pytest.mark.parametrize("backbone", ["tiny", "dinov2"])
def test_an_adapted_stem_sees_a_grey_image_as_before(tmp_path, backbone, caplog):
    config = tiny.get_config()
    fields = {"backbone": backbone, "name": "mlp", "width": 8, "detail": 2, "vit": VIT | {"layers": 1}}
    config.model.update(fields)
    assets = {"labels": LABELS.to_json()} | bands_of(3).assets()
    source = str(random_model(tmp_path / "model", "deeplab", fields, assets, segmenter.restore))
    grey = np.random.default_rng(0).normal(size=(1, 28, 28, 1)).astype(np.float32)
    logits = {}
    for count in 3, 1, 7:
        bands = bands_of(count)
        network = Network(
            lambda rngs, bands=bands: SegmentationModel(**config.model, classes=3, bands=bands, rngs=rngs)
        )
        weights = warm_start(config, LABELS, some_weights(network), source, bands)
        logits[count] = nnx.jit(lambda model, x: model(x, Mode()))(network.bind(weights), grey.repeat(count, 3))
    assert logits[3].std((1, 2)).max() > 1e-4
    for count in 1, 7:
        np.testing.assert_allclose(logits[count], logits[3], atol=1e-5)
    assert "is frozen" not in caplog.text

    def warning(freeze):
        caplog.clear()
        config.freeze = freeze
        frozen = {name: array for name, array in weights.named().items() if within(name, freeze)}
        learned = {name: array for name, array in weights.named().items() if name not in frozen}
        warm_start(config, LABELS, Weights(learned, frozen), source, bands)
        return caplog.text

    text = warning(("backbone", "detail.1"))
    assert "can't learn to tell band 4 from band 1" in text and "add --freeze=detail.1\n" in text
    assert "is frozen" not in warning(("detail.1",))


def test_a_backbone_that_takes_only_three_bands_is_refused(monkeypatch):
    class Three(nnx.Module):
        def __init__(self, output_stride, *, rngs):
            self.channels = (8,)

    config = tiny.get_config()
    monkeypatch.setitem(tiny.BACKBONES, "tiny", Three)
    with pytest.raises(Refusal, match="Add a parameter `bands`"):
        SegmentationModel(**config.model, classes=2, bands=bands_of(6), rngs=nnx.Rngs(0))


def test_onnx_picks_the_bands_and_fills_in_for_no_data(tmp_path):
    bands = Bands((5, 1), (), False, Form(6, "16 bits"), (20600.0, 4196.0), (22.0, 10.0))
    fields = {"backbone": "dinov2", "name": "mlp", "width": 8, "vit": VIT | {"layers": 1}}
    assets = {"labels": Labels(("a", "b")).to_json()} | bands.assets()
    folder = random_model(tmp_path / "model", "deeplab", fields, assets, segmenter.restore)
    config = json.loads((folder / "config.json").read_text())
    config["data"]["no_data"] = [0, -9999]
    write(folder / "config.json", config)
    [file] = exporting.as_onnx(str(folder), tmp_path)
    image = scene(0)[0][:50].astype(np.float32)
    image[9, :, 0] = np.nan
    image[20, :, 4] = -9999
    session = onnxruntime.InferenceSession(file)
    [logits] = session.run(None, {"images": image[None]})
    model = segmentation.load(folder)
    ours = model._run(model.read(image).pixels, padded_shape(50, 64))
    assert ours.std((0, 1)).max() > 1e-3
    np.testing.assert_allclose(nnx.softmax(logits[0]), ours, atol=2e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["bands"]) == assets["bands"]
