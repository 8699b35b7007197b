"""Segmentation as the engine sees it: how a run's config is completed, and its Task."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from common.config.declarations import rules_of
from common.config.editing import Given, require
from common.config.pieces import use
from common.config.recipes import LENGTHS, edited
from common.data.examples import ExampleIndex
from common.data.plans import Batches
from common.io.console import count, log
from common.io.errors import Refusal
from common.layers.mode import Mode
from common.layers.network import Weights
from common.layers.transformer import keep_scores
from common.runs.origin import find_origin, follow
from common.runs.stored import StoredModel
from common.task import Logged, Losses, Rows, Sums, Task, provide_teacher, require_teacher
from common.training.optim import run_length
from segmentation import auto, demo
from segmentation.augment.strong import StrongAugment
from segmentation.data.batches import EvaluationBatches, Padding, TrainingBatches
from segmentation.data.blocks import Blocks
from segmentation.data.resizing import ResizedScenes
from segmentation.data.splits import SceneData, load_data
from segmentation.images.bands import Bands
from segmentation.images.resolution import Resolution
from segmentation.loss.objective import Objective, make_objective
from segmentation.loss.sigmoid import make_sigmoid_objective
from segmentation.loss.terms import scene_loss
from segmentation.loss.trial import try_ignored_labels
from segmentation.metrics.gallery import MultiLabelGallery, SceneGallery
from segmentation.metrics.iou import SceneScorer
from segmentation.metrics.multi_label import ThresholdScorer
from segmentation.metrics.own_size import OwnSizeScorer
from segmentation.models import SegmentationModel
from segmentation.pretrained import sources as pretrained
from segmentation.pretrained import validation
from segmentation.unlabelled import watch
from segmentation.unlabelled.batches import StreamBatches, Views, has_views
from segmentation.unlabelled.objective import pseudo_label_loss, pseudo_labels

# A run that began with these on, as those older than the fields did, goes on reading its files that way.
_KEPT_ON_RESUMING = "rgb", "trust_layout"


def configure(config: ConfigDict, given: Mapping[str, Given], target: str | None = None) -> None:
    """Completes a run's config in place. `given` has the fields that flags or a program have set over the recipe's.

    `target` is the machine that the run is for, as `--target` names it, if it is not this one.
    """
    if not (config.data.path or config.data.images or config.data.masks):
        log.info("No --dataset_path, so this is the demo: synthetic street scenes in the Cityscapes layout.")
        config.data.path = str(demo.make_demo())
        if {*given, *edited(config)}.isdisjoint(LENGTHS):
            config.total_step = demo.DEMO_STEPS
    if "augment.crop_size" in given and "augment.crop_width" not in given and config.augment.crop_width:
        log.info("Note: the crop is square. Give config.augment.crop_width too for any other shape.")
        config.augment.crop_width = 0
    resumed = _resumed_run(config)
    if resumed and resumed.config.recipe == config.recipe:
        auto.keep_choices(config, resumed)
    auto.make_choices(config, target)
    pretrained.inherit(config, given)
    if config.unlabelled.weight and (config.data.unlabelled or config.data.labelled_images):
        if config.data.multi_label:
            raise Refusal(
                "pseudo-labels have one class a pixel, so --multi_label can't learn from unlabelled images. "
                "Leave those out, or add --config.unlabelled.weight=0."
            )
        provide_teacher(config, given)
    if resumed:
        kept = {f"data.{name}": True for name in _KEPT_ON_RESUMING if resumed.config.get("data", {}).get(name)}
        follow(config, resumed.name, kept, given)
    try:
        require(config, rules_of(config))
    except Refusal as refusal:
        raise Refusal(f"the config.json that this run follows is damaged: {refusal} Restore it.") from refusal


class SegmentationTask(Task):
    def __init__(self, config: ConfigDict, index: ExampleIndex) -> None:
        self._config = config  # Whole, to compare with that of a pretrained model.
        self._model = config.model
        self._inference = config.inference
        self._resolution = Resolution(**config.resolution)
        self._own_terms = dict(config.loss.terms)

        data = _training_data(config, index)
        self._data = data
        self.labels = data.labels
        self.findings = data.findings
        self.assets = {"labels": data.labels.to_json()} | data.bands.assets()
        multi_label = data.labels.multi_label
        scorer = ThresholdScorer(data.labels) if multi_label else SceneScorer(data.labels)
        self.scorer = scorer
        if not self._resolution.is_own:
            self.scorer = OwnSizeScorer(scorer, data.labels, data.read, self._resolution)
        self.gallery = (MultiLabelGallery if multi_label else SceneGallery)(data.labels, data.bands)

        classes = len(data.labels.names)
        ignore_index = data.labels.ignore_index
        self._objective = _objective(config.loss, data)
        self._padding = Padding(config.model.pixel_mean, ignore_index, data.bands.mean, classes if multi_label else 0)
        batches = TrainingBatches(
            data.train,
            data.read,
            self._padding,
            batch_size=config.batch_size,
            augment=config.augment.to_dict() | {"band_std": data.bands.std},
            seed=config.seed,
            # The image-pooling branch gives BatchNorm one value an image, so a group needs two.
            least_group=2 if config.model.norm == "bn" else 1,
            classes=classes,
            resolution=self._resolution,
        )
        has_pseudo_labels = bool(data.unlabelled and config.unlabelled.weight)
        self.batches = self.sizing = self._with_unlabelled(batches) if has_pseudo_labels else batches
        source = config.data.images or config.data.path
        self.summary = _summary(source, data, batches.crop, self._objective.class_weights, self._resolution)
        if data.unlabelled and not has_pseudo_labels:
            self.summary = [*self.summary, "The unlabelled images are not used, since config.unlabelled.weight is 0."]
        mask_values = 2 if multi_label else classes
        try_ignored_labels(self._own_terms, self.build_model, self.sizing.largest, mask_values, ignore_index)

    def build_model(self, rngs: nnx.Rngs) -> nnx.Module:
        model = SegmentationModel(**self._model, classes=len(self.labels.names), bands=self._data.bands, rngs=rngs)
        if not self._config.recompute_scores:
            keep_scores(model)
        return model

    def loss(self, model: Any, rows: Rows, mode: Mode) -> Losses:
        ignore_index = self.labels.ignore_index
        if not has_views(rows):
            return scene_loss(model, rows, mode, ignore_index, self._objective, self._own_terms)
        pseudo = {"pseudo": use(pseudo_label_loss, weight=self._config.unlabelled.weight)}
        losses = scene_loss(model, rows, mode, ignore_index, self._objective, self._own_terms, pseudo)
        return losses._replace(counts=watch.count_pixels(rows, len(self.labels.names), ignore_index))

    def teach(self, teacher: Any, rows: Rows, mode: Mode) -> Rows:
        return pseudo_labels(teacher, rows, mode, self._config.unlabelled.confidence) if has_views(rows) else {}

    def log_counts(self, counts: Sums) -> Logged:
        if "confident_pixels" in counts:
            return watch.log_pixels(counts, self.labels.names)
        return super().log_counts(counts)

    def dev_sets(self, devices: int, share: float = 1.0) -> Mapping[str, Batches]:
        if self._inference.window:
            side = min(self._inference.window)
            blocks = Blocks(most_pixels=side**2, side=side, context=round(side * self._inference.overlap / 2))
        else:
            blocks = Blocks.of(self._model, len(self.labels.names))
        data = self._data
        return {"val": EvaluationBatches(data.dev, data.read, self._padding, devices, share, blocks, self._resolution)}

    def warm_start(self, weights: Weights, source: str) -> Weights:
        return pretrained.warm_start(self._config, self.labels, weights, source, self._data.bands)

    def _with_unlabelled(self, labelled: TrainingBatches) -> StreamBatches:
        config = self._config
        require_teacher(config, "unlabelled.weight")
        data = self._data
        fields = config.unlabelled
        steps = run_length(config, len(labelled))
        if steps <= fields.burn_in:
            log.warning(
                f"the run ends at step {steps:,}, within config.unlabelled.burn_in={fields.burn_in}, so it will learn "
                "nothing from the unlabelled images. Lower that, or train for longer."
            )
        strong = StrongAugment(fields.colour, fields.hue, fields.grey, fields.blur, fields.transforms, data.bands.std)
        read = ResizedScenes(data.read.image, self._resolution)
        views = Views(read, self._padding, config.augment.scales, config.augment.flip, strong, fields.cutmix)
        return StreamBatches(labelled, data.unlabelled, views, config.seed, fields.burn_in)


def _resumed_run(config: ConfigDict) -> StoredModel | None:
    return find_origin(config, lambda source: None)  # type: ignore[arg-type, return-value]


def _training_data(config: ConfigDict, index: ExampleIndex) -> SceneData:
    """The checked data. A run that resumes keeps the examples and the band statistics that it began with."""
    data = load_data(config.data, count_pixels=bool(config.loss.balance or config.augment.rare))
    data.findings.raise_refusal()
    resumed = _resumed_run(config) if index.digest and data.bands.form else None
    if resumed:
        bands = Bands.from_stored(config.data, validation.checked(resumed).assets)
        if (bands.form, bands.picked) == (data.bands.form, data.bands.picked):
            data = dataclasses.replace(data, bands=bands, read=dataclasses.replace(data.read, bands=bands))
    sets = {"train": data.train, "dev": data.dev}
    if data.unlabelled:
        sets["unlabelled"] = data.unlabelled
    read = data.read
    sets = index.settle(sets, lambda sample: read(sample) if sample.mask else read.image(sample))
    return dataclasses.replace(data, train=sets["train"], dev=sets["dev"], unlabelled=sets.get("unlabelled", []))


def _objective(loss: ConfigDict, data: SceneData) -> Objective:
    if not data.labels.multi_label:
        return make_objective(loss, _class_pixels(data))
    area = sum(sample.height * sample.width for sample in data.train)
    labelled = area * (1 - data.findings.facts["ignored_share"])
    return make_sigmoid_objective(loss, _class_pixels(data) / labelled)


def _class_pixels(data: SceneData) -> np.ndarray:
    """(classes,), in the training set. All 0 unless they were counted."""
    pixels = np.zeros(len(data.labels.names))
    for sample in data.train:
        if sample.pixels:
            pixels += sample.pixels
    return pixels


def _summary(
    path: str, data: SceneData, crop: tuple[int, int], class_weights: tuple[float, ...], resolution: Resolution
) -> list[str]:
    height, width = crop
    classes = f"Classes: {len(data.labels.names)}"
    if data.labels.multi_label:
        classes += ", which may overlap"
    if class_weights:
        classes += f", with weights from {min(class_weights):.2g} to {max(class_weights):.2g}"
    unlabelled = f", and {len(data.unlabelled):,} unlabelled" if data.unlabelled else ""
    return [
        f"Data: {path}",
        *(f"  {note}" for note in data.notes),
        *([] if resolution.is_own else [f"Working resolution: the model sees images {resolution}"]),
        f"Train: {count(len(data.train), 'image')}{unlabelled}, in crops of {width} x {height}",
        f"Dev: {count(len(data.dev), 'image')}, at full size",
        classes,
    ]
