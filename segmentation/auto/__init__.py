"""Chooses the fields that a recipe leaves undecided, as `configs/auto.py` does, after nnU-Net (Isensee et al., 2021).

`fingerprint` sums up the data, `machine` the hardware, and `rules` are plain functions of the two. This file applies
the rules in turn, so that each sees what has been decided, whether by an earlier rule or by the user.
"""

import math
from typing import Any

from ml_collections import ConfigDict

from common.config.editing import undecided
from common.config.values import fields
from common.io.console import log
from common.runs.origin import follow
from common.runs.stored import StoredModel
from segmentation.auto import rules, start
from segmentation.auto.fingerprint import take_fingerprint
from segmentation.auto.machine import find_machine
from segmentation.auto.rules import Choice
from segmentation.data.batches import crop_shape
from segmentation.data.splits import SceneData, has_class_folders, load_data
from segmentation.images.resolution import Resolution


def keep_choices(config: ConfigDict, resumed: StoredModel) -> None:
    """A run that resumes has the values that it began with, whatever the machine and the data are now."""
    names = _left_to_choose(config)
    stored = {name: value for name, value in fields(resumed.config) if name in names}
    follow(config, resumed.name, stored, {})
    config.update_from_flattened_dict({name: config[name] for name in names})  # Those that it had no need to change.


def make_choices(config: ConfigDict, target: str | None = None) -> None:
    """Decides whatever is undecided, and logs why. `target` names the machine, if it is not this one."""
    if not _left_to_choose(config):
        return
    machine = find_machine(config, target)
    lines = []

    def decide(topic: str, choice: Choice) -> None:
        lines.append(f"  {topic}: {_apply(config, choice)}")

    if "data.multi_label" in undecided(config) and has_class_folders(config.data):
        decide("Labels", Choice({"data.multi_label": True}, "Each class has masks of its own, so they may overlap."))
    checked = _checked_data(config, hold_out=False)
    if not checked.dev:
        decide("Validation", rules.hold_out(checked.findings.usable))
        checked = _checked_data(config, hold_out=True)
    data = take_fingerprint(checked, has_pseudo_labels=bool(checked.unlabelled and config.unlabelled.weight))
    decide("Resolution", rules.resolution(data, machine))
    data = data.at(Resolution(**config.resolution))

    decide("Backbone", start.choose_start(config, machine))
    source = start.find_source(config)
    network = start.describe_network(config, source)
    decide("Head", start.choose_head(config, source, data, network))
    decide("Frozen", rules.frozen(data, machine, network))
    decide("Rates", rules.rates(network))

    decide("Crop", rules.crop(data, machine, network))
    crop = crop_shape([(data.height, data.width)], config.augment.crop_size, config.augment.crop_width)
    decide("Batch", rules.batch(data, machine, network, crop))
    batch = config.batch_size * (machine.devices if config.batch_per_device else 1)
    decide("Sampling", rules.sampling(data))
    decide("Mirroring", rules.mirroring(data))
    decide("Loss", rules.loss(data, has_weights=bool(config.loss.class_weights)))

    decide("Length", rules.length(data, machine, network, batch * math.prod(crop)))
    steps = config.total_step or max(config.num_epoch * math.ceil(data.images / batch), config.min_step)
    decide("Scoring", rules.scoring(data, steps, batch * math.prod(crop)))
    decide("Inference", rules.inference(data, network, crop))
    log.info("\n".join([f"Choosing for {machine}.", *lines]))


def _left_to_choose(config: ConfigDict) -> list[str]:
    if config.batch_per_device:  # A chosen batch is global, and would be multiplied by the devices.
        config.batch_size = config.batch_size
    return undecided(config)


def _checked_data(config: ConfigDict, hold_out: bool) -> SceneData:
    """The scan is cached, so doing it again costs little."""
    data = load_data(config.data, hold_out=hold_out, count_pixels=True)
    data.findings.raise_refusal()
    return data


def _apply(config: ConfigDict, choice: Choice) -> str:
    """Sets those of its fields that are undecided. Returns them all as text, with the reason."""
    left = undecided(config)
    chosen = {name: value for name, value in choice.values.items() if name in left}
    if choice.is_indivisible and len(chosen) < len(choice.values):
        chosen = {}
    kept = [f"{name}={_spelt(config[name])}" for name in choice.values if name not in left]
    config.update_from_flattened_dict(chosen)
    parts = []
    if chosen:
        parts.append(f"{' '.join(f'{name}={_spelt(value)}' for name, value in chosen.items())}. {choice.reason}")
    if kept:
        parts.append(f"You set {' '.join(kept)}.")
    return " ".join(parts)


def _spelt(value: Any) -> str:
    """As a flag takes it."""
    if isinstance(value, tuple):
        return ",".join(map(str, value)) or "''"
    return f"{value:.4g}" if isinstance(value, float) else str(value) or "''"
