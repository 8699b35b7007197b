"""ResNet (He et al., 2016), dilated for dense prediction."""

import jax
from flax import nnx

from common.layers import BatchNorm, Conv
from common.layers.mode import Mode
from segmentation.models.blocks import Shortcut, max_pool, stage_strides


class Stem(nnx.Module):
    def __init__(self, bands: int = 3, *, rngs: nnx.Rngs) -> None:
        self.conv1 = Conv(bands, 64, 7, 2, rngs=rngs)
        self.bn1 = BatchNorm(64)

    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        return max_pool(jax.nn.relu(self.bn1(self.conv1(x), mode)))


class BasicBlock(nnx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, dilations: tuple[int, int], *, rngs: nnx.Rngs) -> None:
        self.conv1 = Conv(inputs, outputs, 3, stride, dilations[0], rngs=rngs)
        self.bn1 = BatchNorm(outputs)
        self.conv2 = Conv(outputs, outputs, 3, 1, dilations[1], rngs=rngs)
        # A scale of zero starts each block as the identity, which trains faster from scratch.
        self.bn2 = BatchNorm(outputs, scale=0.0)
        self.downsample = Shortcut(inputs, outputs, stride, rngs=rngs) if inputs != outputs else None

    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        y = jax.nn.relu(self.bn1(self.conv1(x), mode))
        y = self.bn2(self.conv2(y), mode)
        return jax.nn.relu(y + (x if self.downsample is None else self.downsample(x, mode)))


class Bottleneck(nnx.Module):
    """It strides in its 3x3 convolution, as timm's and torchvision's do."""

    def __init__(self, inputs: int, outputs: int, stride: int, dilations: tuple[int, int], *, rngs: nnx.Rngs) -> None:
        inner = outputs // 4
        self.conv1 = Conv(inputs, inner, rngs=rngs)
        self.bn1 = BatchNorm(inner)
        self.conv2 = Conv(inner, inner, 3, stride, dilations[0], rngs=rngs)
        self.bn2 = BatchNorm(inner)
        self.conv3 = Conv(inner, outputs, rngs=rngs)
        self.bn3 = BatchNorm(outputs, scale=0.0)
        self.downsample = Shortcut(inputs, outputs, stride, rngs=rngs) if inputs != outputs else None

    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        y = jax.nn.relu(self.bn1(self.conv1(x), mode))
        y = jax.nn.relu(self.bn2(self.conv2(y), mode))
        y = self.bn3(self.conv3(y), mode)
        return jax.nn.relu(y + (x if self.downsample is None else self.downsample(x, mode)))


class ResNet18(nnx.Module):
    block: type[BasicBlock | Bottleneck] = BasicBlock
    depths = (2, 2, 2, 2)
    channels = (64, 128, 256, 512)
    layer_order = "stem", "stages"

    def __init__(self, output_stride: int, *, bands: int = 3, rngs: nnx.Rngs) -> None:
        self.stem = Stem(bands, rngs=rngs)
        self.stages = nnx.List[nnx.List[nnx.Module]]()
        inputs = 64
        stages = zip(self.depths, self.channels, stage_strides(output_stride), strict=True)
        for depth, outputs, (stride, before, dilation) in stages:
            first = self.block(inputs, outputs, stride, (before, dilation), rngs=rngs)
            rest = [self.block(outputs, outputs, 1, (dilation, dilation), rngs=rngs) for _ in range(depth - 1)]
            self.stages.append(nnx.List([first, *rest]))
            inputs = outputs

    def __call__(self, x: jax.Array, mode: Mode) -> list[jax.Array]:
        """Each stage's features: the first at stride 4, the last at the output stride."""
        x = mode.run(self.stem, x)
        features = []
        for stage in self.stages:
            for block in stage:
                x = mode.run(block, x)
            features.append(x)
        return features


class ResNet34(ResNet18):
    depths = (3, 4, 6, 3)


class ResNet50(ResNet34):
    block = Bottleneck
    channels = (256, 512, 1024, 2048)


class ResNet101(ResNet50):
    depths = (3, 4, 23, 3)


RESNETS = {"resnet18": ResNet18, "resnet34": ResNet34, "resnet50": ResNet50, "resnet101": ResNet101}
