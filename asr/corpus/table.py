"""CSV and TSV, as corpora publish them and as spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from asr.corpus import extras
from asr.corpus.records import NAMES, Records, plain_name, roles
from asr.corpus.utterance import AUDIO_SUFFIXES, Utterance, is_audio_name
from common.data.lists import read_lines
from common.io.console import count
from common.io.errors import Refusal

_DELIMITERS = "\t,;|"
_MAX_TITLE_LINES = 20
_MAX_ROW_LINES = 20
_AUDIO_CELL = re.compile(rf"(?:{'|'.join(map(re.escape, AUDIO_SUFFIXES))})\"? *(?:[{_DELIMITERS}]|$)", re.I)


def read(path: Path, data_root: str, transcribed: bool = True, extra_fields: Sequence[str] = ()) -> Iterator[Utterance]:
    lines = read_lines(path)
    top = list(itertools.islice(lines, _MAX_TITLE_LINES))
    delimiter, header, skip = _layout(path, top, {"audio", "text"} if transcribed else {"audio"})
    stand_in = {} if transcribed else {"text": ""}
    decimal_commas = delimiter != ","
    records = Records(path, data_root, decimal_commas=decimal_commas)
    needed = roles(tuple(header))
    narrowest = 1 + max(header.index(needed[role]) for role in needed if role != "speaker")
    named = 1 + max(index for index, name in enumerate(header) if name.strip())
    widest = 0
    for number, row in _rows(itertools.chain(top[skip:], lines), delimiter):
        where = f"{path}:{number}"
        cells = _cells(row, delimiter)
        if cells == header or not any(map(str.strip, cells)):
            continue
        # Some programs end every row but the header with a delimiter. The first row shows it.
        if not widest:
            ends_in_delimiter = len(cells) == len(header) + 1 and not cells[-1]
            widest = len(cells) if ends_in_delimiter else len(header)
        if narrowest <= len(cells) <= widest and not any(map(str.strip, cells[named:])):
            record = dict(zip(header, cells, strict=False))
            extra = extras.from_cells(extra_fields, record, decimal_commas)
            yield records.utterance(record | stand_in, where).with_extra(extra)
        else:
            file = next((records.locate(cell) for cell in cells if is_audio_name(cell)), str(path))
            size = count(len(cells), "cell")
            reason = f"the row has {size}, not {len(header)}. Quote a cell that holds {delimiter!r}."
            yield Utterance(file, where=where).failed("malformed line", reason)


def _layout(path: Path, top: list[tuple[int, str]], wanted: set[str]) -> tuple[str, list[str], int]:
    """The delimiter, the columns' names, and how many of the `top` lines come before the first row."""
    for (index, (number, line)), delimiter in itertools.product(enumerate(top), _DELIMITERS):
        header = _cells(line, delimiter)
        found = roles(tuple(header))
        if wanted <= found.keys():
            names = [plain_name(name) for name in header]
            for name in found.values():
                if names.count(plain_name(name)) > 1:
                    raise Refusal(f"{path}:{number} has two columns named {name.strip()}. Rename one.")
            return delimiter, header, index + 1
    # A title has one cell. A line with more may be a header that puts something else in the second column.
    titles = len(list(itertools.takewhile(lambda numbered: _is_title(numbered[1]), top)))
    for (_, line), delimiter in itertools.product(top[titles : titles + 1], _DELIMITERS):
        cells = _cells(line, delimiter)
        if len(cells) == 2 and is_audio_name(cells[0].strip()):
            return delimiter, ["audio", "text"], titles
    number, line = top[0]
    if line.count("|") == 2 and (path.parent / "wavs").is_dir():  # LJSpeech.
        return "|", ["audio", "as_printed", "text"], 0
    raise Refusal(
        f"{path} is not a corpus that Keel reads: it has no JSON objects, and no header with an audio "
        f"column ({', '.join(NAMES['audio'][:6])}) and a text column ({', '.join(NAMES['text'][:5])}).\n"
        f"  Line {number} is: {line[:120]!r}\n  If it is a table, add such a header or rename its columns."
    )


def _is_title(line: str) -> bool:
    return not _AUDIO_CELL.search(line) and set(line.rstrip(_DELIMITERS)).isdisjoint(_DELIMITERS)


def _rows(lines: Iterable[tuple[int, str]], delimiter: str) -> Iterator[tuple[int, str]]:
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


def _cells(row: str, delimiter: str) -> list[str]:
    if '"' in row:
        try:
            return next(csv.reader([row], delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error:
            pass  # The quotes are the transcript's own.
    return row.split(delimiter)
