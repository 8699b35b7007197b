import numpy as np
import pytest
from scipy.ndimage import uniform_filter
from scipy.special import softmax

from configs import dinov2_camvid
from segmentation.data.blocks import Blocks
from segmentation.inference.predictor import Inference

RNG = np.random.default_rng(0)


def by_place(image, shape):
    """A model whose answer depends on where in its window a pixel lies."""
    assert image.shape[0] <= shape[0] and image.shape[1] <= shape[1]
    return softmax(image / 50 + np.arange(image.shape[1])[:, None] * [0.1, 0, -0.1], -1).astype(np.float32)


def test_windows_are_averaged_where_they_overlap():
    image = RNG.integers(0, 256, (16, 40, 3), np.uint8)
    views = np.full((3, 16, 40, 3), np.nan)
    for view, left in zip(views, (0, 12, 16), strict=True):
        view[:, left : left + 24] = by_place(image[:, left : left + 24], (16, 24))
    np.testing.assert_allclose(Inference((16, 24), 0.5).probabilities(by_place, image), np.nanmean(views, 0), atol=1e-6)


def test_every_size_of_image_takes_one_shape_of_window():
    shapes = set()
    for size in (1, 1), (5, 90), (32, 32), (33, 17), (100, 61):
        run = lambda image, shape: shapes.add(shape) or by_place(image, shape)  # noqa: E731
        best, sure = Inference((32,), scales=(0.5, 1.3), flip=True).classify(run, np.zeros((*size, 3), np.uint8))
        assert best.shape == sure.shape == size and sure.min() >= 85
    assert shapes == {(32, 32)}


def test_scales_and_mirroring_equal_pytorchs_resizing():
    torch = pytest.importorskip("torch")
    image, views = RNG.integers(0, 256, (20, 30, 3), np.uint8), []

    def resized(x, size):
        x = torch.tensor(x.astype(np.float32)).permute(2, 0, 1)[None]
        return torch.nn.functional.interpolate(x, size, mode="bilinear")[0].permute(1, 2, 0).numpy()

    for size in (10, 15), (20, 30), (30, 45):
        for way in 1, -1:
            views.append(resized(by_place(resized(image[:, ::way], size), size), (20, 30))[:, ::way])
    ours = Inference(scales=(0.5, 1, 1.5), flip=True).probabilities(by_place, image)
    np.testing.assert_allclose(ours, np.mean(views, 0), atol=5e-3)  # OpenCV rounds the image to whole levels.


@pytest.mark.parametrize("size", [(131, 200), (64, 90), (10, 999)])
def test_a_vast_image_goes_in_blocks_of_one_shape_with_no_seam(size):
    image, shapes = RNG.integers(0, 256, (*size, 3), np.uint8), set()

    def nearby(image, shape):
        shapes.add(shape)
        return softmax(uniform_filter(image / 9, (9, 9, 1)), -1)

    best, sure = Inference(model=Blocks(5000, 64, 4)).classify(nearby, image)
    assert shapes == {(64, 64)}
    expected = nearby(image, None)
    assert (best == expected.argmax(-1)).mean() > 0.999 and abs(sure - 255 * expected.max(-1)).max() < 0.51


def test_a_transformer_is_never_given_more_than_a_block_at_any_scale():
    config = dinov2_camvid.get_config()
    config.model.zoom = 2.0
    shapes, model = set(), Blocks.of(config.model, 2)
    run = lambda image, shape: shapes.add(shape) or np.ones((*image.shape[:2], 1), np.float32)  # noqa: E731
    Inference(scales=(1, 2), model=model).classify(run, np.zeros((700, 900, 3), np.uint8))
    assert shapes == {(256, 256), (512, 512)}
