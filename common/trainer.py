"""The one training loop: restore, step, log, evaluate, save."""

import time
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from common import allocator, averaging, batches, cluster, journal, memory, optim, sharding, storage
from common.checkpoint import Checkpoints, Damaged
from common.console import Progress, log
from common.devices import Hardware
from common.errors import BadFile
from common.health import Health
from common.pages.reporter import Reporter
from common.profiling import Profiler
from common.program import Program
from common.step import State
from common.stopping import StopRequest
from common.task import Task
from common.window import Window
from common.workdir import Workdir

_OWES_EVALUATION = "owes_evaluation"  # In the notes of a checkpoint.


class Result(NamedTuple):
    step: int
    finished: bool
    best_step: int
    metrics: dict[str, Any]  # Of the best checkpoint, on the first dev set.


class _Postponed(Exception):
    """Ends an evaluation, which may take longer than a scheduler waits for a job to stop."""


class Trainer:
    """Making one makes every check and prints the summary, so that `run` has nothing left to refuse."""

    def __init__(self, task: Task, config: ConfigDict, hardware: Hardware, workdir: Workdir) -> None:
        self.task, self.config, self.devices, self.workdir = task, config, hardware.devices, workdir
        self.total_steps = optim.run_length(config, len(task.batches))
        workdir.check_same_run(task.assets, self.total_steps)
        program = Program(task, config, hardware)
        self.network = program.network
        self.optimizer = program.optimizer
        self.evaluator = program.evaluator
        self.health = Health(task.findings, config.data.max_unusable, config.max_skipped_steps)
        where = f"Workdir: {config.workdir}"
        log.info("\n".join([*program.summary(task.findings.summary()), where]))
        self.reporter = Reporter(task, config.workdir, [*program.summary([]), where], self.total_steps)

        planner = memory.Planner(task, config, hardware, program.shapes)
        self.state, self._notes = self._first_state(program)
        self.memory = planner.fit(
            lambda remat, batch: program.train_step(remat).lower(self.state, batch).compile(),
            lambda batch: self.evaluator.compile(self.state.weights, batch),
            workdir.stored.get("memory"),
        )
        self.train_step = program.train_step(self.memory.plan.remat)
        if self.devices[0].platform == "cpu" and self.memory.has_plenty:
            self.train_step = allocator.reusing_scratch(self.train_step)
        self.dev_sets = task.dev_sets(len(self.devices), self.memory.plan.eval_share)
        workdir.write_report(task.findings)

    def run(self, stop: StopRequest) -> Result:
        first, owed = int(self.state.step), self._notes.pop(_OWES_EVALUATION, False)
        with (
            journal.Journal(self.workdir, self.config, first, owed) as record,
            self.memory.explaining(self.task.sizing),
        ):
            facts = dict(assets=self.task.assets, total_steps=self.total_steps, memory=self.memory.to_json())
            self.workdir.write_run(**facts, kept=getattr(self.task, "kept", {}))
            if owed:
                record.amend(first, notes := self._notes | self._evaluate(first, record, stop))
                self.reporter.refresh(first, notes["metrics"], record.best)
            stop.defer(self.config.max_minutes)
            finished = self._loop(stop, record)
        step, best = int(self.state.step), record.best
        return Result(step, finished, best.get("step", step), best.get("metrics", {}))

    def score_average(self) -> dict[str, Any]:
        """Scores the mean of the best checkpoints. Returns its `steps`, `metrics` and if it is `used`."""
        best = self.config.average.best
        steps = cluster.from_leader(lambda: Checkpoints(self.workdir.path).scored()[:best])
        if len(steps) < 2:
            return {}
        weights, mean = sharding.to_host(self.state.weights), {}
        try:
            mean = averaging.mean_of(Checkpoints(self.workdir.path), steps) if cluster.is_leader() else {}
        except Damaged as fault:
            log.warning(f"{fault} So the best checkpoints are not averaged.")
        if not cluster.from_leader(lambda: bool(mean)):  # It also waits, however long the leader takes.
            return {}
        weights = weights.replacing(mean)
        metrics = self.evaluator(sharding.from_leader(weights), next(iter(self.dev_sets.values()))).metrics
        if cluster.is_leader():
            averaging.write_record(self.workdir.path, steps, self._scored(metrics))
        used = cluster.from_leader(lambda: bool(averaging.winning_steps(self.workdir.path, best)))
        return {"steps": sorted(steps), "metrics": metrics, "used": used}

    def _loop(self, stop: StopRequest, record: journal.Journal) -> bool:
        """Returns whether the run is complete."""
        config, first = self.config, int(self.state.step)
        steps = range(first + 1, self.total_steps + 1)
        options = config.loader.to_dict() | {"workers": self.memory.workers}
        layout = self.devices, self.memory.plan.micro_batches, config.seed
        with (
            batches.stream(self.task.batches, range(first, self.total_steps), *layout, **options) as loader,
            Progress("step", self.total_steps, first) as progress,
            Profiler(storage.local_folder(config.workdir, "profile") if config.profile else None, steps) as profiler,
        ):
            window = Window(self._notes.get("window", {}), self.health.observe_step)
            for step in steps:
                profiler.before(step, self.state)
                asked = time.perf_counter()
                loaded = next(loader)
                waited = time.perf_counter() - asked
                self.state, report = self.train_step(self.state, loaded.placed)
                window.add(step, report, loaded.plan, waited)
                progress.advance()
                record.check()

                stopping = self._confer(stop, loaded.broken)
                logs = self._due(step, config.log_every)
                evaluates = self._due(step, config.eval_every, config.eval_epochs)
                saves = self._due(step, config.checkpoint_every, config.checkpoint_epochs) or record.save_is_overdue()
                if not (stopping or logs or evaluates or saves):
                    continue
                with window.paused():
                    if logs:
                        line = window.take_line()
                        record.write(step, "train", {**line, "epoch": step / len(self.task.batches)})
                        progress.note(f"loss {line['loss']:.4g}  {line['step_seconds']:.3g} s/step")
                    try:
                        notes = self._evaluate(step, record, stop) if evaluates else {}
                    except _Postponed:
                        notes, stopping = {_OWES_EVALUATION: True}, True
                    # Weights that give non-finite steps must not push the good checkpoints out.
                    worthwhile = (saves or record.improves(notes)) and not self.health.diverging
                    if worthwhile or stopping or step == self.total_steps:
                        record.save(self.state, notes | {"window": dict(window.sums)})
                    if "metrics" in notes:
                        self.reporter.refresh(step, notes["metrics"], record.best)
                if stopping:
                    return False
        return True

    def _due(self, step: int, steps: int, epochs: int = 0) -> bool:
        periods = steps, epochs * len(self.task.batches)
        return step == self.total_steps or any(every > 0 and step % every == 0 for every in periods)

    def _confer(self, stop: StopRequest, broken: list[BadFile]) -> bool:
        """Pools each process's news of this step, and returns whether any of them was asked to stop."""
        news = cluster.gather((bool(stop), [fault.args for fault in broken]))
        if broken := [BadFile(*fault) for _, faults in news for fault in faults]:
            self._report_broken(broken)
            self.health.limit_broken(broken)
        return any(stopping for stopping, _ in news)

    def _evaluate(self, step: int, record: journal.Journal, stop: StopRequest) -> dict[str, Any]:
        """Scores every dev set, and returns the first one's `metrics` and `score`."""

        def heed_stop() -> None:
            if any(cluster.gather(bool(stop))):
                raise _Postponed

        scorer, first, worst = self.task.scorer, next(iter(self.dev_sets)), self.reporter.watcher()
        results = {
            name: self.evaluator(self.state.averaged, dev, heed_stop, worst if name == first else None)
            for name, dev in self.dev_sets.items()
        }
        self.reporter.keep(worst, step, first)
        for name, (metrics, samples, broken) in results.items():
            self._report_broken(broken)
            record.write(step, "eval", metrics, name)
            log.info("\n".join([f"eval at step {step:,} on {name}: {scorer.headline(metrics)}", *samples]))
        record.flush()  # The report is drawn from the log.
        metrics = results[first].metrics
        self.health.observe_evaluation(scorer.collapse(metrics), last=step == self.total_steps)
        return self._scored(metrics)

    def _scored(self, metrics: dict[str, Any]) -> dict[str, Any]:
        scorer = self.task.scorer
        return {"metrics": metrics, "score": metrics[scorer.goal] * (1 if scorer.higher_is_better else -1)}

    def _report_broken(self, faults: list[BadFile]) -> None:
        if self.health.report_broken(faults):
            self.workdir.write_report(self.task.findings)

    def _first_state(self, program: Program) -> tuple[State, dict[str, Any]]:
        """The leader makes it, or reads it with its notes, and hands it to the rest."""
        notes: dict[str, Any] = {}
        if not cluster.is_leader():
            state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), program.shapes)
        elif self.workdir.stored:
            state, notes = journal.restore(self.workdir, program.shapes)
            log.info(f"Resuming from step {state.step:,}." if state.step < self.total_steps else "Already trained.")
        else:
            weights = drawn = self.network.initial_weights(self.config.seed)
            if source := self.config.init_from_pretrained_model:
                weights = self.task.warm_start(weights, source)
            if idle := [n for n, array in drawn.stats.items() if n.endswith("kernel") and array is weights.stats[n]]:
                log.warning(f"--freeze holds {idle[0]} at its random start, since no pretrained model supplies it.")
            state = jax.device_get(jax.jit(program.initial_state)(weights))
        notes = cluster.from_leader(lambda: notes)  # It also waits, however long the leader takes.
        return sharding.replicate(sharding.from_leader(state), self.devices), notes
