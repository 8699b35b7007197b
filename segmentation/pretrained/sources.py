"""Starts a run from a pretrained backbone, or from one of Keel's own models.

`inherit` reads what describes the source, before the model is built. `warm_start` then reads its weights.
"""

import functools
import shlex
from collections.abc import Mapping

import numpy as np
from ml_collections import ConfigDict

from common.config.classes import identity
from common.config.editing import Given
from common.config.pieces import shown
from common.config.values import fields, from_json
from common.io.console import count, log
from common.layers.network import Arrays, Weights, replace_weights, within
from common.runs import stored
from common.runs.origin import find_origin, follow
from common.runs.stored import StoredModel
from segmentation.images.bands import RGB, Bands
from segmentation.images.labels import Labels
from segmentation.images.resolution import Resolution
from segmentation.pretrained import validation
from segmentation.pretrained.timm import describe_backbone, read_arrays

_INHERITED = "model.pixel_", "model.vit."
_STATISTICS = ".mean", ".variance"
_CLASSIFIER = "head.classifier."


def inherit(config: ConfigDict, given: Mapping[str, Given]) -> None:
    """The input's normalisation and a transformer's shapes follow the weights, unless the user has `given` them."""
    if not config.init_from_pretrained_model:
        return
    source = find_origin(config, functools.partial(describe_source, backbone=config.model.backbone))
    if not source:
        return
    theirs = {name: value for name, value in fields(source.config) if name.startswith(_INHERITED)}
    follow(config, source.name, theirs, given)
    for name, value in fields(config):
        if name in theirs and name in given and value != theirs[name]:
            log.warning(f"{source.name} expects config.{name}={theirs[name]}, and not {given[name].flag}.")


def warm_start(config: ConfigDict, labels: Labels, weights: Weights, source: str, bands: Bands = RGB) -> Weights:
    """From others, the backbone. From Keel, everything but the classifiers for other classes."""
    if not stored.is_workdir(source):
        return _from_backbone(config, weights, source, bands)
    trained = validation.open_model(source)
    trained.require_same(config, *_INHERITED, "model.backbone", "model.norm", "model.align_corners")
    before = Resolution(**trained.config.resolution)
    now = Resolution(**config.resolution)
    if before != now:
        log.warning(
            f"{trained.name} saw images {before}, and this run sees them {now}. If the images are alike, add\n"
            f"  --config.resolution.scale={before.scale} --config.resolution.max_side={before.max_side}"
        )
    theirs = Bands.from_stored(trained.config.data, trained.assets)
    trained = trained._replace(arrays=_for_bands(config, trained.arrays, theirs.inputs, bands.inputs, weights))
    return _from_keel(config.model, labels, weights, trained, config.load_classifier)


def describe_source(source: str, backbone: str) -> StoredModel:
    """For others' weights, a config of only the fields that their files give."""
    if stored.is_workdir(source):
        return validation.checked(stored.describe_model(source, "segmentation"))
    return StoredModel(source, from_json({"model": describe_backbone(source, backbone)}), {}, {})


def _for_bands(config: ConfigDict, arrays: Arrays, before: int, after: int, weights: Weights) -> Arrays:
    """`arrays`, with the kernels that see the image made to fit `after` bands in place of `before`.

    The old bands are dealt out to the new in turn, each divided among those that get it. So an image whose bands
    are all alike gives the features that it did.
    """
    if before == after:
        return arrays
    fewer = min(before, after)
    shares = np.equal.outer(np.arange(before) % fewer, np.arange(after) % fewer).astype(np.float32)
    shares /= shares.sum(1, keepdims=True)
    adapted = {}
    for name, ours in weights.named().items():
        theirs = arrays.get(name)
        if theirs is None or theirs.ndim < 2 or theirs.shape[-2] % before:
            continue
        # A convolution's inputs are the bands. A patch embedding's are the bands of each pixel in turn.
        *taps, inputs, outputs = theirs.shape
        if ours.shape == (*taps, inputs // before * after, outputs):
            by_band = np.asarray(theirs, np.float32).reshape(-1, before, outputs)
            adapted[name] = np.einsum("tbo,ba->tao", by_band, shares).reshape(ours.shape)
    if adapted:
        log.info(f"Adapted from {count(before, 'band')} to {after}: {', '.join(adapted)}.")
    if after > before:
        for name in adapted:
            _warn_if_frozen(config, name.removesuffix(".kernel"), weights, before)
    return arrays | adapted


def _warn_if_frozen(config: ConfigDict, layer: str, weights: Weights, before: int) -> None:
    """Bands that share a pretrained kernel are told apart only by training it, or an adapter on it."""
    if any(within(name, [layer]) for name in weights.params):
        return
    flags = []
    others = [str(name) for name in config.freeze if not within(f"{layer}.kernel", [name])]
    if len(others) < len(config.freeze):
        flags.append(shlex.quote(f"--freeze={','.join(others)}"))
    if config.lora.rank:
        flags.append(shlex.quote(f"--config.lora.whole={','.join([*config.lora.whole, layer])}"))
    but = "The detail layers do learn from every band. " if config.model.detail and layer.startswith("backbone") else ""
    log.warning(
        f"{layer} is frozen, so it can't learn to tell band {before + 1} from band 1. {but}"
        f"To train it, add {' '.join(flags)}"
    )


def _from_backbone(config: ConfigDict, weights: Weights, source: str, bands: Bands) -> Weights:
    model = config.model
    arrays = {f"backbone.{name}": array for name, array in read_arrays(source, model.backbone).items()}
    arrays = _for_bands(config, arrays, RGB.inputs, bands.inputs, weights)
    if model.norm == "gn" and any(name.endswith(_STATISTICS) for name in arrays):
        log.warning(f"{source} was trained with BatchNorm. GroupNorm takes its scales and biases only.")
        arrays = {name: array for name, array in arrays.items() if not name.endswith(_STATISTICS)}
    weights = replace_weights(weights, arrays, source, fresh=("head.", "detail.", "auxiliary."))
    others = [part for part in ("detail", "auxiliary") if model[part]]
    also = f", as do the {' and '.join(others)} layers" if others else ""
    log.info(f"The backbone starts from {source} (all {len(arrays)} of its arrays), and the head afresh{also}.")
    return weights


def _from_keel(
    model: ConfigDict, labels: Labels, weights: Weights, trained: StoredModel, load_classifier: bool
) -> Weights:
    theirs = trained.config.model
    fresh = []
    notes = [f"Starting from {trained.name}"]
    same_classes = labels.may_equal(Labels.from_json(trained.assets["labels"]))
    if not (same_classes and load_classifier):
        # In a user's head with no layer named `classifier`, any layer may be the one that gives the classes.
        has_classifier = any(name.startswith(_CLASSIFIER) for name in weights.named())
        fresh += [_CLASSIFIER if has_classifier else "head.", "auxiliary.classifier."]
        what = "the classifier starts afresh" if has_classifier else "the whole head starts afresh"
        notes.append(f"{what}, as asked" if same_classes else f"the classes differ, so {what}")
    if bool(theirs.auxiliary) != bool(model.auxiliary):
        fresh.append("auxiliary.")
        notes.append("the auxiliary head starts afresh" if model.auxiliary else "the auxiliary head is dropped")
    if identity(theirs.name) != identity(model.name):
        fresh.append("head.")
        notes.append(f"its head is {shown(theirs.name)}, so this one starts afresh")
        if theirs.detail != model.detail:
            fresh.append("detail.")
            notes.append("so do the detail layers" if model.detail else "its detail layers are dropped")
    weights = replace_weights(weights, trained.arrays, trained.name, fresh=tuple(fresh))
    log.info("; ".join(notes) + ".")
    return weights
