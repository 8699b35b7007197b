"""Splits a table's lines into rows and cells."""

import csv
import re
from collections.abc import Iterable, Iterator

from asr.corpus.utterance import AUDIO_SUFFIXES

DELIMITERS = "\t|;,"  # Those that a transcript is least likely to hold come first.

_MAX_ROW_LINES = 20
_AUDIO_CELL = re.compile(rf"(?:{'|'.join(map(re.escape, AUDIO_SUFFIXES))})\"? *(?:[{DELIMITERS}]|$)", re.I)


def is_title(line: str) -> bool:
    return not _AUDIO_CELL.search(line) and set(line.rstrip(DELIMITERS)).isdisjoint(DELIMITERS)


def join_rows(lines: Iterable[tuple[int, str]], delimiter: str) -> Iterator[tuple[int, str]]:
    """Joins the lines of a cell that is quoted over several.

    Common Voice leaves quotes unescaped and unpaired, so a CSV parser given the whole file would fold
    many rows into one transcript. Here no row takes in a line that names a second audio file.
    """
    held: list[tuple[int, str]] = []
    for number, line in lines:
        if held and (len(held) == _MAX_ROW_LINES or _starts_row(line, held[0][1], delimiter)):
            yield from held
            held = []
        held.append((number, line))
        row = " ".join(text for _, text in held)
        if not _ends_in_quotes(row, delimiter):
            yield held[0][0], row
            held = []
    yield from held


def _starts_row(line: str, opening: str, delimiter: str) -> bool:
    """Whether `line` is a row of its own, and not more of the row whose first line is `opening`."""
    named = [bool(_AUDIO_CELL.search(text)) for text in (opening, line)]
    return all(named) if any(named) else line.count(delimiter) == opening.count(delimiter) > 0


def _ends_in_quotes(row: str, delimiter: str) -> bool:
    return row.count('"') % 2 == 1 and (row.startswith('"') or f'{delimiter}"' in row)


def cells_of(row: str, delimiter: str) -> list[str]:
    if '"' in row:
        try:
            return next(csv.reader([row], delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error:
            pass  # The quotes are the transcript's own.
    return row.split(delimiter)
