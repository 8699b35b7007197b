"""Breaks training in many ways, runs the same command again, and compares the end with an unbroken run's.

    python -m benchmarks.drill [--kills=200] [--tasks=asr,segmentation] [--processes=1,2] [--faults=SIGKILL,full-disk]

The faults are shared evenly among the cases. With two processes a signal or a closed pipe hits either one, and
the other has to end by itself. For each fault the job is held still, so the moment that it is counted under is
the one that was seen. A full disk is a limit of 0 on the size of the job's files, which fails every write.
"""

import collections
import contextlib
import itertools
import json
import random
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
from absl import flags

from benchmarks.drill_job import BETWEEN, MOMENTS, Aim, Process
from common.cli import command
from common.io.console import log
from common.io.errors import CRASHED, DONE, REFUSED, STOPPED_EARLY, Refusal, suggest
from common.io.storage import DRAFT

# The statuses that each may end a job with. One that comes too late to matter lets it finish.
FAULTS = {
    "SIGKILL": (STOPPED_EARLY, DONE),  # For the other process.
    "SIGTERM": (STOPPED_EARLY, DONE),
    "SIGHUP": (STOPPED_EARLY, DONE),
    "closed-pipe": (STOPPED_EARLY, DONE),  # The job must go on to its next checkpoint, and is then asked to stop.
    "short-outage": (STOPPED_EARLY, DONE),  # Likewise.
    "lost-data": (REFUSED, DONE),
    "full-disk": (REFUSED, DONE),
}

FLAGS = command.new_flags()
flags.DEFINE_integer("kills", 52, "How many faults, in all.", flag_values=FLAGS)
flags.DEFINE_list("faults", list(FAULTS), "The kinds to mix.", flag_values=FLAGS)
flags.DEFINE_list("tasks", "asr,segmentation", "The tasks to drill.", flag_values=FLAGS)
flags.DEFINE_list("processes", "1,2", "The sizes of job to drill.", flag_values=FLAGS)
flags.DEFINE_integer("seed", 0, "For the moments and the victims.", flag_values=FLAGS)

# Small models, with dropout, BatchNorm and augmentation left on.
SMALL = {
    "asr": ["model.conv_channels=4", "model.rnn_width=16", "model.rnn_layers=1", "data.buckets=1"],
    "segmentation": ["model.width=16", "model.rates=2", "model.output_stride=32", "augment.crop_size=32"],
}
_FIELDS = "log_every=1", "eval_every=4", "checkpoint_every=4", "average.best=2", "average.ema=0.9", "loader.prefetch=2"
_TASK_FIELDS = {
    "asr": ["decoder.lm=transcripts", "decoder.beam=4"],
    "segmentation": ["model.backbone=benchmarks.drill_data:Backbone"],
}
STEPS_A_KILL = 4
_FAULTS_A_RUN = 10  # Then the end is compared, and another run begins.
_AIMS = "stepping", "averaging", "mid-save", "tuning", "evaluating", "stepping", "starting", "mid-save", "evaluating"
_AFTER_TRAINING = "averaging", "tuning"
_PATIENCE_SECONDS = 600


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Case:
    """One task with one number of processes, with its data and its workdirs in `folder`."""

    def __init__(self, task: str, processes: int, steps: int, folder: Path, extra: Sequence[str]) -> None:
        from benchmarks import drill_data

        self.task = task
        self.processes = processes
        self.steps = steps
        self.folder = folder
        self.extra = extra
        write_data = drill_data.write_speech if task == "asr" else drill_data.write_scenes
        self._data_flags = write_data(folder / "data")
        self._seconds = dict.fromkeys(MOMENTS, 2.0)  # How long each moment lasts, once it has been seen to end.

    @contextlib.contextmanager
    def job(self, name: str, aim: Aim | None = None, outage_seconds: float = 60) -> Iterator[list[Process]]:
        """Starts the job's processes, and kills them afterwards. Process 0 gets the `aim`: it alone saves and tunes."""
        fields = [*SMALL[self.task], *_TASK_FIELDS[self.task], *_FIELDS, f"data.outage_seconds={outage_seconds}"]
        line = [f"--workdir={self.folder / name}", "--platform=cpu", "--batch_size=3", f"--total_step={self.steps}"]
        line += [*self._data_flags, *(f"--config.{field}" for field in fields), *self.extra]
        line += [f"--coordinator_address=127.0.0.1:{free_port()}", f"--num_processes={self.processes}"]
        job = [
            Process(self.task, [*line, f"--process_id={rank}"], None if rank else aim) for rank in range(self.processes)
        ]
        try:
            yield list(job)
        finally:
            for process in job:
                process.kill()
                process.wait()
                process.close_pipe()
            for moment, seconds in job[0].seconds().items():
                self._seconds[moment] = min(self._seconds[moment], seconds)

    def expect(self, job: list[Process], *statuses: int) -> None:
        """Waits for the processes, each of which must exit with one of `statuses` and no traceback."""
        for process in job:
            if process.wait(_PATIENCE_SECONDS) not in statuses or "Traceback" in process.read_log():
                raise RuntimeError(f"exit status {process.returncode}:\n{process.read_log()}")

    def saved_step(self, name: str) -> int:
        names = (path.name for path in (self.folder / name / "checkpoints").glob("*"))
        return max((int(step) for step in names if step.isdecimal()), default=0)

    def drafts(self) -> set[Path]:
        return set((self.folder / "broken/checkpoints").glob(f"{DRAFT}*"))

    def kill_once(self, rng: random.Random) -> str:
        """Sends SIGKILL at a random moment. Returns what the job was doing."""
        return self.break_once("SIGKILL", rng.choice(["starting", "stepping", "mid-save"]), rng)

    def break_once(self, fault: str, moment: str, rng: random.Random) -> str:
        """Aims `fault` at `moment` of a new job. Returns what the job was doing, or "finished" if that never came."""
        occasion = rng.randint(2, 5) if moment == "stepping" else 1  # A job's first step mostly compiles.
        aim = Aim(moment, occasion, rng.uniform(0, 0.8 * self._seconds[moment]))
        with self.job("broken", aim, outage_seconds=0.2 if fault == "lost-data" else 60) as job:
            leader = job[0]
            if not _wait_until(leader.has_stopped, job):
                self.expect(job, DONE)
                return "finished"
            doing = leader.doing()
            try:
                self._inject(fault, job, rng.choice(job))
            finally:
                self._return_data()
        return moment if moment in doing else next(iter(doing), BETWEEN)

    def outcome(self, name: str) -> tuple[dict[str, bytes], list[dict[str, Any]]]:
        """Runs to the end. Returns the bytes of all that the run leaves, and the log without its timings."""
        with self.job(name) as job:
            self.expect(job, DONE)
        return self.artifacts(name)

    def artifacts(self, name: str) -> tuple[dict[str, bytes], list[dict[str, Any]]]:
        from common.runs.checkpoint import LIVE, Checkpoints
        from common.runs.stored import open_model

        workdir = self.folder / name
        items = Checkpoints(workdir).read(self.steps, ["weights", "optimizer", LIVE]).items
        for choice in "", ":best", ":average":
            items[f"model{choice}"] = open_model(f"{workdir}{choice}", self.task).arrays
        contents = {f"{item}.{key}": array.tobytes() for item, part in items.items() for key, array in part.items()}
        for file in [workdir / "average.json", *workdir.glob("decoder/[!.]*")]:
            contents[file.name] = file.read_bytes()
        lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
        return contents, [{key: value for key, value in line.items() if "seconds" not in key} for line in lines]

    def _inject(self, fault: str, job: list[Process], victim: Process) -> None:
        """Process 0 has stopped itself, and goes on once the fault is in place."""
        leader = job[0]
        saved = self.saved_step("broken")
        if fault.startswith("SIG"):
            victim.send_signal(signal.Signals[fault])
        elif fault == "closed-pipe":
            victim.close_pipe()
        elif fault == "full-disk":
            psutil.Process(leader.pid).rlimit(psutil.RLIMIT_FSIZE, (0, 0))
        else:
            (self.folder / "data").rename(self.folder / "away")
        leader.send_signal(signal.SIGCONT)

        if fault == "short-outage":
            _wait_until(lambda: "waiting up to" in leader.read_log(), job)
            self._return_data()
            saved = self.saved_step("broken")
        if fault in ("closed-pipe", "short-outage"):
            _wait_until(lambda: self.saved_step("broken") > saved, job)
            if self.saved_step("broken") < self.steps - STEPS_A_KILL:  # Or the signal might come as it exits.
                leader.send_signal(signal.SIGTERM)
        survivors = [process for process in job if not (fault == "SIGKILL" and process is victim)]
        self.expect(survivors, *FAULTS[fault])

    def _return_data(self) -> None:
        if (self.folder / "away").exists():
            (self.folder / "away").rename(self.folder / "data")


def _wait_until(happened: Callable[[], bool], job: list[Process]) -> bool:
    """Returns False if the job ends first."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not happened():
        if job[0].poll() is not None:
            return False
        if time.monotonic() > deadline:
            raise TimeoutError(f"the job hangs:\n{job[0].read_log()}")
        for process in job[1:]:
            process.read_log()
        time.sleep(0.02)
    return True


def _schedule(task: str, kills: int, faults: Sequence[str], rng: random.Random) -> list[tuple[str, str]]:
    """(fault, moment) pairs that go through every kind of each in turn, in a shuffled order."""

    def shuffled_forever(values: Sequence[str]) -> Iterator[str]:
        while True:
            yield from rng.sample(values, len(values))

    aims = [aim for aim in _AIMS if task == "asr" or aim != "tuning"]
    return list(itertools.islice(zip(shuffled_forever(faults), shuffled_forever(aims), strict=False), kills))


def drill(
    task: str, processes: int, kills: int, seed: int = 0, extra: Sequence[str] = (), faults: Sequence[str] = (*FAULTS,)
) -> dict[str, Any]:
    """`extra` are more flags for the training command."""
    rng = random.Random(f"{task} {processes} {seed}")
    waiting = _schedule(task, kills, faults, rng)
    kinds = collections.Counter(fault for fault, _ in waiting)
    seen: collections.Counter[str] = collections.Counter()
    identical = []
    with tempfile.TemporaryDirectory() as folder:
        case = Case(task, processes, STEPS_A_KILL * min(kills, _FAULTS_A_RUN) + 4, Path(folder), extra)
        unbroken = case.outcome("unbroken")
        while waiting:
            planned = sorted(waiting[:_FAULTS_A_RUN], key=lambda pair: pair[1] in _AFTER_TRAINING)
            for fault, aim in planned:
                if aim not in _AFTER_TRAINING and case.saved_step("broken") >= case.steps:
                    continue  # It waits for the next run.
                moment = case.break_once(fault, aim, rng)
                if moment != "finished":
                    waiting.remove((fault, aim))
                    seen[moment] += 1
                    log.info(f"{task} x{processes}, fault {seen.total()} of {kills}: {fault}, {moment}")
            identical.append(case.outcome("broken") == unbroken)
            log.info(f"{task} x{processes}, run {len(identical)}: {'identical' if identical[-1] else 'DIFFERENT'}")
            shutil.rmtree(case.folder / "broken")
    moments = {moment: seen[moment] for moment in (*MOMENTS, BETWEEN)}
    counts = {"kills": seen.total(), **moments, "faults": dict(kinds), "runs": len(identical)}
    return {"task": task, "processes": processes, **counts, "identical": all(identical)}


def main(_: list[str]) -> command.Outcome:
    for fault in set(FLAGS.faults) - FAULTS.keys():
        raise Refusal(f"--faults can't have {fault!r}. {suggest(fault, FAULTS)}")
    cases = list(itertools.product(FLAGS.tasks, map(int, FLAGS.processes)))
    results = []
    for task, processes in cases:
        results.append(drill(task, processes, -(-FLAGS.kills // len(cases)), FLAGS.seed, faults=FLAGS.faults))
        log.info(json.dumps(results[-1]))
    identical = all(result["identical"] for result in results)
    verdict = "identical to" if identical else "DIFFERENT from"
    text = f"After {sum(result['kills'] for result in results)} faults, the ends are {verdict} unbroken runs'."
    return command.Outcome({"cases": results, "identical": identical}, text, DONE if identical else CRASHED)


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
