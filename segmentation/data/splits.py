"""The checked pairs that a run trains and scores on."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from common.data.findings import Findings
from common.io.console import count
from common.io.errors import BadFile, Refusal
from segmentation.datasets import checks
from segmentation.datasets.label_maps import adapt_labels, choose_labels
from segmentation.datasets.layouts import Dataset, find_dataset
from segmentation.datasets.sample import NO_MASK, UNSPLIT, Listing, Sample, split_named
from segmentation.datasets.survey import Pair, survey
from segmentation.images.files import read_image, read_mask
from segmentation.images.labels import UNKNOWN, VOID, Labels
from segmentation.loss.balance import enet

HELD_OUT = "held_out"  # The split that training makes of a data set with no val.

Reader = Callable[[Sample], tuple[np.ndarray, np.ndarray]]


@dataclasses.dataclass(frozen=True)
class SceneData:
    train: list[Sample]
    dev: list[Sample]
    labels: Labels
    findings: Findings
    notes: list[str]  # For the start-up summary: what was found, held out or inferred.
    read: Reader  # `read_pair` with these labels.


@dataclasses.dataclass(frozen=True)
class Split:
    samples: list[Sample]
    findings: Findings
    notes: list[str]
    read: Reader
    unlabelled: bool  # Its masks can be read, and every pixel is ignored.


@dataclasses.dataclass(frozen=True)
class _Surveyed:
    listing: Listing
    pairs: list[Pair]

    @property
    def path(self) -> str:
        return str(self.listing.path)


def load_data(settings: ConfigDict, *, hold_out: bool = True, count_pixels: bool = False) -> SceneData:
    """Checks the train and val splits that `settings`, a `config.data`, names.

    It raises only if they can't be read at all. What should stop training is in `findings.refusals`.
    With `count_pixels`, each training sample has its `pixels`.
    """
    dataset = find_dataset(settings.path, settings.root)
    no_training = f"{dataset.folder} has no train split, only: {', '.join(dataset.splits)}."
    if hold_out and not _training_split(dataset):
        raise Refusal(no_training)
    training = _training_split(dataset) or next(iter(dataset.splits))  # A lone test split can be checked.
    splits = {training: _survey(dataset, training)}
    if "val" in dataset.splits and training != "val":
        splits["val"] = _survey(dataset, "val")
    pairs = [pair for split in splits.values() for pair in split.pairs]
    labels, label_notes = choose_labels(settings, dataset.folder, pairs)
    usable, findings = _check(splits, labels, settings.max_unusable, training=True)
    if not _training_split(dataset):
        findings.refusals.append(no_training)

    notes = _notes(splits, usable) + label_notes
    train = usable.pop(training)
    dev = usable.get("val", [])
    lacks_dev = hold_out and "val" not in splits
    if lacks_dev:
        train, dev = _hold_out(train, settings.dev_fraction)
        if dev:
            notes.append(f"There is no val split, so training holds out {count(len(dev), 'image')} to score on.")
        else:
            notes.append("There is no val split and nothing is held out, so scores are on the training images.")
    checks.check_classes(train, labels, findings, splits[training].path, training=True)
    checks.check_classes(dev, labels, findings, splits.get("val", splits[training]).path, training=False)
    findings.facts = _facts(train, dev, labels)
    if lacks_dev and not dev:
        dev = train
    samples = [_with_pixels(pair, labels) for pair in train] if count_pixels else _samples(train)
    return SceneData(samples, _samples(dev), labels, findings, notes, functools.partial(read_pair, labels))


def load_split(settings: ConfigDict, split: str, labels: Labels, label_map: str = "auto") -> Split:
    """Checks one split of the data set that `settings`, a `config.data`, names, against a trained model's `labels`.

    `label_map` says how these masks store the classes. "auto" is as in training, unless they plainly differ.
    """
    dataset = find_dataset(settings.path, settings.root)
    name = _split_to_score(dataset, split)
    surveyed = _survey(dataset, name)
    labels, label_notes = adapt_labels(labels, settings.label_map, label_map, dataset.folder, surveyed.pairs)
    usable, findings = _check({name: surveyed}, labels, settings.max_unusable, training=False)
    pairs = usable[name]
    notes = _notes({name: surveyed}, usable) + label_notes
    if split == HELD_OUT and name != HELD_OUT:
        _, pairs = _hold_out(pairs, settings.dev_fraction)
        findings.usable = len(pairs)
        notes.append(f"Scoring the {count(len(pairs), 'image')} that training holds out.")
        if not pairs:
            findings.refusals.append(f"training holds nothing out of {surveyed.path}. Use --split={name}.")
    elif name == UNSPLIT:
        notes.append(f"It has no splits, so all of it is scored. If the model trained on it, use --split={HELD_OUT}.")
    checks.check_classes(pairs, labels, findings, surveyed.path, training=False)
    unlabelled = bool(pairs) and not checks.class_pixels(pairs, labels).any()
    return Split(_samples(pairs), findings, notes, functools.partial(read_pair, labels), unlabelled)


def list_images(settings: ConfigDict, split: str) -> tuple[list[str], list[str]]:
    """Every image of a split, with a mask or without, and the masks that they have."""
    dataset = find_dataset(settings.path, settings.root)
    listing = dataset.splits[_split_to_score(dataset, split)]()
    faults = [problem for problem in listing.problems if problem.kind != NO_MASK]
    if faults:
        raise Refusal(
            f"a submission needs every image of the split, and {len(faults):,} are at fault. First: {faults[0]}"
        )
    images = [sample.image for sample in listing.samples] + [problem.file for problem in listing.problems]
    if not images:
        raise Refusal(f"the {split} split ({listing.path}) has no images. Check --dataset_path.")
    return images, [sample.mask for sample in listing.samples]


def read_pair(labels: Labels, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
    """The (H, W, 3) uint8 image and the (H, W) int32 mask of classes or `labels.ignore_index`.

    Raises BadFile if a file has broken or changed since it was checked.
    """
    image = read_image(sample.image)
    mask = read_mask(sample.mask)
    for path, (height, width) in (sample.image, image.shape[:2]), (sample.mask, mask.values.shape):
        if (height, width) != (sample.height, sample.width):
            reason = f"it is now {width} x {height}, but was {sample.width} x {sample.height} when checked."
            raise BadFile(path, "size mismatch", reason)
    classes = labels.lookup(mask.values, mask.palette)
    if classes.min() == UNKNOWN:
        stray = checks.list_values(*np.unique(mask.values[classes == UNKNOWN], return_counts=True))
        raise BadFile(sample.mask, "label out of range", f"it now has {stray}, outside {checks.expected(labels)}.")
    classes[classes == VOID] = labels.ignore_index
    return image, classes


def describe(data: SceneData) -> list[str]:
    """Image sizes, class shares and suggested weights, as lines to print."""
    facts = data.findings.facts
    if not facts["sizes"]:
        return []
    sizes = ", ".join(f"{size} ({number:,})" for size, number in facts["sizes"].items())
    others = facts["distinct_sizes"] - len(facts["sizes"])
    if others:
        sizes += f" and {others:,} more"
    width = max(len("class"), *map(len, data.labels.names))
    lines = [
        f"Sizes (width x height): {sizes}",
        f"Ignored: {facts['ignored_share']:.1%} of the training pixels. The rest, by class:",
        f"  {'id':>4}  {'class':<{width}}  {'share':>7}  suggested weight",
    ]
    for number, (name, share) in enumerate(facts["class_shares"].items()):
        if share:
            lines.append(f"  {number:>4}  {name:<{width}}  {share:>7.2%}  {facts['suggested_weights'][name]:.2f}")
    return lines


def _training_split(dataset: Dataset) -> str | None:
    return next((name for name in ("train", UNSPLIT, "trainval") if name in dataset.splits), None)


def _split_to_score(dataset: Dataset, split: str) -> str:
    choices = {name: name for name in dataset.splits}
    training = _training_split(dataset)
    if training and "val" not in choices:
        choices[HELD_OUT] = training
    name = split_named(split) or split.lower()
    if name in choices:
        return choices[name]
    if UNSPLIT in choices and name == "val":  # The default, which a folder of test images must satisfy.
        return UNSPLIT
    raise Refusal(f"{dataset.folder} has no split {split!r}. Give --split one of: {', '.join(choices)}.")


def _survey(dataset: Dataset, name: str) -> _Surveyed:
    listing = dataset.splits[name]()
    if not listing.samples and not listing.problems:
        raise Refusal(f"the {name} split ({listing.path}) has no images. Add some, or remove it.")
    pairs, problems = survey(listing.samples, f"Checking {name}")
    return _Surveyed(dataclasses.replace(listing, problems=listing.problems + problems), pairs)


def _check(
    splits: dict[str, _Surveyed], labels: Labels, max_unusable: float, *, training: bool
) -> tuple[dict[str, list[Pair]], Findings]:
    """Each split's usable pairs, and the findings on all of them."""
    findings = Findings()
    for split in splits.values():
        listing = split.listing
        findings.problems += listing.problems
        findings.warnings += listing.warnings
        findings.limit_unusable(split.path, listing.problems, len(split.pairs) + len(listing.problems), max_unusable)
    pairs = [pair for split in splits.values() for pair in split.pairs]
    stray = checks.check_labels(pairs, labels, findings, training=training)
    usable = {name: [pair for pair in split.pairs if pair not in stray] for name, split in splits.items()}
    checks.check_images(usable, findings)
    findings.usable = len(pairs) - len(stray)
    return usable, findings


def _notes(splits: dict[str, _Surveyed], usable: dict[str, list[Pair]]) -> list[str]:
    notes = []
    for name, pairs in usable.items():
        notes.append(f"{name.capitalize()}: {count(len(pairs), 'pair')} from {splits[name].listing.source}")
    turned = sum(pair.turned for pairs in usable.values() for pair in pairs)
    if turned:
        notes.append(f"EXIF tags turn {count(turned, 'image')}. Their masks are taken to match them as viewed.")
    return notes


def _hold_out(pairs: list[Pair], fraction: float) -> tuple[list[Pair], list[Pair]]:
    """(train, dev), chosen by the images' bytes: so alike on any machine, and copies stay on one side."""
    digests = sorted({pair.digest for pair in pairs})
    held = set(digests[: int(len(digests) * fraction + 1e-9)])
    return [pair for pair in pairs if pair.digest not in held], [pair for pair in pairs if pair.digest in held]


def _samples(pairs: list[Pair]) -> list[Sample]:
    return [pair.sample for pair in pairs]


def _with_pixels(pair: Pair, labels: Labels) -> Sample:
    pixels = checks.class_pixels([pair], labels)
    return dataclasses.replace(pair.sample, pixels=tuple(pixels.tolist()))


def _facts(train: list[Pair], dev: list[Pair], labels: Labels) -> dict[str, Any]:
    pixels = checks.class_pixels(train, labels)
    shares = pixels / max(pixels.sum(), 1)
    sizes = collections.Counter(f"{pair.sample.width}x{pair.sample.height}" for pair in train + dev)
    area = sum(pair.sample.height * pair.sample.width for pair in train)
    return {
        "train_images": len(train),
        "dev_images": len(dev),
        "num_classes": len(labels.names),
        "sizes": dict(sizes.most_common(5)),
        "distinct_sizes": len(sizes),
        "ignored_share": (area - int(pixels.sum())) / max(area, 1),
        "class_shares": dict(zip(labels.names, shares.tolist(), strict=True)),
        "suggested_weights": dict(zip(labels.names, enet(shares).round(3).tolist(), strict=True)),
    }
