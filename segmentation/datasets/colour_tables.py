"""Files that give each class the colour that it has in the masks."""

import csv
import dataclasses
import json
import re
import unicodedata
from pathlib import Path

from common.data.lists import read_lines
from common.io.errors import Refusal
from segmentation.images.files import COLOUR, show_value
from segmentation.images.labels import VOID, Labels

USUAL_NAMES = ("class_dict.csv", "label_colors.txt", "labelmap.txt", "colours.txt", "colors.txt")
VOID_NAME = re.compile(r"_*(void|ignored?|unlabell?ed)_*", re.I)

_DELIMITERS = ",;|\t"
_MAX_LINE = 10_000
_HEX = re.compile(r"#([0-9a-f]{2})([0-9a-f]{2})([0-9a-f]{2})\b", re.I)
_NUMBER = re.compile(r"-?[0-9]{1,9}(\.0+)?")
_COLUMNS = {
    "name": re.compile(r"(class|label|category)?[ _]?name|class|label|category"),
    "id": re.compile(r"(class|label|category)?[ _]?(id|index|number)"),
    "red": re.compile("r|red"),
    "green": re.compile("g|green"),
    "blue": re.compile("b|blue"),
}
_FORM = "Give each line a class and its colour in 0..255, as `road 128 64 128` or `road #804080`."


@dataclasses.dataclass(frozen=True)
class _Row:
    where: str
    name: str
    numbers: list[int]  # Red, green and blue, with perhaps a class number before or after them.


def read_colour_table(path: Path, num_classes: int = 0, ignore_index: int = 255) -> Labels:
    """Classes in the order of their rows, or of their numbers. Rows with one name are one class.

    A row named void, ignore or unlabelled is ignored, unless `num_classes` counts it or one class is left.
    """
    rows = _rows(path)
    rows = _in_class_order(rows, ignore_index) if rows else []
    every_name = list(dict.fromkeys(row.name for row in rows))
    if len(every_name) < 2:
        raise Refusal(f"{path} is not a table of two or more classes. {_FORM}")
    names = [name for name in every_name if not VOID_NAME.fullmatch(name)]
    if len(names) < 2 or num_classes == len(every_name):
        names = every_name
    table: dict[int, int] = {}
    palette: dict[int, int] = {}
    for row in rows:
        if not all(0 <= channel < 256 for channel in row.numbers):
            raise Refusal(f"{row.where} has the colour {tuple(row.numbers)}. {_FORM}")
        colour = int.from_bytes(bytes(row.numbers))
        number = names.index(row.name) if row.name in names else VOID
        if table.setdefault(COLOUR | colour, number) != number:
            raise Refusal(
                f"{row.where} gives {row.name} the colour {show_value(COLOUR | colour)}, which an earlier "
                "class has. Masks can't tell them apart: remove one of the rows."
            )
        palette.setdefault(number, colour)
    return Labels(tuple(names), table=table, palette=tuple(palette[number] for number in range(len(names))))


def row_names(path: Path) -> dict[int, str]:
    """Each class by its place in the table, which is its value in a mask of class numbers."""
    return dict(enumerate(dict.fromkeys(row.name for row in _in_class_order(_rows(path), 255))))


def _rows(path: Path) -> list[_Row]:
    rows: list[_Row] = []
    columns: dict[str, int] = {}
    for where, line in _lines(path):
        if len(line) > _MAX_LINE:
            raise Refusal(f"{where} is longer than {_MAX_LINE:,} characters. {_FORM}")
        line = unicodedata.normalize("NFC", line.strip(" "))
        if (line.startswith("#") and not _HEX.match(line)) or not line.strip(_DELIMITERS + '" '):
            continue
        header = _header(line)
        if header:
            columns = header
            continue
        name, numbers = _by_column(line, columns) if columns else _without_header(line)
        expected_lengths = [len(rows[0].numbers)] if rows else [3, 4]
        if len(numbers) in expected_lengths:
            rows.append(_Row(where, name, numbers))
        elif rows or columns or len(numbers) > 1:  # Else it is a title.
            raise Refusal(f"{where} can't be read as a class and its colour: {line[:80]!r}. {_FORM}")
    return rows


def _lines(path: Path) -> list[tuple[str, str]]:
    """(where, text) for each line, or for each member of a JSON object."""
    lines = list(read_lines(path))
    if path.suffix.lower() != ".json":
        return [(f"{path}:{number}", line) for number, line in lines]
    try:
        members = json.loads("\n".join(line for _, line in lines)).items()
    except (ValueError, AttributeError, RecursionError) as error:
        raise Refusal(f'{path} is not a JSON object such as {{"road": [128, 64, 128]}}: {error}.') from error
    return [(f"{path} ({name})", f"{name}\t{json.dumps(colour)}") for name, colour in members]


def _fields(line: str) -> list[str]:
    delimiter = max(_DELIMITERS, key=line.count)
    if delimiter not in line:
        return line.split()
    return [field.strip() for field in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _header(line: str) -> dict[str, int]:
    """The position of each known column, if the line names the three channels."""
    columns: dict[str, int] = {}
    for position, field in enumerate(_fields(line.lower())):
        for column, pattern in _COLUMNS.items():
            if pattern.fullmatch(field):
                columns[column] = position
    return columns if columns.keys() >= {"red", "green", "blue"} else {}


def _by_column(line: str, columns: dict[str, int]) -> tuple[str, list[int]]:
    """A row's name and numbers, or no numbers if one of them is not whole."""
    fields = dict(enumerate(_fields(line)))
    texts = [fields.get(columns[column], "") for column in ("id", "red", "green", "blue") if column in columns]
    others = [text for position, text in fields.items() if text and position not in columns.values()]
    name = fields.get(columns["name"], "") if "name" in columns else " ".join(others)
    if not all(map(_NUMBER.fullmatch, texts)):
        return name, []
    return name, [int(float(text)) for text in texts]


def _without_header(line: str) -> tuple[str, list[int]]:
    """A row's name and numbers. Delimiters keep a number inside a name, as in `zone 1,0,0,9`."""
    line = _HEX.sub(lambda found: " ".join(str(int(part, 16)) for part in found.groups()), line)
    fields = [field.strip("'\"()[] ") for field in re.split(f"[:{_DELIMITERS}]", line)]
    fields = [field for field in fields if field]
    cells = []
    for field in fields:
        parts = [part.strip("'\"()[]") for part in field.split()]
        if len(fields) == 1 or all(map(_NUMBER.fullmatch, parts)):
            cells += parts
        else:
            cells.append(field)
    words = [cell for cell in cells if not _NUMBER.fullmatch(cell)]
    return " ".join(words), [int(float(cell)) for cell in cells if _NUMBER.fullmatch(cell)]


def _in_class_order(rows: list[_Row], ignore_index: int) -> list[_Row]:
    """The rows, each with a name and three numbers."""
    if len(rows[0].numbers) == 3:
        return [dataclasses.replace(row, name=row.name or str(number)) for number, row in enumerate(rows)]
    readings = []
    for column, channels in (0, slice(1, 4)), (3, slice(3)):
        ids = {row.numbers[column] for row in rows} - {ignore_index, VOID}
        if len(ids) > 1 and ids == set(range(len(ids))):
            readings.append((column, channels))
    if len(readings) != 1:
        raise Refusal(
            f"{rows[0].where} has four numbers, and Keel can't tell which is the class: "
            f"one column, the first or the last, must count from 0. {_FORM}"
        )
    [(column, channels)] = readings
    names = {ignore_index: "void", VOID: "void"}
    for row in rows:
        number = row.numbers[column]
        if number not in names:
            names[number] = row.name if row.name and row.name not in names.values() else str(number)
    rows = sorted(rows, key=lambda row: row.numbers[column])
    return [_Row(row.where, names[row.numbers[column]], row.numbers[channels]) for row in rows]
