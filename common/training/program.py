"""What a run compiles: its network, optimiser, train step and evaluator. It allocates no weights."""

import math
import statistics
from typing import Any

import jax
from ml_collections import ConfigDict

from common.config.pieces import shown
from common.config.values import pieces_in
from common.hardware.devices import Hardware
from common.io.console import count, log
from common.layers.lora import Lora
from common.layers.network import Network, Weights
from common.runs.state import State
from common.task import Scorer, Task
from common.training import optim
from common.training.evaluation import Evaluator
from common.training.memory.layout import Layout
from common.training.optim.layer_decay import layer_rates
from common.training.step import LossFunction, initial_state, make_train_step


class Program:
    """The trainer runs it, and `--target` compiles it for another machine."""

    def __init__(self, task: Task, config: ConfigDict, hardware: Hardware) -> None:
        self._task = task
        self._config = config
        self._hardware = hardware
        self.total_steps = optim.run_length(config, len(task.batches))
        lora = Lora(**config.lora) if config.lora.rank else None
        self.network = Network(task.build_model, config.freeze, config.freeze_statistics, lora)
        self.network.require_layers(config.slow.layers if config.slow.rate != 1 else (), "config.slow.layers")
        if self.network.flax_norms:
            log.warning(
                f"{self.network.flax_norms[0]} is Flax's BatchNorm, which counts padding and sees one device at a "
                "time. Use common.layers.BatchNorm for results that depend on neither."
            )
        rows = statistics.fmean(shape.rows for shape in task.sizing.shapes)
        rates = layer_rates(self.network, **config.layer_decay)
        self.optimizer = optim.make_optimizer(config, self.total_steps, len(task.batches), rows, rates)
        self.shapes: State = jax.eval_shape(self.initial_state, self.network.shapes)
        self.lay_out(Layout(hardware.devices))

    def lay_out(self, layout: Layout) -> None:
        """Makes the steps anew, for state that is placed by `layout`."""
        self.layout = layout
        self.evaluator = Evaluator(self.network, self._task.scorer or Scorer(), self._hardware, shards=layout.shards)
        self._train_steps: dict[bool, Any] = {}

    def initial_state(self, weights: Weights) -> State:
        return initial_state(weights, self.optimizer, self._config.average.ema)

    def train_step(self, remat: bool) -> Any:
        """`step(state, batch)` over all devices. It is made once, so that it keeps what it has compiled."""
        if remat not in self._train_steps:
            self._train_steps[remat] = self.step_for(self._task.loss, remat)
        return self._train_steps[remat]

    def step_for(self, loss: LossFunction, remat: bool) -> Any:
        step = make_train_step(
            self.network,
            loss,
            self.optimizer,
            self._config.seed,
            self._hardware.dtype,
            remat,
            self._config.average.ema,
            self._task.teach,
            self.layout,
        )
        return self.layout.parallel_step(step, self.shapes)

    def summary(self, findings: list[str]) -> list[str]:
        """The lines that open a run's log, with those of the data check's `findings`."""
        config = self._config
        epochs = self.total_steps / len(self._task.batches)
        why = ", by config.min_step" if not config.total_step and self.total_steps == config.min_step else ""
        return [
            f"Devices: {self._hardware}",
            *self._task.summary,
            *findings,
            f"Model: {shown(config.model.name)}, {self.network.size:,} parameters{self._untrained()}",
            *(f"Custom: config.{name} = {piece!r}" for name, piece in pieces_in(config).items()),
            f"Global batch: {self._task.sizing.global_batch}",
            f"Length: {count(self.total_steps, 'step')}, {epochs:.3g} epochs{why}",
        ]

    def _untrained(self) -> str:
        network = self.network
        if network.lora:
            frozen = sum(math.prod(like.shape) for like in network.shapes.only(network.base).values())
            return f" to train, with adapters of rank {network.lora.rank}, and {frozen:,} frozen"
        freeze = self._config.freeze
        return f" to train, with {', '.join(map(str, freeze))} frozen" if freeze else ""
