"""Checks the config and the assets of a stored speech model: the fields that opening it reads."""

import math
from typing import Any

from asr.audio.features import Frontend, Waveform, build_frontend
from asr.cli.flags import RECIPES
from asr.decoding.options import Joint
from asr.models import MODELS, SPELLER_SIZES
from asr.models.cells import CELLS
from asr.text import subwords as pieces
from asr.text.normalizer import Normalizer
from asr.text.vocabulary import PIECES, SPLITS
from common.io import json_checks
from common.io.json_checks import require, require_arguments, require_like
from common.runs import validation
from common.runs.stored import StoredModel

# Each value is an example of its field's type.
_FIELDS = {
    "precision": "",
    "data": {"buckets": 0, "duration_tolerance": 0.0, "max_unusable": 0.0, "allow_commands": False},
    "text": {},
    "tokens": {"size": 0},
    "features": {"kind": "", "convention": ""},
    "hybrid": {"attention": 0.0, "dropout": 0.0, **dict.fromkeys(SPELLER_SIZES, 0)},
    "decoder": {"window_seconds": 0.0, "joint": {}},
}
_RULED = "model.", "features.", "tokens.", "hybrid.", "decoder.window_seconds", "decoder.joint.", "data.buckets"


def checked(model: StoredModel) -> StoredModel:
    config = model.config.to_dict()
    with json_checks.checking(f"the config.json of {model.name}"):
        _check_config(config)
    with validation.building(model.name, {}):
        bins = build_frontend(**config["features"]).bins
    with json_checks.checking(f"the model.json of {model.name}"):
        _check_vocabulary(model.assets)
        if config["features"]["convention"] == "paddle" or "statistics" in model.assets:
            _check_statistics(model.assets, bins)
    return model


def _check_config(config: dict[str, Any]) -> None:
    require_like(config, _FIELDS)
    json_checks.require_text_or_null(config["data"], "root", "data")
    require_arguments(config["text"], Normalizer, "text")
    require_arguments(config["decoder"]["joint"], Joint, "decoder.joint")

    features = {name: value for name, value in config["features"].items() if name != "convention"}
    frontend = Waveform if features["kind"] in ("waveform", "raw") else Frontend
    require_arguments(features, frontend, "features", supplied=["statistics"])

    model = dict(config["model"])
    family = model.pop("name")
    if family in RECIPES:  # A user's own class has fields of its own.
        require_arguments(model, MODELS[family].__init__, "model", supplied=["self", "bins", "symbols", "rngs"])
        require(model.get("cell", "rnn") in CELLS, "model.cell", " or ".join(CELLS), model.get("cell"))
    validation.require_limits(config, (*_RULED, "data.max_unusable"))


def _check_vocabulary(assets: dict[str, Any]) -> None:
    require_like(assets, {"symbols": [""], "blank": 0, "tokens": ""}, "assets")
    symbols, blank = assets["symbols"], assets["blank"]
    require(0 <= blank < len(symbols), "assets.blank", f"the place of one of the {len(symbols):,} symbols", blank)
    require(assets["tokens"] in SPLITS, "assets.tokens", " or ".join(SPLITS), assets["tokens"])
    if assets["tokens"] == PIECES or PIECES in assets:
        require_like(assets, {PIECES: ""}, "assets")
        try:
            whole = {*pieces.symbols(assets[PIECES]), symbols[blank]} == set(symbols)
        except (RuntimeError, ValueError):
            whole = False
        require(whole, f"assets.{PIECES}", "the SentencePiece model of the symbols", assets[PIECES])


def _check_statistics(assets: dict[str, Any], bins: int) -> None:
    require_like(assets, {"statistics": {"mean": [0.0], "std": [0.0]}}, "assets")
    for name in "mean", "std":
        values = assets["statistics"][name]
        whole = len(values) == bins and all(map(math.isfinite, values))
        require(whole, f"assets.statistics.{name}", f"{bins} finite numbers", values)
