"""A corpus's statistics: as JSON for the data report, and as lines to print."""

import collections
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from asr.corpus import Utterance
from asr.data import checks
from asr.data.holdout import Sets
from common.io.console import count

_BIN_EDGES = (0, 1, 2, 4, 6, 8, 10, 15, 20, 30, 45, 60, 120, 3600)  # Seconds.
_SHOWN_CHARACTERS = 100


def count_characters(texts: list[str]) -> dict[str, int]:
    """Commonest first. NumPy counts a large corpus some twenty times faster than a Counter."""
    counts: collections.Counter[str] = collections.Counter()
    for start in range(0, len(texts), 10_000):
        codes = np.bincount(np.frombuffer("".join(texts[start : start + 10_000]).encode("utf-32-le"), "<u4"))
        counts.update({chr(code): int(codes[code]) for code in np.flatnonzero(codes)})
    return dict(counts.most_common())


def measure(**splits: Sets) -> dict[str, Any]:
    durations = [utterance.duration for utterance in itertools.chain(*splits["train"].values())]
    counts, _ = np.histogram(durations, _BIN_EDGES)
    return {
        "hours": math.fsum(durations) / 3600,
        "sets": [
            {
                "name": name,
                "split": split,
                "utterances": len(utterances),
                "hours": math.fsum(utterance.duration for utterance in utterances) / 3600,
                "longest_seconds": max((utterance.duration for utterance in utterances), default=0.0),
                "speakers": len({utterance.speaker for utterance in utterances} - {""}),
            }
            for split, sets in splits.items()
            for name, utterances in sets.items()
        ],
        "duration_histogram": [
            {"from_seconds": low, "to_seconds": high, "utterances": int(number)}
            for (low, high), number in zip(itertools.pairwise(_BIN_EDGES), counts, strict=True)
            if number
        ],
    }


def as_lines(facts: Mapping[str, Any]) -> list[str]:
    lines = [_set_line(one) for one in facts["sets"]]
    if facts["duration_histogram"]:
        lines += ["Durations:", *_histogram_lines(facts["duration_histogram"])]
    if facts["characters"]:
        lines += _character_lines(facts["characters"], facts["hours"])
    return lines


def example_lines(utterances: Sequence[Utterance]) -> list[str]:
    lines = ["First, as training reads them:"] if utterances else []
    for one in utterances:
        details = [one.file if one.file.isprintable() else repr(one.file), f"{one.duration:.2f} s"]
        if one.offset or one.length:
            details[-1] += f" from {one.offset:g} s"
        if one.channel is not None:
            details.append(f"channel {one.channel}")
        if one.speaker:
            details.append(f"speaker {one.speaker[:40]!r}")
        lines += [f"  {', '.join(details)}", f"    {one.text!r}"]
    return lines


def _set_line(part: Mapping[str, Any]) -> str:
    if part["split"] == "unpaired_text":
        return f"{part['name']}: {count(part['utterances'], 'sentence')}"
    size = f"{part['hours']:,.2f} hours"
    if part["hours"] < 1:
        size += f" ({part['hours'] * 60:.1f} min)"
    speakers = f", {count(part['speakers'], 'speaker')}" if part["speakers"] else ""
    longest = f"the longest lasts {part['longest_seconds']:.1f} s"
    return f"{part['name']}: {count(part['utterances'], 'utterance')}, {size}{speakers}; {longest}"


def _histogram_lines(bins: list[dict[str, int]]) -> list[str]:
    most = max(row["utterances"] for row in bins)
    lines = []
    for row in bins:
        span = f"{row['from_seconds']} to {row['to_seconds']} s"
        bar = "#" * math.ceil(40 * row["utterances"] / most)
        lines.append(f"  {span:>13} {row['utterances']:>9,} {bar}")
    return lines


def _character_lines(characters: dict[str, int], hours: float) -> list[str]:
    shown = "".join(list(characters)[:_SHOWN_CHARACTERS])
    if len(characters) > _SHOWN_CHARACTERS:
        shown += " ..."
    rarest = [f"{checks.show_character(one)} x {characters[one]:,}" for one in list(reversed(characters))[:5]]
    pace = sum(characters.values()) / (hours * 3600)
    return [
        f"Characters: {len(characters):,} kinds, {pace:.1f} a second. Commonest first: {shown!r}",
        f"  Rarest: {', '.join(rarest)}",
    ]
