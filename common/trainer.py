"""The one training loop: restore, step, log, evaluate, save."""

import time
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from common import batches, optim, sharding
from common.checkpoint import Checkpoints
from common.console import Progress, count, log
from common.devices import Hardware
from common.errors import BadFile
from common.evaluation import Evaluator
from common.health import Health
from common.network import Network
from common.step import State, initial_state, make_train_step
from common.stopping import StopRequest
from common.task import Task
from common.window import Window
from common.workdir import Workdir
from common.writers import Writers


class Result(NamedTuple):
    step: int
    finished: bool
    metrics: dict[str, Any]  # Of the best checkpoint, on the first dev set.
    text: str


class Trainer:
    """Making one makes every check and prints the summary, so that `run` has nothing left to refuse."""

    def __init__(self, task: Task, config: ConfigDict, hardware: Hardware, workdir: Workdir) -> None:
        self.task, self.config, self.devices, self.workdir = task, config, hardware.devices, workdir
        self.total_steps = optim.run_length(config, len(task.batches))
        workdir.check_same_run(task.assets, self.total_steps)
        self.network = Network(task.build_model)
        self.optimizer = optim.make_optimizer(config, self.total_steps)
        step = make_train_step(self.network, task.loss, self.optimizer, config.seed, hardware.dtype)
        self.train_step = sharding.parallel_step(step, self.devices)
        self.evaluator = Evaluator(self.network, task.scorer, hardware)
        self.dev_sets = task.dev_sets(len(self.devices))
        self.health = Health(task.findings, config.data.max_unusable, config.max_skipped_steps)
        log.info("\n".join(self._summary(hardware)))
        self.state = sharding.replicate(self._first_state(), self.devices)
        workdir.write_report(task.findings)

    def rehearse(self) -> None:
        """Reads a batch and traces the step on it, without taking the step."""
        config = self.config
        loaded = batches.assemble(self.task.batches, 0, self.devices, config.micro_batches, config.seed)
        self.train_step.lower(self.state, loaded.placed)  # type: ignore[attr-defined]

    def run(self) -> Result:
        self.workdir.write_run(self.task.assets, self.total_steps)
        with (
            StopRequest(self.config.max_minutes) as stop,
            Checkpoints(self.workdir.path, self.config.keep_checkpoints) as checkpoints,
            Writers(self.workdir.path, int(self.state.step)) as writers,
        ):
            self._loop(stop, checkpoints, writers)
            best = checkpoints.best_step() if checkpoints.steps() else 0
            metrics = checkpoints.metrics(best) if best else {}
        step = int(self.state.step)
        metrics.pop("score", None)
        text = f"Trained for {count(step, 'step')}. The model is --model={self.config.workdir}"
        if metrics:
            text += f" (step {best:,}: {self.task.scorer.headline(metrics)})"
        return Result(step, step >= self.total_steps, {"best_step": best, **metrics}, text + ".")

    def _loop(self, stop: StopRequest, checkpoints: Checkpoints, writers: Writers) -> None:
        config, first = self.config, int(self.state.step)
        indices = range(first, self.total_steps)
        best = max(
            (checkpoints.metrics(step).get("score", -1e9) for step in checkpoints.steps()), default=-1e9
        )
        with (
            batches.stream(
                self.task.batches, indices, self.devices, config.micro_batches, config.seed, **config.loader
            ) as loader,
            Progress("step", self.total_steps, first) as progress,
        ):
            window = Window(self.health.observe_step)
            for step in range(first + 1, self.total_steps + 1):
                asked = time.perf_counter()
                loaded = next(loader)
                waited = time.perf_counter() - asked
                if loaded.broken:
                    self._report_broken(loaded.broken)
                    self.health.limit_broken(loaded.broken)
                self.state, report = self.train_step(self.state, loaded.placed)
                window.add(step, report, loaded.plan, waited)
                progress.advance()

                stopping = bool(stop)
                evaluates, saves = (
                    self._due(step, config.eval_every),
                    self._due(step, config.checkpoint_every),
                )
                if not (stopping or evaluates or saves or self._due(step, config.log_every)):
                    continue
                line = window.close()
                writers.write(step, "train", {**line, "epoch": step / len(self.task.batches)})
                progress.note(f"loss {line['loss']:.4g}  {line['step_seconds']:.3g} s/step")
                metrics = self._evaluate(step, writers) if evaluates else {}
                improved = bool(metrics) and metrics["score"] >= best
                best = metrics["score"] if improved else best
                # Weights that give non-finite steps must not push the good checkpoints out.
                if (
                    stopping
                    or step == self.total_steps
                    or ((saves or improved) and not self.health.diverging)
                ):
                    checkpoints.save(self.state, metrics)
                if stopping:
                    return
                window.restart()

    def _due(self, step: int, every: int) -> bool:
        return step == self.total_steps or (every > 0 and step % every == 0)

    def _evaluate(self, step: int, writers: Writers) -> dict[str, Any]:
        """Scores every dev set, and returns the first one's metrics with its `score`."""
        scorer, results = self.task.scorer, []
        for name, dev in self.dev_sets.items():
            metrics, samples, broken = self.evaluator(self.state.weights, dev)
            self._report_broken(broken)
            writers.write(step, "eval", metrics, name)
            log.info("\n".join([f"eval at step {step:,} on {name}: {scorer.headline(metrics)}", *samples]))
            results.append(metrics)
        self.health.observe_evaluation(scorer.collapse(results[0]), last=step == self.total_steps)
        return results[0] | {"score": results[0][scorer.goal] * (1 if scorer.higher_is_better else -1)}

    def _report_broken(self, faults: list[BadFile]) -> None:
        if self.health.report_broken(faults):
            self.workdir.write_report(self.task.findings)

    def _first_state(self) -> State:
        weights = self.network.initial_weights(self.config.seed)
        if self.workdir.resumes:
            with Checkpoints(self.workdir.path) as checkpoints:
                step = checkpoints.steps()[-1]
                log.info(f"Resuming from step {step:,}." if step < self.total_steps else "Already trained.")
                return checkpoints.restore(step, initial_state(weights, self.optimizer))
        if source := self.config.init_from_pretrained_model:
            weights = self.task.warm_start(weights, source)
        return initial_state(weights, self.optimizer)

    def _summary(self, hardware: Hardware) -> list[str]:
        config = self.config
        parts = f", in {config.micro_batches} micro-batches" if config.micro_batches > 1 else ""
        return [
            f"Devices: {hardware}",
            *self.task.summary,
            *self.task.findings.summary(),
            f"Model: {config.model.name}, {self.network.size:,} parameters",
            f"Global batch: {config.batch_size}{parts}",
            f"Length: {count(self.total_steps, 'step')}, {self.total_steps / len(self.task.batches):.3g} epochs",
            f"Workdir: {config.workdir}",
        ]
