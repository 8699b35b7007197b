"""Segmentation as the engine sees it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from common.data.examples import ExampleIndex
from common.data.plans import Batches
from common.io.console import count
from common.layers.mode import Mode
from common.layers.network import Weights
from common.task import Losses, Rows, Task
from segmentation.data.batches import EvaluationBatches, Padding, TrainingBatches
from segmentation.data.blocks import Blocks
from segmentation.data.splits import load_data
from segmentation.loss.objective import make_objective, scene_loss
from segmentation.metrics.gallery import SceneGallery
from segmentation.metrics.iou import SceneScorer
from segmentation.models import SegmentationModel
from segmentation.pretrained import sources as pretrained


class SegmentationTask(Task):
    def __init__(self, config: ConfigDict, index: ExampleIndex) -> None:
        data = load_data(config)
        data.findings.raise_refusal()
        sets = index.settle({"train": data.train, "dev": data.dev}, data.read)
        data = dataclasses.replace(data, train=sets["train"], dev=sets["dev"])
        self._config, self._data = config, data
        self._padding = Padding(config.model.pixel_mean, data.labels.ignore_index)
        self.labels, self.findings = data.labels, data.findings
        self.assets = {"labels": data.labels.to_json()}
        self.scorer, self.gallery = SceneScorer(data.labels), SceneGallery(data.labels)
        pixels = sum((np.array(sample.pixels or 0) for sample in data.train), np.zeros(len(data.labels.names)))
        self._objective = make_objective(config.loss, pixels)
        self.batches = self.sizing = TrainingBatches(
            data.train,
            data.read,
            self._padding,
            batch_size=config.batch_size,
            augment=config.augment.to_dict(),
            seed=config.seed,
            # The image-pooling branch gives BatchNorm one value an image, so a group needs two.
            least_group=2 if config.model.norm == "bn" else 1,
        )
        height, width = self.batches.crop
        self.summary = [
            f"Data: {config.data.path}",
            *(f"  {note}" for note in data.notes),
            f"Train: {count(len(data.train), 'image')}, in crops of {width} x {height}",
            f"Dev: {count(len(data.dev), 'image')}, at full size",
            f"Classes: {len(data.labels.names)}",
        ]
        if weights := self._objective.class_weights:
            self.summary[-1] += f", with weights from {min(weights):.2g} to {max(weights):.2g}"

    def build_model(self, rngs: nnx.Rngs) -> nnx.Module:
        return SegmentationModel(**self._config.model, classes=len(self.labels.names), rngs=rngs)

    def loss(self, model: Any, rows: Rows, mode: Mode) -> Losses:
        return scene_loss(model, rows, mode, self.labels.ignore_index, self._objective)

    def dev_sets(self, devices: int, share: float = 1.0) -> Mapping[str, Batches]:
        blocks = Blocks.of(self._config.model, len(self.labels.names))
        if window := self._config.inference.window:
            side = min(window)
            blocks = Blocks(side**2, side, round(side * self._config.inference.overlap / 2))
        return {"val": EvaluationBatches(self._data.dev, self._data.read, self._padding, devices, share, blocks)}

    def warm_start(self, weights: Weights, source: str) -> Weights:
        return pretrained.warm_start(self._config, self.labels, weights, source)
