"""Starts a run from a pretrained backbone, or from one of Keel's own models."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from common.config.classes import identity
from common.config.editing import Given
from common.config.values import fields, from_json
from common.io import hub
from common.io.console import log
from common.io.errors import Refusal
from common.layers.network import Weights, replace_weights
from common.runs import stored
from common.runs.origin import find_origin, follow
from common.runs.stored import StoredModel
from segmentation.images.labels import Labels
from segmentation.pretrained import validation
from segmentation.pretrained.timm import read_backbone, read_config

_VIT = {"width": "hidden_size", "layers": "num_hidden_layers", "heads": "num_attention_heads", "patch": "patch_size"}
_ADDED = "head.", "detail.", "auxiliary."  # To a backbone.


def inherit(config: ConfigDict, given: Mapping[str, Given]) -> None:
    """The input's normalisation and a transformer's shapes follow the weights, unless flags have `given` them."""
    if config.init_from_pretrained_model and (source := find_origin(config, _describe)):
        theirs = {
            name: value for name, value in fields(source.config) if name.startswith(("model.pixel_", "model.vit."))
        }
        follow(config, source.name, theirs, given)
        for name in theirs.keys() & given.keys():
            if dict(fields(config))[name] != theirs[name]:
                log.warning(f"{source.name} expects config.{name}={theirs[name]}, and not {given[name].flag}.")


def warm_start(config: ConfigDict, labels: Labels, weights: Weights, source: str) -> Weights:
    """From others, the backbone. From Keel, everything but the classifiers for other classes."""
    if not stored.is_workdir(source):
        arrays = {f"backbone.{name}": array for name, array in read_backbone(source, config.model.backbone).items()}
        if config.model.norm == "gn" and any(name.endswith(".mean") for name in arrays):
            log.warning(f"{source} was trained with BatchNorm. GroupNorm takes its scales and biases only.")
            arrays = {name: array for name, array in arrays.items() if not name.endswith((".mean", ".variance"))}
        weights = replace_weights(weights, arrays, source, fresh=_ADDED)
        others = [part[:-1] for part in _ADDED[1:] if any(name.startswith(part) for name in weights.named())]
        also = f", as do the {' and '.join(others)} layers" if others else ""
        log.info(f"The backbone starts from {source} (all {len(arrays)} of its arrays), and the head afresh{also}.")
        return weights
    model = validation.open_model(source)
    model.require_same(config, "model.pixel_", "model.backbone", "model.norm", "model.align_corners", "model.vit.")
    fresh, notes = [], []
    if not (same := labels.may_equal(Labels.from_json(model.assets["labels"]))) or not config.load_classifier:
        fresh += ["head.classifier.", "auxiliary.classifier."]
        notes.append(
            "the classifier starts afresh, as asked" if same else "the classes differ, so the classifier starts afresh"
        )
    if bool(model.config.model.auxiliary) != bool(config.model.auxiliary):
        fresh.append("auxiliary.")
        notes.append("the auxiliary head " + ("starts afresh" if config.model.auxiliary else "is dropped"))
    if identity(model.config.model.name) != identity(config.model.name):
        fresh.append("head.")
        notes.append(f"its head is {model.config.model.name}, so this one starts afresh")
    weights = replace_weights(weights, model.arrays, model.name, fresh=tuple(fresh))
    log.info("; ".join([f"Starting from {model.name}", *notes]) + ".")
    return weights


def _describe(source: str) -> StoredModel:
    """For others' weights, a config of only the fields that their files give."""
    if stored.is_workdir(source):
        return validation.checked(stored.describe_model(source, "segmentation"))
    theirs = read_config(source)
    model: dict[str, Any] = {}
    try:
        if theirs.get("model_type") == "dinov2":
            if theirs.get("use_swiglu_ffn") or theirs.get("hidden_act", "gelu") != "gelu":
                raise Refusal(f"{source} has a feed-forward layer that Keel lacks. Use DINOv2 small, base or large.")
            model["vit"] = vit = {ours: int(theirs[name]) for ours, name in _VIT.items()}
            vit |= {"hidden": int(vit["width"] * theirs["mlp_ratio"]), "grid": theirs["image_size"] // vit["patch"]}
            vit["epsilon"] = theirs["layer_norm_eps"]
            pixels = hub.read_settings(source, "preprocessor_config.json")
        else:
            pixels = theirs.get("pretrained_cfg", theirs)
        for name in "mean", "std":
            if values := pixels.get(name) or pixels.get(f"image_{name}"):
                red, green, blue = map(float, values)
                model[f"pixel_{name}"] = [red, green, blue]
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise Refusal(f"the config.json of {source} is incomplete or damaged, at {error}. Copy it again.") from error
    if "pixel_mean" not in model:
        log.info(f"Nothing with {source} says how its input was normalised, so the recipe's pixel_mean is assumed.")
    return StoredModel(source, from_json({"model": model}), {}, {})
