"""Compares runs: their outcomes, their curves, and the config fields that differ.

python -m common.report runs/one runs/two [--output=comparison.html]

It reads only the workdirs, so runs may still be going. Each has a report.html of its own, with its worst examples.
"""

import sys
from pathlib import Path

from absl import flags
from rich.cells import cell_len

from common.cli import command
from common.io.errors import Refusal
from common.io.files import claim_output, writing_in

FLAGS = command.new_flags()
flags.DEFINE_string("output", "comparison.html", "The page to write.", flag_values=FLAGS)


def main(arguments: list[str]) -> command.Outcome:
    if not arguments:
        raise Refusal("name the workdirs to compare, as in: python -m common.report runs/one runs/two")
    if (output := Path(FLAGS.output).expanduser()).suffix not in (".html", ".htm"):
        raise Refusal(f"--output={FLAGS.output} is to be a web page. Give it a name that ends in .html.")
    from common.reporting import page
    from common.reporting.runs import read_run

    runs = list(map(read_run, dict.fromkeys(arguments)))
    claim_output(output, [f"{run.name}/report.html" for run in runs], "--output")
    with writing_in(output.parent, "--output"):
        output.write_bytes(page.comparison_page(runs))
    differing = page.differing(runs)
    lines = _aligned(page.outcomes(runs))
    if differing:
        rows = [[name, *map(page.as_text, values)] for name, values in differing.items()]
        lines += ["", *_aligned([["field", *(run.name for run in runs)], *rows])]
    each = [{"workdir": run.name, "step": run.step, "best": run.best()} for run in runs]
    data = {"output": str(output), "runs": each, "differences": differing}
    return command.Outcome(data, "\n".join([*lines, "", f"The curves are in {output}"]))


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    padded = ([cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)] for row in rows)
    return ["  ".join(row).rstrip() for row in padded]


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__, takes_arguments=True))
