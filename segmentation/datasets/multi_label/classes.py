"""Works out the classes, and what the values in their masks mean."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from ml_collections import ConfigDict

from common.io.errors import Refusal
from segmentation.datasets.annotations import classes as shape_classes
from segmentation.datasets.annotations.classes import Drawn
from segmentation.datasets.class_lists import BACKGROUND
from segmentation.datasets.label_maps import TWO_CLASSES
from segmentation.datasets.sample import Listing
from segmentation.datasets.survey import Pair
from segmentation.images.labels import VOID, Labels

LABEL_MAPS = "none", *TWO_CLASSES  # Those that one class's masks can be read with.

_IGNORED = 255  # In the layers that training gets, whatever the files have for it.
_PLAIN = {0: 0, 1: 1}


def for_training(data: ConfigDict, folder: Path, listings: Sequence[Listing]) -> Drawn:
    """`data` is `config.data`. The classes are those of shapes with no overlap, less the background."""
    _require_layers(listings)
    is_drawn = any(listing.is_drawn for listing in listings)
    if data.ignore_index in _PLAIN:
        raise Refusal(f"--ignore_index can't be {data.ignore_index} with --multi_label, where 1 is a class and 0 none.")
    if not is_drawn and data.label_map not in ("auto", *LABEL_MAPS):
        raise Refusal(
            f"the label map {data.label_map} is for masks of class numbers. With --multi_label, "
            f"set --config.data.label_map to auto, {', '.join(LABEL_MAPS)}."
        )
    given = [str(name) for name in data.class_names if not BACKGROUND.fullmatch(str(name))]
    exclusive = copy.deepcopy(data)
    exclusive.update(class_names=("background", *given) if given else (), num_classes=0, ignore_index=VOID)
    exclusive.label_map = data.label_map if is_drawn else "none"
    labels, values, notes = shape_classes.for_training(exclusive, folder, listings)
    names = labels.names[1:]
    if data.num_classes not in (0, len(names)):
        raise Refusal(f"the labels have {len(names)} classes, and none is the background. Leave out --num_classes.")
    return Drawn(Labels(names, _IGNORED, _PLAIN, multi_label=True), values, notes)


def for_model(labels: Labels, label_map: str, folder: Path, listing: Listing) -> Drawn:
    """Shapes and folders go to a trained model's classes by name."""
    _require_layers([listing])
    if not listing.is_drawn and label_map not in ("auto", *LABEL_MAPS):
        raise Refusal(f"the model's classes overlap, so --label_map must be auto, {', '.join(LABEL_MAPS)}.")
    exclusive = Labels(("background", *labels.names), VOID)
    _, values, notes = shape_classes.for_model(exclusive, label_map if listing.is_drawn else "none", folder, [listing])
    return Drawn(labels, values, notes)


def with_table(labels: Labels, label_map: str, ignore_index: int, pairs: Sequence[Pair]) -> tuple[Labels, list[str]]:
    """`labels`, set to read these masks, and notes. `ignore_index` is a value in the files."""
    if not any(pair.sample.layers for pair in pairs):
        return dataclasses.replace(labels, table=_PLAIN), []
    name = label_map if label_map in LABEL_MAPS else _label_map_of(pairs, ignore_index, labels.table or {})
    table = dict(TWO_CLASSES.get(name, _PLAIN))
    if name == "none" or (name == "binary" and ignore_index not in table):
        table[ignore_index] = VOID
    meanings = {"none": "1 marks it", "binary": "1, 255 and 65535 mark it", "threshold": "a grey above 127 marks it"}
    ignored = f", and {ignore_index} is ignored" if table.get(ignore_index) == VOID else ""
    return dataclasses.replace(labels, table=table), [f"In a class's masks, {meanings[name]}{ignored}."]


def _label_map_of(pairs: Sequence[Pair], ignore_index: int, trained_with: Mapping[int, int]) -> str:
    """255 marks the class in black and white masks. Beside 1, it is ignored."""
    if ignore_index != 255:
        return "binary"
    layers = [layer for pair in pairs for layer in pair.layers]
    ones = {layer.file for layer in layers if 1 in layer.values}
    whites = {layer.file for layer in layers if 255 in layer.values}
    if ones & whites or (ones and trained_with.get(255) == VOID):
        return "none"
    if ones and whites:
        raise Refusal(
            f"{min(ones)} marks its class with 1, and {min(whites)} has 255, which may mark a class or be ignored.\n"
            "  Set the label map (--config.data.label_map, or evaluate's --label_map) to binary for the first, "
            "or to none for the second."
        )
    return "binary"


def _require_layers(listings: Sequence[Listing]) -> None:
    for listing in listings:
        if not listing.labels and not listing.is_drawn:
            if listing.samples:
                found = f"has one mask for an image, such as {listing.samples[0].mask}."
            else:
                found = f"has none that can be used. First: {listing.problems[0]}"
            raise Refusal(
                f"overlapping classes need shapes, or a folder of masks for each class, and {listing.path} {found}\n"
                "  Lay them out as images/1.jpg with masks/CLASS/1.png, or give --masks one more star than --images, "
                "for the class."
            )
