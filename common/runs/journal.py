"""What the loop writes to its workdir and reads back: metrics and checkpoints. Only the leader does."""

import math
import time
from typing import Any, Self

import jax
import numpy as np
from ml_collections import ConfigDict

from common import cluster
from common.hardware import sharding
from common.io.errors import Refusal
from common.layers.network import Arrays, Network, replace_weights
from common.runs import averaging, stored
from common.runs.checkpoint import LIVE, OWES_EVALUATION, Checkpoint, Checkpoints, Damaged, named_leaves
from common.runs.logs.tracking import Tracker
from common.runs.logs.writers import Writers
from common.runs.state import AVERAGE, State
from common.runs.workdir import Workdir


def restore(workdir: Workdir, like: State) -> tuple[State, dict[str, Any]]:
    """The newest whole checkpoint and its notes, on the leader's host."""
    checkpoints = Checkpoints(workdir.path)
    step, items, notes = checkpoints.first_whole(checkpoints.steps()[::-1], ["weights", "optimizer", LIVE])
    source = str(checkpoints.folder / str(step))
    weights = replace_weights(
        like.weights, checkpoints.read_base(step) | items["weights"] | items.get(LIVE, {}), source
    )
    shapes = {name: leaf.shape for name, leaf in named_leaves(like.optimizer)}
    items["optimizer"] |= {f"{AVERAGE}.{name}": items["weights"][name] for name in like.optimizer.get(AVERAGE, ())}
    if {name: np.shape(array) for name, array in items["optimizer"].items()} != shapes:
        raise Refusal(
            f"{source} was trained with another optimiser, or other layers frozen. Use its config.optimizer.name and "
            f"--freeze, or start another --workdir with --init_from_pretrained_model={workdir.path}:last."
        )
    optimizer = jax.tree.unflatten(jax.tree.structure(like.optimizer), [items["optimizer"][name] for name in shapes])
    return State(np.int32(step), weights, optimizer), notes


def store_base(workdir: Workdir, base: Arrays) -> None:
    """Writes a LoRA run's frozen weights, unless the workdir has them. Every process must call it."""
    if not base or cluster.from_leader(lambda: Checkpoints(workdir.path).has_base()):
        return
    if sharding.spans_processes(base):
        if cluster.is_leader():
            base = sharding.to_host(base)
        else:
            sharding.help_to_host(base)
    # No step runs meanwhile, so a CPU's arrays need not be copied.
    cluster.from_leader(lambda: Checkpoints(workdir.path).write_base(jax.device_get(base)))


def read_back(workdir: Workdir, task: str, network: Network, step: int) -> dict[str, Any]:
    """Checks that a finished run can be opened, as another process would open it.

    Returns the best checkpoint's notes, with its `step`.
    """
    checkpoints = Checkpoints(workdir.path)
    try:
        checkpoints.read(step, ["weights", "optimizer", LIVE])
    except Damaged as fault:
        advice = "Check the disk, then run the same command to take its steps again."
        raise Refusal(f"{fault} It is the run's last.\n  {advice}") from fault
    model = stored.open_model(f"{workdir.path}:best", task)
    model.weights(network.merged())
    best = int(model.name.rpartition(":")[2])
    return checkpoints.notes(best) | {"step": best}


class Journal:
    """A context manager for the training loop's output: the logs and the checkpoints.

    On any process but the leader, its methods write nothing.
    """

    def __init__(self, workdir: Workdir, config: ConfigDict, step: int, owes_evaluation: bool) -> None:
        """`step` is where this job starts, and `owes_evaluation` says that its checkpoint has yet to be scored."""
        self._workdir = workdir
        self._config = config
        self.best: dict[str, Any] = {}  # The best checkpoint's step, score and metrics.
        self._saved_time = time.monotonic()
        self._saved_step = step
        self._scores: list[float] = []  # Of the checkpoints that were saved with one.
        if cluster.is_leader():
            workdir.lock.check(look=True)
            checkpoints = Checkpoints(workdir.path)
            self._checkpoints = checkpoints
            checkpoints.set_aside_after(step)
            if config.lora.rank:
                checkpoints.use_base(step)
            self._writers = Writers(workdir.path, step, owes_evaluation)
            scored = checkpoints.scored()
            if scored:
                self.best = checkpoints.notes(scored[0]) | {"step": scored[0]}
            self._tracker = Tracker(workdir.path, config) if config.wandb.project else None
            self._scores = [checkpoints.notes(scored_step)["score"] for scored_step in scored]

    def __enter__(self) -> Self:
        return self

    @cluster.leader_only
    def __exit__(self, kind: object, *_: object) -> None:
        try:
            self._checkpoints.wait()
            self._workdir.lock.check()
            self._writers.flush()
        finally:
            if self._tracker:
                self._tracker.close(failed=kind is not None)

    @cluster.leader_only
    def check(self) -> None:
        """Raises if the save in the background has failed, or another job has taken the workdir."""
        self._checkpoints.wait(block=False)
        self._workdir.lock.check()

    @cluster.leader_only
    def write(self, step: int, split: str, values: dict[str, Any], set_name: str = "") -> None:
        """Logs one record. `split` is "train" or "eval", and `set_name` names the dev set."""
        self._writers.write(step, split, values, set_name)
        if self._tracker:
            self._tracker.write(step, split, values, set_name)

    @cluster.leader_only
    def flush(self) -> None:
        self._writers.flush()

    def save_is_overdue(self) -> bool:
        """Whether `config.checkpoint_minutes` have passed since the last checkpoint."""
        minutes = self._config.checkpoint_minutes
        return cluster.is_leader() and 0 < 60 * minutes < time.monotonic() - self._saved_time

    def improves(self, notes: dict[str, Any]) -> bool:
        """Whether a checkpoint with these notes would be among the best ones, which are kept."""
        if "score" not in notes:
            return False
        better = sum(score > notes["score"] for score in self._scores)
        return better < self._config.average.best

    def save(self, state: State, notes: dict[str, Any]) -> None:
        """Starts to write a checkpoint, unless no step has been taken since the last one.

        If the state is sharded over several processes, all must call it, since each sends the leader its part.
        """
        if int(state.step) == self._saved_step:
            return
        spread = sharding.spans_processes(state)
        if not cluster.is_leader():
            if spread:
                cluster.gather(None)
                sharding.help_to_host(state)
            self._saved_step = int(state.step)
            return
        self._workdir.lock.check(look=True)
        self._writers.flush()  # The lines up to a checkpoint are never written again.
        self._checkpoints.wait()  # So that the host holds one copy of the state, not two.
        if spread:
            cluster.gather(None)  # The others wait here, since the devices' collectives would time out on a slow disk.
        state = sharding.to_host(state)
        moments = {stage: value for stage, value in state.optimizer.items() if stage != AVERAGE}
        items = {"weights": state.averaged.named(), "optimizer": dict(named_leaves(moments))}
        if AVERAGE in state.optimizer:
            items[LIVE] = averaging.moving_part(state.weights)
        checkpoint = Checkpoint(int(state.step), items, notes)
        self._checkpoints.save(checkpoint, self._config.keep_checkpoints, self._config.average.best)
        self._rank(int(state.step), notes)
        self._saved_time = time.monotonic()
        self._saved_step = int(state.step)

    @cluster.leader_only
    def finish_saving(self) -> None:
        """Waits until the last checkpoint is written."""
        self._checkpoints.wait()

    @cluster.leader_only
    def amend(self, step: int, notes: dict[str, Any]) -> None:
        """Adds `metrics` and `score` to a checkpoint that was saved before it was evaluated."""
        self._writers.flush()
        notes = self._checkpoints.notes(step) | notes
        notes.pop(OWES_EVALUATION, None)
        self._checkpoints.replace_notes(step, notes)
        self._rank(step, notes)

    def _rank(self, step: int, notes: dict[str, Any]) -> None:
        if "score" in notes:
            self._scores.append(notes["score"])
            if (notes["score"], step) >= (self.best.get("score", -math.inf), self.best.get("step", 0)):
                self.best = notes | {"step": step}
