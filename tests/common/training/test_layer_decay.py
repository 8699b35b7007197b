import numpy as np
import pytest
from flax import nnx

from common import Refusal
from common.layers import Dense, Repeated
from common.layers.lora import Lora
from common.layers.network import Network
from common.training import optim
from common.training.optim.layer_decay import layer_rates
from configs import deeplab
from segmentation.models import SegmentationModel
from tests import toy


class Model(nnx.Module):
    def __init__(self, rngs):
        def dense():
            return Dense(3, 3, rngs=rngs)

        self.embedding = dense()
        self.stages = nnx.List([nnx.List([dense(), dense()]), dense()])
        self.stack = Repeated(lambda: nnx.Sequential(dense()), 3)
        self.output = dense()


ORDER = "embedding", "stages", "stack"


@pytest.mark.parametrize("name", ["sgd", "lion"])
def test_each_layer_and_each_slice_of_a_stack_learns_at_half_the_rate_of_the_next(name):
    """On a gradient of ones, the first update of either optimiser is minus the rate."""
    config = toy.get_config()
    config.learning_rate = 128.0
    config.optimizer.update(name=name, weight_decay=0.0, clip_norm=0.0)
    config.slow.update(layers=("embedding",), rate=0.1)
    network = Network(Model, freeze=["stages.0.1"])
    optimizer = optim.make_optimizer(config, 1, layer_rates=layer_rates(network, 0.5, ORDER))
    ones = {name: np.ones(like.shape, np.float32) for name, like in network.shapes.params.items()}
    updates, _ = optimizer.update(ones, optimizer.direction.init(ones), ones, np.int32(0), np.float32(0))
    for layer, rate in {"embedding": 0.1, "stages.0.0": 2, "stages.1": 8, "output": 128}.items():
        np.testing.assert_allclose(updates[f"{layer}.kernel"], -rate, rtol=1e-6)
        np.testing.assert_allclose(updates[f"{layer}.bias"], -rate, rtol=1e-6)
    for block, rate in enumerate([16, 32, 64]):
        np.testing.assert_allclose(updates["stack.blocks.layers.0.kernel"][block], -rate, rtol=1e-6)
        np.testing.assert_allclose(updates["stack.blocks.layers.0.bias"][block], -rate, rtol=1e-6)


def test_adapters_take_the_rate_of_their_layer():
    rates = layer_rates(Network(Model, lora=Lora(rank=2, alpha=1.0, layers=(), whole=())), 0.5, ORDER)
    stacked = [share for name, share in rates.items() if name.startswith("stack.")]
    assert [share.tolist() for share in stacked] == [[[[0.125]], [[0.25]], [[0.5]]]] * 2


@pytest.mark.parametrize(("backbone", "depth"), [("resnet18", 9), ("dinov2", 3), ("xception65", 25)])
def test_a_segmenter_knows_the_order_of_its_backbone(backbone, depth):
    model = deeplab.get_config().model
    model.backbone = backbone
    model.vit.layers = 2
    network = Network(lambda rngs: SegmentationModel(**model, classes=2, rngs=rngs))
    rates = layer_rates(network, 0.5)
    assert {float(share) for shares in rates.values() for share in shares.ravel()} == {
        2**-n for n in range(1, depth + 1)
    }
    assert all(name.startswith(("head.", "backbone.norm.")) for name in network.shapes.params.keys() - rates.keys())


@pytest.mark.parametrize(
    ("layers", "message"),
    [((), "Name them in"), (("stakc",), "Did you mean stack"), (("stages", "stages.1"), "stages.1.bias twice")],
)
def test_layers_that_give_no_order_are_refused(layers, message):
    with pytest.raises(Refusal, match=message):
        layer_rates(Network(Model), 0.5, layers)
