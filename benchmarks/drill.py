"""Kills training at random moments, runs the same command again, and compares the end with an unbroken run's.

    python -m benchmarks.drill [--kills=52] [--tasks=asr,segmentation] [--processes=1,2]

The kills are SIGKILL, shared evenly among the cases. With two processes they hit either one, and
the other has to end by itself. Every step is checkpointed, so most kills land during a save.
"""

import contextlib
import itertools
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from common import command
from common.console import log
from common.errors import CRASHED, DONE, STOPPED_EARLY
from common.storage import DRAFT

FLAGS = command.new_flags()
flags.DEFINE_integer("kills", 52, "In all.", flag_values=FLAGS)
flags.DEFINE_list("tasks", "asr,segmentation", "The tasks to drill.", flag_values=FLAGS)
flags.DEFINE_list("processes", "1,2", "The sizes of job to drill.", flag_values=FLAGS)
flags.DEFINE_integer("seed", 0, "For the moments and the victims.", flag_values=FLAGS)

# Small models on the demos, with dropout, BatchNorm and augmentation left on.
SMALL = {
    "asr": ["model.conv_channels=4", "model.rnn_width=16", "model.rnn_layers=1", "data.buckets=1"],
    "segmentation": ["model.width=16", "model.rates=2", "model.output_stride=32", "augment.crop_size=32"],
}
STEPS_A_KILL = 4
_PATIENCE_SECONDS = 600


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Case:
    def __init__(self, task: str, processes: int, steps: int, folder: Path, extra: Sequence[str]) -> None:
        self.task, self.processes, self.steps, self.folder, self.extra = task, processes, steps, folder, extra

    @contextlib.contextmanager
    def job(self, name: str) -> Iterator[list[subprocess.Popen]]:
        fields = [*SMALL[self.task], "log_every=2", f"eval_every={self.steps // 2}", "checkpoint_every=1"]
        line = [sys.executable, "-m", f"{self.task}.train", f"--workdir={self.folder / name}", "--platform=cpu"]
        line += ["--batch_size=3", f"--total_step={self.steps}", *(f"--config.{field}" for field in fields)]
        line += [f"--coordinator_address=127.0.0.1:{free_port()}", f"--num_processes={self.processes}", *self.extra]
        with (self.folder / "log").open("w") as output:
            options: dict[str, Any] = dict(stdout=output, stderr=output, env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"})
            job = [subprocess.Popen([*line, f"--process_id={rank}"], **options) for rank in range(self.processes)]
        try:
            yield job
        finally:
            for process in job:
                process.kill()
                process.wait()

    def expect(self, job: list[subprocess.Popen], *statuses: int) -> None:
        for process in job:
            if process.wait(_PATIENCE_SECONDS) not in statuses:
                raise RuntimeError(f"exit status {process.returncode}:\n{(self.folder / 'log').read_text()}")

    def saved_step(self, name: str) -> int:
        names = (path.name for path in (self.folder / name / "checkpoints").glob("*"))
        return max((int(step) for step in names if step.isdecimal()), default=0)

    def drafts(self) -> set[Path]:
        return set((self.folder / "broken/checkpoints").glob(f"{DRAFT}*"))

    def kill_once(self, rng: random.Random) -> str:
        """Returns what the job was doing."""
        before, drafts, deadline = self.saved_step("broken"), self.drafts(), time.monotonic() + _PATIENCE_SECONDS
        with self.job("broken") as job:
            starting = rng.random() < 0.2
            while not starting and self.saved_step("broken") == before and job[0].poll() is None:
                if time.monotonic() > deadline:
                    raise TimeoutError(f"no checkpoint came:\n{(self.folder / 'log').read_text()}")
                time.sleep(0.01)
            # A lone process would wait for its partner, so an early kill leaves them the time to meet.
            time.sleep(rng.uniform(1.5, 5) if starting else rng.uniform(0, 0.3))
            if any(process.poll() is not None for process in job):
                self.expect(job, DONE)
                return "finished"
            victim = job.pop(rng.randrange(len(job)))
            victim.kill()
            victim.wait()
            self.expect(job, STOPPED_EARLY, DONE)
        if self.saved_step("broken") == self.steps:
            return "finished"  # A kill after the last save proves nothing.
        if self.drafts() - drafts:
            return "mid-save"
        return "starting" if self.saved_step("broken") == before else "stepping"

    def outcome(self, name: str) -> tuple[dict[str, bytes], list[dict[str, Any]]]:
        """Runs to the end. Returns the last checkpoint's bytes, and the log without its timings."""
        from common.checkpoint import Checkpoints

        with self.job(name) as job:
            self.expect(job, DONE)
        items = Checkpoints(self.folder / name).read(self.steps, ["weights", "optimizer"]).items
        arrays = {f"{item}.{key}": array.tobytes() for item, part in items.items() for key, array in part.items()}
        lines = map(json.loads, (self.folder / name / "metrics.jsonl").read_text().splitlines())
        return arrays, [{key: value for key, value in line.items() if "seconds" not in key} for line in lines]


def drill(task: str, processes: int, kills: int, seed: int = 0, extra: Sequence[str] = ()) -> dict[str, Any]:
    """`extra` are more flags for the training command."""
    rng, identical = random.Random(f"{task} {processes} {seed}"), []
    moments: list[str] = []
    with tempfile.TemporaryDirectory() as folder:
        case = Case(task, processes, STEPS_A_KILL * kills + 4, Path(folder), extra)
        unbroken = case.outcome("unbroken")
        while True:
            while len(moments) < kills and case.saved_step("broken") < case.steps:
                moments += [moment for moment in [case.kill_once(rng)] if moment != "finished"]
            identical.append(case.outcome("broken") == unbroken)
            if len(moments) == kills:
                break
            shutil.rmtree(case.folder / "broken")  # It ended with kills to spare, so go round again.
    counts = {moment: moments.count(moment) for moment in ("starting", "stepping", "mid-save")}
    return {"task": task, "processes": processes, "kills": len(moments), **counts, "identical": all(identical)}


def main(_: list[str]) -> command.Outcome:
    cases, results = list(itertools.product(FLAGS.tasks, map(int, FLAGS.processes))), []
    for task, processes in cases:
        results.append(drill(task, processes, -(-FLAGS.kills // len(cases)), FLAGS.seed))
        log.info(json.dumps(results[-1]))
    identical = all(result["identical"] for result in results)
    verdict = "identical to" if identical else "DIFFERENT from"
    text = f"After {sum(result['kills'] for result in results)} kills, weights and logs are {verdict} unbroken runs'."
    return command.Outcome({"cases": results, "identical": identical}, text, DONE if identical else CRASHED)


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
