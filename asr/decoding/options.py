"""The settings of a beam search, and the flags that change them."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from absl import flags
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
            if not math.isfinite(value := getattr(self, name)) or (value < 0 and name != "word_bonus"):
                raise Refusal(
                    f"--{name} can't be {value}. Give a finite number, and 0 or more for all but --word_bonus."
                )
        if not (1 <= self.beam <= 100_000 and self.margin > 0):
            raise Refusal(f"--beam must be from 1 to 100,000 and --margin above 0, not {self.beam} and {self.margin}.")
        if self.lexicon == LM_WORDS and not self.lm:
            raise Refusal(f"--lexicon={LM_WORDS} takes the words of a language model. Name one with --lm.")

    def __str__(self) -> str:
        parts = [f"beam {self.beam}"]
        parts += [Path(self.lm).name, *(f"{name} {getattr(self, name):g}" for name in WEIGHTS)] if self.lm else []
        return ", ".join(parts + ["a lexicon"] * bool(self.lexicon) + ["hot words"] * bool(self.hotwords))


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


def recipe_search(config: ConfigDict) -> Joint | None:
    """None for a model that has no attention decoder."""
    return Joint(**config.decoder.joint) if config.hybrid.attention else None


_FLAGS: Mapping[str, tuple[Any, str]] = {
    "lm": (flags.DEFINE_string, "An n-gram model: an ARPA file, gzipped or not."),
    "lexicon": (
        flags.DEFINE_string,
        f"Allow only these words: a file of one a line, or `{LM_WORDS}` for those of --lm.",
    ),
    "hotwords": (flags.DEFINE_list, "Words to favour, as keel,jax."),
    "beam": (flags.DEFINE_integer, "The prefixes that are kept at each frame."),
    "margin": (flags.DEFINE_float, "A prefix is dropped once it is this many nats behind the best."),
    "lm_weight": (flags.DEFINE_float, "Of the language model's natural logarithm."),
    "word_bonus": (flags.DEFINE_float, "Nats for each word, which make up for what the language model takes."),
    "unknown_penalty": (flags.DEFINE_float, "Nats off the language model's score, for each letter of a word it lacks."),
    "hotword_bonus": (flags.DEFINE_float, "Nats for each hot word."),
    "ctc_weight": (flags.DEFINE_float, "CTC's share of the score in a hybrid's joint search. By default the recipe's."),
}


def define_flags(values: flags.FlagValues) -> None:
    about = (
        "auto is the decoder stored with the model, or else joint for a hybrid and greedy for others. "
        "Or greedy, beam, joint, or a stored decoder's folder."
    )
    flags.DEFINE_string("decoder", "auto", about, flag_values=values)
    for name, (define, about) in _FLAGS.items():
        usual = f" By default the stored decoder's, or {default:g}." if (default := getattr(Search, name, 0)) else ""
        define(name, None, about + usual, flag_values=values)


def checked(changes: Mapping[str, Any]) -> dict[str, Any]:
    """A caller's own, where hot words may be written as for the flag."""
    for name in changes.keys() - _FLAGS.keys():
        raise Refusal(f"a search has no setting {name}. {suggest(name, _FLAGS)}")
    words = changes.get("hotwords")
    return {**changes, **({"hotwords": tuple(words.split(","))} if isinstance(words, str) else {})}


def given(values: flags.FlagValues) -> dict[str, Any]:
    """The fields of `Search` or `Joint` that the command line sets."""
    found = {name: values[name].value for name in _FLAGS if values[name].value is not None}
    return {name: tuple(value) if isinstance(value, list) else value for name, value in found.items()}
