"""The flags that choose a decoder, and change its search."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from absl import flags

from asr.decoding.options import LM_WORDS, Search

_FLAGS: Mapping[str, tuple[Any, str]] = {
    "lm": (flags.DEFINE_string, "An n-gram model: an ARPA file, gzipped or not."),
    "lexicon": (
        flags.DEFINE_string,
        f"Allow only these words: a file of one a line, or `{LM_WORDS}` for those of --lm.",
    ),
    "hotwords": (flags.DEFINE_list, "Words to favour, as keel,jax."),
    "beam": (flags.DEFINE_integer, "The prefixes that are kept at each frame."),
    "margin": (flags.DEFINE_float, "A prefix is dropped once it is this many nats behind the best."),
    "lm_weight": (flags.DEFINE_float, "The weight of the language model's natural logarithm."),
    "word_bonus": (flags.DEFINE_float, "The word insertion bonus, in nats."),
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
    defaults = dataclasses.asdict(Search())
    for name, (define, about) in _FLAGS.items():
        if defaults.get(name):
            about += f" By default the stored decoder's, or {defaults[name]:g}."
        define(name, None, about, flag_values=values)


def given(values: flags.FlagValues) -> dict[str, Any]:
    """The fields of `Search` or `Joint` that the command line sets."""
    found = {name: values[name].value for name in _FLAGS if values[name].value is not None}
    return {name: tuple(value) if isinstance(value, list) else value for name, value in found.items()}
