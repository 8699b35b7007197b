"""CTC decoding: greedy, beam search and forced alignment. Emissions are (frames, symbols) log-probabilities."""

from typing import NamedTuple, Protocol

import numpy as np

from asr.text.normalizer import Normalizer
from asr.text.vocabulary import Vocabulary


class Hypothesis(NamedTuple):
    text: str
    tokens: list[int]
    score: float  # In nats, with whatever a language model adds.


class Decoder(Protocol):
    def __call__(self, emissions: np.ndarray, nbest: int = 1) -> list[Hypothesis]:
        """From one to `nbest` different texts, the best first."""


class Greedy(NamedTuple):
    vocabulary: Vocabulary
    normalize: Normalizer

    def __call__(self, emissions: np.ndarray, nbest: int = 1) -> list[Hypothesis]:
        tokens = greedy(emissions.argmax(-1), self.vocabulary.blank)
        text = self.normalize(self.vocabulary.decode(tokens))
        return [Hypothesis(text, tokens, float(emissions.max(-1).sum()))]

    def __str__(self) -> str:
        return "greedy"


def greedy(best: np.ndarray, blank: int) -> list[int]:
    """Collapses each frame's likeliest symbol: merges runs, then drops blanks."""
    starts_run = np.diff(best, prepend=-1) != 0
    return best[starts_run & (best != blank)].tolist()
