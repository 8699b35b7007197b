"""From the labels of shapes to classes. Class 0 is the background, which is whatever no shape covers."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from common.io.errors import Refusal
from segmentation.datasets.class_lists import BACKGROUND, IGNORED, ClassList, find_class_list, read_class_list
from segmentation.datasets.label_maps import MAX_CLASSES, NAMES, given_names, table_file
from segmentation.datasets.sample import Listing
from segmentation.images.labels import Labels

_BINARY = "binary", "threshold"  # Under these label maps, every shape is foreground.


class Drawn(NamedTuple):
    labels: Labels
    values: dict[str, int]  # What each label of a shape is drawn as.
    notes: list[str]


def for_training(data: ConfigDict, folder: Path, listings: Sequence[Listing]) -> Drawn:
    """`data` is `config.data`. Its `class_names` order the classes if they have them all, and else rename them."""
    given = given_names(data)
    meanings, found, notes = _meanings(data.label_map, folder, listings)
    if given and not set(found[1:]) <= set(given):
        if len(given) != len(found):
            raise Refusal(f"config.data.class_names has {len(given)} names, but {_described(found, listings)}.")
        meanings = {label: given[found.index(name)] if name else "" for label, name in meanings.items()}
    elif given and given[0] in found[1:]:
        raise Refusal(f"config.data.class_names starts with {given[0]!r}, but class 0 is the background. Add it first.")
    names = given or found
    if not 2 <= len(names) <= MAX_CLASSES or data.num_classes not in (0, len(names)):
        fix = "Leave out --num_classes." if 2 <= len(names) <= MAX_CLASSES else f"Keel takes 2 to {MAX_CLASSES:,}."
        raise Refusal(f"{_described(names, listings)}. {fix}")
    ignore_index = len(names) if data.ignore_index == 255 < len(names) else data.ignore_index
    labels = Labels(names, ignore_index)
    return Drawn(labels, _values(meanings, found[0], labels), notes)


def for_model(labels: Labels, label_map: str, folder: Path, listings: Sequence[Listing]) -> Drawn:
    """Shapes go to a trained model's classes by name, or in order if either has only numbers for names."""
    if label_map == "auto" and labels.names == ("background", "foreground"):
        label_map = "binary"
    meanings, found, notes = _meanings(label_map, folder, listings)
    unknown = [name for name in meanings.values() if name not in ("", found[0], *labels.names)]
    # Shapes called 1, 2 ... 10 are a numbered model's own classes, though they sort as 1, 10, 2.
    has_own_numbers = set(found[1:]) == set(labels.names[1:])
    if labels.names[0] == "0" and len(found) == len(labels.names) and not has_own_numbers:
        meanings = {label: labels.names[found.index(name)] if name else "" for label, name in meanings.items()}
    elif unknown and found[1] == "class 0" and len(found) <= len(labels.names):
        meanings = {label: labels.names[int(label) + 1] for label in meanings}
    elif unknown:
        raise Refusal(
            f"{listings[0].path} has the class {unknown[0]!r}, and the model has only {_some(labels.names)}.\n"
            "  Rename it, or add --label_map=binary if every shape is the foreground."
        )
    plain = Labels(labels.names, labels.ignore_index, palette=labels.palette)
    return Drawn(plain, _values(meanings, found[0], plain), notes)


def _meanings(
    label_map: str, folder: Path, listings: Sequence[Listing]
) -> tuple[dict[str, str], tuple[str, ...], list[str]]:
    """The class of each label that is used ("" to ignore it), every class in order, and notes."""
    used = {label: file for listing in reversed(listings) for label, file in listing.labels.items()}
    if label_map in _BINARY:
        meanings = {label: _meaning(label) for label in used}
        foreground = {label: "foreground" for label, name in meanings.items() if name not in ("", "background")}
        return meanings | foreground, ("background", "foreground"), ["Every shape is foreground."]
    declared = [name for listing in listings for name in listing.classes]
    notes: list[str] = []
    listed = None
    if label_map not in NAMES:
        listed = read_class_list(table_file(label_map, folder))
    elif label_map != "none" and not declared:
        listed, notes = find_class_list(folder, [str(listing.path) for listing in listings] + list(used.values()))
    if listed:
        notes.append(f"The classes are named in {listed.path}.")
    if any(file.lower().endswith(".txt") for file in used.values()):
        names = _yolo_names(listed, used)
    else:
        names = {name: name for name in (listed.names.values() if listed else declared or sorted(used))}
    strays = sorted(label for label in used if label not in names and _meaning(label) not in ("", "background"))
    if listed and strays:
        raise Refusal(f"{used[strays[0]]} has the class {strays[0]!r}, which {listed.path} lacks. Mend one of them.")
    classes = dict.fromkeys(["background", *filter(None, map(_meaning, names.values()))])
    return {label: _meaning(names.get(label, label)) for label in used}, tuple(classes), notes


def _yolo_names(listed: ClassList | None, used: dict[str, str]) -> dict[str, str]:
    if listed and b"kpt_shape" in listed.path.read_bytes():  # Their lines would pass for polygons.
        raise Refusal(f"{listed.path} says that the labels are key points, not outlines. Export them for segmentation.")
    if listed:
        return {str(number): name for number, name in listed.names.items()}
    highest = max(used, key=int)
    if int(highest) >= MAX_CLASSES:
        raise Refusal(f"{used[highest]} has the class {highest}, over the limit of {MAX_CLASSES:,} classes.")
    return {str(number): f"class {number}" for number in range(int(highest) + 1)}


def _meaning(name: str) -> str:
    if BACKGROUND.fullmatch(name):
        return "background"
    return "" if IGNORED.fullmatch(name) else name


def _values(meanings: dict[str, str], background: str, labels: Labels) -> dict[str, int]:
    numbers = {background: 0} | {name: number for number, name in enumerate(labels.names)}
    return {label: numbers[name] if name else labels.ignore_index for label, name in meanings.items()}


def _described(names: Sequence[str], listings: Sequence[Listing]) -> str:
    return f"the shapes in {listings[0].path} make {len(names):,} with the background: {_some(names)}"


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (" and more" if len(names) > 8 else "")
