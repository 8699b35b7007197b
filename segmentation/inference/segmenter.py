"""A trained segmentation model, ready to predict or to be scored."""

import copy
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from common.data.plans import Row
from common.hardware import sharding
from common.hardware.devices import Hardware, as_trained, products_as_trained
from common.io import os_errors
from common.io.console import Progress, log
from common.io.errors import Refusal
from common.layers.mode import Mode
from common.layers.network import Network, Weights
from common.runs import validation
from common.runs.stored import StoredModel
from common.training.evaluation import Evaluation, Evaluator
from segmentation.data.batches import EvaluationBatches, Padding, padded_shape
from segmentation.data.blocks import Block, Blocks
from segmentation.data.splits import Split, list_images, load_split
from segmentation.datasets import Sample
from segmentation.images.bands import Bands, Scene
from segmentation.images.files import DIM, is_dim
from segmentation.images.labels import Labels
from segmentation.images.resolution import Resolution, Shape
from segmentation.inference.devices import Replicas
from segmentation.inference.predictor import Inference
from segmentation.inference.scores import Scores, Scoring
from segmentation.inference.submission import Submission
from segmentation.metrics.iou import SceneScorer, best_class, class_probabilities
from segmentation.models import SegmentationModel
from segmentation.pretrained.validation import open_model

Picture = str | os.PathLike[str] | np.ndarray


def restore(stored: StoredModel) -> tuple[Labels, Padding, Network[SegmentationModel]]:
    """What running a stored model takes, besides its weights."""
    labels = Labels.from_json(stored.assets["labels"])
    bands = Bands.from_stored(stored.config.data, stored.assets)
    fields = stored.config.model
    with validation.building(stored.name, fields):
        network = Network(lambda rngs: SegmentationModel(**fields, classes=len(labels.names), bands=bands, rngs=rngs))
    return labels, Padding(fields.pixel_mean, labels.ignore_index, bands.mean), network


class Segmenter:
    def __init__(self, spec: str, hardware: Hardware) -> None:
        """`spec` is what `--model` takes."""
        stored = open_model(spec)
        labels, padding, network = restore(stored)
        self.name = stored.name
        self.config = stored.config
        self.labels = labels
        self.bands = Bands.from_stored(stored.config.data, stored.assets)
        self.thresholds = tuple(stored.assets["thresholds"]) if labels.multi_label else ()  # For each class.
        self.network = network
        self._padding = padding
        hardware = as_trained(hardware, self.config.precision)
        self._hardware = hardware
        self._replicas = Replicas(sharding.local(hardware.devices))
        self.weights = sharding.share(stored.weights(network), self._replicas.devices[:1])

        @functools.partial(jax.jit, static_argnums=3)
        def forward(weights: Weights, image: jax.Array, inside: jax.Array, decide: bool) -> Any:
            logits = network.bind(weights)(image[None], Mode(dtype=hardware.dtype), inside[None])[0]
            probabilities = class_probabilities(logits, labels)
            if decide:  # On the device, which spares copying every class's probability.
                confidence = jnp.round(255 * probabilities.max(-1)).astype(jnp.uint8)
                return best_class(logits, labels.ignore_index), confidence
            return probabilities

        self._forward = forward

    @property
    def inference(self) -> Inference:
        return Inference(
            **self.config.inference,
            model=Blocks.of(self.config.model, len(self.labels.names)),
            resolution=Resolution(**self.config.resolution),
            thresholds=self.thresholds,
            devices=len(self._replicas.devices),
        )

    @overload
    def predict(self, image: Picture) -> np.ndarray: ...

    @overload
    def predict(self, image: list[Any]) -> list[np.ndarray]: ...

    def predict(self, image: Picture | list[Any]) -> np.ndarray | list[np.ndarray]:
        """(height, width) class ids, just as `evaluate` scores them: of a file, an array, or each in a list.

        An array is (height, width, 3) RGB in 0..255, or else grey or RGBA. For a model of other `bands`,
        it is (height, width, bands) as in the training files, in their units, with NaN for no data.
        If the model's classes overlap, the result is (height, width, classes) bool.
        """
        if isinstance(image, list | tuple):
            return [self.predict(one) for one in image]
        return self.predict_with_confidence(image)[0]

    @os_errors.as_refusals()
    def predict_with_confidence(self, image: Picture) -> tuple[np.ndarray, np.ndarray]:
        """The same, and the probability of each pixel's class as uint8, where 255 is 1."""
        return self.classify(self.read(image))

    @os_errors.as_refusals()
    def probabilities(self, image: Picture) -> np.ndarray:
        """(height, width, classes) float32, of which `predict` takes the largest. NaN where there is no data.

        If classes overlap, each is a sigmoid, and `predict` takes those that reach their `thresholds`.
        """
        scene = self.read(image)
        height, width, _ = scene.pixels.shape
        probabilities = np.empty((height, width, len(self.labels.names)), np.float32)
        for area, strip in self.inference.in_strips(self._run, scene.pixels):
            probabilities[area] = strip
        if scene.missing is not None:
            probabilities[scene.missing] = np.nan
        return probabilities

    def read(self, image: Picture) -> Scene:
        """A file or an array as the network takes it."""
        if not isinstance(image, str | os.PathLike):
            return self.bands.from_array(image)
        scene = self.bands.read(str(Path(image).expanduser()))
        if self.finds_dim(scene):
            log.warning(f"{image}: {DIM}")
        return scene

    def finds_dim(self, scene: Scene) -> bool:
        """Whether an image of 16 bits is nearly flat as this model reads it."""
        return scene.form.depth == "16 bits" and not self.bands.form and is_dim(scene.pixels)

    def classify(self, scene: Scene) -> tuple[np.ndarray, np.ndarray]:
        """`predict_with_confidence`, for what `read` gave. Where there is no data, the confidence is 0."""
        classes, confidence = self._classify(scene.pixels)
        return classes, confidence if scene.missing is None else np.where(scene.missing, 0, confidence)

    def by_blocks(self, shape: Shape, read: Callable[[Block], np.ndarray]) -> Iterator[tuple[Block, np.ndarray]]:
        """`Inference.by_blocks`, for an image that is not in memory."""
        return self.inference.by_blocks(self._run, shape, read)

    @os_errors.as_refusals()
    def evaluate(
        self,
        dataset_path: str | os.PathLike[str] = "",
        split: str = "val",
        data_root: str = "",
        label_map: str = "auto",
        *,
        images: str = "",
        masks: str = "",
    ) -> Scores:
        """Scores one split, at each image's full size. The result has `metrics`, and `examples` for each image.

        The globs `images` and `masks` may stand in for `dataset_path`.
        """
        settings = self._data_settings(dataset_path, data_root, images, masks)
        return self._score(load_split(settings, split, self.labels, label_map, self.bands))

    @os_errors.as_refusals()
    def submit(
        self,
        folder: str,
        dataset_path: str,
        split: str,
        data_root: str = "",
        label_map: str = "auto",
        *,
        images: str = "",
        masks: str = "",
    ) -> tuple[int, Scores | None]:
        """Writes a Cityscapes submission. Returns its size, and what `evaluate` does if the split has labels."""
        if self.labels.multi_label:
            raise Refusal("a Cityscapes submission has one class a pixel, and this model's classes overlap.")
        settings = self._data_settings(dataset_path, data_root, images, masks)
        files, labelled = list_images(settings, split)
        submission = Submission(folder, files, self.labels)
        scores = None
        if labelled:
            data = load_split(settings, split, self.labels, label_map, self.bands)
            if not data.unlabelled:
                scores = self._score(data, submission)
        with Progress("image", len(submission.pending)) as progress:
            for image in list(submission.pending):
                submission.write(image, self.predict(image))
                progress.advance()
        return len(files), scores

    def _classify(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        height, width, _ = pixels.shape
        inference = self.inference
        if inference.is_plain and not (self.thresholds or inference.needs_blocks(height, width)):
            return self._run(pixels, padded_shape(height, width), decide=True)
        return inference.classify(self._run, pixels)

    def _run(self, image: np.ndarray, shape: tuple[int, int], decide: bool = False) -> Any:
        """The probabilities of an image that is padded to `shape`, or with `decide` its classes and confidence."""
        height, width, _ = image.shape
        padded = self._padding.image(shape).copy()
        padded[:height, :width] = image
        inside = np.zeros(shape, bool)
        inside[:height, :width] = True
        with self._replicas.borrowed(self.weights) as weights, products_as_trained(self.config.precision):
            outputs = self._forward(weights, padded, inside, decide)
            return jax.tree.map(lambda x: np.asarray(x)[:height, :width], outputs)

    def _data_settings(self, path: str | os.PathLike[str], data_root: str, images: str, masks: str) -> ConfigDict:
        settings = copy.deepcopy(self.config.data)
        settings.update(
            path=os.fspath(path), root=os.fspath(data_root), images=os.fspath(images), masks=os.fspath(masks)
        )
        return settings

    def _score(self, data: Split, submission: Submission | None = None) -> Scores:
        scoring = Scoring(self.name, self.labels, self.inference, self._classify, self._score_in_batches)
        return scoring.score(data, submission)

    def _score_in_batches(self, data: Split, scorer: SceneScorer, keep: Callable[[Sample, Row], None]) -> Evaluation:
        batches = EvaluationBatches(data.samples, data.read, self._padding, len(self._hardware.devices))
        evaluator = Evaluator(self.network, scorer, self._hardware, keep)
        with Progress("batch", len(batches)) as progress, products_as_trained(self.config.precision):
            return evaluator(self.weights, batches, progress.advance, use_workers=self.config.loader.workers != 0)
