"""Segmentation as the engine sees it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from flax import nnx
from ml_collections import ConfigDict

from common.console import count, log
from common.examples import ExampleIndex
from common.mode import Mode
from common.network import Weights, replace_weights
from common.stored import is_workdir, open_model
from common.task import Batches, Losses, Rows
from segmentation.batches import EvaluationBatches, Padding, TrainingBatches
from segmentation.data import load_data
from segmentation.labels import Labels
from segmentation.loss import upsampled_cross_entropy
from segmentation.metrics import SceneScorer
from segmentation.models import SegmentationModel
from segmentation.models.timm import read_backbone


class SegmentationTask:
    def __init__(self, config: ConfigDict, index: ExampleIndex) -> None:
        data = load_data(config)
        data.findings.raise_refusal()
        sets = index.settle({"train": data.train, "dev": data.dev}, data.read)
        data = dataclasses.replace(data, train=sets["train"], dev=sets["dev"])
        self._config, self._data = config, data
        self._padding = Padding(config.model.pixel_mean, data.labels.ignore_index)
        self.labels, self.findings = data.labels, data.findings
        self.assets = {"labels": data.labels.to_json()}
        self.scorer = SceneScorer(data.labels)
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

    def build_model(self, rngs: nnx.Rngs) -> nnx.Module:
        return SegmentationModel(**self._config.model, classes=len(self.labels.names), rngs=rngs)

    def loss(self, model: Any, rows: Rows, mode: Mode) -> Losses:
        return scene_loss(model, rows, mode, self.labels.ignore_index)

    def dev_sets(self, devices: int, share: float = 1.0) -> Mapping[str, Batches]:
        return {"val": EvaluationBatches(self._data.dev, self._data.read, self._padding, devices, share)}

    def warm_start(self, weights: Weights, source: str) -> Weights:
        """From timm, the backbone. From Keel, everything but a classifier for other classes."""
        if not is_workdir(source):
            model = self._config.model
            arrays = {f"backbone.{name}": array for name, array in read_backbone(source, model.backbone).items()}
            if model.norm == "gn":
                log.warning(f"{source} was trained with BatchNorm. GroupNorm takes its scales and biases only.")
                arrays = {name: array for name, array in arrays.items() if not name.endswith((".mean", ".variance"))}
            weights = replace_weights(weights, arrays, source, fresh=("head.",))
            log.info(f"The backbone starts from {source}, and the head afresh.")
            return weights
        stored = open_model(source, "segmentation")
        stored.require_same(self._config, "model.pixel_", "model.backbone", "model.norm", "model.align_corners")
        if not self.labels.may_equal(Labels.from_json(stored.assets["labels"])):
            afresh = "; the classes differ, so the classifier starts afresh"
        else:
            afresh = "" if self._config.load_classifier else "; the classifier starts afresh, as asked"
        weights = replace_weights(weights, stored.arrays, stored.name, fresh=("head.classifier.",) if afresh else ())
        log.info(f"Starting from {stored.name}{afresh}.")
        return weights


def scene_loss(model: Any, rows: Rows, mode: Mode, ignore_index: int = 255) -> Losses:
    # A padding row's mask is all ignored, so it needs no care here.
    logits = model.coarse_logits(rows["image"], mode)
    term = upsampled_cross_entropy(logits, rows["mask"], ignore_index, model.head.align_corners)
    return Losses({"cross_entropy": term})
