"""Reads a backbone that timm saved, or a DINOv2 that `transformers` did, and gives its arrays Keel's names."""

import collections
import re
from typing import Any

import numpy as np

from common.io import hub
from common.io.console import log
from common.io.errors import Refusal
from segmentation.models.resnet import RESNETS, BasicBlock, Bottleneck

_OTHERS = "Keel reads timm's ResNet-18, 34, 50, 101 and Xception-65, the DINOv2 of transformers, and its own workdirs."
_LEAVES = {"weight": "scale", "running_mean": "mean", "running_var": "variance"}
_LEAVES |= {"cls_token": "summary", "position_embeddings": "positions"}

# The architectures that Keel builds, with the prefixes and suffix that timm once gave to other weights for them.
_ARCHITECTURES = re.compile(rf"(tv_|ssl_|swsl_|gluon_)?({'|'.join(RESNETS)})(_v1b)?|xception65|dinov2")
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

# For each backbone, what is replaced in the name of a layer, in turn.
_RENAMES: dict[str, dict] = {
    "resnet": {
        r"^(conv1|bn1)$": r"stem.\1",
        r"^layer(\d)": lambda found: f"stages.{int(found[1]) - 1}",
        r"downsample\.0": "downsample.conv",
        r"downsample\.1": "downsample.bn",
    },
    "xception65": {
        r"^(stem\.\d)\.bn": r"\1.norm",
        r"stack\.conv(\d)": lambda found: f"units.{int(found[1]) - 1}",
        r"conv_dw": "depthwise",
        r"^blocks\.20\.units(.*)bn_dw": r"top\1norm",
        r"^blocks\.20\.units(.*)conv_pw": r"top\1pointwise.conv",
        r"^blocks\.20\.units(.*)bn_pw": r"top\1pointwise.norm",
        r"^blocks\.20\.units": "top",
        r"bn_dw": "depthwise_norm",
        r"conv_pw": "pointwise",
        r"bn_pw": "pointwise_norm",
        r"^blocks\.([012])\.": r"entry.\1.",
        r"^blocks\.19\.": "exit.",
        r"^blocks\.": "middle.",
    },
    "dinov2": {
        r"^dinov2\.": "",
        r"^embeddings\.patch_embeddings\.projection": "embedding.project",
        r"^embeddings$": "embedding",
        r"^encoder\.layer": "layers",
        r"attention\.attention": "attention",
        r"output\.dense|o_proj": "out",
        "q_proj": "query",
        "k_proj": "key",
        "v_proj": "value",
        "norm1": "attention_norm",
        "norm2": "mlp_norm",
        r"mlp\.fc1": "expand",
        r"mlp\.fc2": "contract",
        "^layernorm": "norm",
    },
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
    if architecture and not _ARCHITECTURES.fullmatch(architecture):
        raise Refusal(f"{source} has the architecture {architecture!r} in its config.json. {_OTHERS}")
    arguments = config.get("model_args")
    if isinstance(arguments, dict) and (changed := sorted(arguments.keys() - _HARMLESS_ARGUMENTS)):
        raise Refusal(
            f"{source} changes {changed[0]} in the model_args of its config.json. Name weights for the plain model."
        )
    return config


def _architecture(config: dict[str, Any]) -> str:
    """As timm or `transformers` names it, without the tag of its weights."""
    return str(config.get("architecture") or config.get("model_type") or "").partition(".")[0].lower()


def read_backbone(source: str, backbone: str) -> dict[str, np.ndarray]:
    """Names are relative to the backbone. The ImageNet classifier is dropped."""
    config = read_config(source)
    saved = hub.read_weights(source)
    if (kind := _kind(saved)) != backbone:
        fix = f"For these, add --config.model.backbone={kind}." if kind else _OTHERS
        raise Refusal(f"{source} does not hold weights for the backbone {backbone}. {fix}")
    if backbone in RESNETS and not _architecture(config):
        log.info(f"Nothing with {source} names its architecture, so it is taken for a plain {backbone}.")
    arrays, stacks = {}, collections.defaultdict[str, dict](dict)
    for name, array in saved.items():
        layer, _, leaf = name.rpartition(".")
        if layer in ("fc", "head.fc", "classifier") or leaf in ("num_batches_tracked", "mask_token"):
            continue
        for old, new in _RENAMES["resnet" if backbone in RESNETS else backbone].items():
            layer = re.sub(old, new, layer)
        if leaf == "weight" and array.ndim > 1:  # PyTorch has (outputs, inputs, height, width).
            leaf, array = "kernel", array.transpose(*range(2, array.ndim), 1, 0)
        if layer.startswith("embedding"):
            array = array.reshape(-1, array.shape[-1]).squeeze()
        name = f"{layer}.{_LEAVES.get(leaf, leaf)}"
        if found := re.fullmatch(r"middle\.(\d+)\.(.*)", name):
            stacks[f"middle.blocks.{found[2]}"][int(found[1])] = array
        else:
            arrays[name] = array
    for name in [name for name in arrays if name.endswith(".layer_scale1.lambda1")]:
        if (second := name.replace("scale1", "scale2")) in arrays:
            arrays[name.replace("layer_scale1.lambda1", "scale")] = np.stack([arrays.pop(name), arrays.pop(second)])
    for name, blocks in stacks.items():
        if len({array.shape for array in blocks.values()}) > 1:
            raise Refusal(f"{source} is not Xception-65: its middle blocks differ in shape. Name timm's xception65.")
        arrays[name] = np.stack([blocks[number] for number in sorted(blocks)])
    return arrays


def _kind(saved: dict[str, np.ndarray]) -> str:
    if any(".conv_dw." in name for name in saved):
        return "xception65"
    if any(name.endswith("layer_scale1.lambda1") for name in saved):
        return "dinov2"
    depths = tuple(sum(bool(re.fullmatch(rf"layer{n}\.\d+\.bn1\.bias", name)) for name in saved) for n in range(1, 5))
    shape = depths, Bottleneck if "layer1.0.bn3.bias" in saved else BasicBlock
    return next((name for name, network in RESNETS.items() if (network.depths, network.block) == shape), "")
