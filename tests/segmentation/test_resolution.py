"""The working resolution, against PyTorch's resizing and against data that was resized by hand."""

import json

import jax
import numpy as np
import onnxruntime
import pytest
import scipy.special
from PIL import Image
from sklearn.metrics import jaccard_score

import segmentation
from common.data.batches import assemble
from common.data.examples import ExampleIndex
from common.hardware.devices import Hardware
from common.io.errors import BadFile
from common.layers.network import Network
from common.runs.stored import open_model
from common.training.evaluation import Evaluator
from configs import deeplab
from segmentation import export
from segmentation.data.blocks import Blocks
from segmentation.data.resizing import ResizedPairs
from segmentation.images import resolution
from segmentation.images.resolution import Resolution
from segmentation.inference.predictor import Inference
from segmentation.task import SegmentationTask
from tests.models import scenes_export
from tests.segmentation.files import load, photo, stripes, write


def interpolated(x, size, mode):
    torch = pytest.importorskip("torch")
    x = torch.tensor(np.atleast_3d(x).astype(np.float32)).permute(2, 0, 1)[None]
    return torch.nn.functional.interpolate(x, size, mode=mode)[0].permute(1, 2, 0).numpy()


def test_shrinking_takes_each_pixels_whole_area():
    image = np.random.default_rng(0).random((21, 30, 6), np.float32)
    by_area = image.repeat(8, 0).repeat(7, 1).reshape(8, 21, 7, 30, 6).mean((1, 3))
    np.testing.assert_allclose(resolution.resized_image(image, (8, 7)), by_area, atol=1e-5)


@pytest.mark.parametrize("size", [(50, 71), (7, 9)])
def test_masks_and_probabilities_are_resized_as_pytorch_does(size, monkeypatch):
    monkeypatch.setattr(resolution, "_VALUES_AT_ONCE", 60)
    x = np.random.default_rng(0).random((13, 20, 3), np.float32)
    assert (resolution.resized_mask(x, size) == interpolated(x, size, "nearest-exact")).all()
    strips = [strip for _, strip in resolution.bilinear_strips(x, size, slice(2, size[0]))]
    assert len(strips) > 1
    np.testing.assert_allclose(np.concatenate(strips), interpolated(x, size, "bilinear")[2:], atol=1e-5)


def write_set(folder, times=1):
    for number, shape in enumerate([(24, 32), (24, 32), (32, 20), (32, 32)]):
        mask = np.roll(stripes(3, shape), 3 * number, 1)
        mask[:2] = 255
        for name, pixels in ("images", photo(number, shape)), ("masks", mask), ("more", photo(9 + number, shape)):
            write(folder / f"{name}/{number}.png", pixels.repeat(times, 0).repeat(times, 1))
    return folder


@pytest.mark.parametrize("fields", [{"scale": 1 / 3}, {"max_side": 32}])
def test_enlarged_images_give_the_batches_of_the_originals(fields, tmp_path):
    def first_batch(times, **fields):
        folder = write_set(tmp_path / str(times), times)
        config = deeplab.get_config()
        config.data.update(path=str(folder), unlabelled=str(folder / "more"), dev_fraction=0.0)
        config.average.ema = 0.9
        config.augment.rare = 0.5
        config.unlabelled.burn_in = 0
        config.resolution.update(fields)
        return assemble(SegmentationTask(config, ExampleIndex()).batches, 0, jax.devices()[:1]).batch.rows

    original, shrunk = first_batch(1), first_batch(3, **fields)
    assert "weak_images" in original and original.keys() == shrunk.keys()
    assert all(np.array_equal(original[name], shrunk[name]) for name in original)


def test_a_shrunk_image_is_decoded_once_unless_it_changes(tmp_path):
    data, decoded = load(write_set(tmp_path)), []
    read = ResizedPairs(lambda sample: decoded.append(sample) or data.read(sample), Resolution(0.5))
    first, again = read(data.train[0]), read(data.train[0])
    assert len(decoded) == 1 and again[1].dtype == np.int32 and (first[1] == again[1]).all()
    (tmp_path / "masks/0.png").write_text("broken")
    with pytest.raises(BadFile):
        read(data.train[0])


def test_blocks_are_measured_at_the_working_resolution_and_leave_no_seam():
    image, shapes = photo(0, (400, 520)), set()

    def by_colour(view, shape):
        shapes.add(view.shape[:2])
        return scipy.special.softmax(view / np.float32(9), -1)

    inference = Inference(model=Blocks(5000, 64, 4), resolution=Resolution(0.25))
    classes, _ = inference.classify(by_colour, image)
    assert shapes == {(64, 64)} and not inference.needs_blocks(280, 280)
    small = interpolated(image, (100, 130), "area").round()
    assert (classes == interpolated(by_colour(small, None), (400, 520), "bilinear").argmax(-1)).mean() > 0.999


@pytest.fixture(scope="module")
def shrinking_model(tmp_path_factory):
    folder = scenes_export(tmp_path_factory.mktemp("shrinking") / "model")
    config = json.loads((folder / "config.json").read_text())
    config["resolution"] = {"scale": 0.7, "max_side": 50}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("blocks", [Blocks(), Blocks(900, 30, 4)], ids=["whole", "in blocks"])
def test_training_and_evaluate_score_every_pixel_of_the_files(shrinking_model, blocks, tmp_path, monkeypatch):
    monkeypatch.setattr(Blocks, "of", lambda *_: blocks)
    model = segmentation.load(shrinking_model)
    write_set(tmp_path, 3)
    truth = np.concatenate([np.ravel(Image.open(tmp_path / f"masks/{number}.png")) for number in range(4)])
    found = np.concatenate([model.predict(tmp_path / f"images/{number}.png").ravel() for number in range(4)])
    expected = jaccard_score(truth[truth != 255], found[truth != 255], average=None)
    assert len(set(found)) > 1
    assert list(model.evaluate(tmp_path).metrics["iou"].values()) == pytest.approx(expected)

    config = deeplab.get_config()
    config.update(model=model.config.model, resolution=model.config.resolution)
    config.data.update(path=str(tmp_path), dev_fraction=0.0)
    task = SegmentationTask(config, ExampleIndex())
    network = Network(task.build_model)
    weights = open_model(str(shrinking_model), "segmentation").weights(network)
    metrics = Evaluator(network, task.scorer, Hardware(jax.devices()))(weights, task.dev_sets(4)["val"]).metrics
    assert metrics["images"] == 4 and list(metrics["iou"].values()) == pytest.approx(expected, abs=1e-3)


def test_fine_tuning_at_another_resolution_warns(shrinking_model, tmp_path, caplog):
    config = deeplab.get_config()
    config.update(model=segmentation.load(shrinking_model).config.model)
    config.data.path = str(write_set(tmp_path))

    def start():
        caplog.clear()
        task = SegmentationTask(config, ExampleIndex())
        weights = open_model(str(shrinking_model), "segmentation").weights(Network(task.build_model))
        task.warm_start(weights, str(shrinking_model))
        return caplog.text

    assert "--config.resolution.scale=0.7 --config.resolution.max_side=50" in start()
    config.resolution.update(scale=0.7, max_side=50)
    assert "saw images" not in start()


def test_an_onnx_file_resizes_as_keel_does(keel, shrinking_model, tmp_path):
    keel(export, f"--model={shrinking_model}", f"--output_dir={tmp_path}", "--format=onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert [one.name for one in session.get_inputs()] == ["images"]
    model = segmentation.load(shrinking_model)
    for size in (41, 63), (150, 97), (1, 1):  # The first is shrunk by the scale, and the second to the longest side.
        (logits,) = session.run(None, {"images": photo(0, size)[None]})
        # Keel rounds the shrunk image to whole levels.
        np.testing.assert_allclose(scipy.special.softmax(logits[0], -1), model.probabilities(photo(0, size)), atol=3e-3)
