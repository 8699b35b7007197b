"""The extra fields of a manifest's line that a recipe names, as the line has them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from common.io.json_checks import Invalid, parse_value


def from_json(names: Sequence[str], *records: Mapping[str, Any]) -> dict[str, Any]:
    """Each from the last of `records` that has it."""
    return {name: record[name] for record in records for name in names if record.get(name) is not None}


def from_cells(names: Sequence[str], row: Mapping[str, str], decimal_commas: bool) -> dict[str, Any]:
    """A cell that is written as a number, or as a list in square brackets, is read as one."""
    if not names:
        return {}
    cells = {column.strip(): cell.strip() for column, cell in row.items()}
    return {name: _parse(cells[name], decimal_commas) for name in names if cells.get(name)}


def _parse(cell: str, decimal_commas: bool) -> Any:
    if re.fullmatch(r"[-+]?\d*\.\d+|[-+]?\d+\.", cell) or (decimal_commas and re.fullmatch(r"-?\d+,\d+", cell)):
        return float(cell.replace(",", "."))
    try:
        value = parse_value(cell)
    except Invalid:
        return cell
    return value if isinstance(value, int | float | list) else cell
