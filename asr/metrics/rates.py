"""Word and character error counts, and their rates. They are apart from the scorer, which needs JAX."""

from collections.abc import Mapping
from typing import Any

from rapidfuzz.distance import Levenshtein

from asr.text.normalizer import without_optional_spaces


def edits(reference: str, hypothesis: str) -> dict[str, Any]:
    """For normalised text. Spaces count as characters, as in jiwer, except in an unspaced script."""
    words = reference.split()
    characters = without_optional_spaces(reference)
    return {
        "word_errors": Levenshtein.distance(words, hypothesis.split()),
        "words": len(words),
        "character_errors": Levenshtein.distance(characters, without_optional_spaces(hypothesis)),
        "characters": len(characters),
    }


def error_rates(totals: Mapping[str, Any]) -> dict[str, float]:
    return {
        "wer": totals["word_errors"] / max(totals["words"], 1),
        "cer": totals["character_errors"] / max(totals["characters"], 1),
    }
