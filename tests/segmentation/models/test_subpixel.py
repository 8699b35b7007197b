"""The sub-pixel head: where its cells lie, its sizes, and what it refuses."""

import jax
import numpy as np
import pytest

from common import use
from common.io.errors import Refusal
from common.layers.mode import Mode
from common.layers.network import Network
from common.runs.stored import StoredModel
from configs import deeplab
from segmentation.images.labels import Labels
from segmentation.models.subpixel import CellClassifier, Subpixel
from segmentation.pretrained import sources
from tests.segmentation.models.test_backbones import VIT, model_of
from tests.toy import some_weights


class Mine(Subpixel):
    pass


def config_of(**fields):
    config = deeplab.get_config()
    config.model.update({"name": "subpixel", "backbone": "dinov2", "vit": VIT, "width": 8} | fields)
    return config


def subpixel(**fields):
    return model_of(config_of(**fields))


def test_the_cells_lie_as_pytorchs_pixel_shuffle_puts_them():
    torch = pytest.importorskip("torch")
    network = Network(lambda rngs: CellClassifier(5, 3, rngs=rngs))
    weights = some_weights(network)
    x = np.random.default_rng(0).standard_normal((2, 3, 4, 5), np.float32)

    def dense(name):
        return torch.tensor(np.asarray(x @ weights.params[f"{name}.kernel"] + weights.params[f"{name}.bias"]))

    cells = dense("cells").reshape(2, 3, 4, 16, 3).permute(0, 4, 3, 1, 2).reshape(2, 48, 3, 4)
    patches = torch.nn.functional.interpolate(dense("patch").permute(0, 3, 1, 2), scale_factor=4, mode="bilinear")
    expected = (torch.pixel_shuffle(cells, 4) + patches).permute(0, 2, 3, 1)
    np.testing.assert_allclose(jax.jit(lambda: network.bind(weights)(x))(), expected, atol=1e-5)


@pytest.mark.parametrize(("name", "zoom"), [("subpixel", 0.5), ("subpixel", 1.75), (use(Mine), 1.0)])
def test_its_logits_are_at_stride_2_whatever_the_patches_size(name, zoom):
    network = subpixel(name=name, zoom=zoom, auxiliary=0.4)
    images = np.zeros((2, 37, 70, 3), np.uint8)

    def run(weights):
        model = network.bind(weights)
        return model(images, Mode(), images[..., 0] == 0), *model.both_logits(images, Mode())

    whole, coarse, auxiliary = jax.eval_shape(run, network.shapes)
    assert whole.shape == (2, 37, 70, 3)
    assert coarse.shape == auxiliary.shape == (2, 19, 35, 3)


@pytest.mark.parametrize(
    ("fields", "fix"), [({"backbone": "resnet18"}, "model.backbone=dinov2"), ({"detail": 4}, "model.detail=0")]
)
def test_it_takes_only_a_transformers_patches(fields, fix):
    with pytest.raises(Refusal, match=fix):
        subpixel(**fields)


def test_it_starts_from_a_model_with_detail_layers():
    labels = Labels(("a", "b", "c"))
    theirs = config_of(name="unet", detail=4)
    arrays = {name: array + 1 for name, array in some_weights(model_of(theirs)).named().items()}
    trained = StoredModel("unet", theirs, {"labels": labels.to_json()}, arrays)
    before = some_weights(subpixel())
    after = sources._from_keel(config_of().model, labels, before, trained, load_classifier=True)
    for name, array in after.named().items():
        np.testing.assert_array_equal(array, arrays[name] if name.startswith("backbone.") else before.named()[name])
