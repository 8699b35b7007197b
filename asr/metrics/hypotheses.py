"""Reads hypotheses: JSON lines, a table with a header, sclite's `text (id)`, Kaldi's `id text`, or a file for each."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from asr.corpus.columns import NAMES, plain_name
from asr.corpus.utterance import seconds
from common.data.lists import read_lines
from common.io.errors import Refusal
from common.io.files import walk

ID_FIELDS = ("id", "utt_id", "utterance_id", "uttid", "utt", "key")

_NAME_FIELDS = [*(name for name in NAMES["audio"] if name not in ID_FIELDS), *ID_FIELDS]
_HYPOTHESIS_FIELDS = ["hypothesis", "pred_text", "hyp", "prediction", "predicted_text", "pred"]
_REFERENCE_FIELDS = ["reference", "ref", *NAMES["text"]]
_DELIMITERS = "\t,;|"
_MOST_TITLE_LINES = 20
_TRN = re.compile(r"(.*)\(\s*([^()\s]+)(?: +-?\d+)?\s*\)\s*")  # Sphinx puts its score after the id.
_SENTENCE_MARK = re.compile("</?s>")

# These would pass for `id text` lines, with their times as words.
_TIMED_FORMS = {
    "a CTM or an STM": re.compile(r"^\s*\S+\s+[\dAB]\s+(?:\S+\s+)?\d+\.\d+\s+\d+\.\d+\s+\S"),
    "a subtitle file": re.compile(r"\d:\d\d[.,]\d{3} +--> +\d"),
}

_Lines = Sequence[tuple[int, str]]


class Entry(NamedTuple):
    """One utterance's hypothesis."""

    names: tuple[str, ...]  # Its audio file, its id, or both in that order.
    text: str
    where: str  # The file and the line.
    offset: float | None = None  # Seconds, for a segment of a recording.
    channel: str = ""
    reference: str | None = None  # The file's own copy of it.

    @property
    def name(self) -> str:
        """As a warning lists it."""
        return self.names[0] + ("" if self.offset is None else f" at {self.offset:g} s")


class Hypotheses(NamedTuple):
    path: Path
    form: str  # How the file was read, for the user to check.
    entries: list[Entry]


def read_hypotheses(path: Path) -> Hypotheses:
    if path.is_dir():
        return Hypotheses(path, "a .txt for each utterance", _folder_entries(path))
    lines = list(read_lines(path))
    if not lines:
        raise Refusal(f"{path} holds no hypotheses.")
    first = lines[0][1].strip()
    if first in ("[", "{") or first.replace(" ", "").startswith("[{"):
        raise Refusal(f"{path} is one JSON document. Put one object on each line, as jq -c '.[]' does.")
    if any(line.lstrip().startswith('{"') for _, line in lines[:_MOST_TITLE_LINES]) or first.startswith("{"):
        return _from_records(path, "JSON lines", list(_json_records(path, lines)))
    for (place, (_, line)), delimiter in itertools.product(enumerate(lines[:_MOST_TITLE_LINES]), _DELIMITERS):
        header = [plain_name(cell.strip('" ')) for cell in line.split(delimiter)]
        if _first(_NAME_FIELDS, header) and _first([*_HYPOTHESIS_FIELDS, *NAMES["text"]], header):
            return _from_records(path, "a table", list(_table_records(path, lines[place:], header, delimiter)))
    for form, pattern in _TIMED_FORMS.items():
        if 5 * sum(bool(pattern.search(line)) for _, line in lines) > len(lines):
            raise Refusal(f"{path} looks like {form}. Give each utterance one line of `id text`, with no times.")
    ends_in_id = sum(bool(_TRN.fullmatch(line)) for _, line in lines)
    if ".trn" in path.suffixes or 2 * ends_in_id > len(lines):
        return Hypotheses(path, "`text (id)` lines", [_trn_entry(path, *line) for line in lines])
    return Hypotheses(path, "`id text` lines", [_kaldi_entry(path, *line) for line in lines])


def _folder_entries(folder: Path) -> list[Entry]:
    """As Whisper and `asr.transcribe --output_dir` write them: `one.txt`, or `one.wav.txt`."""
    entries = []
    for file in map(Path, walk(folder)):
        if file.suffix.lower() == ".txt":
            name = file.relative_to(folder.absolute()).with_suffix("")
            text = " ".join(line for _, line in read_lines(file))
            entries.append(Entry((str(name),), text, str(file)))
    if not entries:
        raise Refusal(
            f"{folder} holds no .txt files. Name a file of hypotheses, or a folder with a .txt for each clip."
        )
    return entries


def _json_records(path: Path, lines: _Lines) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in lines:
        try:
            # Numbers stay as they were written, so an id of 1.10 keeps its zero.
            record = json.loads(line, parse_int=str, parse_float=str, strict=False)
        except (ValueError, RecursionError):
            record = None
        results = record.get("results") if isinstance(record, dict) else None  # As `asr.transcribe --json` prints.
        for one in results if isinstance(results, list) else [record]:
            if not isinstance(one, dict):
                raise Refusal(f"{path}:{number} is not a JSON object. Mend the line or remove it.")
            yield number, {plain_name(name): value for name, value in one.items()}


def _table_records(
    path: Path, lines: _Lines, header: list[str], delimiter: str
) -> Iterator[tuple[int, dict[str, Any]]]:
    for name in filter(None, header):
        if header.count(name) > 1:
            raise Refusal(f"{path}:{lines[0][0]} has two columns named {name}. Rename one.")
    width = 1 + max(place for place, name in enumerate(header) if name)
    # Programs that write tabs leave a text's quotes unpaired, and a parser would then join many rows into one.
    quoting: Any = csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
    rows = csv.reader(
        (f"{line}\n" for _, line in lines), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
    )
    done = 0
    try:
        for row in rows:
            number = lines[done][0]
            done = rows.line_num
            cells = list(map(_unquoted, row))
            if not any(cells) or list(map(plain_name, cells[:width])) == header[:width]:
                continue
            if len(cells) < width or any(cells[width:]):
                sizes = f"{len(cells)} cells, and the header has {width}"
                raise Refusal(f"{path}:{number} has {sizes}. Mend the row, or quote a cell that holds {delimiter!r}.")
            yield number, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise Refusal(f"{path}:{lines[done][0]} can't be read as a row ({error}). Mend its quotes.") from error


def _from_records(path: Path, form: str, records: list[tuple[int, dict[str, Any]]]) -> Hypotheses:
    if not records:
        raise Refusal(f"{path} holds no hypotheses.")
    # One field serves the whole file. Else a line of NeMo's that lacks `pred_text` would be scored by its reference.
    fields = list(dict.fromkeys(name for _, record in records for name in record))
    field = _hypothesis_field(path, fields)
    reference_field = _first(_REFERENCE_FIELDS, set(fields) - {field})
    entries = []
    for number, record in records:
        try:
            entries.append(_entry(record, f"{path}:{number}", field, reference_field))
        except ValueError as error:
            raise Refusal(f"{path}:{number} can't be used: {error}") from error
    return Hypotheses(path, f"{form}, from `{field}`", entries)


def _hypothesis_field(path: Path, fields: Sequence[str]) -> str:
    """A name such as `text` may as well be the reference's, so it serves only where there is no other."""
    for names in _HYPOTHESIS_FIELDS, NAMES["text"]:
        found = [name for name in names if name in fields]
        if len(found) > 1:
            raise Refusal(f"{path} has both {found[0]} and {found[1]}. Name one hypothesis, and the other reference.")
        if found:
            return found[0]
    listed = ", ".join(fields)[:200] or "none"
    raise Refusal(f"{path} has no hypotheses: its fields are {listed!r}. Name theirs hypothesis or pred_text.")


def _entry(record: Mapping[str, Any], where: str, field: str, reference_field: str) -> Entry:
    values = [record.get(name) for name in _NAME_FIELDS]
    names = tuple(value.strip() for value in values if isinstance(value, str) and value.strip())
    if not names:
        raise ValueError("it doesn't say which utterance it is for. Give it an audio_filepath or an id.")
    if not isinstance(record.get(field), str):
        raise ValueError(f'its {field} is missing, or is not a string. Write "" if nothing was heard.')
    start = _first(NAMES["start"], record)
    offset = None if record.get(start) in (None, "") else seconds(record[start], start)
    reference = record[reference_field] if isinstance(record.get(reference_field), str) else None
    return Entry(names, record[field], where, offset, str(record.get("channel") or ""), reference)


def _trn_entry(path: Path, number: int, line: str) -> Entry:
    found = _TRN.fullmatch(line)
    if not found:
        raise Refusal(f"{path}:{number} does not end in an (id), as a line of a .trn must. Mend it or remove it.")
    return Entry((found[2],), _SENTENCE_MARK.sub(" ", found[1]).strip(), f"{path}:{number}")


def _kaldi_entry(path: Path, number: int, line: str) -> Entry:
    name, *text = line.strip().split("\t" if "\t" in line.strip() else None, maxsplit=1)
    if "\t" in "".join(text).strip():
        raise Refusal(f"{path}:{number} has over two columns. Add a header that names `id` and `hypothesis`.")
    return Entry((_unquoted(name),), _unquoted("".join(text)), f"{path}:{number}")


def _unquoted(cell: str) -> str:
    return re.sub('^"(.*)"$', r"\1", cell.strip())


def _first(names: Iterable[str], fields: Iterable[str]) -> str:
    """The first of `names` that is among `fields`, or ""."""
    return next((name for name in names if name in fields), "")
