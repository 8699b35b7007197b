"""Tables, as corpora publish them and as spreadsheets save them: split at tabs, bars, semicolons or commas."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from asr.corpus import extras
from asr.corpus.columns import Columns, family
from asr.corpus.records import Records
from asr.corpus.table import companions
from asr.corpus.table.layouts import Layout, find_layout
from asr.corpus.table.rows import cells_of, join_rows
from asr.corpus.utterance import Utterance, is_audio_name
from common.data.lists import read_lines
from common.io.console import count


def read(
    path: Path,
    data_root: str,
    transcribed: bool = True,
    extra_fields: Sequence[str] = (),
    columns: Columns = Columns(),  # noqa: B008
) -> Iterator[Utterance]:
    layout = find_layout(path, columns, Records(path, data_root).find, transcribed)
    has_text = "text" in map(family, layout.keys)
    decimal_commas = layout.delimiter != ","
    records = Records(
        path, data_root, decimal_commas=decimal_commas, columns=columns, transcribed=transcribed and has_text
    )
    if not layout.by_name:
        records.assign(layout.keys, layout.header)
    lines = itertools.islice(read_lines(path), layout.skip, None)
    utterances = records.settle(_utterances(path, lines, layout, records, extra_fields))
    yield from companions.with_transcripts(path, utterances) if transcribed and not has_text else utterances


def _utterances(
    path: Path, lines: Iterable[tuple[int, str]], layout: Layout, records: Records, extra_fields: Sequence[str]
) -> Iterator[Utterance]:
    delimiter = layout.delimiter
    header = layout.header
    narrowest = 1 + max(header.index(key) for role, key in layout.keys.items() if role != "speaker")
    named = 1 + max(index for index, name in enumerate(header) if name.strip())
    widest = 0
    for number, row in join_rows(lines, delimiter):
        where = f"{path}:{number}"
        cells = cells_of(row, delimiter)
        if cells == header or not any(map(str.strip, cells)):
            continue
        # Some programs end every row but the header with a delimiter. The first row shows it.
        if not widest:
            ends_in_delimiter = len(cells) > len(header) and not any(cells[len(header) :])
            widest = len(cells) if ends_in_delimiter else len(header)
        if narrowest <= len(cells) <= widest and not any(map(str.strip, cells[named:])):
            record = dict(itertools.zip_longest(header, cells[: len(header)], fillvalue=""))
            if layout.root:
                record[layout.keys["audio"]] = f"{layout.root}/{record[layout.keys['audio']]}"
            extra = extras.from_cells(extra_fields, record, delimiter != ",")
            yield records.utterance(record, where).with_extra(extra)
        else:
            file = next((records.locate(cell) for cell in cells if is_audio_name(cell)), str(path))
            size = count(len(cells), "cell")
            reason = f"the row has {size}, not {len(header)}. Quote a cell that holds {delimiter!r}."
            yield Utterance(file, where=where).failed("malformed line", reason)
