"""The lists of class names that labelling tools export beside their masks or shapes."""

import csv
import dataclasses
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from common.data.lists import read_lines
from common.io import json_checks
from common.io.errors import Refusal
from segmentation.datasets import colour_tables
from segmentation.datasets.colour_tables import read_colour_table
from segmentation.datasets.sample import class_name
from segmentation.images.files import SUFFIXES
from segmentation.images.labels import VOID, Labels

# In order of preference.
USUAL_NAMES = (
    *("_classes.csv", "class_names.txt", "classes.txt", "classes.csv", "classes.json", "id2label.json"),
    *("data.yaml", "data.yml", "dataset.yaml", "dataset.json", "obj.names", "classes.names", "_darknet.labels"),
    *colour_tables.USUAL_NAMES,
    "labels.txt",
)
BACKGROUND = re.compile(r"_*(background|bg)_*", re.I)
IGNORED = re.compile(r"_*(void|ignored?)_*", re.I)

_MAX_BYTES = 10_000_000
_MOST_FOLDERS = 100  # To look in, where each example has its own.
_DELIMITERS = ",;|\t"
_NUMBER = re.compile(r"-?[0-9]{1,7}(\.0+)?([Ee]\+?0+)?")
_NUMBERED = re.compile(r"(-?[0-9]{1,7})(?:\s*[:=]\s*|\.?\s+)(.+)")
_NUMBERED_LAST = re.compile(r"(.+?)\s*[:=]\s*(-?[0-9]{1,7})")
_COLOUR = re.compile(r"#[0-9a-f]{6}\b|\b\d{1,3}(\.0+)?(\W{1,4}\d{1,3}(\.0+)?\b){2}", re.I)
_HEADING = re.compile(r"(class|label|category)?[ _]?names?|class(es)?|labels?|categor(y|ies)", re.I)
_PICTURE = re.compile(f"({'|'.join(map(re.escape, SUFFIXES))})\\b", re.I)
_FORM = "Give each line a class's name, alone or with its value in the masks: `0, background`."


@dataclasses.dataclass(frozen=True)
class ClassList:
    path: Path
    names: dict[int, str]  # By the value in a mask, or else by the place in the list.
    is_numbered: bool = False  # Whether the file gives the values.
    colours: Labels | None = None  # If it is a colour table.

    def for_masks(self, values: Iterable[int], ignore_index: int) -> Labels | None:
        """The classes of masks that hold `values`. None if they hold one that the list lacks."""
        present = set(values) - {ignore_index}
        names = self.names
        has_background = any(map(BACKGROUND.fullmatch, names.values()))
        if not self.is_numbered and len(names) in present and not has_background:  # It lists only the objects.
            names = {value + 1: name for value, name in names.items()}
        if 0 in present and 0 not in names and not has_background:
            names = {0: "background"} | names
        if not present <= names.keys():
            return None
        kept = {value: name for value, name in sorted(names.items()) if not _is_void(value, name)}
        classes = {name: number for number, name in enumerate(dict.fromkeys(kept.values()))}
        if len(classes) < 2:
            return None
        table = {value: classes[kept[value]] if value in kept else VOID for value in names}
        is_plain = all(value == to or (value, to) == (ignore_index, VOID) for value, to in table.items())
        palette = self.colours.palette if self.colours and self.colours.names == tuple(classes) else ()
        return Labels(tuple(classes), ignore_index, None if is_plain else table, palette)


def find_class_list(folder: Path, files: Iterable[str]) -> tuple[ClassList | None, list[str]]:
    """The list in the data set's `folder` or on the way down to its label `files`, and notes on any passed over."""
    homes = list(dict.fromkeys(file.rpartition("/")[0] for file in files))
    homes = homes[:: max(len(homes) // _MOST_FOLDERS, 1)]
    above = (place for home in map(Path, homes) for place in (home, *home.parents))
    places = dict.fromkeys([folder, *(place for place in above if place.is_relative_to(folder))])
    notes = []
    for name in USUAL_NAMES:
        found = []
        for path in filter(Path.is_file, (place / name for place in places)):
            try:
                found.append(read_class_list(path))
            except Refusal as refusal:
                notes.append(f"Not used as a list of classes: {refusal}")
        for other in found[1:]:
            if other.names != found[0].names:
                raise Refusal(
                    f"{found[0].path} and {other.path} list different classes, so one value would have two meanings. "
                    "Export every split with the same classes."
                )
        if found:
            return found[0], notes
    return None, notes


def read_class_list(path: Path) -> ClassList:
    """A list of names, or a colour table."""
    if path.stat().st_size > _MAX_BYTES:
        raise Refusal(f"{path} is over the limit of {_MAX_BYTES:,} bytes for a list of classes.")
    try:
        if path.suffix.lower() in (".yaml", ".yml"):
            return _from_structure(path, _read_yaml(path))
        if path.suffix.lower() == ".json":
            return _from_json(path)
        return _from_lines(path)
    except (ValueError, csv.Error) as error:
        raise Refusal(f"{path} is not a list of classes: {error}. {_FORM}") from error


def _is_void(value: int, name: str) -> bool:
    """Tools give 0 to the background, even those that call it unlabelled."""
    return value < 0 or bool(IGNORED.fullmatch(name) or (value and colour_tables.VOID_NAME.fullmatch(name)))


def _from_colour_table(path: Path) -> ClassList:
    return ClassList(path, colour_tables.row_names(path), colours=read_colour_table(path))


def _text(path: Path) -> str:
    return "\n".join(line for _, line in read_lines(path))


def _read_yaml(path: Path) -> Any:
    try:
        return yaml.load(_text(path), yaml.BaseLoader)  # Every scalar is text, so a class may be called `no`.
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"it is not YAML ({' '.join(str(error).split())[:120]})") from error


def _from_json(path: Path) -> ClassList:
    contents = json_checks.parse_value(_text(path))
    colours = [one for one in json_checks.children(contents) if isinstance(one, list | str)]
    if isinstance(contents, dict) and sum(bool(_COLOUR.search(str(one))) for one in colours) > 1:
        return _from_colour_table(path)
    return _from_structure(path, contents)


def _from_structure(path: Path, contents: Any) -> ClassList:
    """A list of names, names by number or numbers by name: alone, or under the key that some tool gives them."""
    if isinstance(contents, Mapping):
        keys = [key for key in ("names", "id2label", "labels", "classes") if key in contents]
        contents = contents[keys[0]] if keys else contents
    if isinstance(contents, list):
        return _checked(path, list(enumerate(contents)), is_numbered=False)
    if not isinstance(contents, Mapping) or not all(isinstance(one, str | int) for one in contents.values()):
        raise ValueError("it has no `names`")
    for pairs in contents.items(), [(value, key) for key, value in contents.items()]:
        if all(_NUMBER.fullmatch(str(number)) for number, _ in pairs):
            return _checked(path, [(int(float(number)), name) for number, name in pairs], is_numbered=True)
    raise ValueError("it has no `names`")


def _from_lines(path: Path) -> ClassList:
    lines = [line.strip() for _, line in read_lines(path)]
    if sum(bool(_COLOUR.search(line)) for line in lines) > 1:
        return _from_colour_table(path)
    lines = [line for line in lines if line.strip(_DELIMITERS + '" ') and not line.startswith("#")]
    rows = list(map(_row, lines))
    numbered = [(number, name) for number, name in rows if number is not None]
    first = next((place for place, (number, _) in enumerate(rows) if number is not None), 0)
    if len(numbered) == len(rows) - first and (first == 0 or len(numbered) > 1):  # A title or a header may come first.
        return _checked(path, numbered, is_numbered=True)
    is_table = path.suffix.lower() in (".csv", ".tsv")
    unnamed = [line for line, (_, name) in zip(lines, rows, strict=True) if _NUMBER.fullmatch(name)]
    if is_table and (unnamed or any(len(_cells(line)) > 1 for line in lines)):
        raise ValueError("some of its rows lack a whole number or a name")
    names = [line.strip(_DELIMITERS + '" ') for line in lines]
    if len(names) == 1:
        names = _cells(lines[0])
    if _HEADING.fullmatch(names[0]):
        names = names[1:]
    if names and IGNORED.fullmatch(names[0]) and names[0].startswith("__"):  # LabelMe's, which is -1.
        names = names[1:]
    return _checked(path, list(enumerate(names)), is_numbered=False)


def _cells(line: str) -> list[str]:
    delimiter = max(_DELIMITERS, key=line.count)
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells if cell.strip()]


def _row(line: str) -> tuple[int | None, str]:
    """A line's number, if it has one, and its name."""
    cells = _cells(line)
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    words = [cell for cell in cells if not _NUMBER.fullmatch(cell)]
    if len(cells) == 2 and numbers:
        return int(float(numbers[0])), (words or cells[1:])[0]
    if len(numbers) == 1 and words:
        return int(float(numbers[0])), words[0]
    if numbers and words:
        raise ValueError(f"{line[:60]!r} has several numbers, and any could be the class's")
    text = " ".join(cells)
    leading = _NUMBERED.fullmatch(text)
    if leading:
        return int(leading[1]), leading[2]
    trailing = _NUMBERED_LAST.fullmatch(text[-200:])
    return (int(trailing[2]), trailing[1]) if trailing else (None, text)


def _checked(path: Path, rows: list[tuple[int, Any]], is_numbered: bool) -> ClassList:
    names = {number: class_name(name) for number, name in sorted(rows, key=lambda row: row[0])}
    if not names:
        raise ValueError("it is empty")
    files = [name for name in names.values() if _PICTURE.search(name)]
    if files:
        raise ValueError(f"{files[0][:60]!r} names a file")
    if len(names) < len(rows):
        raise ValueError("two of its classes have the same number")
    return ClassList(path, names, is_numbered)
