import jax
import numpy as np
import pytest
import safetensors.numpy

from common.io.errors import Refusal
from common.io.hub import read_safetensors
from common.layers.mode import Mode
from common.layers.network import Network, replace_weights
from common.ops.upsample import upsample
from configs import deeplab_cityscapes
from segmentation.models import SegmentationModel
from segmentation.models.blocks import image_mean
from segmentation.models.resnet import ResNet18
from segmentation.models.xception import Xception65
from segmentation.pretrained.timm import read_backbone
from tests.toy import assert_close

HUB_NAME = "timm/resnet18.a1_in1k"


@pytest.fixture(scope="module")
def pretrained(request):
    request.getfixturevalue("real_data")  # Where that is at hand, so is the hub or its cache.
    return read_safetensors(HUB_NAME)


def pytorch_features(arrays, images):
    """The standard ResNet-18, at stride 32, straight from timm's arrays."""
    torch = pytest.importorskip("torch")
    F, weights = torch.nn.functional, {name: torch.tensor(array) for name, array in arrays.items()}

    def unit(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        statistics = (weights[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return F.batch_norm(F.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2), *statistics)

    x, features = (
        F.max_pool2d(unit(torch.tensor(images).permute(0, 3, 1, 2), "conv1", "bn1", 2).relu(), 3, 2, 1),
        [],
    )
    for stage in range(1, 5):
        for block in (f"layer{stage}.0", f"layer{stage}.1"):
            stride = 2 if f"{block}.downsample.0.weight" in weights else 1
            y = unit(unit(x, f"{block}.conv1", f"{block}.bn1", stride).relu(), f"{block}.conv2", f"{block}.bn2")
            x = (y + (unit(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if stride == 2 else x)).relu()
        features.append(x.permute(0, 2, 3, 1).numpy())
    return features


@pytest.mark.parametrize("output_stride", [8, 16, 32])
def test_pretrained_features_equal_pytorch(pretrained, output_stride):
    """A dilated network computes the standard one's features, and those in between."""
    images = np.random.default_rng(0).standard_normal((2, 97, 128, 3), np.float32)
    network = Network(lambda rngs: ResNet18(output_stride, rngs=rngs))
    weights = replace_weights(network.shapes, read_backbone(HUB_NAME, "resnet18"), HUB_NAME)
    features = jax.jit(lambda weights: network.bind(weights)(images, Mode()))(weights)
    assert features[-1].shape[2] == 128 // output_stride
    for stage, (ours, theirs) in enumerate(zip(features, pytorch_features(pretrained, images), strict=True)):
        step = max((4 << stage) // output_stride, 1)
        np.testing.assert_allclose(ours[:, ::step, ::step], theirs, atol=1e-3)


def test_weights_that_do_not_fit_are_refused_by_name(pretrained, tmp_path):
    arrays = pretrained | {"layer2.0.conv1.weight": np.zeros((128, 64, 1, 1), np.float32)}
    safetensors.numpy.save_file(arrays, tmp_path / "model.safetensors")
    network = Network(lambda rngs: ResNet18(16, rngs=rngs))
    with pytest.raises(Refusal, match=r"stages\.1\.0\.conv1\.kernel is \(1, 1, 64, 128\)"):
        replace_weights(network.shapes, read_backbone(str(tmp_path), "resnet18"), "it")


def test_a_cut_or_missing_file_is_refused(tmp_path):
    (tmp_path / "cut.safetensors").write_bytes(safetensors.numpy.save({"a": np.zeros(100)})[:200])
    with pytest.raises(Refusal, match=r"can't read .*cut\.safetensors"):
        read_safetensors(str(tmp_path / "cut.safetensors"))
    with pytest.raises(Refusal, match="there is no model at"):
        read_safetensors(str(tmp_path / "gone"))


def test_upsampling_equals_pytorch():
    torch = pytest.importorskip("torch")
    x = np.random.default_rng(0).standard_normal((2, 5, 7, 3), np.float32)
    expected = torch.nn.functional.interpolate(torch.tensor(x).permute(0, 3, 1, 2), (20, 28), mode="bilinear")
    np.testing.assert_allclose(upsample(x, (20, 28)), expected.permute(0, 2, 3, 1), atol=1e-5)
    np.testing.assert_array_equal(upsample(x, (17, 25)), upsample(x, (20, 28))[:, :17, :25])


def test_image_pooling_leaves_the_padding_out():
    x, inside = np.random.default_rng(0).standard_normal((1, 4, 5, 3), np.float32), np.zeros((1, 64, 80), bool)
    inside[:, :33, :48] = True
    np.testing.assert_allclose(image_mean(x, inside), x[:, :3, :3].mean((1, 2), keepdims=True), atol=1e-6)


def test_upsampling_with_aligned_corners_equals_pytorch():
    torch = pytest.importorskip("torch")
    x = np.random.default_rng(0).standard_normal((2, 5, 7, 3), np.float32)
    theirs = torch.tensor(x).permute(0, 3, 1, 2)
    expected = torch.nn.functional.interpolate(theirs, (17, 25), mode="bilinear", align_corners=True)
    np.testing.assert_allclose(upsample(x, (17, 25), True), expected.permute(0, 2, 3, 1), atol=1e-5)


@pytest.mark.parametrize("norm", ["bn", "gn"])
def test_paddles_network_has_its_parameters(norm):
    options = {**deeplab_cityscapes.get_config().model, "norm": norm}
    network = Network(lambda rngs: SegmentationModel(**options, classes=19, rngs=rngs))
    assert network.size == 41_054_899 and bool(network.shapes.stats) == (norm == "bn")


def test_xception_equals_timms_own_model_with_random_weights(tmp_path, timm):
    import torch

    torch.manual_seed(0)
    theirs, images = timm.create_model("xception65", output_stride=16), torch.randn(2, 3, 65, 80)
    with torch.no_grad():
        for layer in theirs.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.weight.uniform_(0.5, 1), layer.bias.normal_(0, 0.2)
                layer.momentum = 1.0
        theirs(images)  # Statistics under which no layer's output fades away.
        expected = theirs.eval().forward_features(images).permute(0, 2, 3, 1).numpy()
    file = tmp_path / "xception.safetensors"
    safetensors.numpy.save_file({name: value.numpy() for name, value in theirs.state_dict().items()}, file)
    network = Network(lambda rngs: Xception65(16, rngs=rngs))
    weights = replace_weights(network.shapes, read_backbone(str(file), "xception65"), "it")
    features = jax.jit(lambda weights, x: network.bind(weights)(x, Mode()))(weights, images.permute(0, 2, 3, 1).numpy())
    assert expected.std() > 0.1
    assert_close(features[-1], expected, 1e-3)
    with pytest.raises(Refusal, match="backbone=xception65"):
        read_backbone(str(file), "resnet18")
