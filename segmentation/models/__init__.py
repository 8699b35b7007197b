"""Segmentation models: a backbone and a head, each by name.

A backbone has `channels`, and maps an image to a list of features with that many, from fine to coarse. Their
strides are powers of two.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from common.config.classes import build
from common.layers import use_group_norm
from common.layers.mode import Mode
from common.ops import upsample
from segmentation.models.blocks import ConvUnit
from segmentation.models.deeplab import DeepLabV3Plus
from segmentation.models.dinov2 import Dinov2
from segmentation.models.heads import MLP, Auxiliary, UNet
from segmentation.models.resnet import RESNETS
from segmentation.models.xception import Xception65

BACKBONES: dict[str, Any] = {**RESNETS, "xception65": Xception65, "dinov2": Dinov2}
HEADS: dict[str, Any] = {"deeplabv3plus": DeepLabV3Plus, "unet": UNet, "mlp": MLP}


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
        auxiliary: float = 0.0,
        detail: int = 0,
        zoom: float = 1.0,
        vit: Mapping[str, Any] = {},
        rngs: nnx.Rngs,
        **head: Any,
    ) -> None:
        self.pixel_mean, self.pixel_std, self.auxiliary_weight = tuple(pixel_mean), tuple(pixel_std), auxiliary
        options = {**vit, "zoom": zoom} if backbone == "dinov2" else {}
        self.backbone = build(BACKBONES, backbone, "model.backbone", output_stride, **options, rngs=rngs)
        # Two convolutions of the image itself, at strides 2 and 4, for what is too thin for the backbone.
        shapes = [(3, detail), (detail, 2 * detail)] if detail else []
        self.detail = nnx.List([ConvUnit(inputs, outputs, 3, 2, rngs=rngs) for inputs, outputs in shapes])
        channels = [*(outputs for _, outputs in shapes), *self.backbone.channels]
        if name == "unet":
            head["strides"] = [2, 4][: len(shapes)] + _strides(self.backbone)
        self.head = build(HEADS, name, "model.name", channels, classes, **head, rngs=rngs)
        self.tapped = -2 if len(self.backbone.channels) > 2 else -1  # The features that the auxiliary head gets.
        self.auxiliary = (
            Auxiliary(channels[self.tapped], classes, min(head["width"], 256), head["dropout"], rngs=rngs)
            if auxiliary
            else None
        )
        if norm == "gn":
            use_group_norm(self)

    def __call__(self, images: jax.Array, mode: Mode, inside: jax.Array | None = None) -> jax.Array:
        """(rows, height, width, 3) RGB in 0..255 -> (rows, height, width, classes) float32 logits.

        `inside` is (rows, height, width), and False for the padding of a whole image.
        """
        coarse = self.coarse_logits(images, mode, inside)
        return upsample.upsample_logits(coarse, images.shape[1:3], self.head.align_corners)

    def coarse_logits(self, images: jax.Array, mode: Mode, inside: jax.Array | None = None) -> jax.Array:
        """The same before they are upsampled, at the head's stride."""
        return self.head(self._features(images, mode, inside), inside, mode).astype(jnp.float32)

    def both_logits(self, images: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array | None]:
        """Those, and the auxiliary head's if there is one."""
        features = self._features(images, mode, None)
        extra = None if self.auxiliary is None else mode.run(self.auxiliary, features[self.tapped]).astype(jnp.float32)
        return self.head(features, None, mode).astype(jnp.float32), extra

    def _features(self, images: jax.Array, mode: Mode, inside: jax.Array | None) -> list[jax.Array]:
        x = ((images / 255 - jnp.array(self.pixel_mean)) / jnp.array(self.pixel_std)).astype(mode.dtype)
        fine = [x]
        for unit in self.detail:
            fine.append(mode.run(unit, fine[-1]))
        return [*fine[1:], *self.backbone(x, mode, *[inside] * getattr(self.backbone, "global_view", False))]


def _strides(backbone: Any) -> list[int]:
    graph, state = nnx.split(backbone)
    image = jax.ShapeDtypeStruct((1, 64, 64, 3), jnp.float32)
    features = jax.eval_shape(lambda state, x: nnx.merge(graph, state, copy=True)(x, Mode()), state, image)
    return [64 // one.shape[1] for one in features]
