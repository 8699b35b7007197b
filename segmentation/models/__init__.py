"""Segmentation models: a backbone and a head, each by name."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from common.errors import choose
from common.layers import use_group_norm
from common.mode import Mode
from common.ops import upsample
from segmentation.models.deeplab import DeepLabV3Plus
from segmentation.models.resnet import ResNet18
from segmentation.models.xception import Xception65

BACKBONES: dict[str, Any] = {"resnet18": ResNet18, "xception65": Xception65}
HEADS = {"deeplabv3plus": DeepLabV3Plus}


class SegmentationModel(nnx.Module):
    def __init__(
        self,
        *,
        name: str,
        backbone: str,
        classes: int,
        output_stride: int,
        norm: str,
        pixel_mean: Sequence[float],
        pixel_std: Sequence[float],
        rngs: nnx.Rngs,
        **head: Any,
    ) -> None:
        self.pixel_mean, self.pixel_std = tuple(pixel_mean), tuple(pixel_std)
        self.backbone = choose(BACKBONES, backbone, "model.backbone")(output_stride, rngs=rngs)
        self.head = choose(HEADS, name, "model.name")(self.backbone.channels, classes, **head, rngs=rngs)
        if norm == "gn":
            use_group_norm(self)

    def __call__(self, images: jax.Array, mode: Mode, inside: jax.Array | None = None) -> jax.Array:
        """(rows, height, width, 3) RGB in 0..255 -> (rows, height, width, classes) float32 logits.

        `inside` is (rows, height, width), and False for the padding of a whole image.
        """
        return upsample.plain(self.coarse_logits(images, mode, inside), images.shape[1:3], self.head.align_corners)

    def coarse_logits(self, images: jax.Array, mode: Mode, inside: jax.Array | None = None) -> jax.Array:
        """The same before they are upsampled, at the head's stride."""
        x = (images / 255 - jnp.array(self.pixel_mean)) / jnp.array(self.pixel_std)
        return self.head(self.backbone(x.astype(mode.dtype), mode), inside, mode).astype(jnp.float32)
