"""A trained segmentation model, ready to predict or to be scored."""

import jax
import numpy as np

from common import sharding
from common.console import Progress, log
from common.devices import Hardware
from common.evaluation import Evaluation, Evaluator
from common.findings import Finding, Findings
from common.mode import Mode
from common.network import Network, Weights
from common.stored import open_model
from segmentation.batches import EvaluationBatches, Padding, padded_shape
from segmentation.data import load_split
from segmentation.labels import Labels
from segmentation.metrics import SceneScorer, best_class
from segmentation.models import SegmentationModel


class Segmenter:
    def __init__(self, spec: str, hardware: Hardware) -> None:
        """`spec` is what `--model` takes."""
        stored = open_model(spec, "segmentation")
        self.name, self.config, self._hardware = stored.name, stored.config, hardware
        self.labels = labels = Labels.from_json(stored.assets["labels"])
        self._padding = Padding(stored.config.model.pixel_mean, labels.ignore_index)
        network = Network(lambda rngs: SegmentationModel(**stored.config.model, classes=len(labels.names), rngs=rngs))
        self._network, self._weights = (
            network,
            sharding.replicate(stored.weights(network), sharding.local(hardware.devices)[:1]),
        )

        @jax.jit
        def classify(weights: Weights, image: jax.Array, inside: jax.Array) -> jax.Array:
            logits = network.bind(weights)(image[None], Mode(dtype=hardware.dtype), inside[None])
            return best_class(logits[0], labels.ignore_index)

        self._classify = classify

    def predict(self, image: np.ndarray) -> np.ndarray:
        """(height, width, 3) uint8 RGB -> (height, width) class ids, just as `evaluate` scores them."""
        height, width = image.shape[:2]
        padded = self._padding.image(padded_shape(height, width)).copy()
        inside = np.zeros(padded.shape[:2], bool)
        padded[:height, :width], inside[:height, :width] = image, True
        return np.asarray(self._classify(self._weights, padded, inside))[:height, :width]

    def evaluate(
        self, dataset_path: str, split: str, data_root: str = "", label_map: str = "auto"
    ) -> tuple[Evaluation, Findings]:
        self.config.data.update(path=dataset_path, root=data_root)
        data = load_split(self.config, split, self.labels, label_map)
        data.findings.raise_refusal()
        log.info("\n".join([f"Model: {self.name}", *data.notes]))
        batches = EvaluationBatches(data.samples, data.read, self._padding, len(self._hardware.devices))
        with Progress("batch", len(batches)) as progress:
            result = Evaluator(self._network, SceneScorer(self.labels), self._hardware)(
                self._weights, batches, progress.advance
            )
        data.findings.problems += [Finding(fault.file, fault.kind, fault.reason) for fault in result.broken]
        return result, data.findings
