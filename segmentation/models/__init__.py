"""Segmentation models: a backbone and a head. Feature maps are (rows, height, width, channels).

A backbone is an `nnx.Module`, made as `Backbone(output_stride, rngs=rngs)`. It has `channels`, and `backbone(x, mode)`
maps normalised images to a list of feature maps with that many channels, from fine to coarse. One that attends over the
whole image adds a parameter `inside`, and one for images of other than three bands is also given `bands`.

A head is made as `Head(channels, classes, rngs=rngs)`. It may also name `strides`, those of the features, and the
fields `width`, `rates`, `dropout` and `align_corners` of `config.model`. `head(features, mode)` gives logits, which
Keel upsamples. One that pools over the whole image takes `(features, inside, mode)`.

Each stride is a power of two, and sides are rounded up. `inside` is None in training. Otherwise it is
(rows, height, width) at the image's size, and False for padding.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from common.config.classes import build, class_of, load_piece
from common.config.pieces import Piece, shown
from common.io.console import count
from common.io.errors import Refusal
from common.layers import use_group_norm
from common.layers.mode import Mode
from common.ops import upsample
from common.ops.resize import resize
from segmentation.images.bands import RGB, Bands
from segmentation.models import checks
from segmentation.models.backbones import BACKBONES, TRANSFORMERS
from segmentation.models.blocks import ConvUnit
from segmentation.models.deeplab import DeepLabV3Plus
from segmentation.models.heads import MLP, Auxiliary, UNet
from segmentation.models.subpixel import Subpixel

HEADS: dict[str, Any] = {"deeplabv3plus": DeepLabV3Plus, "unet": UNet, "mlp": MLP, "subpixel": Subpixel}

_DETAIL_STRIDES = 2, 4
_MOST_AUXILIARY_WIDTH = 256
_SUBPIXEL_STRIDE = 2  # Its cells are resized to this, whatever the patches' size.
_PROBE_SIDE = 64  # Of the image by which a backbone's strides are measured.


class Forward(NamedTuple):
    """What the model computes in a training step."""

    features: list[jax.Array]  # The backbone's, from fine to coarse.
    logits: jax.Array  # float32, at the head's stride.
    auxiliary_logits: jax.Array | None


class SegmentationModel(nnx.Module):
    """Its arguments are `classes`, `bands` and the fields of `config.model`. Any others go to the head."""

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
        bands: Bands = RGB,
        rngs: nnx.Rngs,
        **head: Any,
    ) -> None:
        self.classes = classes
        self.white = 1 if bands.mean else 255  # The unit of the mean and the deviation.
        self.pixel_mean = bands.mean or tuple(pixel_mean)
        self.pixel_std = bands.std or tuple(pixel_std)
        self.auxiliary_weight = auxiliary
        self.own_backbone = _own(backbone, "model.backbone")
        self.own_head = _own(name, "model.name")

        options = {**vit, "zoom": zoom} if backbone in TRANSFORMERS else {}
        self.on_patches = getattr(class_of(HEADS, name, "model.name"), "on_patches", False)
        if self.on_patches:
            _require_only_patches(backbone, detail)
            options["keep_patches"] = True
            output_stride = _SUBPIXEL_STRIDE
        if bands.inputs != 3:
            _require_bands(backbone, bands.inputs)
            options["bands"] = bands.inputs
        self.backbone = build(BACKBONES, backbone, "model.backbone", output_stride, **options, rngs=rngs)
        if self.own_backbone:
            checks.require_channels(self.own_backbone, self.backbone)

        # Two convolutions of the image itself, for what is too thin for the backbone.
        self.detail = nnx.List[ConvUnit]()
        channels = list(self.backbone.channels)
        if detail:
            self.detail.append(ConvUnit(bands.inputs, detail, 3, 2, rngs=rngs))
            self.detail.append(ConvUnit(detail, 2 * detail, 3, 2, rngs=rngs))
            channels = [detail, 2 * detail, *channels]

        if _asks_for_strides(name):
            head["strides"] = self._strides()
        self.head = build(HEADS, name, "model.name", channels, classes, **head, rngs=rngs)
        if self.own_head:
            self.align_corners = (head | self.own_head.arguments)["align_corners"]
        else:
            self.align_corners = self.head.align_corners

        self.tapped = -2 if len(self.backbone.channels) > 2 else -1  # The features that the auxiliary head gets.
        self.auxiliary: Auxiliary | None
        if auxiliary:
            width = min(head["width"], _MOST_AUXILIARY_WIDTH)
            self.auxiliary = Auxiliary(channels[self.tapped], classes, width, head["dropout"], rngs=rngs)
        else:
            self.auxiliary = None
        if norm == "gn":
            use_group_norm(self)

    @property
    def layer_order(self) -> list[str]:
        """The backbone's layers from the input on, for layer-wise rate decay."""
        return [f"backbone.{name}" for name in getattr(self.backbone, "layer_order", ())]

    def __call__(self, images: jax.Array, mode: Mode, inside: jax.Array | None = None) -> jax.Array:
        """(rows, height, width, bands) -> (rows, height, width, classes) float32 logits.

        The images are RGB in 0..255, or else in their files' own units.
        `inside` is (rows, height, width), and False for the padding of a whole image.
        """
        coarse = self.coarse_logits(images, mode, inside)
        return upsample.upsample_logits(coarse, images.shape[1:3], self.align_corners)

    def coarse_logits(self, images: jax.Array, mode: Mode, inside: jax.Array | None = None) -> jax.Array:
        """The same before they are upsampled, at the head's stride."""
        features = self._features(images, mode, inside)
        return self._run_head(features, inside, mode, images.shape)

    def both_logits(self, images: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array | None]:
        """The coarse logits of the head, and those of the auxiliary head if there is one."""
        forward = self.forward(images, mode)
        return forward.logits, forward.auxiliary_logits

    def forward(self, images: jax.Array, mode: Mode) -> Forward:
        """The pass of a training step, on crops."""
        features = self._features(images, mode, None)
        auxiliary_logits = None
        if self.auxiliary is not None:
            auxiliary_logits = self._at_stride(mode.run(self.auxiliary, features[self.tapped]), images.shape)
        logits = self._run_head(features, None, mode, images.shape)
        return Forward(features[len(self.detail) :], logits, auxiliary_logits)

    def _features(self, images: jax.Array, mode: Mode, inside: jax.Array | None) -> list[jax.Array]:
        """Those of the detail convolutions, and then the backbone's."""
        normalised = ((images / self.white - jnp.array(self.pixel_mean)) / jnp.array(self.pixel_std)).astype(mode.dtype)
        fine = []
        x = normalised
        for unit in self.detail:
            x = mode.run(unit, x)
            fine.append(x)
        return [*fine, *_run_backbone(self.backbone, self.own_backbone, normalised, mode, inside)]

    def _run_head(
        self, features: list[jax.Array], inside: jax.Array | None, mode: Mode, image_shape: tuple[int, ...]
    ) -> jax.Array:
        inputs = (features, mode) if _takes_only_two(self.head) else (features, inside, mode)
        if self.own_head:
            checks.require_call(self.own_head, self.head, inputs, "(self, features, mode)")
        logits = self.head(*inputs)
        if self.own_head:
            checks.require_channels_last(self.own_head, "logits", logits, image_shape[0], self.classes)
        logits = self._at_stride(logits, image_shape)
        if self.own_head:
            checks.require_map(self.own_head, "logits", logits, image_shape, self.classes)
        return logits

    def _at_stride(self, logits: jax.Array, image_shape: tuple[int, ...]) -> jax.Array:
        """In float32, at a stride that is a power of two, as a grid of patches is not."""
        logits = logits.astype(jnp.float32)
        if not self.on_patches:
            return logits
        return resize(logits, tuple(-(-side // _SUBPIXEL_STRIDE) for side in image_shape[1:3]))

    def _strides(self) -> list[int]:
        """Of the features that the head gets."""
        graph, state = nnx.split(self.backbone)

        def run(state: nnx.State, x: jax.Array) -> Sequence[jax.Array]:
            return _run_backbone(nnx.merge(graph, state, copy=True), self.own_backbone, x, Mode(), None)

        image = jax.ShapeDtypeStruct((1, _PROBE_SIDE, _PROBE_SIDE, len(self.pixel_mean)), jnp.float32)
        strides = [_PROBE_SIDE // one.shape[1] for one in jax.eval_shape(run, state, image)]
        return [*_DETAIL_STRIDES, *strides] if len(self.detail) else strides


def _own(name: str, field: str) -> Piece | None:
    """The user's piece, with its class, if `name` is one."""
    return load_piece(name, field, nnx.Module) if isinstance(name, Piece) else None


def _require_bands(backbone: str, bands: int) -> None:
    if not _has_parameter(class_of(BACKBONES, backbone, "model.backbone"), "__init__", "bands"):
        raise Refusal(
            f"the images give {count(bands, 'band')}, and the backbone {shown(backbone)} takes three. "
            "Add a parameter `bands` to its __init__, or pick three with --bands."
        )


def _require_only_patches(backbone: str, detail: int) -> None:
    if backbone not in TRANSFORMERS:
        raise Refusal(
            f"the subpixel head reads a transformer's patches, and the backbone {shown(backbone)} has none. "
            "Add --config.model.backbone=dinov2, or --config.model.name=unet."
        )
    if detail:
        raise Refusal("the subpixel head takes no detail layers. Add --config.model.detail=0.")


def _asks_for_strides(name: str) -> bool:
    """A head that is named as `FILE.py:Class` gets the fields of `config.model` and nothing else."""
    if not (name in HEADS or isinstance(name, Piece)):
        return False
    return _has_parameter(class_of(HEADS, name, "model.name"), "__init__", "strides")


def _has_parameter(kind: type, method: str, parameter: str) -> bool:
    """A base class's method counts too, since a subclass may pass `**options` on to it."""
    methods = [vars(base)[method] for base in kind.__mro__ if method in vars(base)]
    return any(parameter in inspect.signature(one).parameters for one in methods)


def _takes_only_two(head: Any) -> bool:
    kinds = [parameter.kind for parameter in inspect.signature(head).parameters.values()]
    return len(kinds) == 2 and inspect.Parameter.VAR_POSITIONAL not in kinds


def _run_backbone(
    backbone: Any, own: Piece | None, x: jax.Array, mode: Mode, inside: jax.Array | None
) -> Sequence[jax.Array]:
    if getattr(backbone, "global_view", False):  # It takes `inside` by position, under any name.
        return backbone(x, mode, inside)
    options = {"inside": inside} if _has_parameter(type(backbone), "__call__", "inside") else {}
    if own:
        checks.require_call(
            own, backbone, (x, mode), "(self, x, mode, inside)" if options else "(self, x, mode)", **options
        )
    features = backbone(x, mode, **options)
    if own:
        checks.require_features(own, features, x.shape, backbone.channels)
    return features
