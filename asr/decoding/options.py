"""The settings of a beam search, and of a hybrid's joint search."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from common.io.errors import Refusal, suggest

LM_WORDS = "lm"  # As a lexicon.
GRID = {  # What tuning tries.
    "lm_weight": (0.1, 0.2, 0.35, 0.5, 0.75, 1.0, 1.5),
    "word_bonus": (-1.0, 0.0, 1.0, 2.0, 3.5),
    "unknown_penalty": (0.0, 0.5, 1.0, 2.0, 4.0),
}
WEIGHTS = tuple(GRID)


@dataclasses.dataclass(frozen=True)
class Search:
    """A text scores ln P_ctc + lm_weight * ln P_lm + word_bonus * words + hotword_bonus * hot words."""

    lm: str = ""
    lexicon: str = ""
    hotwords: tuple[str, ...] = ()
    beam: int = 64
    margin: float = 10.0
    lm_weight: float = 0.5
    word_bonus: float = 1.0
    unknown_penalty: float = 1.0
    hotword_bonus: float = 8.0

    def __post_init__(self) -> None:
        for name in *WEIGHTS, "hotword_bonus":
            value = vars(self)[name]
            if not math.isfinite(value) or (value < 0 and name != "word_bonus"):
                raise Refusal(
                    f"--{name} can't be {value}. Give a finite number, and 0 or more for all but --word_bonus."
                )
        if not (1 <= self.beam <= 100_000 and self.margin > 0):
            raise Refusal(f"--beam must be from 1 to 100,000 and --margin above 0, not {self.beam} and {self.margin}.")
        if self.lexicon == LM_WORDS and not self.lm:
            raise Refusal(f"--lexicon={LM_WORDS} takes the words of a language model. Name one with --lm.")

    def __str__(self) -> str:
        parts = [f"beam {self.beam}"]
        if self.lm:
            parts += [Path(self.lm).name, *(f"{name} {vars(self)[name]:g}" for name in WEIGHTS)]
        if self.lexicon:
            parts.append("a lexicon")
        if self.hotwords:
            parts.append("hot words")
        return ", ".join(parts)


@dataclasses.dataclass(frozen=True)
class Joint:
    """Of a hybrid model's search, in `asr.decoding.joint`."""

    beam: int = 8
    ctc_weight: float = 0.5
    max_length: float = 1.0  # Labels for each frame of the encoder.

    def __post_init__(self) -> None:
        if not (1 <= self.beam <= 1000 and 0 <= self.ctc_weight <= 1):
            raise Refusal(
                f"a joint search takes --beam from 1 to 1,000 and --ctc_weight from 0 to 1, "
                f"not {self.beam} and {self.ctc_weight}."
            )

    def __str__(self) -> str:
        return f"joint CTC/attention, beam {self.beam}, ctc_weight {self.ctc_weight:g}"


def joint_options(decoder: ConfigDict, hybrid: ConfigDict) -> Joint | None:
    """From those sections of a config. None for a model that has no attention decoder."""
    return Joint(**decoder.joint) if hybrid.attention else None


def checked(changes: Mapping[str, Any]) -> dict[str, Any]:
    """A caller's changes to a search. Hot words may be written as for the flag, as "keel,jax"."""
    known = [*(field.name for field in dataclasses.fields(Search)), "ctc_weight"]
    for name in changes:
        if name not in known:
            raise Refusal(f"a search has no setting {name}. {suggest(name, known)}")
    changes = dict(changes)
    if isinstance(changes.get("hotwords"), str):
        changes["hotwords"] = tuple(changes["hotwords"].split(","))
    return changes
