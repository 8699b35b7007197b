"""Reads a ResNet that timm saved, and gives its arrays Keel's names and layout."""

import re

import numpy as np

from common.hub import read_safetensors

_LEAVES = {"weight": "scale", "running_mean": "mean", "running_var": "variance"}


def read_resnet(source: str) -> dict[str, np.ndarray]:
    """Names are relative to the backbone. The ImageNet classifier is dropped."""
    arrays = {}
    for name, array in read_safetensors(source).items():
        layer, _, leaf = name.rpartition(".")
        if layer == "fc" or leaf == "num_batches_tracked":
            continue
        layer = f"stem.{layer}" if layer in ("conv1", "bn1") else layer
        layer = re.sub(r"^layer(\d)", lambda match: f"stages.{int(match[1]) - 1}", layer)
        layer = layer.replace("downsample.0", "downsample.conv").replace("downsample.1", "downsample.bn")
        if array.ndim == 4:  # PyTorch has (outputs, inputs, height, width).
            arrays[f"{layer}.kernel"] = array.transpose(2, 3, 1, 0)
        else:
            arrays[f"{layer}.{_LEAVES.get(leaf, leaf)}"] = array
    return arrays
