"""Error analysis: the kinds of word error, confidence intervals, the commonest errors and the worst utterances."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein
from rich.cells import cell_len

from asr.corpus import Utterance
from asr.metrics.rates import edits, error_rates
from asr.text.normalizer import split_words

_KINDS = {"replace": "substitutions", "insert": "insertions", "delete": "deletions"}
_RESAMPLES = 2000


def summarise(utterances: Sequence[Utterance], heard: Sequence[str]) -> dict[str, Any]:
    """The rates, totals of each kind of word error, 95% intervals, and the `hypotheses` in the utterances' order."""
    rows = scored_rows(utterances, heard)
    return {
        **totals(rows),
        "wer_interval": interval(column(rows, "word_errors"), column(rows, "words")),
        "cer_interval": interval(column(rows, "character_errors"), column(rows, "characters")),
        "hypotheses": rows,
    }


def scored_rows(utterances: Sequence[Utterance], heard: Sequence[str]) -> list[dict[str, Any]]:
    """For each utterance: what tells it from the others, its two texts, and its counts."""
    rows = []
    for utterance, hypothesis in zip(utterances, heard, strict=True):
        kinds = collections.Counter(
            edit.tag for edit in Levenshtein.editops(utterance.text.split(), hypothesis.split())
        )
        place: dict[str, Any] = {"file": utterance.file}
        if utterance.length or utterance.offset:
            place["offset"] = utterance.offset
        if utterance.channel is not None:
            place["channel"] = utterance.channel
        counts = edits(utterance.text, hypothesis) | {name: kinds[tag] for tag, name in _KINDS.items()}
        rows.append(place | {"reference": utterance.text, "hypothesis": hypothesis} | counts)
    return rows


def totals(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The rates of the rows pooled, and their totals of each kind of word error."""
    sums = {name: sum(row[name] for row in rows) for name in [*edits("", ""), *_KINDS.values()]}
    return {**error_rates(sums), "utterances": len(rows), **{name: sums[name] for name in ("words", *_KINDS.values())}}


def column(rows: Sequence[dict[str, Any]], name: str) -> np.ndarray:
    return np.array([row[name] for row in rows])


def commonest_errors(rows: Sequence[dict[str, Any]], most: int) -> dict[str, list[dict[str, Any]]]:
    """By kind. In an unspaced script they are errors of characters."""
    counts: dict[str, collections.Counter] = {mark: collections.Counter() for mark in "SID"}
    for row in rows:
        texts = [" ".join(split_words(row[side])) for side in ("reference", "hypothesis")]
        for said, heard in word_pairs(*texts):
            if said != heard:
                counts[_mark(said, heard)][said, heard] += 1
    return {
        kind: [
            {"reference": said, "hypothesis": heard, "count": count} for (said, heard), count in found.most_common(most)
        ]
        for kind, found in zip(_KINDS.values(), counts.values(), strict=True)
    }


def interval(errors: np.ndarray, sizes: np.ndarray) -> list[float]:
    """The middle 95% of the rate, over sets drawn from the utterances with replacement (Bisani and Ney, 2004)."""
    rng = np.random.default_rng(0)
    draws = (rng.integers(len(errors), size=len(errors)) for _ in range(_RESAMPLES))
    return np.quantile([errors[draw].sum() / max(sizes[draw].sum(), 1) for draw in draws], [0.025, 0.975]).tolist()


def worst(hypotheses: Sequence[dict[str, Any]], most: int) -> list[dict[str, Any]]:
    """Those with the most wrong words, each with its `alignment`."""
    wrong = sorted(
        (row for row in hypotheses if row["word_errors"]), key=lambda row: (-row["word_errors"], row["words"])
    )
    return [row | {"alignment": word_pairs(row["reference"], row["hypothesis"])} for row in wrong[:most]]


def word_pairs(reference: str, hypothesis: str) -> list[tuple[str, str]]:
    """The word alignment, as (reference word, hypothesis word). One is empty for a deletion or an insertion."""
    reference_words = reference.split()
    hypothesis_words = hypothesis.split()
    pairs: list[tuple[str, str]] = []
    for run in Levenshtein.opcodes(reference_words, hypothesis_words):
        said = reference_words[run.src_start : run.src_end]
        heard = hypothesis_words[run.dest_start : run.dest_end]
        pairs += itertools.zip_longest(said, heard, fillvalue="")
    return pairs


def show_pairs(pairs: Sequence[tuple[str, str]], width: int = 100) -> list[str]:
    """Three lines for each `width` columns: the label, what was heard, and S, I or D under each error."""
    lines: list[str] = []
    for said, heard in pairs:
        size = max(cell_len(said), cell_len(heard))
        if not lines or cell_len(lines[-3]) + size > width:
            lines += ["  label:", "  heard:", "        "]
        cells = said or "*" * size, heard or "*" * size, _mark(said, heard)
        for line, cell in enumerate(cells, start=-3):
            lines[line] += f" {cell}{' ' * (size - cell_len(cell))}"
    return [line.rstrip() for line in lines]


def _mark(said: str, heard: str) -> str:
    if said == heard:
        return ""
    if said and heard:
        return "S"
    return "D" if said else "I"
