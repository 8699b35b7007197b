"""Orbax checkpoints: the last few and the best, in `checkpoints/<step>/`.

Each holds `weights` and `optimizer` as flat dictionaries of named arrays, so that reading one needs
neither the classes that wrote it nor the same devices.
"""

from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import orbax.checkpoint as ocp
from orbax.checkpoint import checkpoint_managers as policies

from common import sharding
from common.errors import Refusal
from common.network import Arrays, replace_weights
from common.step import State

FOLDER = "checkpoints"
_ITEMS = ("weights", "optimizer")


class Checkpoints:
    """With `keep` it saves, in the background, and prunes. Without, it changes nothing on disk."""

    def __init__(self, workdir: Path, keep: int | None = None) -> None:
        self._folder = workdir.resolve() / FOLDER
        best = policies.BestN(get_metric_fn=_score, n=1, keep_checkpoints_without_metrics=False)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policies.AnyPreservationPolicy([policies.LatestN(keep), best]),
            best_fn=_score,  # Orbax stores no metrics without one.
            create=keep is not None,
            cleanup_tmp_directories=keep is not None,
        )
        handlers = {item: ocp.StandardCheckpointHandler() for item in _ITEMS}
        self._manager = ocp.CheckpointManager(self._folder, options=options, item_handlers=handlers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._manager.close()  # Waits for the save in flight.

    def steps(self) -> list[int]:
        return sorted(self._manager.all_steps())

    def metrics(self, step: int) -> dict[str, Any]:
        """What was saved with `step`: nothing, or its evaluation with a `score`, higher being better."""
        self._manager.wait_until_finished()
        return self._manager.metrics(step) or {}

    def best_step(self) -> int:
        """The step with the highest score: the later of equals, and the last if none has one."""
        return max(self.steps(), key=lambda step: (_score(self.metrics(step)), step))

    def save(self, state: State, metrics: dict[str, Any]) -> None:
        state = sharding.to_host(state)
        items = {"weights": state.weights.named(), "optimizer": _by_path(state.optimizer)}
        args = ocp.args.Composite(**{name: ocp.args.StandardSave(item) for name, item in items.items()})
        self._manager.save(int(state.step), args=args, metrics=metrics, force=True)

    def read(self, step: int, item: str) -> Arrays:
        try:
            return self._manager.restore(step, args=ocp.args.Composite(**{item: ocp.args.StandardRestore()}))[
                item
            ]
        except Exception as error:  # Orbax and TensorStore raise many kinds for a damaged file.
            raise Refusal(
                f"the checkpoint {self._folder / str(step)} is damaged ({type(error).__name__}). "
                "Move that folder away to use the one before it."
            ) from error

    def restore(self, step: int, like: State) -> State:
        source = str(self._folder / str(step))
        weights = replace_weights(like.weights, self.read(step, "weights"), source)
        saved, names = self.read(step, "optimizer"), _by_path(like.optimizer)
        if saved.keys() != names.keys():
            raise Refusal(f"{source} was trained with another optimiser. Use its config.optimizer.name.")
        optimizer = jax.tree.structure(like.optimizer).unflatten(np.asarray(saved[name]) for name in names)
        return State(np.int32(step), weights, optimizer)


def _score(metrics: dict[str, Any]) -> float:
    return metrics.get("score", -np.inf)


def _by_path(tree: Any) -> Arrays:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
