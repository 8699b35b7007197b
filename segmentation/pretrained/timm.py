"""Reads a backbone that timm or `transformers` saved: the config that describes it, and its arrays by Keel's names."""

import re
from typing import Any

from common.io import hub
from common.io.console import log
from common.io.errors import Refusal
from segmentation.models.backbones import BACKBONES
from segmentation.pretrained.formats import FORMATS, KNOWN, Arrays, Format, Settings, timm_fields

_LEAVES = {
    "weight": "scale",
    "running_mean": "mean",
    "running_var": "variance",
    "cls_token": "summary",
    "position_embeddings": "positions",
}
_UNUSED_LAYERS = "fc", "head.fc", "classifier"
_UNUSED_LEAVES = "num_batches_tracked", "mask_token"

# The arguments of timm's models that leave the meaning of a backbone's weights as it is.
_HARMLESS_ARGUMENTS = {
    "num_classes",
    "in_chans",
    "global_pool",
    "output_stride",
    "drop_rate",
    "drop_path_rate",
    "drop_block_rate",
    "zero_init_last",
}


def read_config(source: str) -> dict[str, Any]:
    """The config.json that comes with the weights, or nothing. It refuses an architecture that Keel doesn't build.

    The arrays can't tell: those of timm's resnetaa50 and resnetblur50 have ResNet-50's names and shapes.
    """
    try:
        config = hub.read_settings(source, "config.json")
    except Refusal:
        if not hub.has_cached_weights(source):  # With them, a node that is offline can go on.
            raise
        return {}
    architecture = _architecture(config)
    if architecture and not _format_named(architecture):
        raise Refusal(f"{source} has the architecture {architecture!r} in its config.json. {KNOWN}")
    arguments = config.get("model_args")
    changed = arguments.keys() - _HARMLESS_ARGUMENTS if isinstance(arguments, dict) else set()
    if changed:
        raise Refusal(
            f"{source} changes {min(changed)} in the model_args of its config.json. Name weights for the plain model."
        )
    return config


def describe_backbone(source: str, backbone: str) -> dict[str, Any]:
    """The fields of `config.model` that the files beside the weights give."""
    config = read_config(source)
    named = _format_named(_architecture(config))
    expected = _format_named(backbone)
    if not named and expected and expected.has_lookalikes:
        log.info(f"Nothing with {source} names its architecture, so it is taken for a plain {backbone}.")
    try:
        fields = named.model_fields(config, source) if named else timm_fields(config, source)
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise Refusal(f"the config.json of {source} is incomplete or damaged, at {error}. Copy it again.") from error
    if "pixel_mean" not in fields:
        log.info(f"Nothing with {source} says how its input was normalised, so the recipe's pixel_mean is assumed.")
    return fields


def read_backbone(source: str, backbone: str) -> Arrays:
    """`read_arrays`, for a source whose config has not been checked yet."""
    read_config(source)
    return read_arrays(source, backbone)


def read_arrays(source: str, backbone: str) -> Arrays:
    """Names are relative to the backbone. The ImageNet classifier is dropped.

    A user's own backbone is given any format's, since it may be a subclass of one of Keel's.
    """
    saved = hub.read_weights(source)
    fix = KNOWN
    for saved_format in FORMATS.values():
        held = saved_format.backbone_of(saved)
        if not held:
            continue
        if held == backbone or backbone not in BACKBONES:
            return saved_format.regroup(_renamed(saved, saved_format), source)
        fix = f"For these, add --config.model.backbone={held}."
        break
    raise Refusal(f"{source} does not hold weights for the backbone {backbone}. {fix}")


def _architecture(config: Settings) -> str:
    """As timm or `transformers` names it, without the tag of its weights."""
    return str(config.get("architecture") or config.get("model_type") or "").partition(".")[0].lower()


def _format_named(architecture: str) -> Format | None:
    return next((one for one in FORMATS.values() if re.fullmatch(one.architectures, architecture)), None)


def _renamed(saved: Arrays, saved_format: Format) -> Arrays:
    arrays = {}
    for name, array in saved.items():
        layer, _, leaf = name.rpartition(".")
        if layer in _UNUSED_LAYERS or leaf in _UNUSED_LEAVES:
            continue
        for old, new in saved_format.renames.items():
            layer = re.sub(old, new, layer)
        if leaf == "weight" and array.ndim > 1:  # PyTorch has (outputs, inputs, height, width).
            arrays[f"{layer}.kernel"] = array.transpose(*range(2, array.ndim), 1, 0)
        else:
            arrays[f"{layer}.{_LEAVES.get(leaf, leaf)}"] = array
    return arrays
