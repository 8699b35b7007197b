"""The deeper ResNets and DINOv2 against PyTorch, and every head on every kind of backbone."""

import contextlib
import json

import jax
import numpy as np
import pytest
import safetensors.numpy

from common.config.editing import Given
from common.io.errors import Refusal
from common.io.hub import read_safetensors
from common.layers.mode import Mode
from common.layers.network import Network, replace_weights
from configs import deeplab
from segmentation.images.labels import Labels
from segmentation.models import BACKBONES, HEADS, SegmentationModel
from segmentation.models.dinov2 import Dinov2
from segmentation.pretrained import sources as pretrained
from segmentation.pretrained.timm import read_backbone, read_config
from tests.toy import assert_close, some_weights

RNG = np.random.default_rng(0)
VIT = dict(width=8, layers=5, heads=2, hidden=16, patch=7, grid=4, epsilon=1e-6)


def model_of(config):
    return Network(lambda rngs: SegmentationModel(**config.model, classes=3, rngs=rngs))


@pytest.mark.parametrize(("name", "stride"), [("resnet34", 16), ("resnet50", 8), ("resnet101", 16)])
def test_resnets_equal_timms_at_each_stage(timm, request, tmp_path, name, stride):
    """ResNet-50 has its published weights, and the others random ones."""
    import torch

    torch.manual_seed(0)
    theirs, images = timm.create_model(name, output_stride=stride, zero_init_last=False), torch.randn(2, 3, 49, 64)
    source = "timm/resnet50.a1_in1k" if name == "resnet50" else str(tmp_path)
    with torch.no_grad():
        if name == "resnet50":
            request.getfixturevalue("real_data")
            theirs.load_state_dict({key: torch.tensor(array) for key, array in read_safetensors(source).items()})
        else:
            for layer in theirs.modules():
                if isinstance(layer, torch.nn.BatchNorm2d):
                    layer.weight.uniform_(0.1, 0.4), layer.bias.normal_(0, 0.2)
                    layer.momentum = 1.0
            theirs(images)
            arrays = {key: value.numpy() for key, value in theirs.state_dict().items()}
            safetensors.numpy.save_file(arrays, tmp_path / "model.safetensors")
        expected = theirs.eval().forward_intermediates(images, intermediates_only=True)[1:]
    network = Network(lambda rngs: BACKBONES[name](stride, rngs=rngs))
    weights = replace_weights(network.shapes, read_backbone(source, name), source)
    features = jax.jit(lambda weights, x: network.bind(weights)(x, Mode()))(weights, images.permute(0, 2, 3, 1).numpy())
    for ours, one in zip(features, expected, strict=True):
        np.testing.assert_allclose(ours, one.permute(0, 2, 3, 1), atol=1e-3)
    with pytest.raises(Refusal, match=f"backbone={name}"):
        read_backbone(source, "resnet18")


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [("resnetblur18", {}, "architecture 'resnetblur18'"), ("resnet18", {"act_layer": "gelu"}, "changes act_layer")],
)
def test_a_variant_with_the_same_names_and_shapes_is_refused(timm, tmp_path, name, arguments, cause):
    from timm.models._hub import save_for_hf

    plain = timm.create_model("resnet18")
    variant = timm.create_model(name, **arguments)
    shapes = [{key: value.shape for key, value in model.state_dict().items()} for model in (plain, variant)]
    assert shapes[0] == shapes[1]
    save_for_hf(plain, tmp_path / "plain", model_args={"drop_rate": 0.1}, safe_serialization=False)
    kernel = read_backbone(str(tmp_path / "plain"), "resnet18")["stem.conv1.kernel"]
    np.testing.assert_array_equal(kernel, plain.conv1.weight.detach().permute(2, 3, 1, 0))
    save_for_hf(variant, tmp_path / "variant", model_args=arguments, safe_serialization=False)
    with pytest.raises(Refusal, match=cause):
        read_backbone(str(tmp_path / "variant"), "resnet18")


def test_of_all_timms_architectures_only_those_that_keel_builds_pass(timm, tmp_path):
    passed = set()
    for name in timm.list_models():
        (tmp_path / "config.json").write_text(json.dumps({"architecture": name}))
        with contextlib.suppress(Refusal):
            passed.add(read_config(str(tmp_path))["architecture"])
    assert passed == BACKBONES.keys() - {"dinov2", "tiny"}  # Other tests add the tiny one.


@pytest.mark.parametrize("size", [(70, 101)])
def test_dinov2_small_equals_that_of_transformers(transformers, real_data, size):
    import torch

    name, images = "facebook/dinov2-small", RNG.standard_normal((1, *size, 3), np.float32)
    network = Network(lambda rngs: Dinov2(16, rngs=rngs))
    weights = replace_weights(network.shapes, read_backbone(name, "dinov2"), name)
    ours = jax.jit(lambda weights: network.bind(weights).features(images, Mode()))(weights)[-1]
    theirs = transformers.Dinov2Model.from_pretrained(name)(torch.tensor(images).permute(0, 3, 1, 2))
    np.testing.assert_allclose(ours.reshape(1, -1, 384), theirs.last_hidden_state[:, 1:].detach(), atol=1e-3)


def test_a_folder_sets_the_shapes_and_the_normalisation(transformers, tmp_path, caplog):
    import torch

    options = dict(hidden_size=8, num_hidden_layers=2, num_attention_heads=2, mlp_ratio=2, patch_size=7, image_size=28)
    theirs = transformers.Dinov2Model(transformers.Dinov2Config(**options)).eval()
    for weight in theirs.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    theirs.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.1] * 3, "image_std": [0.2] * 3}))
    config = deeplab.get_config()
    config.update(init_from_pretrained_model=str(tmp_path), workdir=str(tmp_path / "run"))
    config.model.update(backbone="dinov2", name="mlp")
    pretrained.inherit(config, {"model.pixel_std": Given("--config.model.pixel_std=...", None)})
    assert (config.model.pixel_mean, config.model.pixel_std[0]) == ((0.1,) * 3, 0.229) and "expects" in caplog.text
    network, images = model_of(config), RNG.standard_normal((1, 42, 63, 3), np.float32)
    weights = pretrained.warm_start(config, Labels(("a", "b", "c")), some_weights(network), str(tmp_path))
    expected = theirs(torch.tensor(images).permute(0, 3, 1, 2)).last_hidden_state[:, 1:].detach()
    ours = jax.jit(lambda: network.bind(weights).backbone.features(images, Mode())[-1])()
    np.testing.assert_allclose(ours.reshape(1, -1, 8), expected, atol=1e-4)


@pytest.mark.parametrize("head", [name for name in HEADS if name != "subpixel"])
@pytest.mark.parametrize("backbone", ["resnet18", "xception65", "dinov2"])
def test_each_head_fits_each_backbone_at_an_odd_size(backbone, head):
    config = deeplab.get_config()
    config.model.update(name=head, backbone=backbone, vit=VIT, auxiliary=0.4, detail=4 * (head != "deeplabv3plus"))
    network, images = model_of(config), np.zeros((2, 37, 70, 3), np.uint8)

    def run(weights):
        model = network.bind(weights)
        return model(images, Mode(), images[..., 0] == 0), *model.both_logits(images, Mode())

    whole, coarse, auxiliary = jax.eval_shape(run, network.shapes)
    stride = 2 if config.model.detail else 16 if backbone == "dinov2" else 4
    assert whole.shape == (2, 37, 70, 3) and auxiliary.shape == (2, 3, 5, 3)
    assert coarse.shape == (2, -(-37 // stride), -(-70 // stride), 3)


def test_no_patch_attends_to_the_padding():
    network = Network(lambda rngs: Dinov2(8, zoom=7 / 8, **VIT, rngs=rngs))
    images, inside = RNG.standard_normal((2, 64, 64, 3), np.float32), np.zeros((2, 64, 64), bool)
    images[1, :40], inside[:, :32] = images[0, :40], True
    features = jax.jit(lambda: network.bind(some_weights(network))(images, Mode(), inside)[-1])()
    assert_close(features[0, :4], features[1, :4], 1e-5)
