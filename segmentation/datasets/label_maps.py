"""Works out the classes and the label map, from the settings and from what the masks hold."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from common.io.errors import Refusal, suggest
from segmentation.datasets import published
from segmentation.datasets.class_lists import ClassList, find_class_list, read_class_list
from segmentation.datasets.colour_tables import USUAL_NAMES, read_colour_table
from segmentation.datasets.published import PUBLISHED
from segmentation.datasets.survey import Pair, look_smoothed, pixels_by_value
from segmentation.images.files import COLOUR, is_colour
from segmentation.images.labels import VOID, Labels

MAX_CLASSES = 65_535

TWO_CLASSES = {
    "binary": {0: 0, 1: 1, 0xFF: 1, 0xFFFF: 1},
    "threshold": {COLOUR | grey * 0x010101: int(grey > 127) for grey in range(256)},
}
NAMES = ("auto", "none", "zero_is_void", *TWO_CLASSES, *PUBLISHED)


def choose_labels(data: ConfigDict, folder: Path, pairs: list[Pair]) -> tuple[Labels, list[str]]:
    """The labels for training on `pairs` under the settings `config.data`, and notes on how they came."""
    names = given_names(data)
    given = data.num_classes or len(names)
    name = data.label_map
    notes: list[str] = []
    if name == "auto" and not data.get("trust_layout"):
        own, notes = _own_classes(folder, pairs, given, data.ignore_index)
        if own:
            if names != own.names and set(names) == set(own.names):
                notes.append("config.data.class_names has them in another order, and it is the one that is followed.")
            return dataclasses.replace(own, names=names or own.names), notes
    if name == "auto":
        name = _usual_table(folder, pairs) or _published_name(pairs, given)
    if name in PUBLISHED and given not in (0, len(PUBLISHED[name].names)):
        notes.append(f"The {name} label map has {len(PUBLISHED[name].names)} classes, not {given}, so it is not used.")
        name = "none"
    if name == "camvid" and given and _published_name(pairs, given) != name and not pixels_by_value(pairs)[given]:
        notes.append("These masks have neither CamVid's names nor its void label, so its label map is not used.")
        name = "none"
    if name == "cityscapes" and _hold_train_ids(pairs):
        name = "cityscapes_train_ids"
    labels = _with_ignore_index(_label_map(name, given, data.ignore_index, folder, pairs), data.ignore_index)
    if name != "none":
        notes.append(f"Masks are read with the label map {name}: {len(labels.names)} classes.")
    if not given and name in ("none", "zero_is_void"):
        notes.append(f"{len(labels.names)} classes were inferred from the masks. --num_classes sets the number.")
    if labels.ignore_index != data.ignore_index:
        notes.append(f"--ignore_index={data.ignore_index} drops no class: the label map says what is ignored.")
    return dataclasses.replace(labels, names=names or labels.names), notes


def adapt_labels(
    labels: Labels, trained_with: str, name: str, folder: Path, pairs: list[Pair], *, follow_lists: bool = True
) -> tuple[Labels, list[str]]:
    """A trained model's `labels`, set to read masks that may be stored unlike those that it learned from.

    `trained_with` is the label map in its config, and `name` the one asked for now.
    With `follow_lists`, a list of its classes beside the masks may give them another order.
    """
    count = len(labels.names)
    found = None
    if name == "auto":
        own, notes = _own_classes(folder, pairs, count, labels.ignore_index)
        if not own or set(own.names) != set(labels.names):
            name = "" if trained_with == "none" and _fit(labels, pairs) else _other_map(labels, pairs)
        elif own.names != labels.names and not follow_lists:
            return labels, ["A class list has these classes in another order. To follow it, give it as --label_map."]
        elif own.names == labels.names and _counts_from_one(labels) and _fit(labels, pairs):
            return labels, []  # Bare names would be counted from 0, if these masks lack the last class.
        else:
            found = own
            note = notes[-1]
    if not name:
        return labels, []
    if not found:
        found = _label_map(name, count, labels.ignore_index, folder, pairs)
        note = f"These masks are read with the label map {name}."
    if len(found.names) != count:
        raise Refusal(f"the label map {name} has {len(found.names)} classes, but the model has {count}.")
    table = found.table
    if found.names != labels.names and set(found.names) == set(labels.names):  # The same classes in another order.
        table = table or {number: number for number in range(count)}
        table = {v: to if to == VOID else labels.names.index(found.names[to]) for v, to in table.items()}
    if table:  # A class that training ignored stays ignored.
        table = {value: VOID if to == labels.ignore_index else to for value, to in table.items()}
        table = _with_ignore_index(dataclasses.replace(labels, table=table), labels.ignore_index).table
    if table == labels.table:
        return labels, []
    return dataclasses.replace(labels, table=table), [note]


def given_names(data: ConfigDict) -> tuple[str, ...]:
    """The names that the user gave, once they and the numbers beside them are found sound."""
    names = tuple(map(str, data.class_names))
    count = data.num_classes or len(names)
    if count and not 2 <= count <= MAX_CLASSES:
        raise Refusal(f"--num_classes can't be {count}. Count the background too: 2 to {MAX_CLASSES:,}.")
    if names and len(names) != count:
        raise Refusal(f"config.data.class_names has {len(names)} names, but --num_classes is {count}.")
    repeated = [name for number, name in enumerate(names) if name in names[:number]]
    if repeated:
        raise Refusal(f"config.data.class_names has {repeated[0]!r} twice. Give each class its own name.")
    if abs(data.ignore_index) >= COLOUR:
        raise Refusal(f"--ignore_index can't be {data.ignore_index}: keep it within ±{COLOUR - 1:,}.")
    return names


def _label_map(name: str, given: int, ignore_index: int, folder: Path, pairs: list[Pair]) -> Labels:
    """`given` is the number of classes asked for, or 0."""
    if name in PUBLISHED:
        return PUBLISHED[name]
    if name in ("none", "zero_is_void"):
        first = int(name == "zero_is_void")
        count = given or max(_highest_class(pairs, ignore_index) + 1 - first, 2)
        table = {0: VOID} | {number + 1: number for number in range(count)} if first else None
        return Labels(tuple(map(str, range(count))), ignore_index, table)
    if name in TWO_CLASSES:
        labels = Labels(("background", "foreground"), table=TWO_CLASSES[name])
    else:
        labels = _from_file(table_file(name, folder), given, ignore_index, pairs)
    if given not in (0, len(labels.names)):
        raise Refusal(f"the label map {name} has {len(labels.names)} classes, but {given} are asked for.")
    return labels


def _from_file(path: Path, given: int, ignore_index: int, pairs: list[Pair]) -> Labels:
    """A colour table goes by the masks' colours, unless they are grey and hold the numbers of its rows."""
    listed = read_class_list(path)
    labels = _listed_labels(listed, pairs, given, ignore_index)
    if listed.colours:
        are_numbers = all(pair.palette is None for pair in pairs)
        return labels if labels and are_numbers else read_colour_table(path, given, ignore_index)
    labels = labels or listed.for_masks([0], ignore_index)  # The checks will name the masks that don't fit.
    if not labels:
        raise Refusal(f"{path} is not a table of two or more classes that starts at 0 or has a background.")
    return labels


def _listed_labels(listed: ClassList, pairs: list[Pair], given: int, ignore_index: int) -> Labels | None:
    """None unless the list explains every value in the masks."""
    if listed.colours:
        by_colour = read_colour_table(listed.path, given, ignore_index)
        if _fit(by_colour, pairs):
            return by_colour
    return listed.for_masks(pixels_by_value(pairs), ignore_index)


def _own_classes(folder: Path, pairs: list[Pair], given: int, ignore_index: int) -> tuple[Labels | None, list[str]]:
    """Those of a list that came with the masks, if it is theirs. The last note says so."""
    if not pairs or _usual_table(folder, pairs):
        return None, []
    listed, notes = find_class_list(folder, (pair.sample.mask for pair in pairs))
    if not listed:
        return None, notes
    labels = _listed_labels(listed, pairs, given, ignore_index)
    public = _published_name(pairs, given)
    if public in PUBLISHED and published.has_most_classes(public, listed.names.values()):
        return None, notes  # The public set's own list, which may be of another numbering than these masks.
    if not labels:
        return None, [*notes, f"{listed.path} is not used, since the masks hold values that it doesn't list."]
    if given not in (0, len(labels.names)):
        return None, [*notes, f"{listed.path} is not used, since it has {len(labels.names)} classes, not {given}."]
    notes.append(f"The {len(labels.names)} classes are from {listed.path}.")
    return _with_ignore_index(labels, ignore_index), notes


def table_file(name: str, folder: Path) -> Path:
    for path in folder / name, Path(name).expanduser():
        if path.is_file():
            return path
    raise Refusal(f"the label map {name!r} is not a file, nor a name that Keel knows. {suggest(name, NAMES)}")


def _with_ignore_index(labels: Labels, ignore_index: int) -> Labels:
    """`ignore_index` is a value in the mask files, so it never drops a class that the map renumbered.

    ADE20K's users say 0, meaning the files' 0. That must not drop class 0, which the files call 1.
    """
    if labels.table is None:
        return labels
    table = dict(labels.table)
    count = len(labels.names)
    if table.get(ignore_index) == ignore_index:
        table[ignore_index] = VOID
        return dataclasses.replace(labels, ignore_index=ignore_index, table=table)
    if not labels.by_colour:
        table.setdefault(ignore_index, VOID)
    outside = max(255, count) if 0 <= ignore_index < count else ignore_index
    return dataclasses.replace(labels, ignore_index=outside, table=table)


def _highest_class(pairs: list[Pair], ignore_index: int) -> int:
    """The highest value that is credibly a class. The checks then report any above it, with a fix."""
    pixels = pixels_by_value(pair for pair in pairs if not pair.lossy)
    if published.look_like_label_ids(pixels):
        return 18
    if look_smoothed(pairs):
        return 1
    values = sorted(value for value in pixels if 0 <= value < MAX_CLASSES and value != ignore_index)
    # A few far-flung values, such as 0, 128 and 255, are grey levels and not the last of 256 classes.
    return max((value for rank, value in enumerate(values, 1) if value < max(32, 4 * rank)), default=0)


def _in_colour(pairs: list[Pair]) -> bool:
    return any(is_colour(value) for pair in pairs for value in pair.values[:1])


def _usual_table(folder: Path, pairs: list[Pair]) -> str:
    return next((name for name in USUAL_NAMES if (folder / name).is_file()), "") if _in_colour(pairs) else ""


def _published_name(pairs: list[Pair], given: int) -> str:
    """The public data set that the masks are from, or "none"."""
    if not pairs or _in_colour(pairs):
        return "none"
    pixels = pixels_by_value(pairs)
    named = {
        name: sum(bool(pattern.search(pair.sample.mask)) for pair in pairs)
        for name, pattern in published.OWN_NAMES.items()
    }
    if named["cityscapes"] and named["cityscapes_train_ids"]:
        raise Refusal(
            f"{named['cityscapes']:,} masks are Cityscapes labelIds and {named['cityscapes_train_ids']:,} "
            "are labelTrainIds, which number the classes differently. Use one kind for every split."
        )
    # ADE20K has no 255. Masks that do were renumbered from 0 by another toolkit, and keep their names.
    candidates = [name for name in PUBLISHED if not (name == "ade20k" and 255 in pixels)]
    for name in candidates:
        if named[name] == len(pairs):
            return name
    highest = max(pixels.keys() - {255}, default=0)
    for name, pattern in published.OWN_FOLDERS.items():
        last = max(value for value in PUBLISHED[name].table or () if value < 255)
        fits = given == len(PUBLISHED[name].names) if given else highest == last
        if name in candidates and fits and all(pattern.search(pair.sample.mask) for pair in pairs):
            return name
    return "none"


def _hold_train_ids(pairs: list[Pair]) -> bool:
    if all(published.OWN_NAMES["cityscapes"].search(pair.sample.mask) for pair in pairs):
        return False
    pixels = pixels_by_value(pairs)
    return _published_name(pairs, 0) == "cityscapes_train_ids" or published.look_like_train_ids(pixels)


def _other_map(labels: Labels, pairs: list[Pair]) -> str:
    """The label map that these masks need, or "" if it is the one that the model was trained with."""
    if not pairs or _in_colour(pairs):
        return ""
    count = len(labels.names)
    pixels = pixels_by_value(pairs)
    name = _published_name(pairs, count)
    if name in PUBLISHED and len(PUBLISHED[name].names) == count:
        return "cityscapes_train_ids" if name == "cityscapes" and _hold_train_ids(pairs) else name
    if count == 150 and 255 in pixels and published.OWN_NAMES["ade20k"].search(pairs[0].sample.mask):
        return "none"
    if count == 19 and published.look_like_label_ids(pixels):
        return "cityscapes"
    if _reads_label_ids(labels.table) and published.look_like_train_ids(pixels):
        return "cityscapes_train_ids"
    if labels.by_colour and (not _fit(labels, pairs) or (count == 2 and _hold_zero_and_one(pairs))):
        return "none"
    return ""


def _counts_from_one(labels: Labels) -> bool:
    numbers = np.arange(len(labels.names))
    return bool((labels.lookup(numbers + 1) == numbers).all())


def _reads_label_ids(table: Mapping[int, int] | None) -> bool:
    return table is not None and table.items() >= dict(PUBLISHED["cityscapes"].table or {}).items()


def _hold_zero_and_one(pairs: list[Pair]) -> bool:
    """Whether the masks are class numbers, which would all look black."""
    return pixels_by_value(pair for pair in pairs if pair.palette is None).keys() == {0, 1}


def _fit(labels: Labels, pairs: list[Pair]) -> bool:
    """Whether every value in the masks is a class or is ignored."""
    return all((labels.lookup(pair.values, pair.palette) >= VOID).all() for pair in pairs)
