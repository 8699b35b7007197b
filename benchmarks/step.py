"""Times the trainers' own train step on random data, and with --peer the same model's in PyTorch.

    python -m benchmarks.step --workload=ds2|conformer|resnet18|xception [--steps=N] [--peer [--nocompile]] [--json]

A second run finds the step in the compilation cache. Point KEEL_CACHE at an empty folder for a cold one.
"""

import importlib.util
import sys
import timeit
from typing import Any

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
flags.DEFINE_bool("compile", True, "With --peer, also time torch.compile, which takes minutes.", flag_values=FLAGS)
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


def _comparison(peer: str, over: dict[str, Any]) -> str:
    least, most = over["ratio_spread"]
    return (
        f"keel / {peer}: {over['ratio']:.2f} in time ({least:.2f} to {most:.2f}), {over['memory_ratio']:.2f} in memory"
    )


def main(_: list[str]) -> command.Outcome:
    peers: tuple[str, ...] = ()
    if FLAGS.peer:
        require_peer(FLAGS.platform)
        peers = ("pytorch", "torch.compile") if FLAGS.compile else ("pytorch",)
    results = time_steps(WORKLOADS[FLAGS.workload], FLAGS.steps, FLAGS.platform, ("keel", *peers))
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
        if FLAGS.compile:
            data["compiled_peer"] = figures["torch.compile"] | ratios(results, "torch.compile")
        lines += [_comparison(peer, ratios(results, peer)) for peer in peers]
        lines.append(f"floor: {operations / rate:.3f} s, for {operations / 1e9:.0f} GFLOP at {rate / 1e9:.0f} GFLOP/s")
    return command.Outcome(data, "\n".join(lines))


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
