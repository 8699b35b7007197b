"""The checked pairs that a run trains and scores on."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np
from ml_collections import ConfigDict

from common.data.findings import Findings
from common.io.console import count
from common.io.errors import Refusal
from segmentation.data import overview, reading
from segmentation.data.reading import PairReader
from segmentation.data.unlabelled import check_folder, keep_labelled, warn_of_dev_images
from segmentation.datasets import checks, globs
from segmentation.datasets.annotations import classes as shape_classes
from segmentation.datasets.label_maps import adapt_labels, choose_labels
from segmentation.datasets.layouts import Dataset, find_dataset, from_globs
from segmentation.datasets.multi_label import checks as layer_checks
from segmentation.datasets.multi_label import classes as layer_classes
from segmentation.datasets.multi_label.overlaps import describe_overlaps
from segmentation.datasets.sample import NO_IMAGE, NO_MASK, UNSPLIT, Listing, Sample, split_named
from segmentation.datasets.survey import Pair, survey
from segmentation.images.bands import RGB, Bands
from segmentation.images.labels import Labels

HELD_OUT = "held_out"  # The split that training makes of a data set with no val.

Reader = Callable[[Sample], tuple[np.ndarray, np.ndarray]]


@dataclasses.dataclass(frozen=True)
class SceneData:
    train: list[Sample]
    dev: list[Sample]
    labels: Labels
    findings: Findings
    notes: list[str]  # For the start-up summary: what was found, held out or inferred.
    read: PairReader
    bands: Bands = RGB
    unlabelled: list[Sample] = dataclasses.field(default_factory=list)  # Training reads only their images.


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

    def fitting(self, bands: Bands, *, training: bool) -> "_Surveyed":
        """Without the images that a model of these bands can't take."""
        pairs, problems = reading.fitting(bands, self.pairs, training=training)
        return _Surveyed(dataclasses.replace(self.listing, problems=self.listing.problems + problems), pairs)


def load_data(settings: ConfigDict, *, hold_out: bool = True, count_pixels: bool = False) -> SceneData:
    """Checks the train and val splits that `settings`, a `config.data`, names, and any unlabelled images.

    It raises only if they can't be read at all. What should stop training is in `findings.refusals`.
    With `count_pixels`, each training sample has its `pixels`.
    """
    dataset = _dataset(settings, settings.multi_label)
    no_training = f"{dataset.folder} has no train split, only: {', '.join(dataset.splits)}."
    if hold_out and not _training_split(dataset):
        raise Refusal(no_training)
    training = _training_split(dataset) or next(iter(dataset.splits))  # A lone test split can be checked.
    listings = {name: _list(dataset, name) for name in (training, "val") if name in dataset.splits}
    drawn = None
    are_drawn = _are_drawn(listings)
    if settings.multi_label:
        drawn = layer_classes.for_training(settings, dataset.folder, list(listings.values()))
    elif len(listings[training].problems) > len(listings[training].samples) and has_class_folders(settings):
        raise Refusal(
            f"{listings[training].path} has several masks for an image. If each is one class's, add --multi_label.\n"
            f"  If not, name the masks to use. {globs.suggestions(dataset.folder)}"
        )
    elif are_drawn:
        drawn = shape_classes.for_training(settings, dataset.folder, list(listings.values()))
    values = drawn.values if drawn else {}
    bands = Bands.from_settings(settings)
    splits = {name: _survey(listing, name, bands, values, settings.multi_label) for name, listing in listings.items()}
    val_pairs = splits["val"].pairs if "val" in splits else []
    bands = reading.choose_form(bands, splits[training].pairs, val_pairs, settings.max_unusable)
    splits = {name: split.fitting(bands, training=True) for name, split in splits.items()}
    pairs = [pair for split in splits.values() for pair in split.pairs]
    labels, label_notes = (drawn.labels, drawn.notes) if drawn else choose_labels(settings, dataset.folder, pairs)
    if settings.multi_label:
        labels, table_notes = layer_classes.with_table(labels, settings.label_map, settings.ignore_index, pairs)
        label_notes += table_notes
    elif are_drawn:
        label_notes += describe_overlaps(pairs, values, labels.ignore_index)
    usable, findings = _check(dataset, splits, labels, bands, settings.max_unusable, training=True)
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
    train, unlabelled = keep_labelled(train, settings.labelled_images)
    if unlabelled:
        notes.append(f"config.data.labelled_images sets aside the masks of {count(len(unlabelled), 'training image')}.")
    _check_classes(train, labels, findings, splits[training].path, training=True)
    _check_classes(dev, labels, findings, splits.get("val", splits[training]).path, training=False)
    bands = reading.measure(bands, train or dev)  # A check shows dev examples even if it refuses all of train.
    notes = [*overview.describe_bands(bands, pairs), *notes]
    findings.facts = overview.facts_of(train, dev, labels, bands)
    if settings.unlabelled:
        masks = [file for listing in listings.values() for sample in listing.samples for file in sample.files[1:]]
        found = check_folder(settings.unlabelled, bands, masks, findings, settings.max_unusable)
        notes.append(f"Unlabelled: {count(len(found), 'image')} from {settings.unlabelled}")
        findings.unlabelled = len(found)
        digests = {pair.digest for pair in found}
        unlabelled = found + [pair for pair in unlabelled if pair.digest not in digests]
    if unlabelled:
        warn_of_dev_images(unlabelled, dev, findings)
        findings.facts["unlabelled_images"] = len(unlabelled)
    if lacks_dev and not dev:
        dev = train
    samples = [_with_pixels(pair, labels) for pair in train] if count_pixels else _samples(train)
    read = PairReader(labels, bands, values)
    return SceneData(samples, _samples(dev), labels, findings, notes, read, bands, _samples(unlabelled))


def load_split(
    settings: ConfigDict, split: str, labels: Labels, label_map: str = "auto", bands: Bands | None = None
) -> Split:
    """Checks one split of the data set that `settings`, a `config.data`, names, against a trained model's `labels`.

    `label_map` says how these masks store the classes. "auto" is as in training, unless they plainly differ.
    `bands` are the model's, unless it reads RGB.
    """
    dataset = _dataset(settings, labels.multi_label)
    name = _split_to_score(dataset, split)
    listing = _list(dataset, name)
    bands = bands or Bands.from_settings(settings)
    drawn = None
    if labels.multi_label:
        drawn = layer_classes.for_model(labels, label_map, dataset.folder, listing)
    elif listing.is_drawn:
        drawn = shape_classes.for_model(labels, label_map, dataset.folder, [listing])
    values = drawn.values if drawn else {}
    surveyed = _survey(listing, name, bands, values, labels.multi_label).fitting(bands, training=False)
    if labels.multi_label:
        label_map = settings.label_map if label_map == "auto" else label_map
        labels, label_notes = layer_classes.with_table(labels, label_map, settings.ignore_index, surveyed.pairs)
    elif drawn:
        labels, _, label_notes = drawn
    else:
        follow_lists = not (settings.trust_layout or settings.class_names)  # As in training.
        labels, label_notes = adapt_labels(
            labels, settings.label_map, label_map, dataset.folder, surveyed.pairs, follow_lists=follow_lists
        )
    usable, findings = _check(dataset, {name: surveyed}, labels, bands, settings.max_unusable, training=False)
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
    _check_classes(pairs, labels, findings, surveyed.path, training=False)
    unlabelled = bool(pairs) and not checks.labelled_pixels(pairs, labels)
    return Split(_samples(pairs), findings, notes, PairReader(labels, bands, values), unlabelled)


def list_images(settings: ConfigDict, split: str) -> tuple[list[str], list[str]]:
    """Every image of a split, with a mask or without, and the masks that they have."""
    dataset = _dataset(settings)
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
    return PairReader(labels)(sample)


def describe(data: SceneData) -> list[str]:
    """Image sizes, class shares and suggested weights, as lines to print."""
    return overview.describe_facts(data.findings.facts)


def has_class_folders(settings: ConfigDict) -> bool:
    """Whether some training image has several masks, which could be those of its classes. It opens no image."""
    try:
        dataset = _dataset(settings, by_class=True)
        training = _training_split(dataset)
        return bool(training and any(len(sample.layers) > 1 for sample in dataset.splits[training]().samples))
    except Refusal:  # Reading the data set will say what is wrong with it.
        return False


def _dataset(settings: ConfigDict, by_class: bool = False) -> Dataset:
    if settings.images or settings.masks:
        return from_globs(settings.images, settings.masks, settings.path or "", by_class=by_class)
    return find_dataset(settings.path, settings.root, trust_layout=settings.trust_layout, by_class=by_class)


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


def _list(dataset: Dataset, name: str) -> Listing:
    listing = dataset.splits[name]()
    if not listing.samples and not listing.problems:
        raise Refusal(f"the {name} split ({listing.path}) has no images. Add some, or remove it.")
    return listing


def _are_drawn(listings: Mapping[str, Listing]) -> bool:
    kinds = {listing.is_drawn: listing.path for listing in listings.values() if listing.samples}
    if len(kinds) > 1:
        raise Refusal(f"{kinds[True]} has shapes, but {kinds[False]} has masks. Export every split in one format.")
    return True in kinds


def _survey(listing: Listing, name: str, bands: Bands, values: Mapping[str, int], multi_label: bool) -> _Surveyed:
    pairs, problems = survey(listing.samples, f"Checking {name}", bands, values, multi_label)
    return _Surveyed(dataclasses.replace(listing, problems=listing.problems + problems), pairs)


def _check(
    dataset: Dataset, splits: dict[str, _Surveyed], labels: Labels, bands: Bands, max_unusable: float, *, training: bool
) -> tuple[dict[str, list[Pair]], Findings]:
    """Each split's usable pairs, and the findings on all of them."""
    findings = Findings()
    for split in splits.values():
        listing = split.listing
        findings.problems += listing.problems
        findings.warnings += listing.warnings
        findings.limit_unusable(split.path, listing.problems, len(split.pairs) + len(listing.problems), max_unusable)
    pairs = [pair for split in splits.values() for pair in split.pairs]
    unpaired = sum(problem.kind in (NO_MASK, NO_IMAGE) for problem in findings.problems)
    if findings.refusals and unpaired > len(pairs):
        findings.refusals[0] += f"\n  Their names don't pair. {globs.suggestions(dataset.folder)}"
    check_labels = layer_checks.check_labels if labels.multi_label else checks.check_labels
    stray = check_labels(pairs, labels, findings, training=training)
    usable = {name: [pair for pair in split.pairs if pair not in stray] for name, split in splits.items()}
    checks.check_images(usable, findings, as_rgb=not bands.form)
    findings.usable = len(pairs) - len(stray)
    return usable, findings


def _check_classes(pairs: list[Pair], labels: Labels, findings: Findings, source: str, *, training: bool) -> None:
    check = layer_checks.check_classes if labels.multi_label else checks.check_classes
    check(pairs, labels, findings, source, training=training)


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
