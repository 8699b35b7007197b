"""Reads a backbone that timm saved, or a DINOv2 that `transformers` did, and gives its arrays Keel's names."""

import collections
import re

import numpy as np

from common.errors import Refusal
from common.hub import read_safetensors
from segmentation.models.resnet import RESNETS, BasicBlock, Bottleneck

_OTHERS = "Keel reads timm's ResNet-18, 34, 50, 101 and Xception-65, the DINOv2 of transformers, and its own workdirs."
_LEAVES = {"weight": "scale", "running_mean": "mean", "running_var": "variance"}
_LEAVES |= {"cls_token": "summary", "position_embeddings": "positions"}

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


def read_backbone(source: str, backbone: str) -> dict[str, np.ndarray]:
    """Names are relative to the backbone. The ImageNet classifier is dropped."""
    saved = read_safetensors(source)
    if (kind := _kind(saved)) != backbone:
        fix = f"For these, add --config.model.backbone={kind}." if kind else _OTHERS
        raise Refusal(f"{source} does not hold weights for the backbone {backbone}. {fix}")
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
