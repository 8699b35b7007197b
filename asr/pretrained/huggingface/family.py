"""What Keel must know of a family of `transformers` models, to read one and to write one."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from common.io.errors import Refusal
from common.layers.network import Arrays

Settings = dict[str, Any]  # One of their JSON files.

_LEAVES = {"running_mean": "mean", "running_var": "variance"}


class Family(NamedTuple):
    kinds: tuple[str, ...]  # The values of their `model_type`.
    by_character: bool  # Whether its usual tokeniser is wav2vec 2.0's.
    # (the model's name, config.json, preprocessor_config.json, Keel's config to fill in)
    read_config: Callable[[str, Settings, Settings, ConfigDict], None]
    # (the model's name, Keel's config) -> config.json and preprocessor_config.json
    write_config: Callable[[str, ConfigDict], tuple[Settings, Settings]]
    # Each takes (the arrays, config.json, `config.model`).
    read_weights: Callable[[Arrays, Settings, ConfigDict], Arrays]
    write_weights: Callable[[Arrays, Settings, ConfigDict], Arrays]


def require_assumed(name: str, theirs: Settings, assumed: Settings) -> None:
    """Refuses a model with an option that Keel doesn't build."""
    for option, value in assumed.items():
        if theirs.get(option, value) != value:
            raise Refusal(f"{name} has {option}={theirs[option]}, and Keel builds only {value}. Choose another model.")


def to_keel(saved: Arrays, names: Mapping[str, str]) -> Arrays:
    """Renames each layer by `names`, in which # is a number. A kernel's axes are reversed, so its outputs are last."""
    arrays = {}
    for name, array in saved.items():
        layer, _, leaf = _renamed(name, names).rpartition(".")
        if leaf == "weight":
            leaf = "scale" if array.ndim == 1 else "kernel"
            array = array.T
        arrays[f"{layer}.{_LEAVES.get(leaf, leaf)}"] = np.asarray(array, np.float32)
    return arrays


def to_torch(arrays: Arrays, names: Mapping[str, str]) -> Arrays:
    """The inverse of `to_keel`."""
    leaves = {"scale": "weight", "kernel": "weight"} | {ours: theirs for theirs, ours in _LEAVES.items()}
    inverse = {ours: theirs for theirs, ours in names.items()}
    saved = {}
    for name, array in arrays.items():
        layer, _, leaf = name.rpartition(".")
        saved[_renamed(f"{layer}.{leaves.get(leaf, leaf)}", inverse)] = array.T if leaf == "kernel" else array
    return saved


def _renamed(name: str, names: Mapping[str, str]) -> str:
    """By the first of `names` that is the weight's own, or its layer's."""
    for old, new in names.items():
        found = re.fullmatch(re.escape(old).replace(r"\#", r"(?P<number>\d+)") + r"(?P<leaf>\.\w+)?", name)
        if found:
            return new.replace("#", found.groupdict().get("number", "")) + (found["leaf"] or "")
    return name
