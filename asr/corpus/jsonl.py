"""JSON lines: one object for each utterance, or one for each Lhotse cut."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from asr.corpus import extras
from asr.corpus.columns import Columns
from asr.corpus.records import Records
from asr.corpus.utterance import Utterance, seconds
from common.data.lists import read_lines
from common.io.json_checks import parse_value

# Numbers stay as they were written, so a transcript of 1.50 keeps its zero.
_decode = json.JSONDecoder(parse_int=str, parse_float=str, strict=False).decode


def read(
    path: Path,
    data_root: str,
    allow_commands: bool,
    transcribed: bool = True,
    extra_fields: Sequence[str] = (),
    columns: Columns = Columns(),  # noqa: B008
) -> Iterator[Utterance]:
    records = Records(path, data_root, columns=columns, transcribed=transcribed)
    keys: dict[str, None] = {}
    utterances = records.settle(_utterances(path, records, allow_commands, transcribed, extra_fields, keys))
    if keys:
        columns.require_names(list(keys), path)
    yield from utterances


def _utterances(
    path: Path,
    records: Records,
    allow_commands: bool,
    transcribed: bool,
    extra_fields: Sequence[str],
    keys: dict[str, None],
) -> Iterator[Utterance]:
    """It adds to `keys` those of each line that is no cut."""
    name = str(path)
    for number, line in read_lines(path):
        where = f"{name}:{number}"
        try:
            record = parse_value(line, _decode)
            if not isinstance(record, dict):
                raise ValueError("it is some other value")
            typed = json.loads(line, strict=False) if extra_fields else {}  # With numbers as numbers.
        except ValueError as error:
            cause = error.__cause__
            detail = f"{cause.msg}, column {cause.pos + 1}" if isinstance(cause, json.JSONDecodeError) else error
            reason = f"the line can't be read as a JSON object ({detail}). Mend it or remove it."
            yield Utterance(name, where=where).failed("malformed line", reason)
            continue
        if "supervisions" not in record and "tracks" not in record:
            keys |= dict.fromkeys(record)
            yield records.utterance(record, where).with_extra(extras.from_json(extra_fields, typed))
            continue
        try:
            if not transcribed and "tracks" not in record:
                spans = record["supervisions"] or [{"start": 0, "duration": record["duration"]}]
                record["supervisions"] = [span | {"text": ""} for span in spans]
            utterances = list(_cut(record, records, where, allow_commands))
            if extra_fields:
                utterances = _with_extras(utterances, typed, extra_fields)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            why = f"it has no {error}." if isinstance(error, KeyError) else error
            utterances = [Utterance(name, where=where).failed("unusable cut", f"can't use this Lhotse cut: {why}")]
        yield from utterances


def _with_extras(utterances: list[Utterance], cut: dict[str, Any], names: Sequence[str]) -> list[Utterance]:
    """Lhotse keeps a user's fields under `custom`, in the cut or in a supervision."""
    return [
        utterance.with_extra(extras.from_json(names, cut.get("custom") or {}, span, span.get("custom") or {}))
        for utterance, span in zip(utterances, cut["supervisions"], strict=True)
    ]


def _cut(cut: dict[str, Any], records: Records, where: str, allow_commands: bool) -> Iterator[Utterance]:
    """An utterance for each of the cut's supervisions, whose times count from the cut's start."""
    if "tracks" in cut:
        raise ValueError("it is mixed or padded. Export the cuts before that step.")
    if not cut["supervisions"]:
        raise ValueError("it has no supervision, so no transcript.")
    recording = cut["recording"]
    for supervision in cut["supervisions"]:
        source, channel = _source(recording, supervision.get("channel", cut.get("channel")))
        kind = source["type"]
        text = supervision.get("text")
        speaker = str(supervision.get("speaker") or "")
        file = records.locate(source["source"]) if kind == "file" else str(source["source"])
        utterance = Utterance(file, text if isinstance(text, str) else "", 0.0, speaker, where)
        start = seconds(round(float(cut["start"]) + float(supervision["start"]), 6), "start")
        utterance = utterance.segment(start, seconds(supervision["duration"], "duration"))
        if not isinstance(text, str):
            yield utterance.failed("no transcript", "the supervision has no text.")
        elif any(step["name"] != "Resample" for step in recording.get("transforms") or ()):
            # The cut's times then refer to audio that is not the audio on disk.
            yield utterance.failed("unusable cut", "it is perturbed. Export the cuts before that step.")
        elif kind not in ("file", "command"):
            unnamed = dataclasses.replace(utterance, file=where)
            yield unnamed.failed("unusable cut", f"its audio is of type {kind}. Save it to files first.")
        else:
            utterance = dataclasses.replace(utterance, channel=channel)
            yield utterance.from_command(allow_commands) if kind == "command" else utterance


def _source(recording: dict[str, Any], channel: str | list[str] | None) -> tuple[dict[str, Any], int | None]:
    """The source that holds `channel`, and the channel's place in it. None stands for all that it holds."""
    wanted = [channel] if isinstance(channel, str) else channel
    for source in recording["sources"]:
        if not wanted or wanted == source["channels"]:
            return source, None
        if wanted[0] in source["channels"]:
            return source, source["channels"].index(wanted[0])
    raise ValueError(f"its recording has no channel {channel}.")
