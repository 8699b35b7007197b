"""The one training loop: restore, step, log, evaluate, save."""

import functools
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from common import cluster
from common.cluster.stopping import StopRequest
from common.config.values import pieces_in
from common.data.batches import Loaded
from common.data.loader import Loader
from common.data.outages import BrokenFiles, DataLost
from common.hardware import allocator, sharding
from common.hardware.devices import Hardware
from common.hardware.profiling import Profiler
from common.io import storage
from common.io.console import Progress, log
from common.io.errors import Refusal, Stopped
from common.reporting.reporter import Reporter
from common.runs import averaging, journal, provenance, succession
from common.runs.checkpoint import OWES_EVALUATION, Checkpoints
from common.runs.state import State
from common.runs.workdir import Workdir
from common.task import Sums, Task
from common.training import memory, optim, start, trial
from common.training.dev_scores import DevScores
from common.training.health import Health
from common.training.log_interval import LogInterval
from common.training.memory.layout import Layout
from common.training.program import Program


class Result(NamedTuple):
    """How a call of `Trainer.run` ended."""

    step: int
    finished: bool
    best_step: int
    metrics: dict[str, Any]  # Of the best checkpoint, on the first dev set.


class _Postponed(Stopped):
    """Ends the loop, an evaluation or a wait for data, which may take longer than a scheduler waits for a stop."""

    def __init__(self) -> None:
        super().__init__("the job was asked to stop. Run the same command again.")


class Trainer:
    """Trains a task in a workdir.

    The constructor makes every check and prints the summary, so that `run` has nothing left to refuse.
    """

    def __init__(self, task: Task, config: ConfigDict, hardware: Hardware, workdir: Workdir) -> None:
        self.task = task
        self.config = config
        self.devices = hardware.devices
        self.workdir = workdir
        self.total_steps = optim.run_length(config, len(task.batches))
        workdir.check_same_run(dict(task.assets), self.total_steps)
        self._task_class = provenance.task_class(task)
        began_with = workdir.stored.get("task_class", self._task_class)
        if began_with != self._task_class:
            log.warning(f"{config.workdir} was trained by the task {began_with}, and this one is {self._task_class}.")
        program = Program(task, config, hardware)
        self.network = program.network
        self.optimizer = program.optimizer
        self.health = Health(config.max_skipped_steps)
        self.broken = BrokenFiles(task.findings, config.data.max_unusable, self._write_findings)
        where = f"Workdir: {config.workdir}"
        log.info("\n".join([*program.summary(task.findings.summary()), where]))
        self.reporter = Reporter(task, config.workdir, [*program.summary([]), where], self.total_steps)

        self.state: State
        self._notes: dict[str, Any]
        self.memory = self._plan_memory(program, hardware)
        self.layout = program.layout
        self.evaluator = program.evaluator
        self.health.restore(self._notes.get("health", {}))
        self._stop = StopRequest()
        self._owes_evaluation = False  # True while one is under way.
        self.train_step = program.train_step(self.memory.plan.remat)
        self.dev_sets = task.dev_sets(len(self.devices), self.memory.plan.eval_share) if task.scorer else {}
        self._try_pieces(program)
        if self.devices[0].platform == "cpu" and self.memory.has_plenty:
            self.train_step = allocator.reusing_scratch(self.train_step)
        self._write_findings()
        if cluster.is_leader():
            Checkpoints(workdir.path).check_saving()

    def run(self, stop: StopRequest) -> Result:
        """Trains until the last step, or until `stop`. A finished run's result is read back from its checkpoint."""
        self._stop = stop
        first = int(self.state.step)
        unscored = cluster.from_leader(self._take_over_workdir)
        journal.store_base(self.workdir, self.state.weights.only(self.network.base))
        with (
            journal.Journal(self.workdir, self.config, first, first in unscored) as record,
            self.memory.explaining(self.task.sizing),
            self._loader() as loader,
        ):
            self.workdir.write_run(**self._facts())
            self._score_unscored(unscored, record, loader)
            stop.defer(self.config.max_minutes)
            finished = self._train(record, loader)
        step = int(self.state.step)
        best = self._read_back(step) if finished else record.best
        return Result(step, finished, best.get("step", step), best.get("metrics", {}))

    def score_average(self) -> dict[str, Any]:
        """Scores the mean of the best checkpoints. Returns its `steps`, `metrics` and if it is `used`."""
        best = self.config.average.best
        steps = cluster.from_leader(lambda: Checkpoints(self.workdir.path).scored()[:best])
        if len(steps) < 2:
            return {}
        with self._loader() as loader:
            otherwise = "So the best checkpoints are not averaged."
            notes = self._dev_scores(loader).of_mean(self.workdir, steps, self.state.weights, otherwise)
        if not notes:
            return {}
        if cluster.is_leader():
            averaging.write_record(self.workdir.path, steps, notes)
        used = cluster.from_leader(lambda: bool(averaging.winning_steps(self.workdir.path, best)))
        return {"steps": sorted(steps), "metrics": notes["metrics"], "used": used}

    def _plan_memory(self, program: Program, hardware: Hardware) -> memory.Fit:
        """Makes the memory plan, and leaves `self.state` on the devices in the layout that it chose."""
        stored = self.workdir.stored.get("memory")
        is_placed = False

        def attempt(layout: Layout, is_last: bool) -> memory.Fit:
            nonlocal is_placed
            planner = memory.Planner(self.task, self.config, hardware, program.shapes, layout=layout, advises=is_last)
            program.lay_out(layout)
            if is_placed:
                self.state = sharding.to_host(self.state)  # The devices have room for only one.
            else:
                self.state, self._notes = self._first_state(program)
            self.state = layout.place(self.state)
            is_placed = True
            return planner.fit(
                lambda remat, batch: program.train_step(remat).lower(self.state, batch).compile(),
                lambda batch: program.evaluator.compile(self.state.weights, batch),
                stored,
            )

        return memory.least_sharded(attempt, self.config, self.devices, stored)

    def _try_pieces(self, program: Program) -> None:
        """Tries the user's own loss terms, transforms and other pieces on one batch, to find mistakes early."""
        pieces = pieces_in(self.config)
        if self.memory.workers:
            trial.require_picklable(pieces)
        first = int(self.state.step)
        already_tried = self.workdir.stored and not self.workdir.allow_change
        if not pieces or already_tried or first >= self.total_steps:
            return
        on_host = jax.tree.map(np.copy, sharding.to_host(self.state))
        self.state = on_host  # The devices have room for only one.
        with self._loader() as loader, loader.training(range(first, first + 1)) as batches:
            attempt = trial.Trial(self.task, program, self.memory.plan.remat, on_host)
            attempt.run(pieces, next(batches).placed)
        self.state = self.layout.place(on_host)

    def _train(self, record: journal.Journal, loader: Loader) -> bool:
        """Returns whether the run is complete. Whatever ends it early for want of time or data, it saves first."""
        interval = LogInterval(self._notes.get("window", {}), self.health.observe_step, self.health.observe_loss)
        try:
            self._loop(record, loader, interval)
        except (_Postponed, DataLost) as cause:
            with interval.paused():
                self._save(record, interval, {OWES_EVALUATION: True} if self._owes_evaluation else {})
            if isinstance(cause, DataLost):
                cluster.from_leader(record.finish_saving)  # The first process to raise ends the others at once.
                raise
            return False
        return True

    def _loop(self, record: journal.Journal, loader: Loader, interval: LogInterval) -> None:
        config = self.config
        first = int(self.state.step)
        steps = range(first + 1, self.total_steps + 1)
        with (
            loader.training(range(first, self.total_steps)) as batches,
            Progress("step", self.total_steps, first) as progress,
            Profiler(storage.local_folder(config.workdir, "profile") if config.profile else None, steps) as profiler,
        ):
            for step in steps:
                profiler.before(step, self.state)
                asked = time.perf_counter()
                loaded = self._next_batch(batches, record, interval)
                waited = time.perf_counter() - asked
                self.state, report = self.train_step(self.state, loaded.placed)
                interval.add(step, report, loaded.plan, waited)
                progress.advance()
                record.check()

                stopping = self._should_stop()
                logs = self._due(step, config.log_every)
                evaluates = self._due(step, config.eval_every, config.eval_epochs)
                saves = self._due(step, config.checkpoint_every, config.checkpoint_epochs)
                saves = saves or self._agreed(record.save_is_overdue())
                if not (stopping or logs or evaluates or saves):
                    continue
                with interval.paused():
                    if logs:
                        line = interval.take_line(functools.partial(self._show_counts, step))
                        record.write(step, "train", {**line, "epoch": step / len(self.task.batches)})
                        progress.note(f"loss {line['loss']:.4g}  {line['step_seconds']:.3g} s/step")
                    if evaluates or saves:
                        self._refuse_divergence(step)
                    notes = self._evaluate(step, record, loader) if evaluates else {}
                    # Weights that give non-finite steps must not push the good checkpoints out.
                    worthwhile = (saves or record.improves(notes)) and not self.health.diverging
                    if self._agreed(worthwhile) or stopping or step == self.total_steps:
                        self._save(record, interval, notes)
                    if "metrics" in notes:
                        self.reporter.refresh(step, notes["metrics"], record.best)
                if stopping:
                    raise _Postponed

    def _show_counts(self, step: int, counts: Sums) -> Mapping[str, Any]:
        logged = self.task.log_counts(counts)
        self.health.observe_line(logged.warning, last=step == self.total_steps)
        return logged.fields

    def _next_batch(self, batches: Iterator[Loaded], record: journal.Journal, interval: LogInterval) -> Loaded:
        """A fault in the loader, as of a user's transform, leaves the weights good, so they are saved."""
        try:
            return next(batches)
        except Refusal:
            if sharding.spans_processes(self.state):
                raise  # The fault may be this process's alone, and then the others would never send their shards.
            with interval.paused():
                self._save(record, interval, {})
            raise

    def _due(self, step: int, steps: int, epochs: int = 0) -> bool:
        """Whether something that is done every so many `steps` or `epochs` falls on `step`. All do on the last."""
        periods = steps, epochs * len(self.task.batches)
        return step == self.total_steps or any(every > 0 and step % every == 0 for every in periods)

    def _agreed(self, saves: bool) -> bool:
        """Only the leader knows when to save. It tells the others if the state is sharded, since they must help."""
        return cluster.from_leader(lambda: saves) if self.layout.shards else saves

    def _should_stop(self) -> bool:
        """Whether any process was asked to stop."""
        return any(cluster.gather(bool(self._stop)))

    def _heed_stop(self) -> None:
        if self._should_stop():
            raise _Postponed

    def _save(self, record: journal.Journal, interval: LogInterval, notes: dict[str, Any]) -> None:
        state = self.state._replace(weights=self.state.weights.without(self.network.base))
        record.save(state, notes | {"window": dict(interval.sums), "health": self.health.to_json()})

    def _refuse_divergence(self, step: int) -> None:
        if step >= self.total_steps:
            self.health.check_last_steps(step)
        self.health.check_weights(step, self.state.weights.params)

    def _evaluate(self, step: int, record: journal.Journal, loader: Loader) -> dict[str, Any]:
        """Scores the dev sets, and returns the first one's `metrics` and `score`."""
        scorer = self.task.scorer
        if not (scorer and self.dev_sets):
            return {}
        self._owes_evaluation = True
        notes = self._dev_scores(loader).of_step(step, self.state.averaged, record, self.reporter)
        self._owes_evaluation = False
        last = step >= self.total_steps
        if last:
            self.health.check_last_scores(step, notes["metrics"], scorer.goal)
        self.health.observe_evaluation(scorer.collapse(notes["metrics"]), last)
        return notes

    def _take_over_workdir(self) -> list[int]:
        """Deals with an earlier job's files. Returns the steps of the checkpoints that have yet to be scored."""
        self.workdir.lock.check(look=True)
        if not self.workdir.stored:
            succession.clear_earlier_run(self.workdir.path)
            return []
        succession.adopt_checkpoints(self.workdir, self.config)
        checkpoints = Checkpoints(self.workdir.path)
        steps = [step for step in checkpoints.steps() if step <= int(self.state.step)]
        return [step for step in steps if checkpoints.notes(step).get(OWES_EVALUATION)]

    def _score_unscored(self, unscored: list[int], record: journal.Journal, loader: Loader) -> None:
        """Scores the checkpoints whose evaluation was cut short by a stop, or made void by a change of data."""
        first = int(self.state.step)
        if first >= self.total_steps:
            self._refuse_divergence(first)
        for step in unscored:
            if step == first:
                notes = self._evaluate(step, record, loader)
                record.amend(step, notes)
                self.reporter.refresh(step, notes["metrics"], record.best)
                continue
            notes = self._dev_scores(loader).of_mean(self.workdir, [step], self.state.weights, "So it is not ranked.")
            if notes:
                record.amend(step, notes)

    def _read_back(self, step: int) -> dict[str, Any]:
        self.workdir.write_model(**self._facts())  # Again, in case they were removed while the run went on.
        journal.store_base(self.workdir, self.state.weights.only(self.network.base))
        return cluster.from_leader(lambda: journal.read_back(self.workdir, self.config.task, self.network, step))

    def _facts(self) -> dict[str, Any]:
        """What model.json records about the run."""
        return {
            "assets": dict(self.task.assets),
            "total_steps": self.total_steps,
            "memory": self.memory.to_json(),
            "kept": dict(self.task.kept),
            **({"task_class": self._task_class} if self._task_class else {}),
        }

    def _loader(self) -> Loader:
        return Loader(
            self.task.batches,
            self.dev_sets,
            self.config,
            self.devices,
            self.broken,
            micro_batches=self.memory.plan.micro_batches,
            workers=self.memory.workers,
            heed_stop=self._heed_stop,
        )

    def _dev_scores(self, loader: Loader) -> DevScores:
        assert self.task.scorer, "only a scored run has dev scores"
        return DevScores(self.task.scorer, self.evaluator, self.layout, loader, self._heed_stop)

    def _write_findings(self) -> None:
        self.workdir.write_report(self.task.findings)

    def _first_state(self, program: Program) -> tuple[State, dict[str, Any]]:
        """The state to start from, on the host, and its checkpoint's notes if the run resumes.

        The leader makes or reads it, and sends it to the other processes.
        """
        notes: dict[str, Any] = {}
        if not cluster.is_leader():
            state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), program.shapes)
        elif self.workdir.stored:
            state, notes = journal.restore(self.workdir, program.shapes)
            if self.task.scorer:
                succession.require_readable_scores(self.workdir, self.task.scorer.headline)
            if state.step >= self.total_steps:
                succession.require_steps_to_change(self.workdir, self.config, int(state.step))
            log.info(f"Resuming from step {state.step:,}." if state.step < self.total_steps else "Already trained.")
        else:
            state = start.first_state(self.task, self.config, program)
        notes = cluster.from_leader(lambda: notes)  # It also waits, however long the leader takes.
        return program.layout.from_leader(state), notes
