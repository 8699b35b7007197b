"""Tries Keel on one GPU or TPU within a time budget, and writes the results to one JSON file as they come.

    python -m benchmarks.accelerator [--platform=gpu|tpu] [--output=accelerator.json] [--minutes=9]

First come the checks: a kill and resume of both trainers, and the first steps against the CPU's. Then
full-size steps are timed beside PyTorch's, and their peak memory is set against the compiler's figure.
A part that fails or runs out of time is recorded, and the rest go on. `--platform=cpu` runs all of it at
small sizes, to try the script.
"""

import importlib.util
import json
import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags

from benchmarks import parts
from benchmarks.budget import FAILED, NOT_RUN, OK, Record, run_within
from benchmarks.kill_and_resume import kill_and_resume
from benchmarks.workloads import Workload
from common.cli import command
from common.cluster.stopping import StopRequest
from common.hardware import accelerators
from common.hardware.capacity import cores
from common.io import storage
from common.io.console import log
from common.io.errors import CRASHED, DONE, Refusal
from common.io.files import claim_output

FLAGS = command.new_flags()
flags.DEFINE_enum("platform", "gpu", ["gpu", "tpu", "cpu"], "Where to run.", flag_values=FLAGS)
flags.DEFINE_integer("steps", 10, "How many to time, after a warm-up.", lower_bound=1, flag_values=FLAGS)
flags.DEFINE_string("output", "accelerator.json", "The file for the results.", flag_values=FLAGS)
flags.DEFINE_float("minutes", 9, "The time budget.", lower_bound=0, flag_values=FLAGS)
flags.DEFINE_list("only", None, "Run only the parts with one of these in their names.", flag_values=FLAGS)
flags.DEFINE_integer(
    "at_once", None, "Checks that share the device. By default, one for two cores.", lower_bound=1, flag_values=FLAGS
)

SMALL = Workload("ds2", 4, 100, width=32), Workload("resnet18", 4, 65)
FULL = Workload("ds2", 32, 1600, width=1024), Workload("resnet18", 8, 769)
CHECKED = *SMALL, Workload("conformer", 4, 100)
TOLERANCES = {"float32": 0.01, "bfloat16": 0.1}  # Relative, for losses and gradient norms.

# Each trainer runs its default recipe on its demo, which a CPU shrinks.
_TRAINERS = {"asr.train": ["--config.data.buckets=1"], "segmentation.train": []}
_SHRUNK = {
    "asr.train": ["--config.model.conv_channels=4", "--config.model.rnn_width=16", "--config.model.rnn_layers=1"],
    "segmentation.train": [
        "--config.model.width=16",
        "--config.model.output_stride=32",
        "--config.augment.crop_size=32",
    ],
}
# Shares of the budget, so that a part which hangs leaves time for the others.
_FOR_THE_CHECKS = 0.45
_FOR_A_TIMING = 0.3
_PEERS = "pytorch_eager", "pytorch"

Commands = dict[str, list[str]]


def check_commands(platform: str) -> Commands:
    """The parts that time nothing, and so may share the device."""
    commands = {}
    for module, options in _TRAINERS.items():
        if platform == "cpu":
            options = [*options, *_SHRUNK[module]]
        commands[f"resume/{module}"] = parts.command_for(kill_and_resume, module, platform, options)
    for workload in CHECKED:
        commands[f"agreement/{workload.model}/cpu"] = parts.command_for(parts.first_steps, workload, "cpu")
        for precision in TOLERANCES:
            variant = workload._replace(precision=precision)
            commands[_name("agreement", variant)] = parts.command_for(parts.first_steps, variant, platform)
    return commands


def timing_commands(platform: str, steps: int) -> Commands:
    """The parts that need the device to themselves, the most valuable first. `torch.compile` is slow, so it is last."""
    commands = {}
    workloads = _timed_workloads(platform)
    for workload in workloads:
        commands[_name("keel", workload)] = parts.command_for(parts.time_keel, workload, platform, steps)
        commands[_name("memory", workload)] = parts.command_for(parts.peak_memory, workload, platform)
        if platform != "tpu":
            eager = parts.command_for(parts.time_pytorch, workload, platform, steps, True)
            commands[_name("pytorch_eager", workload)] = eager
    if platform == "gpu":
        for workload in workloads:
            compiled = parts.command_for(parts.time_pytorch, workload, platform, steps, False)
            commands[_name("pytorch", workload)] = compiled
    return commands


def summarise(records: Mapping[str, Record], platform: str) -> dict[str, list[dict[str, Any]]]:
    """The comparisons that the parts so far allow."""
    results = {name: record["result"] for name, record in records.items() if record["status"] == OK}
    resumes = []
    for module in _TRAINERS:
        resume = results.get(f"resume/{module}")
        if resume:
            resumes.append({"trainer": module} | resume)
    memory = []
    timings = []
    for workload in _timed_workloads(platform):
        sizes = results.get(_name("memory", workload))
        if sizes:
            ratio = sizes["peak_bytes"] / sizes["predicted_bytes"] if all(sizes.values()) else None
            memory.append(workload._asdict() | sizes | {"peak_over_predicted": ratio})
        if _name("keel", workload) in results:
            timings.append(_timing(results, workload))
    return {"checks": _agreement(results), "resumes": resumes, "memory": memory, "timings": timings}


def _agreement(results: Mapping[str, Any]) -> list[dict[str, Any]]:
    checks = []
    for workload in CHECKED:
        expected = results.get(f"agreement/{workload.model}/cpu")
        for precision, tolerance in TOLERANCES.items():
            found = results.get(f"agreement/{workload.model}/{precision}")
            if expected and found:
                error = float(np.abs(np.divide(found, expected) - 1).max())
                checks.append(
                    {"model": workload.model, "precision": precision, "error": error, "ok": error <= tolerance}
                )
    return checks


def _timing(results: Mapping[str, Any], workload: Workload) -> dict[str, Any]:
    """`ratio` is Keel's time over the faster of PyTorch's."""
    ours = results[_name("keel", workload)]["step_seconds"]
    theirs = {}
    for peer in _PEERS:
        result = results.get(_name(peer, workload))
        if result:
            theirs[f"{peer}_seconds"] = result["step_seconds"]
    row = workload._asdict() | {"keel_seconds": ours} | theirs
    if theirs:
        row["ratio"] = ours / min(theirs.values())
    return row


def _timed_workloads(platform: str) -> list[Workload]:
    sizes = SMALL if platform == "cpu" else FULL
    return [workload._replace(precision=precision) for precision in ("bfloat16", "float32") for workload in sizes]


def _name(kind: str, workload: Workload) -> str:
    return f"{kind}/{workload.model}/{workload.precision}"


def _chosen(commands: Commands) -> Commands:
    if not FLAGS.only:
        return commands
    return {name: line for name, line in commands.items() if any(word in name for word in FLAGS.only)}


class Report:
    """The results so far, which the file always holds whole."""

    def __init__(self, path: Path, platform: str, machine: accelerators.Machine, names: list[str]) -> None:
        self._path = path
        self._platform = platform
        self._machine = {"gpus": [gpu._asdict() for gpu in machine.gpus], "versions": dict(machine.packages)}
        self.records: dict[str, Record] = {name: {"status": NOT_RUN} for name in names}

    def add(self, name: str, record: Record) -> None:
        self.records[name] = record
        self.write()
        log.info(f"{name}: {record['status']}" + (f", in {record['seconds']:.0f} s" if "seconds" in record else ""))

    def write(self) -> dict[str, Any]:
        summary = summarise(self.records, self._platform)
        data = {"platform": self._platform, **self._machine, **summary, "parts": self.records}
        data = json.loads(json.dumps(data), parse_constant=lambda _: None)  # JSON has no NaN.
        storage.write_file(self._path, json.dumps(data, indent=2).encode())
        return data


def main(_: list[str]) -> command.Outcome:
    budget = 60 * FLAGS.minutes
    deadline = time.monotonic() + budget
    platform = FLAGS.platform
    machine = accelerators.inspect()
    if platform != "cpu":
        from common.hardware.devices import choose_platform

        choose_platform(platform, machine)
    checks = _chosen(check_commands(platform))
    timings = _chosen(timing_commands(platform, FLAGS.steps))
    if not (checks or timings):
        raise Refusal("--only matches no part. Choose from: resume, agreement, keel, memory, pytorch.")
    output = Path(FLAGS.output).expanduser()
    claim_output(output, [], "--output")
    report = Report(output, platform, machine, [*checks, *timings])
    report.write()

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The checks share a GPU.
    at_once = FLAGS.at_once or (1 if platform == "tpu" else max(cores() // 2, 1))  # A TPU takes one process.
    with StopRequest():  # So that a signal ends the parts too.
        share = _FOR_THE_CHECKS * budget if timings else budget
        for name, record in run_within(checks, min(share, deadline - time.monotonic()), at_once):
            report.add(name, record)
        for name, line in timings.items():
            if name.startswith("pytorch") and not importlib.util.find_spec("torch"):
                report.add(name, {"status": NOT_RUN, "error": 'PyTorch is not installed: pip install ".[bench]".'})
                continue
            for ended, record in run_within({name: line}, min(_FOR_A_TIMING * budget, deadline - time.monotonic())):
                report.add(ended, record)
    return _verdict(report.write(), list(checks), output)


def _verdict(data: dict[str, Any], checks: list[str], output: Path) -> command.Outcome:
    """A check must run and pass. A timing may run out of time, but not fail."""
    faults = [f"{row['model']} in {row['precision']} DIFFERS from the CPU." for row in data["checks"] if not row["ok"]]
    faults += [f"{row['trainer']} ends DIFFERENTLY after a kill." for row in data["resumes"] if not row["identical"]]
    notes = []
    for name, record in data["parts"].items():
        if record["status"] == FAILED or (record["status"] != OK and name in checks):
            faults.append(f"{name}: {record['status']}.")
        elif record["status"] != OK:
            notes.append(f"{name}: {record['status']}.")
    passed = "Every check passed." if checks else "No check was asked for."
    lines = [*notes, *(faults or [passed]), f"The results are in {output}."]
    return command.Outcome(data, "\n".join(lines), CRASHED if faults else DONE)


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
