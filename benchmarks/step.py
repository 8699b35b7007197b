"""Times the trainers' own train step on random data, and with --peer the same model's in PyTorch.

    python -m benchmarks.step --workload=ds2|resnet18|xception [--steps=N] [--peer] [--json]

A second run finds the step in the compilation cache. Point KEEL_CACHE at an empty folder for a cold one.
"""

import importlib.util
import sys
import timeit

from absl import flags

from benchmarks.timing import ratios, time_steps
from benchmarks.workloads import WORKLOADS
from common.cli import command
from common.hardware.capacity import format_size
from common.io.errors import Refusal

FLAGS = command.new_flags()
flags.DEFINE_enum("workload", None, list(WORKLOADS), "The model and its shapes.", required=True, flag_values=FLAGS)
flags.DEFINE_integer("steps", 10, "How many to time, after a warm-up.", lower_bound=1, flag_values=FLAGS)
flags.DEFINE_bool("peer", False, "Alternate with PyTorch, and give the ratio.", flag_values=FLAGS)
flags.DEFINE_enum("platform", "cpu", ["cpu", "gpu", "tpu"], "Where to run.", flag_values=FLAGS)


def require_peer(platform: str) -> None:
    if platform == "tpu" or not importlib.util.find_spec("torch"):
        raise Refusal('the comparison needs PyTorch, on a CPU or a GPU. Install it with pip install ".[bench]".')


def matmul_rate(platform: str) -> float:
    """Operations a second in XLA's product of two large float32 matrices, at its best."""
    import jax

    from common.hardware import devices

    devices.start(platform)
    x = jax.random.normal(jax.random.key(0), (2048, 2048))
    return 2 * 2048**3 / min(timeit.repeat(lambda: (x @ x).block_until_ready(), number=1, repeat=10))


def main(_: list[str]) -> command.Outcome:
    if FLAGS.peer:
        require_peer(FLAGS.platform)
    sides = ("keel", "pytorch") if FLAGS.peer else ("keel",)
    results = time_steps(WORKLOADS[FLAGS.workload], FLAGS.steps, FLAGS.platform, sides)
    names = "step_seconds", "compile_seconds", "parameters", "peak_bytes"
    figures = {side: {name: result[name] for name in names} for side, result in results.items()}
    data = {"workload": FLAGS.workload, "platform": FLAGS.platform, **figures["keel"]}
    lines = [
        f"{side}: {one['step_seconds']:.3f} s a step, {one['compile_seconds']:.1f} s to compile, "
        f"{one['parameters']:,} parameters, peak {format_size(one['peak_bytes'])}"
        for side, one in figures.items()
    ]
    if FLAGS.peer:
        operations = results["pytorch"]["operations"]
        rate = matmul_rate(FLAGS.platform)
        data |= {"peer": figures["pytorch"], **ratios(results), "floor_seconds": operations / rate}
        least, most = data["ratio_spread"]
        lines += [
            f"ratio: {data['ratio']:.2f} in time ({least:.2f} to {most:.2f}), {data['memory_ratio']:.2f} in memory",
            f"floor: {operations / rate:.3f} s, for {operations / 1e9:.0f} GFLOP at {rate / 1e9:.0f} GFLOP/s",
        ]
    return command.Outcome(data, "\n".join(lines))


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
