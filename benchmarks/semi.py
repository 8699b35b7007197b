"""The relative cut in CER from one set of runs to another, on the same utterances, with a paired 95% interval.

python -m benchmarks.semi --baseline=supervised0.jsonl,supervised1.jsonl --other=pseudo0.jsonl,pseudo1.jsonl

Each file is from `asr.evaluate --hypotheses`. Errors are averaged over a side's seeds, and utterances are resampled.
"""

import json
import sys
from pathlib import Path

import numpy as np
from absl import flags

from asr.metrics.comparison import interval
from common.cli import command

FLAGS = command.new_flags()
for _side in "baseline", "other":
    flags.DEFINE_list(_side, None, "Files of hypotheses, one for each seed.", required=True, flag_values=FLAGS)


def mean_errors(files: list[str]) -> np.ndarray:
    runs = [map(json.loads, Path(file).read_text().splitlines()) for file in files]
    return np.mean([[row["character_errors"] for row in rows] for rows in runs], 0)


def main(_: list[str]) -> command.Outcome:
    before = mean_errors(FLAGS.baseline)
    after = mean_errors(FLAGS.other)
    cut = 1 - after.sum() / before.sum()
    low, high = interval(before - after, before)
    return command.Outcome({"cut": cut, "interval": [low, high]}, f"CER is cut by {cut:.1%} ({low:.1%} to {high:.1%}).")


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
