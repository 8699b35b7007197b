"""Checks that an accelerator trains as the CPU does, then times full-size steps against PyTorch's.

    python -m benchmarks.accelerator [--platform=gpu|tpu] [--json]

The check compares the first steps' losses and gradient norms with the CPU's, from the same weights and
data. The peer needs a CUDA build of PyTorch, and is left out on a TPU. `--platform=cpu` runs
all of it at small sizes, to try the script.
"""

import itertools
import sys

import numpy as np
from absl import flags

from benchmarks.step import require_peer
from benchmarks.timing import ratios, time_steps
from benchmarks.workloads import Workload
from common import accelerators, command
from common.console import log
from common.errors import CRASHED, DONE

FLAGS = command.new_flags()
flags.DEFINE_enum("platform", "gpu", ["gpu", "tpu", "cpu"], "Where to run.", flag_values=FLAGS)
flags.DEFINE_integer("steps", 10, "How many to time, after a warm-up.", lower_bound=1, flag_values=FLAGS)

SMALL = Workload("ds2", 4, 100, width=32), Workload("resnet18", 4, 65)
FULL = Workload("ds2", 32, 1600, width=1024), Workload("resnet18", 8, 769)
TOLERANCES = {"float32": 0.01, "bfloat16": 0.1}  # An accelerator's float32 products are rounded too.


def main(_: list[str]) -> command.Outcome:
    from common.devices import choose_platform

    platform, checks, timings = FLAGS.platform, [], []
    if platform != "cpu":
        choose_platform(platform, accelerators.inspect())
    sides = ("keel",) if platform == "tpu" else ("keel", "pytorch")
    if "pytorch" in sides:
        require_peer(platform)

    for workload in SMALL:
        expected = np.array(time_steps(workload, 1, "cpu", ("keel",))["keel"]["reports"])
        for precision, tolerance in TOLERANCES.items():
            reports = time_steps(workload._replace(precision=precision), 1, platform, ("keel",))["keel"]["reports"]
            error = float(abs(reports / expected - 1).max())
            checks.append({"model": workload.model, "precision": precision, "error": error, "ok": error <= tolerance})
            log.info(f"{workload.model} in {precision}: losses and gradient norms are within {error:.1e} of the CPU's")

    for workload, precision in itertools.product(SMALL if platform == "cpu" else FULL, TOLERANCES):
        workload = workload._replace(precision=precision)
        results = time_steps(workload, FLAGS.steps, platform, sides)
        figures = {f"{side}_seconds": result["step_seconds"] for side, result in results.items()}
        timings.append(workload._asdict() | figures | (ratios(results) if "pytorch" in results else {}))
        log.info(str(timings[-1]))

    passed = all(check["ok"] for check in checks)
    text = "Every check passed." if passed else "The steps DIFFER from the CPU's."
    return command.Outcome({"checks": checks, "timings": timings}, text, DONE if passed else CRASHED)


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
