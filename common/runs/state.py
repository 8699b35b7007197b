"""What a train step reads and writes, and a checkpoint holds."""

from typing import Any, NamedTuple

from common.layers.network import Weights

AVERAGE = "average"


class State(NamedTuple):
    step: Any  # Batches consumed so far.
    weights: Weights
    optimizer: Any  # By stage. If the run keeps a moving average of the weights, that is here too, as AVERAGE.

    @property
    def averaged(self) -> Weights:
        """The weights to evaluate and to use: their moving average, if the run keeps one."""
        average = self.optimizer.get(AVERAGE, {}) if isinstance(self.optimizer, dict) else {}
        return self.weights.replacing(average)
