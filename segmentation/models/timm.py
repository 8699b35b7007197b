"""Reads a backbone that timm saved, and gives its arrays Keel's names and layout."""

import collections
import re

import numpy as np

from common.errors import Refusal
from common.hub import read_safetensors

_LEAVES = {"weight": "scale", "running_mean": "mean", "running_var": "variance"}

# For each backbone, what is replaced in the name of a layer, in turn.
_RENAMES: dict[str, dict] = {
    "resnet18": {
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
}


def read_backbone(source: str, backbone: str) -> dict[str, np.ndarray]:
    """Names are relative to the backbone. The ImageNet classifier is dropped."""
    saved = read_safetensors(source)
    kind = "xception65" if any(".conv_dw." in name for name in saved) else "resnet18" if "bn1.bias" in saved else ""
    if kind != backbone:
        fix = f"For these, add --config.model.backbone={kind}." if kind else "Name timm's weights, or a Keel workdir."
        raise Refusal(f"{source} does not hold timm's weights for the backbone {backbone}. {fix}")
    arrays, stacks = {}, collections.defaultdict[str, dict](dict)
    for name, array in saved.items():
        layer, _, leaf = name.rpartition(".")
        if layer in ("fc", "head.fc") or leaf == "num_batches_tracked":
            continue
        for old, new in _RENAMES[backbone].items():
            layer = re.sub(old, new, layer)
        if array.ndim == 4:  # PyTorch has (outputs, inputs, height, width).
            leaf, array = "kernel", array.transpose(2, 3, 1, 0)
        name = f"{layer}.{_LEAVES.get(leaf, leaf)}"
        if found := re.fullmatch(r"middle\.(\d+)\.(.*)", name):
            stacks[f"middle.blocks.{found[2]}"][int(found[1])] = array
        else:
            arrays[name] = array
    for name, blocks in stacks.items():
        if len({array.shape for array in blocks.values()}) > 1:
            raise Refusal(f"{source} is not Xception-65: its middle blocks differ in shape. Name timm's xception65.")
        arrays[name] = np.stack([blocks[number] for number in sorted(blocks)])
    return arrays
