"""A stored model of a task of one's own, opened to be scored or run."""

from collections.abc import Callable, Mapping
from typing import Any

from flax import nnx
from ml_collections import ConfigDict

from common.data.plans import Batches, Row
from common.hardware.devices import Hardware, as_trained, products_as_trained
from common.io.errors import Refusal
from common.layers.mode import Mode
from common.layers.network import Network
from common.runs.stored import open_model
from common.task import Rows, Scorer, Sums
from common.training.evaluation import Evaluator

Build = Callable[[ConfigDict, Mapping[str, Any], nnx.Rngs], nnx.Module]  # From the run's config and its task's assets.
Infer = Callable[[Any, Rows, Mode], Rows]


class Trained:
    """What `common.load` returns. It has the run's `config`, the task's `assets`, and a `name` as D:STEP."""

    def __init__(self, spec: str, task: str, build: Build, hardware: Hardware) -> None:
        stored = open_model(spec, task)
        self.name = stored.name
        self.config = stored.config
        self.assets = stored.assets
        self.devices = len(hardware.devices)
        self._hardware = as_trained(hardware, self.config.precision)
        try:
            self._network = Network(lambda rngs: build(self.config, self.assets, rngs))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise Refusal(
                f"{self.name} can't be built from its config.json and model.json: {type(error).__name__}: {error}.\n"
                "  Use the code that it was trained with, or restore those files from a copy."
            ) from error
        self._weights = stored.weights(self._network)

    @property
    def model(self) -> Any:
        """The NNX module, with its weights."""
        return self._network.bind(self._weights)

    def evaluate(self, scorer: Scorer, batches: Batches) -> dict[str, Any]:
        """The scorer's metrics for one pass over `batches`, as a run would log them."""
        return self._run(scorer, batches)

    def predict(self, infer: Infer, batches: Batches) -> list[tuple[Any, Row]]:
        """Each example, with its row of `infer(model, rows, mode)`. That runs on the devices, as a Scorer's does."""
        outputs: list[tuple[Any, Row]] = []
        self._run(_Unscored(infer), batches, lambda item, output: outputs.append((item, output)))
        return outputs

    def _run(self, scorer: Scorer, batches: Batches, keep: Callable[[Any, Row], None] | None = None) -> dict[str, Any]:
        with products_as_trained(self.config.precision):
            result = Evaluator(self._network, scorer, self._hardware, keep)(self._weights, batches)
        if result.broken:
            raise result.broken[0]
        return result.metrics


class _Unscored(Scorer):
    def __init__(self, infer: Infer) -> None:
        self._infer = infer

    def infer(self, model: Any, rows: Rows, mode: Mode) -> Rows:
        return self._infer(model, rows, mode)

    def score(self, item: Any, row: Row, output: Row | None) -> tuple[Sums, str]:
        return {}, ""

    def metrics(self, totals: Sums) -> dict[str, Any]:
        return {}
