"""Lets a workdir or a recipe open that was written before some of today's fields existed."""

import copy
from typing import Any

# By task, each field that a stored config may lack, at the value that does what was done without it.
_ADDED: dict[str, dict[str, Any]] = {
    "": {
        "average": dict(ema=0.0, best=1),
        "data": dict(outage_seconds=60.0),
        "deterministic": False,
        "freeze_statistics": [],
        "slow": dict(layers=[], rate=1.0),
        "wandb": dict(project=""),
    },
    "segmentation": {
        "slow": dict(layers=["backbone"]),
        "augment": dict(crop_width=0, dominant=1.0, rare=0.0),
        "loss": dict(class_weights=[], balance="", label_smoothing=0.0, ohem=0.0, ohem_keep=0.1, dice=0.0, lovasz=0.0),
        "model": dict(
            auxiliary=0.0,
            detail=0,
            zoom=1.0,
            vit=dict(width=384, layers=12, heads=6, hidden=1536, patch=14, grid=37, epsilon=1e-6),
        ),
        "inference": dict(window=[], overlap=0.33, scales=[1.0], flip=False),
    },
    "asr": {
        "loss": dict(inter_ctc=0.0, consistency=0.0),
        "tokens": dict(size=256),
        "hybrid": dict(
            attention=0.0,
            label_smoothing=0.1,
            width=128,
            attention_width=64,
            location_channels=8,
            location_reach=12,
            dropout=0.1,
        ),
        "unpaired": dict(
            speech=[],
            sentences=[],
            paired_share=1.0,
            max_labels=400,
            start=0.4,
            maskings=1,
            text=0.5,
            text_masks=0.3,
            domain=0.0,
            distance="mmd",
            pseudo=1.0,
            confidence=0.8,
            beam=2,
            ctc_weight=0.5,
        ),
        "decoder": dict(
            lm="",
            order=3,
            lexicon=False,
            beam=64,
            lm_weight=0.5,
            word_bonus=1.0,
            tune=True,
            window_seconds=30.0,
            joint=dict(beam=8, ctc_weight=0.5, max_length=1.0),
        ),
    },
}


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """The contents of a config.json, with every field that it lacks."""
    return _filled(_filled(stored, _ADDED.get(str(stored.get("task")), {})), _ADDED[""])


def _filled(stored: dict[str, Any], added: dict[str, Any]) -> dict[str, Any]:
    sections = {
        name: _filled(stored[name], added[name])
        for name in added
        if isinstance(stored.get(name), dict) and isinstance(added[name], dict)
    }
    return copy.deepcopy(added) | stored | sections
