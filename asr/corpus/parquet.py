"""Parquet files, as hub data sets are saved. The audio may be embedded, or named by its path."""

import collections
import glob
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from asr.audio import embedded
from asr.corpus import extras
from asr.corpus.columns import Columns, family
from asr.corpus.records import Records
from asr.corpus.utterance import Utterance
from common.io.errors import BadFile, Refusal

SUFFIX = ".parquet"

_SHARD_NUMBER = re.compile(r"(?:(?<=[-_./])|^)\d+(?:-of-\d+(?:-\w+)?)?(?=\.parquet$)")
_ROWS_TRIED = 16


def splits(files: Sequence[str]) -> list[str]:
    """A name for each set of shards among `files`, as data/train-*.parquet."""
    shards = collections.defaultdict(list)
    for file in files:
        if file.endswith(SUFFIX):
            shards[_SHARD_NUMBER.sub("*", file)].append(file)
    return [pattern if len(found) > 1 else found[0] for pattern, found in shards.items()]


def read(
    path: Path, data_root: str, transcribed: bool, extra_fields: Sequence[str], columns: Columns
) -> Iterator[Utterance]:
    """`path` is one file, or has a * in its name that matches several shards."""
    shards = [path] if path.exists() else sorted(path.parent.glob("*".join(map(glob.escape, path.name.split("*")))))
    if not shards:
        raise Refusal(f"{path} does not exist. Check the path.")
    for shard in shards:
        records = Records(shard, data_root, columns=columns, transcribed=transcribed)
        try:
            with embedded.open_table(str(shard)) as table:
                keys = _roles(shard, table, columns, transcribed)
                records.assign(keys, table.schema_arrow.names if columns.places else ())
                yield from records.settle(_utterances(shard, table, keys, records, extra_fields))
        except BadFile as fault:
            raise Refusal(f"{fault} Copy it again, or fetch it with git lfs pull.") from fault
        except OSError as error:
            raise Refusal(f"can't read {shard}: {error.strerror or error}.") from error


def _roles(path: Path, table: Any, columns: Columns, transcribed: bool) -> dict[str, str]:
    names = table.schema_arrow.names
    columns.require_names(names, path)
    if len(columns.places) == len(names):
        keys = columns.by_place(names)
    else:
        keys = dict(columns.by_name(names))
        # Beside the audio there is often a `file` or `path`, which is where it lay on its maker's machine.
        embedding = [name for name in names if _subfields(table, name) & {"bytes", "array"}]
        if "audio" not in dict(columns.named) and keys.get("audio") not in embedding:
            if len(embedding) > 1:
                flag = columns.flag({"audio": embedding[0]})
                raise Refusal(f"{path} has audio in {' and '.join(embedding)}. Say which to read, as {flag}.")
            if embedding:
                keys["audio"] = embedding[0]
    for name in keys.values():
        if names.count(name) > 1:
            raise Refusal(f"{path} has two columns named {name}. Rename one.")
    for role in ["audio", "text"] if transcribed else ["audio"]:
        if role not in map(family, keys):
            flag = columns.flag({role: "NAME"})
            raise Refusal(f"{path} has no {role} column. Add {flag}, with one of: {', '.join(names)[:300]}.")
    return keys


def _utterances(
    path: Path, table: Any, keys: dict[str, str], records: Records, extra_fields: Sequence[str]
) -> Iterator[Utterance]:
    """It reads only the columns that it needs, and so not the audio."""
    audio = keys["audio"]
    is_embedded = any(map(embedded.holds_audio, itertools.islice(embedded.values(table, audio), _ROWS_TRIED)))
    wanted = [name for name in table.schema_arrow.names if name in [*keys.values(), *extra_fields]]
    if is_embedded:
        wanted.remove(audio)
        wanted += [f"{audio}.path"] if "path" in _subfields(table, audio) else []
    rows = (row for batch in table.iter_batches(columns=wanted, use_threads=False) for row in batch.to_pylist())
    file = str(path.absolute())
    for number in range(1, table.metadata.num_rows + 1):
        row: dict[str, Any] = next(rows, {})
        record = {name: str(value) if isinstance(value, int | float) else value for name, value in row.items()}
        if is_embedded:
            name = (row.get(audio) or {}).get("path") or ""
            record[audio] = embedded.path_of(embedded.Cell(file, audio, number), name)
        yield records.utterance(record, f"{path}:{number}").with_extra(extras.from_json(extra_fields, row))


def _subfields(table: Any, column: str) -> set[str]:
    import pyarrow

    kind = next(field.type for field in table.schema_arrow if field.name == column)  # Names may repeat.
    return {field.name for field in kind} if pyarrow.types.is_struct(kind) else set()
