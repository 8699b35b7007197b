"""What a researcher wants to know of a corpus: as JSON for the data report, and as lines to print."""

import collections
import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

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
    lines = []
    for part in facts["sets"]:
        if part["split"] == "unpaired_text":
            lines.append(f"{part['name']}: {count(part['utterances'], 'sentence')}")
            continue
        size = f"{part['hours']:,.2f} hours" + f" ({part['hours'] * 60:.1f} min)" * (part["hours"] < 1)
        speakers = f", {count(part['speakers'], 'speaker')}" if part["speakers"] else ""
        longest = f"the longest lasts {part['longest_seconds']:.1f} s"
        lines.append(f"{part['name']}: {count(part['utterances'], 'utterance')}, {size}{speakers}; {longest}")
    if bins := facts["duration_histogram"]:
        lines.append("Durations:")
        most = max(row["utterances"] for row in bins)
        for row in bins:
            span, bar = (
                f"{row['from_seconds']} to {row['to_seconds']} s",
                "#" * math.ceil(40 * row["utterances"] / most),
            )
            lines.append(f"  {span:>13} {row['utterances']:>9,} {bar}")
    if characters := facts["characters"]:
        shown = "".join(list(characters)[:_SHOWN_CHARACTERS]) + " ..." * (len(characters) > _SHOWN_CHARACTERS)
        rarest = ", ".join(f"{checks.show_character(c)} x {n:,}" for c, n in list(characters.items())[:-6:-1])
        pace = sum(characters.values()) / (facts["hours"] * 3600)
        lines.append(f"Characters: {len(characters):,} kinds, {pace:.1f} a second. Commonest first: {shown!r}")
        lines.append(f"  Rarest: {rarest}")
    return lines
