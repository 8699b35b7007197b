"""Lets a workdir open whose config was stored before some of today's fields existed."""

import copy
from typing import Any

# By task, each field that a stored config may lack, at the value that does what was done without it.
_ADDED: dict[str, dict[str, Any]] = {
    "": {"average": dict(ema=0.0, best=1)},
    "asr": {
        "loss": dict(inter_ctc=0.0, consistency=0.0),
        "tokens": dict(size=256),
        "decoder": dict(
            lm="",
            order=3,
            lexicon=False,
            beam=64,
            lm_weight=0.5,
            word_bonus=1.0,
            tune=True,
            window_seconds=30.0,
        ),
    },
}


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """The contents of a config.json, with every field that it lacks."""
    return _filled(_filled(stored, _ADDED[""]), _ADDED.get(str(stored.get("task")), {}))


def _filled(stored: dict[str, Any], added: dict[str, Any]) -> dict[str, Any]:
    sections = {name: _filled(stored[name], added[name]) for name in added if isinstance(stored.get(name), dict)}
    return copy.deepcopy(added) | stored | sections
