"""Checks the config and the assets of a stored segmentation model: the fields that opening it reads."""

import inspect
import math
import re
from typing import Any

from common.config.declarations import declared, defaults
from common.config.sources import definition, is_keels
from common.io import json_checks
from common.io.console import log
from common.io.json_checks import require, require_arguments, require_like, require_like_where_given
from common.runs import averaging, stored, validation, workdir
from common.runs.checkpoint import Checkpoints
from common.runs.stored import StoredModel
from segmentation.images.bands import DEPTHS
from segmentation.images.rasters import MAX_BANDS
from segmentation.metrics.multi_label import UNTUNED
from segmentation.models import HEADS, SegmentationModel
from segmentation.models.backbones import TRANSFORMERS

_COLOUR = re.compile("#[0-9a-fA-F]{6}")
_VALUE = re.compile(r"-?[0-9]{1,10}")


def open_model(spec: str) -> StoredModel:
    """`spec` is what `--model` takes. If its classes overlap, its assets have their `thresholds`."""
    model = checked(stored.open_model(spec, "segmentation"))
    if not model.assets["labels"].get("multi_label"):
        return model
    with json_checks.checking(f"the record of the thresholds of {model.name}"):
        thresholds = model.assets["thresholds"] if "thresholds" in model.assets else _tuned_thresholds(model)
        require_like({"thresholds": thresholds}, {"thresholds": [0.0]})
        is_whole = len(thresholds) == len(model.assets["labels"]["names"]) and all(0 < one < 1 for one in thresholds)
        require(is_whole, "thresholds", "a probability for each class", thresholds)
    return model._replace(assets=model.assets | {"thresholds": thresholds})


def _tuned_thresholds(model: StoredModel) -> list[float]:
    """In a workdir, each checkpoint has its own among its dev metrics, and so has the mean of the best."""
    folder = stored.folder_of(model.name)
    choice = model.name.rpartition(":")[2]
    checkpoints = Checkpoints(folder)
    notes = checkpoints.notes(int(choice)) if choice.isdigit() else {}
    if choice == "average" and (folder / averaging.RECORD).exists():
        record = workdir.read_json(folder / averaging.RECORD)
        notes = record if record.get("steps") == checkpoints.scored()[: model.config.average.best] else {}
    names = model.assets["labels"]["names"]
    if "metrics" not in notes:
        log.warning(f"{model.name} was never scored on dev, so its thresholds are untuned: {UNTUNED} for each class.")
        return [UNTUNED] * len(names)
    require_like(notes, {"metrics": {"thresholds": {}}})
    return [notes["metrics"]["thresholds"].get(name) for name in names]


def checked(model: StoredModel) -> StoredModel:
    with json_checks.checking(f"the config.json of {model.name}"):
        _check_config(model.config.to_dict())
    with json_checks.checking(f"the model.json of {model.name}"):
        _check_labels(model.assets)
        if "bands" in model.assets:
            _check_bands(model.assets["bands"])
    return model


def _check_config(config: dict[str, Any]) -> None:
    require_like(config, {"inference": {}, "data": {"label_map": "", "max_unusable": 0.0, "dev_fraction": 0.0}})
    require_like(config, {"data": {"bands": [0], "no_data": [0.0], "rgb": False, "trust_layout": False}})
    require_like(config, {"precision": "", "resolution": {"scale": 0.0, "max_side": 0}})
    for name in "path", "root":
        json_checks.require_text_or_null(config["data"], name, "data")
    _check_section(config, "resolution")
    _check_section(config, "inference")
    _check_model(config["model"])
    limited = "model.", "resolution.", "inference.", "data.bands", "data.max_unusable", "data.dev_fraction"
    validation.require_limits(config, limited)


def _check_section(config: dict[str, Any], name: str) -> None:
    like = defaults(declared("segmentation"))[name].to_dict()
    unknown = config[name].keys() - like.keys()
    if unknown:
        raise json_checks.Invalid(f"it has {name}.{min(unknown)}, which this Keel doesn't know")
    require_like_where_given(config[name], like, name)


def _check_model(model: dict[str, Any]) -> None:
    """The fields must fit the constructors of Keel's classes. Only a user's own class can check its fields."""
    require_arguments(model, SegmentationModel.__init__, "model", supplied=["self", "classes", "bands", "rngs"])
    transformer = TRANSFORMERS.get(model["backbone"])
    if transformer:
        supplied = ["self", "output_stride", "zoom", "keep_patches", "bands", "rngs"]
        require_arguments(model["vit"], transformer.__init__, "model.vit", supplied)
    head = HEADS.get(model["name"])
    if head and is_keels(definition(head)[0]):
        taken = inspect.signature(SegmentationModel.__init__).parameters
        head_fields = {name: value for name, value in model.items() if name not in taken}
        require_arguments(head_fields, head.__init__, "model", ["self", "channels", "classes", "strides", "rngs"])


def _check_bands(bands: Any) -> None:
    name = "assets.bands"
    require_like(bands, {"count": 0, "depth": "", "picked": [0], "mean": [0.0], "std": [0.0]}, name)
    require(0 < bands["count"] <= MAX_BANDS, f"{name}.count", f"from 1 to {MAX_BANDS:,}", bands["count"])
    require(bands["depth"] in DEPTHS, f"{name}.depth", f"one of {', '.join(DEPTHS)}", bands["depth"])
    are_bands = all(0 < band <= bands["count"] for band in bands["picked"])
    require(are_bands, f"{name}.picked", "bands, counted from 1", bands["picked"])
    inputs = len(bands["picked"]) or bands["count"]
    for field, least in ("mean", -math.inf), ("std", 0):
        values = bands[field]
        is_whole = len(values) == inputs and all(least < value < math.inf for value in values)
        require(is_whole, f"{name}.{field}", "a usable number for each band", values)


def _check_labels(assets: dict[str, Any]) -> None:
    name = "assets.labels"
    require_like(assets, {"labels": {"names": [""], "ignore_index": 0}}, "assets")
    labels = assets["labels"]
    require_like_where_given(labels, {"table": {}, "palette": [""], "multi_label": False}, name)
    classes = len(labels["names"])
    require(classes, f"{name}.names", "one for each class", labels["names"])
    if labels.get("multi_label"):
        require(labels["ignore_index"] == 255, f"{name}.ignore_index", "255", labels["ignore_index"])
    palette = labels.get("palette", [])
    is_whole = len(palette) in (0, classes) and all(map(_COLOUR.fullmatch, palette))
    require(is_whole, f"{name}.palette", 'a colour such as "#804080" for each class', palette)
    for value, to in labels.get("table", {}).items():
        is_value = _COLOUR.fullmatch(value) or (_VALUE.fullmatch(value) and abs(int(value)) < 2**31)
        require(is_value, f"a key of {name}.table", "a mask's value or colour", value)
        is_class = to is None or (type(to) is int and 0 <= to < max(classes, 2))
        require(is_class, f"{name}.table.{value}", "a class's number or null", to)
