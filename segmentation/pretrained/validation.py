"""Checks the config and the assets of a stored segmentation model: the fields that opening it reads."""

import inspect
import re
from typing import Any

from common.io import json_checks
from common.io.json_checks import require, require_arguments, require_like, require_like_where_given
from common.runs import stored, validation
from common.runs.stored import StoredModel
from segmentation.inference.predictor import Inference
from segmentation.models import HEADS, SegmentationModel
from segmentation.models.dinov2 import Dinov2

_OWN_HEADS = "deeplabv3plus", "unet", "mlp"
_COLOUR = re.compile("#[0-9a-fA-F]{6}")
_VALUE = re.compile(r"-?[0-9]{1,10}")


def open_model(spec: str) -> StoredModel:
    """`spec` is what `--model` takes."""
    return checked(stored.open_model(spec, "segmentation"))


def checked(model: StoredModel) -> StoredModel:
    with json_checks.checking(f"the config.json of {model.name}"):
        _check_config(model.config.to_dict())
    with json_checks.checking(f"the model.json of {model.name}"):
        _check_labels(model.assets)
    return model


def _check_config(config: dict[str, Any]) -> None:
    require_like(config, {"inference": {}, "data": {"label_map": "", "max_unusable": 0.0, "dev_fraction": 0.0}})
    for name in "path", "root":
        json_checks.require_text_or_null(config["data"], name, "data")
    require_arguments(config["inference"], Inference, "inference", supplied=["model"])
    model = config["model"]
    require_arguments(model, SegmentationModel.__init__, "model", supplied=["self", "classes", "rngs"])
    if model["backbone"] == "dinov2":
        require_arguments(model["vit"], Dinov2.__init__, "model.vit", ["self", "output_stride", "zoom", "rngs"])
    if model["name"] in _OWN_HEADS:  # A user's own head has fields of its own.
        taken = inspect.signature(SegmentationModel.__init__).parameters
        head = {name: value for name, value in model.items() if name not in taken}
        supplied = ["self", "channels", "classes", "strides", "rngs"]
        require_arguments(head, HEADS[model["name"]].__init__, "model", supplied)
    validation.require_limits(config, ("model.", "inference.", "data.max_unusable", "data.dev_fraction"))


def _check_labels(assets: dict[str, Any]) -> None:
    name = "assets.labels"
    require_like(assets, {"labels": {"names": [""], "ignore_index": 0}}, "assets")
    labels = assets["labels"]
    require_like_where_given(labels, {"table": {}, "palette": [""]}, name)
    classes = len(labels["names"])
    require(classes, f"{name}.names", "one for each class", labels["names"])
    palette = labels.get("palette", [])
    is_whole = len(palette) in (0, classes) and all(map(_COLOUR.fullmatch, palette))
    require(is_whole, f"{name}.palette", 'a colour such as "#804080" for each class', palette)
    for value, to in labels.get("table", {}).items():
        is_value = _COLOUR.fullmatch(value) or (_VALUE.fullmatch(value) and abs(int(value)) < 2**31)
        require(is_value, f"a key of {name}.table", "a mask's value or colour", value)
        is_class = to is None or (type(to) is int and 0 <= to < classes)
        require(is_class, f"{name}.table.{value}", "a class's number or null", to)
