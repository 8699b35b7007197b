import numpy as np
import pytest
from scipy.ndimage import uniform_filter

from segmentation.inference.segmenter import Segmenter
from tests.models import scenes_export


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Of sky, road and car."""
    return scenes_export(tmp_path_factory.mktemp("tiny") / "model")


@pytest.fixture
def by_colour(monkeypatch):
    """Sets the network to one whose classes are red, green and blue, as a mean over a square of `side` pixels."""

    def use(side=1):
        def run(self, image, shape, decide=False):
            light = uniform_filter(image.astype(np.float32), (side, side, 1)) + 1
            shares = light / light.sum(-1, keepdims=True)
            return (shares.argmax(-1), np.round(255 * shares.max(-1)).astype(np.uint8)) if decide else shares

        monkeypatch.setattr(Segmenter, "_run", run)

    use()
    return use
