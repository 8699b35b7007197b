"""The relative cut in CER from one set of runs to another, with the paired test of `asr.score`.

python -m benchmarks.semi --manifest=test.jsonl --baseline=base0.jsonl,base1.jsonl --other=pseudo0.jsonl,pseudo1.jsonl

Each file is from `asr.evaluate --hypotheses`. Errors are averaged over a side's seeds, and speakers are resampled.
"""

import sys
from pathlib import Path

import numpy as np
from absl import flags

from asr.corpus import read_corpus
from asr.metrics.comparison import column
from asr.metrics.hypotheses import ID_FIELDS
from asr.metrics.significance import paired_test
from asr.metrics.systems import References
from asr.text.normalizer import Normalizer
from common.cli import command

FLAGS = command.new_flags()
flags.DEFINE_string("manifest", None, "The corpus that they were scored on.", required=True, flag_values=FLAGS)
for _side in "baseline", "other":
    flags.DEFINE_list(_side, None, "Files of hypotheses, one for each seed.", required=True, flag_values=FLAGS)


def mean_errors(references: References, files: list[str]) -> np.ndarray:
    return np.mean([column(references.score(Path(file)).rows, "character_errors") for file in files], 0)


def main(_: list[str]) -> command.Outcome:
    references = References(FLAGS.manifest, read_corpus(FLAGS.manifest, extra_fields=ID_FIELDS), Normalizer())
    before = mean_errors(references, FLAGS.baseline)
    after = mean_errors(references, FLAGS.other)
    cut = paired_test(before - after, before, references.speakers)
    interval = " ({:.1%} to {:.1%})".format(*cut.interval) if cut.interval else ""
    data = {"cut": cut.value, "interval": cut.interval, "p_value": cut.p_value}
    return command.Outcome(data, f"CER is cut by {cut.value:.1%}{interval}, p = {cut.p_value:.2g}, by {cut.unit}.")


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
