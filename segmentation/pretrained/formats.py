"""The formats of others' backbone weights: timm's ResNets and Xception-65, and the DINOv2 of `transformers`."""

import collections
import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from common.io import hub
from common.io.errors import Refusal
from segmentation.models.resnet import RESNETS, BasicBlock, Bottleneck

Arrays = dict[str, np.ndarray]
Settings = Mapping[str, Any]  # The config.json that comes with the weights.

KNOWN = "Keel reads timm's ResNet-18, 34, 50, 101 and Xception-65, the DINOv2 of transformers, and its own workdirs."


def timm_fields(settings: Settings, source: str) -> dict[str, Any]:
    return _normalisation(settings.get("pretrained_cfg", settings))


def _normalisation(settings: Settings) -> dict[str, Any]:
    fields = {}
    for name in "mean", "std":
        values = settings.get(name) or settings.get(f"image_{name}")
        if values:
            red, green, blue = map(float, values)
            fields[f"pixel_{name}"] = [red, green, blue]
    return fields


@dataclasses.dataclass(frozen=True)
class Format:
    architectures: str  # A pattern for the names that a config.json may give it.
    backbone_of: Callable[[Arrays], str]  # The backbone that saved arrays are for, or "" if they are another format's.
    renames: Mapping[str, Any]  # Patterns to replace in a layer's name, in turn.
    regroup: Callable[[Arrays, str], Arrays] = lambda arrays, source: arrays  # Where Keel shapes them otherwise.
    model_fields: Callable[[Settings, str], dict[str, Any]] = timm_fields  # Those of `config.model` that it sets.
    has_lookalikes: bool = False  # Whether other architectures have arrays of the same names and shapes.


def _resnet_of(saved: Arrays) -> str:
    def blocks_in(stage: int) -> int:
        return sum(bool(re.fullmatch(rf"layer{stage}\.\d+\.bn1\.bias", name)) for name in saved)

    depths = tuple(blocks_in(stage) for stage in range(1, 5))
    block = Bottleneck if "layer1.0.bn3.bias" in saved else BasicBlock
    for name, network in RESNETS.items():
        if network.depths == depths and network.block is block:
            return name
    return ""


_RESNET = Format(
    # With the prefixes and the suffix that timm once gave to other weights for them.
    architectures=rf"(tv_|ssl_|swsl_|gluon_)?({'|'.join(RESNETS)})(_v1b)?",
    backbone_of=_resnet_of,
    renames={
        r"^(conv1|bn1)$": r"stem.\1",
        r"^layer(\d)": lambda found: f"stages.{int(found[1]) - 1}",
        r"downsample\.0": "downsample.conv",
        r"downsample\.1": "downsample.bn",
    },
    has_lookalikes=True,
)


def _xception_of(saved: Arrays) -> str:
    return "xception65" if any(".conv_dw." in name for name in saved) else ""


def _stack_middle_blocks(arrays: Arrays, source: str) -> Arrays:
    """Keel keeps the identical blocks of the middle flow in one array."""
    regrouped = {}
    stacks: dict[str, dict[int, np.ndarray]] = collections.defaultdict(dict)
    for name, array in arrays.items():
        found = re.fullmatch(r"middle\.(\d+)\.(.*)", name)
        if found:
            stacks[f"middle.blocks.{found[2]}"][int(found[1])] = array
        else:
            regrouped[name] = array
    for name, blocks in stacks.items():
        if len({array.shape for array in blocks.values()}) > 1:
            raise Refusal(f"{source} is not Xception-65: its middle blocks differ in shape. Name timm's xception65.")
        regrouped[name] = np.stack([blocks[number] for number in sorted(blocks)])
    return regrouped


_XCEPTION = Format(
    architectures="xception65",
    backbone_of=_xception_of,
    renames={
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
    regroup=_stack_middle_blocks,
)


def _dinov2_of(saved: Arrays) -> str:
    return "dinov2" if any(name.endswith("layer_scale1.lambda1") for name in saved) else ""


def _regroup_dinov2(arrays: Arrays, source: str) -> Arrays:
    """Keel's embedding has flat arrays, and a layer's two LayerScale gains are one array."""
    regrouped = dict(arrays)
    for name, array in arrays.items():
        if name.startswith("embedding"):
            regrouped[name] = array.reshape(-1, array.shape[-1]).squeeze()
        layer = name.removesuffix(".layer_scale1.lambda1")
        second = f"{layer}.layer_scale2.lambda1"
        if second in arrays:
            regrouped[f"{layer}.scale"] = np.stack([regrouped.pop(name), regrouped.pop(second)])
    return regrouped


def _dinov2_fields(settings: Settings, source: str) -> dict[str, Any]:
    if settings.get("use_swiglu_ffn") or settings.get("hidden_act", "gelu") != "gelu":
        raise Refusal(f"{source} has a feed-forward layer that Keel lacks. Use DINOv2 small, base or large.")
    width = int(settings["hidden_size"])
    patch = int(settings["patch_size"])
    vit = {
        "width": width,
        "layers": int(settings["num_hidden_layers"]),
        "heads": int(settings["num_attention_heads"]),
        "patch": patch,
        "hidden": int(width * settings["mlp_ratio"]),
        "grid": settings["image_size"] // patch,
        "epsilon": settings["layer_norm_eps"],
    }
    return {"vit": vit} | _normalisation(hub.read_settings(source, "preprocessor_config.json"))


_DINOV2 = Format(
    architectures="dinov2",
    backbone_of=_dinov2_of,
    renames={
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
    regroup=_regroup_dinov2,
    model_fields=_dinov2_fields,
)

FORMATS = {"xception": _XCEPTION, "dinov2": _DINOV2, "resnet": _RESNET}
