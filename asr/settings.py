"""The short flags and the limits of the speech config's fields."""

from typing import Any

from absl import flags

from common.config import BELOW_ONE, NOT_NEGATIVE, POSITIVE, SHARE, Rule
from common.settings import Short

RECIPE = "configs/ds2.py"

CORPUS_FLAGS = {
    "dev_manifest": Short(
        "data.dev_manifest", "A corpus to score on. Repeat it to score several.", flags.DEFINE_multi_string
    ),
    "min_duration": Short("data.min_duration", "Leave out training clips under this many seconds."),
    "max_duration": Short("data.max_duration", "Leave out training clips over this many seconds."),
    "allow_commands": Short("data.allow_commands", "Run the commands in a Kaldi wav.scp.", flags.DEFINE_bool),
    "vocab_path": Short("data.vocab_path", "The symbols, one a line; by default those of the training text."),
}


_PATHS: Rule = (lambda paths: all(path and isinstance(path, str) for path in paths), "paths, such as ./2024")


def _pairs(value: Any, odd: bool = False) -> bool:
    return all(len(pair) == 2 and all(n > 0 and (n % 2 or not odd) for n in pair) for pair in value)


RULES: dict[str, Rule] = {
    **dict.fromkeys(["data.max_duration", "features.sample_rate"], POSITIVE),
    **dict.fromkeys(["model.conv_channels", "model.rnn_layers", "model.rnn_width"], POSITIVE),
    **dict.fromkeys(["augment.frequency_masks", "augment.time_masks", "augment.time_width"], NOT_NEGATIVE),
    **dict.fromkeys(["data.train_manifest", "data.dev_manifest"], _PATHS),
    **dict.fromkeys(["data.min_duration", "data.batch_seconds", "data.buckets"], NOT_NEGATIVE),
    "data.train_weights": (lambda weights: all(0 < w < 1e12 for w in weights), "numbers above 0"),
    "augment.frequency_width": SHARE,
    "augment.speeds": (lambda speeds: 0.25 <= min(speeds) <= max(speeds) <= 4, "one or more from 0.25 to 4"),
    "model.conv_kernels": (lambda pairs: _pairs(pairs, odd=True), "(time, frequency) pairs of odd sizes"),
    "model.conv_strides": (_pairs, "(time, frequency) pairs above 0"),
    "model.dropout": BELOW_ONE,
}
