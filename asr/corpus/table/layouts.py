"""Finds a table's delimiter, its header if it has one, and the role of each column."""

import collections
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from asr.corpus.columns import NAMES, SKIP, Columns, family, plain_name, quoted_flag, roles
from asr.corpus.table import companions
from asr.corpus.table.inference import Column, Unclear, audio_columns, infer, spells_out
from asr.corpus.table.rows import DELIMITERS, cells_of, is_title, join_rows
from asr.corpus.utterance import is_audio_name
from common.data.lists import read_lines
from common.io.console import count, log
from common.io.errors import Refusal

MAX_COLUMNS = 1000

_MAX_TITLE_LINES = 20
_TOP_LINES = 60
_FOLDER = re.compile(r"(/|~|\.{1,2}(/|$)|[A-Za-z]:[/\\]).*")

_Lines = list[tuple[int, str]]
Find = Callable[[str], str | None]  # From a name in the list to its audio file, if there is one.


class Layout(NamedTuple):
    delimiter: str
    header: list[str]  # Made up, if the table has none.
    keys: dict[str, str]  # The column of each role.
    skip: int  # The lines before the first row.
    by_name: bool = False  # Whether the header's names gave the roles.
    root: str = ""  # The folder of the audio, if the first line names one, as fairseq's does.


class _Shape(NamedTuple):
    delimiter: str
    width: int
    names: list[str]  # Those of its header. Empty if it has none.
    skip: int


def find_layout(path: Path, columns: Columns, find: Find, transcribed: bool) -> Layout:
    top = list(itertools.islice(read_lines(path), _TOP_LINES))
    named = _named_layout(path, top, columns, {"audio", "text"} if transcribed else {"audio"})
    if named and not _fits(columns, named.header):
        return named  # One --columns serves all of a run's lists, and it may be meant for another.
    if named:
        return _overruled(path, named, columns)

    root = _root(top, find)
    find_in_root = (lambda name: find(f"{root}/{name}")) if root else find
    shape = _shape(path, top, columns, find_in_root)
    header = [f"column {place + 1}" for place in range(shape.width)]
    if len(set(shape.names)) == shape.width and all(map(str.strip, shape.names)):
        header = shape.names
    if columns.places:
        keys = columns.by_place(header)
    else:
        columns.require_names(header, path)
        keys = _inferred(path, shape, header, columns, find_in_root, transcribed)
    if "audio" not in keys:
        raise Refusal(f"--columns gives no column of {path} the role audio. Add it.")
    return Layout(shape.delimiter, header, keys, shape.skip, root=root)


def _named_layout(path: Path, top: _Lines, columns: Columns, wanted: set[str]) -> Layout | None:
    """If there is a header whose names give the `wanted` roles."""
    for (index, (number, line)), delimiter in itertools.product(enumerate(top[:_MAX_TITLE_LINES]), DELIMITERS):
        if line.count(delimiter) > MAX_COLUMNS:
            continue
        header = cells_of(line, delimiter)
        keys = columns.by_name(header)
        if wanted <= {family(role) for role, key in keys.items() if key in header}:
            columns.require_names(header, path)
            names = [plain_name(name) for name in header]
            for name in keys.values():
                if names.count(plain_name(name)) > 1:
                    raise Refusal(f"{path}:{number} has two columns named {name.strip()}. Rename one.")
            return Layout(delimiter, header, keys, index + 1, by_name=True)
    return None


def _fits(columns: Columns, cells: list[str]) -> bool:
    """Whether it has a role for each of `cells`, bar empty ones at the end."""
    size = len(columns.places)
    return 0 < size <= len(cells) and not any(map(str.strip, cells[size:]))


def _overruled(path: Path, named: Layout, columns: Columns) -> Layout:
    """The roles of `--columns`, in the place of those that the header's names give."""
    header = [name if name.strip() else f"column {place + 1}" for place, name in enumerate(named.header)]
    keys = columns.by_place(header)
    if "audio" not in keys:
        raise Refusal(f"--columns gives no column of {path} the role audio. Add it.")
    usual = {key: family(role) for role, key in named.keys.items()}
    for role, key in keys.items():
        if usual.get(key, family(role)) != family(role):
            log.warning(f"--columns reads the column {key.strip()!r} of {path} as its {role}.")
    return Layout(named.delimiter, header, keys, named.skip)


def _root(top: _Lines, find: Find) -> str:
    first = top[0][1].strip()
    if len(top) == 1 or not is_title(first):
        return ""
    first_name = top[1][1].partition("\t")[0]
    is_root = is_audio_name(first_name) and (_FOLDER.fullmatch(first) or find(f"{first}/{first_name}"))
    return first.rstrip("/\\") if is_root and not first_name.startswith("/") else ""


def _shape(path: Path, top: _Lines, columns: Columns, find: Find) -> _Shape:
    """Of the ways to split the `top` lines that give a column of audio, that by which most of it is found."""
    best: tuple[tuple[int, int], _Shape] | None = None
    for delimiter, rows in _splits(top, columns):
        width = len(rows[0])
        audio = audio_columns([Column(cells) for cells in zip(*rows, strict=True)], find)
        if width == len(columns.places) and "audio" in columns.places:
            audio = [columns.places.index("audio")]
        if audio:
            names = [row[audio[0]].strip() for row in rows]
            merit = sum(bool(name and find(name)) for name in names), sum(map(is_audio_name, names))
            if not best or merit > best[0]:
                best = merit, _Shape(delimiter, width, *_heading(top, delimiter, width, has_suffixes=merit[1] > 0))
    if best:
        shape = best[1]
        if columns.places and shape.width != len(columns.places):
            sizes = f"{count(len(columns.places), 'role')}, and {path} has {count(shape.width, 'column')}"
            raise Refusal(f"--columns has {sizes}. Give one for each, with _ for those to skip.")
        return shape

    number, line = next((numbered for numbered in top if not is_title(numbered[1])), top[0])
    raise Refusal(
        f"{path} is not a corpus that Keel reads: it has no JSON objects, no header with an audio column "
        f"({', '.join(NAMES['audio'][:6])}) and a text column ({', '.join(NAMES['text'][:5])}), and no column of "
        f"audio files that can be found, among at most {MAX_COLUMNS:,}.\n  Line {number} is: {line[:120]!r}\n"
        "  If it is a table, say what each column is, as --columns=audio,_,text, and name the folder that holds "
        "the audio files with --data_root."
    )


def _splits(top: _Lines, columns: Columns) -> Iterator[tuple[str, list[list[str]]]]:
    """Each delimiter that splits most lines, with those rows, cut to their usual width. Last, a single column."""
    for delimiter in DELIMITERS:
        rows = [cells_of(line, delimiter) for _, line in join_rows(top, delimiter)]
        rows = [row for row in rows if any(map(str.strip, row)) and len(row) <= MAX_COLUMNS]
        widths = collections.Counter(len(row) for row in rows if len(row) > 1)
        if any(_fits(columns, row) for row in rows):
            width = len(columns.places)
        elif 2 * widths.total() >= len(rows) > 0:
            width = max(widths, key=lambda size: (widths[size], -size))
        else:
            continue
        yield delimiter, [row[:width] for row in rows if len(row) >= width]
    single = [cells_of(line, "\t") for _, line in top if "\t" not in line]
    if single:
        yield "\t", single


def _heading(top: _Lines, delimiter: str, width: int, has_suffixes: bool) -> tuple[list[str], int]:
    """The header's names, if any, and the number of lines before the first row."""
    names: list[str] = []
    for index, (_, line) in enumerate(top):
        cells = cells_of(line, delimiter)
        filled = sum(map(bool, map(str.strip, cells)))
        if has_suffixes:
            is_row = any(is_audio_name(cell.strip()) for cell in cells)
        else:  # An id whose audio is missing must not pass for a heading.
            has_names = bool(roles(tuple(cells))) or "id" in map(plain_name, cells)
            is_row = filled >= min(width, 2) and len(cells) >= width and not has_names
        if is_row:
            return names, index
        if filled > 1 and len(cells) >= width:
            names = cells[:width]
    return [], 0


def _inferred(
    path: Path, shape: _Shape, header: list[str], columns: Columns, find: Find, transcribed: bool
) -> dict[str, str]:
    """The roles that the header's names give, and for the other columns those that their cells show."""
    lines = itertools.islice(read_lines(path), shape.skip, None)
    rows = (cells_of(row, shape.delimiter) for _, row in join_rows(lines, shape.delimiter))
    whole = [row[: shape.width] for row in rows if len(row) >= shape.width and any(map(str.strip, row))]
    if not whole:
        raise Refusal(f"{path} lists no utterances.")
    table = [Column(cells) for cells in zip(*whole, strict=True)]
    known = {header.index(key): role for role, key in columns.by_name(header).items()}
    needs_text = transcribed and not any(family(role) == "text" for role in known.values())
    like_ljspeech = shape.delimiter == "|" and shape.width == 3 and not shape.names and not known
    try:
        places = infer(
            table,
            known,
            find,
            has_header=bool(shape.names),
            needs_text=needs_text,
            has_companion=needs_text and bool(companions.find(path)),
        )
    except Unclear as unclear:
        why, guess = unclear.args
        if like_ljspeech and guess.get(0) == "audio" and (columns.first_release or spells_out(*table[1:])):
            return {"audio": header[0], "text": header[2]}
        first = " | ".join(f"{cell[:40]!r}" for cell in whole[0][:12])
        flag = quoted_flag([guess.get(place, SKIP) for place in range(shape.width)])
        raise Refusal(
            f"can't tell what each column of {path} is: {why}.\n  Its first row is: {first}\n"
            f"  Name them in order, with _ for one to skip. If this guess is right, add: {flag}"
        ) from None
    if like_ljspeech and columns.first_release:  # It read no speakers here, and they would change the held-out set.
        places = {place: role for place, role in places.items() if role != "speaker"}
    return {role: header[place] for place, role in places.items()}
