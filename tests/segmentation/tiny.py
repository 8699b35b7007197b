"""A recipe whose backbone has one of ResNet's blocks, since compiling is most of the tests' time."""

from flax import nnx

from configs import deeplab, deeplab_cityscapes
from segmentation.models import BACKBONES
from segmentation.models.resnet import BasicBlock, Stem


class Tiny(nnx.Module):
    channels = (64, 8)

    def __init__(self, output_stride, *, bands=3, rngs):
        self.stem, self.block = Stem(bands, rngs=rngs), BasicBlock(64, 8, 4, (1, 1), rngs=rngs)

    def __call__(self, x, mode):
        x = mode.run(self.stem, x)
        return [x, mode.run(self.block, x)]


def get_config(variant=""):
    BACKBONES["tiny"] = Tiny
    config = (deeplab_cityscapes if variant == "cityscapes" else deeplab).get_config()
    config.model.backbone = "tiny"
    return config
