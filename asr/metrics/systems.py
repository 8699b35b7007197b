"""Scores files of hypotheses against one corpus, and compares two of them."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from asr.corpus import Utterance
from asr.metrics import comparison
from asr.metrics.hypotheses import read_hypotheses
from asr.metrics.pairing import Index, Paired, pair
from asr.metrics.significance import Difference, paired_test
from common.io.errors import Refusal

RATES = {"wer": ("word_errors", "words"), "cer": ("character_errors", "characters")}


class System(NamedTuple):
    file: Path
    form: str  # As `Hypotheses.form`.
    paired: Paired
    rows: list[dict[str, Any]]  # As `comparison.scored_rows` gives them.


class References:
    """A corpus's transcripts. Its audio need not be there."""

    def __init__(self, manifest: str, listed: Sequence[Utterance], normalize: Callable[[str], str]) -> None:
        """`listed` was read with `hypotheses.ID_FIELDS` as its extra fields."""
        self._normalize = normalize
        self.unusable = [one.fault for one in listed if one.fault and not one.text]
        usable = [one for one in listed if one.text or not one.fault]
        self.utterances = [dataclasses.replace(one, text=normalize(one.text)) for one in usable]
        if not any(one.text for one in self.utterances):
            cause = f" {self.unusable[0]}" if self.unusable else " Name a corpus with transcripts."
            raise Refusal(f"{manifest} has no words to score against.{cause}")
        self.speakers = [one.speaker for one in usable]
        self._index = Index(usable, normalize)

    def score(self, file: Path) -> System:
        """A missing hypothesis counts as empty, since leaving it out would flatter the system."""
        hypotheses = read_hypotheses(file)
        paired = pair(self._index, hypotheses)
        rows = comparison.scored_rows(self.utterances, list(map(self._normalize, paired.texts)))
        return System(file, hypotheses.form, paired, rows)

    def by_speaker(self, system: System) -> dict[str, dict[str, Any]]:
        """Each speaker's totals. Those of utterances that have none, beside others that do, are under ""."""
        rows = collections.defaultdict(list)
        for speaker, row in zip(self.speakers, system.rows, strict=True):
            rows[speaker].append(row)
        return {speaker: comparison.totals(rows[speaker]) for speaker in sorted(rows)} if any(rows) else {}

    def compare(self, first: System, second: System, rate: str) -> Difference:
        """The second's `rate`, which is a key of `RATES`, less the first's."""
        errors, size = RATES[rate]
        differences = comparison.column(second.rows, errors) - comparison.column(first.rows, errors)
        return paired_test(differences, comparison.column(first.rows, size), self.speakers)
