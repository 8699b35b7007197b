"""Windows, blocks and images are shared among the devices."""

import threading

import jax
import numpy as np
import pytest

from common.hardware.devices import Hardware
from segmentation.data.blocks import Blocks
from segmentation.inference import strips
from segmentation.inference.segmenter import Segmenter
from tests.segmentation.files import geotiff, photo, stripes, write


def on_devices(path, devices):
    """The model, and the devices that it has used. The first pass on each waits for the others' to begin."""
    model = Segmenter(str(path), Hardware(jax.devices()[:devices]))
    used, together = set(), threading.Barrier(devices, timeout=20)

    def forward(weights, image, inside, decide):
        [device] = jax.tree.leaves(weights)[0].devices()
        if device not in used:
            used.add(device)
            together.wait()
        light = image + np.arange(1, image.shape[1] + 1, dtype=np.float32)[:, None] * np.float32([1, 2, 3])
        return light / light.sum(-1, keepdims=True)

    model._forward = forward
    return model, used


@pytest.mark.parametrize("fields", [{"window": (16,)}, {"scales": (1.0, 1.5), "flip": True}])
def test_one_image_keeps_every_device_busy(tiny_model, fields):
    results = []
    for devices in 1, 4:
        model, used = on_devices(tiny_model, devices)
        model.config.inference.update(fields)
        results.append(model.probabilities(photo(0, (40, 50))))
        assert len(used) == devices
    np.testing.assert_array_equal(*results)


def test_evaluate_gives_each_device_an_image(tiny_model, tmp_path):
    for number in range(6):
        write(tmp_path / f"{number}.png", photo(number))
        write(tmp_path / f"{number}_mask.png", stripes(3))
    results = []
    for devices in 1, 4:
        model, used = on_devices(tiny_model, devices)
        model.config.inference.window = (32,)  # One covers an image.
        scores = model.evaluate(tmp_path)
        results.append([scores.metrics["iou"], scores.metrics["boundary_iou"], scores.examples])
        assert len(used) == devices
    assert results[0] == results[1]


def test_a_vast_raster_is_shrunk_and_shared_out_by_blocks(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(Blocks, "of", lambda *_: Blocks(5000, 64, 4))
    pixels = photo(0, (400, 371)) | 1
    pixels[150:170, 100:300] = 0
    source = geotiff(tmp_path / "vast.tif", pixels, 0)
    (alone, _), (shared, used) = on_devices(tiny_model, 1), on_devices(tiny_model, 4)
    alone.config.resolution.scale = shared.config.resolution.scale = 0.4
    with strips.predicting(shared, source, by_windows=True, as_picture=False) as prediction:
        parts = list(prediction.strips())
    classes, confidence, missing = map(np.concatenate, zip(*parts, strict=True))
    assert len(parts) > 1 and len(used) == 4 and (missing == ~pixels.any(-1)).all()
    np.testing.assert_array_equal([classes, confidence], alone.predict_with_confidence(source))


def test_a_real_network_gives_the_same_on_two_devices(tiny_model):
    one, two = (Segmenter(str(tiny_model), Hardware(jax.devices()[:devices])) for devices in (1, 2))
    one.config.inference.window = two.config.inference.window = (16,)
    np.testing.assert_allclose(two.probabilities(photo(0)), one.probabilities(photo(0)), atol=1e-6)
