"""Files that give each class the colour that it has in the masks."""

import dataclasses
import json
import re
import unicodedata
from pathlib import Path

from common.errors import Refusal
from common.lists import read_lines
from segmentation.images import COLOUR, show_value
from segmentation.labels import VOID, Labels

USUAL_NAMES = ("class_dict.csv", "label_colors.txt", "labelmap.txt", "colours.txt", "colors.txt")

_VOID_NAME = re.compile(r"_*(void|ignored?|unlabell?ed)_*", re.I)
_HEX = re.compile(r"#([0-9a-f]{2})([0-9a-f]{2})([0-9a-f]{2})\b", re.I)
_NUMBER = re.compile(r"-?[0-9]{1,9}(\.0+)?")
_CHANNELS = {"r": "r", "red": "r", "g": "g", "green": "g", "b": "b", "blue": "b"}
_FORM = "Give each line a class and its colour in 0..255, as `road 128 64 128` or `road #804080`."


@dataclasses.dataclass(frozen=True)
class _Row:
    where: str
    name: str
    numbers: list[int]  # Red, green and blue, with perhaps a class number before or after them.


def read_colour_table(path: Path, num_classes: int = 0, ignore_index: int = 255) -> Labels:
    """Classes in the order of their rows, or of their numbers. Rows with one name are one class.

    A row named void, ignore or unlabelled is ignored, unless `num_classes` counts it.
    """
    rows = _rows(path)
    if len(rows) < 2:
        raise Refusal(f"{path} is not a table of two or more colours. {_FORM}")
    rows = _in_class_order(rows, ignore_index)
    every_name = list(dict.fromkeys(row.name for row in rows))
    names = [name for name in every_name if num_classes == len(every_name) or not _VOID_NAME.fullmatch(name)]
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


def _rows(path: Path) -> list[_Row]:
    rows: list[_Row] = []
    order = "rgb"
    for where, line in _lines(path):
        if line.lstrip().startswith("#") and not _HEX.match(line.lstrip()):
            continue
        cells = _cells(_HEX.sub(lambda found: " ".join(str(int(part, 16)) for part in found.groups()), line))
        numbers = [int(float(cell)) for cell in cells if _NUMBER.fullmatch(cell)]
        words = [cell for cell in cells if not _NUMBER.fullmatch(cell)]
        channels = "".join(_CHANNELS.get(word.lower(), "") for word in words)
        if sorted(channels) == ["b", "g", "r"] and not numbers:
            order = channels
        elif len(numbers) == len(rows[0].numbers if rows else numbers) and len(numbers) in (3, 4):
            rows.append(_Row(where, unicodedata.normalize("NFC", " ".join(words)), numbers))
        elif (rows and cells) or (len(numbers) > 1 and len(words) < 2) or len(numbers) > 4:  # Else a title.
            raise Refusal(f"{where} can't be read as a class and its colour: {line[:80]!r}. {_FORM}")
    if order != "rgb":
        raise Refusal(
            f"{path} has its channels in the order {order.upper()}. Put red, green and blue in that order."
        )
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


def _cells(line: str) -> list[str]:
    """The line's fields. A number is a field of its own, unless delimiters keep it in a name: `zone 1,0,0,9`."""
    fields = [field.strip().strip("'\"()[] ") for field in re.split(r"[,;:|\t]", line)]
    cells = []
    for field in filter(None, fields):
        parts = [part.strip("'\"()[]") for part in field.split()]
        cells += parts if sum(map(bool, fields)) == 1 or all(map(_NUMBER.fullmatch, parts)) else [field]
    return cells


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
