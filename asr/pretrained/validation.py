"""Checks the config and the assets of a stored speech model: the fields that opening it reads."""

import math
from typing import Any

from asr.audio.features import Frontend, Waveform, build_frontend
from asr.decoding.options import Joint
from asr.models import DECODER_SIZES, MODELS
from asr.models.cells import CELLS
from asr.text import subwords
from asr.text.markers import is_marker
from asr.text.normalizer import Normalizer
from asr.text.tokenizers import SENTENCEPIECE, TOKENIZERS
from asr.text.vocabulary import OWN
from common.io import json_checks
from common.io.json_checks import require, require_arguments, require_like
from common.runs import validation
from common.runs.stored import StoredModel

# Each value is an example of its field's type.
_FIELDS = {
    "precision": "",
    "data": {"buckets": 0, "duration_tolerance": 0.0, "max_unusable": 0.0, "allow_commands": False},
    "text": {},
    "tokens": {"kind": "", "size": 0},
    "features": {"kind": "", "convention": ""},
    "hybrid": {"attention": 0.0, "dropout": 0.0, **dict.fromkeys(DECODER_SIZES, 0)},
    "decoder": {"window_seconds": 0.0, "joint": {}},
    "stream": {"chunk_ms": 0, "pause_seconds": 0.0, "longest_seconds": 0.0},
}
_RULED = "model.", "features.", "text.", "tokens.", "hybrid.", "stream.", "decoder.window_seconds", "decoder.joint."


def checked(model: StoredModel) -> StoredModel:
    config = model.config.to_dict()
    with json_checks.checking(f"the config.json of {model.name}"):
        _check_config(config)
    with validation.building(model.name, {}):
        frontend = build_frontend(**config["features"])
    with json_checks.checking(f"the model.json of {model.name}"):
        _check_vocabulary(model.assets, config["tokens"]["kind"])
        if frontend.needs_statistics or "statistics" in model.assets:
            _check_statistics(model.assets, frontend.bins)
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
    if family in MODELS:  # A user's own class has fields of its own.
        require_arguments(model, MODELS[family].__init__, "model", supplied=["self", "bins", "symbols", "rngs"])
        require(model.get("cell", "rnn") in CELLS, "model.cell", " or ".join(CELLS), model.get("cell"))
    kind = config["tokens"]["kind"]
    require(kind in TOKENIZERS or ":" in kind, "tokens.kind", " or ".join(TOKENIZERS), kind)
    validation.require_limits(config, (*_RULED, "data.buckets", "data.max_unusable"))


def _check_vocabulary(assets: dict[str, Any], kind: str) -> None:
    require_like(assets, {"symbols": [""], "blank": 0, "tokens": ""}, "assets")
    symbols = assets["symbols"]
    blank = assets["blank"]
    require(0 <= blank < len(symbols), "assets.blank", f"the place of one of the {len(symbols):,} symbols", blank)
    kinds = [OWN] if ":" in kind else list(TOKENIZERS)
    require(assets["tokens"] in kinds, "assets.tokens", " or ".join(kinds), assets["tokens"])
    if assets["tokens"] == SENTENCEPIECE or SENTENCEPIECE in assets:
        require_like(assets, {SENTENCEPIECE: ""}, "assets")
        try:
            others = {symbols[blank], subwords.UNKNOWN}  # A pretrained model may have an output for the latter.
            if assets.get("markers"):
                others.update(filter(is_marker, symbols))
            whole = {*subwords.symbols(assets[SENTENCEPIECE]), *others} == {*symbols, *others}
        except (RuntimeError, ValueError):
            whole = False
        require(whole, f"assets.{SENTENCEPIECE}", "the SentencePiece model of the symbols", assets[SENTENCEPIECE])


def _check_statistics(assets: dict[str, Any], bins: int) -> None:
    require_like(assets, {"statistics": {"mean": [0.0], "std": [0.0]}}, "assets")
    for name in "mean", "std":
        values = assets["statistics"][name]
        whole = len(values) == bins and all(map(math.isfinite, values))
        require(whole, f"assets.statistics.{name}", f"{bins} finite numbers", values)
