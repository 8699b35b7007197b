"""Compares runs: their outcomes, their curves, and the config fields that differ.

python -m common.report runs/one runs/two [--output=comparison.html]

Runs that differ only by seed form a group, with a mean and a standard deviation over those that have finished.
It reads only the workdirs, so runs may still be going. Each has a report.html of its own, with its worst examples.
"""

import sys

from absl import flags

from common.cli import command
from common.io.errors import Refusal

FLAGS = command.new_flags()
flags.DEFINE_string("output", "comparison.html", "The page to write.", flag_values=FLAGS)


def main(arguments: list[str]) -> command.Outcome:
    if not arguments:
        raise Refusal("name the workdirs to compare, as in: python -m common.report runs/one runs/two")
    from common.reporting.comparison import compare  # It imports JAX, which --help does without.

    comparison = compare(arguments, FLAGS.output)
    return command.Outcome(comparison.to_json(), str(comparison))


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__, takes_arguments=True))
