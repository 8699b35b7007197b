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
from common.task import Row
from segmentation.batches import EvaluationBatches, Padding, padded_shape
from segmentation.cityscapes import scorer_for
from segmentation.data import Split, list_images, load_split
from segmentation.datasets import Sample
from segmentation.images import read_image
from segmentation.labels import Labels
from segmentation.metrics import best_class
from segmentation.models import SegmentationModel
from segmentation.submission import Submission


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
        return self._score(load_split(self.config, split, self.labels, label_map))

    def submit(
        self, folder: str, dataset_path: str, split: str, data_root: str = "", label_map: str = "auto"
    ) -> tuple[int, tuple[Evaluation, Findings] | None]:
        """Writes a Cityscapes submission. Returns its size, and what `evaluate` does if the split has labels."""
        self.config.data.update(path=dataset_path, root=data_root)
        images, masks = list_images(self.config, split)
        submission, scores = Submission(folder, images, self.labels), None
        if masks and not (data := load_split(self.config, split, self.labels, label_map)).unlabelled:
            scores = self._score(data, submission)
        with Progress("image", len(submission.pending)) as progress:
            for image in list(submission.pending):
                submission.write(image, self.predict(read_image(image)))
                progress.advance()
        return len(images), scores

    def _score(self, data: Split, submission: Submission | None = None) -> tuple[Evaluation, Findings]:
        def keep(sample: Sample, output: Row) -> None:
            if submission:
                submission.write(sample.image, output["classes"][: sample.height, : sample.width])

        data.findings.raise_refusal()
        log.info("\n".join([f"Model: {self.name}", *data.notes]))
        batches = EvaluationBatches(data.samples, data.read, self._padding, len(self._hardware.devices))
        evaluator = Evaluator(self._network, scorer_for(self.labels, data.samples), self._hardware, keep)
        with Progress("batch", len(batches)) as progress:
            result = evaluator(self._weights, batches, progress.advance)
        data.findings.problems += [Finding(fault.file, fault.kind, fault.reason) for fault in result.broken]
        return result, data.findings
