import numpy as np
import pytest

import segmentation
from configs import auto
from tests.segmentation import tiny
from tests.segmentation.files import write


def overlapping(seed, side=64):
    """An image, and the layers of a disc that is red and a bar that is green. Where they cross, it is both."""
    rng = np.random.default_rng(seed)
    rows, columns = np.mgrid[:side, :side]
    centre = rng.uniform(0.35, 0.65, 2) * side
    disc = np.hypot(rows - centre[0], columns - centre[1]) < 0.3 * side
    bar = abs(rows - rng.uniform(0.3, 0.7) * side) < 0.17 * side
    layers = np.dstack([disc, bar])
    image = 40 + 150 * np.dstack([layers, np.zeros_like(bar)]) + rng.integers(-30, 30, (side, side, 3))
    return image.astype(np.uint8), layers


@pytest.fixture(scope="session")
def class_folders(tmp_path_factory):
    """With no splits. The first rows of each image are ignored."""
    folder = tmp_path_factory.mktemp("overlapping")
    for number in range(15):
        image, layers = overlapping(number)
        write(folder / f"images/{number}.png", image)
        write(folder / f"masks/a disc/{number}.png", layers[..., 0] * np.uint8(255))
        write(folder / f"masks/bar/{number}.png", layers[..., 1] * np.uint8(255))
        write(folder / f"masks/ignore/{number}.png", np.indices((64, 64))[0] < 4)
    return folder


def small_auto(data, workdir):
    tiny.get_config()  # For its backbone.
    config = auto.get_config()
    config.update(workdir=str(workdir), devices=(0,), total_step=60, learning_rate=0.02, batch_size=4)
    config.data.path = str(data)
    config.model.update(backbone="tiny", name="mlp", width=16)
    config.resolution.scale = 0.5
    return config


@pytest.fixture(scope="session")
def overlapping_run(class_folders, tmp_path_factory):
    """One run serves the tests of the automatic recipe, of overlapping classes and of the working resolution."""
    return segmentation.fit(small_auto(class_folders, tmp_path_factory.mktemp("run")))
