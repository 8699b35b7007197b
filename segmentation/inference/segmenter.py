"""A trained segmentation model, ready to predict or to be scored."""

import collections
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np

from common.data.findings import Finding, Findings
from common.data.plans import Row
from common.hardware import sharding
from common.hardware.devices import Hardware
from common.io import os_errors
from common.io.console import Progress, count, log
from common.io.errors import BadFile
from common.layers.mode import Mode
from common.layers.network import Network, Weights
from common.runs import validation
from common.runs.stored import StoredModel
from common.task import Sums
from common.training.evaluation import Evaluation, Evaluator
from segmentation.data.batches import EvaluationBatches, Padding, padded_shape
from segmentation.data.blocks import Blocks
from segmentation.data.splits import Split, list_images, load_split
from segmentation.datasets import Sample
from segmentation.images.files import from_array, read_image
from segmentation.images.labels import Labels
from segmentation.inference.predictor import Inference
from segmentation.inference.submission import Submission
from segmentation.metrics.cityscapes import scorer_for
from segmentation.metrics.iou import SceneScorer, answerable, best_class, breakdown
from segmentation.models import SegmentationModel
from segmentation.pretrained.validation import open_model

Picture = str | os.PathLike[str] | np.ndarray


def restore(stored: StoredModel) -> tuple[Labels, Padding, Network[SegmentationModel]]:
    labels, fields = Labels.from_json(stored.assets["labels"]), stored.config.model
    with validation.building(stored.name, fields):
        network = Network(lambda rngs: SegmentationModel(**fields, classes=len(labels.names), rngs=rngs))
    return labels, Padding(fields.pixel_mean, labels.ignore_index), network


class Segmenter:
    def __init__(self, spec: str, hardware: Hardware) -> None:
        """`spec` is what `--model` takes."""
        stored = open_model(spec)
        self.name, self.config, self._hardware = stored.name, stored.config, hardware
        self.labels, self._padding, self.network = labels, _, network = restore(stored)
        self.weights = sharding.replicate(stored.weights(network), sharding.local(hardware.devices)[:1])

        @functools.partial(jax.jit, static_argnums=3)
        def look(weights: Weights, image: jax.Array, inside: jax.Array, decide: bool) -> Any:
            logits = network.bind(weights)(image[None], Mode(dtype=hardware.dtype), inside[None])[0]
            probabilities = jax.nn.softmax(answerable(logits, labels.ignore_index))
            if decide:  # On the device, which spares copying every class's probability.
                return best_class(logits, labels.ignore_index), jnp.round(255 * probabilities.max(-1)).astype(jnp.uint8)
            return probabilities

        self._look = look

    @property
    def inference(self) -> Inference:
        return Inference(**self.config.inference, model=Blocks.of(self.config.model, len(self.labels.names)))

    @overload
    def predict(self, image: Picture) -> np.ndarray: ...

    @overload
    def predict(self, image: list[Any]) -> list[np.ndarray]: ...

    def predict(self, image: Picture | list[Any]) -> np.ndarray | list[np.ndarray]:
        """(height, width) class ids, just as `evaluate` scores them: of a file, an array, or each in a list.

        An array is (height, width, 3) RGB in 0..255, or else grey or RGBA.
        """
        if isinstance(image, list | tuple):
            return [self.predict(one) for one in image]
        return self.predict_with_confidence(image)[0]

    @os_errors.as_refusals()
    def predict_with_confidence(self, image: Picture) -> tuple[np.ndarray, np.ndarray]:
        """The same, and the probability of each pixel's class as uint8, where 255 is 1."""
        image = read_image(str(Path(image).expanduser())) if isinstance(image, str | os.PathLike) else from_array(image)
        inference, shape = self.inference, image.shape[:2]
        if inference.is_plain and not inference.blocks.are_needed(*shape):
            return self._run(image, padded_shape(*shape), decide=True)
        return inference.classify(self._run, image)

    def _run(self, image: np.ndarray, shape: tuple[int, int], decide: bool = False) -> Any:
        height, width = image.shape[:2]
        padded, inside = self._padding.image(shape).copy(), np.zeros(shape, bool)
        padded[:height, :width], inside[:height, :width] = image, True
        return jax.tree.map(lambda x: np.asarray(x)[:height, :width], self._look(self.weights, padded, inside, decide))

    @os_errors.as_refusals()
    def evaluate(
        self, dataset_path: str, split: str, data_root: str = "", label_map: str = "auto"
    ) -> tuple[Evaluation, Findings]:
        self.config.data.update(path=dataset_path, root=data_root)
        return self._score(load_split(self.config, split, self.labels, label_map))

    @os_errors.as_refusals()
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
        """The metrics include those of `metrics.breakdown`, and `each_image`'s wrong share of its labelled pixels."""
        each_image, confusion = [], np.zeros((len(self.labels.names),) * 2, np.int64)

        def keep(sample: Sample, output: Row) -> None:
            if submission:
                submission.write(sample.image, output["classes"][: sample.height, : sample.width])

        def observe(sample: Sample, own: np.ndarray) -> None:
            confusion[:] += own
            each_image.append({"file": sample.file, "error": float((own.sum() - own.trace()) / max(own.sum(), 1))})

        data.findings.raise_refusal()
        inference, scorer = self.inference, scorer_for(self.labels, data.samples)
        vast = sum(inference.blocks.are_needed(sample.height, sample.width) for sample in data.samples)
        how = f"Inference: {inference}" + f". For its size, {count(vast, 'image')} will go in blocks." * bool(vast)
        log.info("\n".join([f"Model: {self.name}", how, *data.notes]))
        scorer.observe = observe
        if inference.is_plain and not vast:
            batches = EvaluationBatches(data.samples, data.read, self._padding, len(self._hardware.devices))
            with Progress("batch", len(batches)) as progress:
                result = Evaluator(self.network, scorer, self._hardware, keep)(self.weights, batches, progress.advance)
        else:
            result = self._score_in_turn(data, scorer, keep)
        result.metrics.update(breakdown(confusion, self.labels.names), each_image=each_image, images_in_blocks=vast)
        data.findings.problems += [Finding(fault.file, fault.kind, fault.reason) for fault in result.broken]
        return result, data.findings

    def _score_in_turn(self, data: Split, scorer: SceneScorer, keep: Callable[[Sample, Row], None]) -> Evaluation:
        """One image at a time, through `predict`. That gives no loss."""
        totals: Sums = collections.defaultdict(int)
        broken = []
        with Progress("image", len(data.samples)) as progress:
            for sample in data.samples:
                try:
                    image, mask = data.read(sample)
                except BadFile as fault:
                    broken.append(fault)
                    continue
                keep(sample, output := {"classes": self.predict(image), "loss": np.array(np.nan)})
                for name, value in scorer.score(sample, {"mask": mask}, output)[0].items():
                    totals[name] += value
                progress.advance()
        return Evaluation(scorer.metrics(totals), [], broken)
