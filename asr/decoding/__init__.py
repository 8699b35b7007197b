"""CTC decoding: greedy, beam search and forced alignment. Emissions are (frames, symbols) log-probabilities."""

from typing import NamedTuple, Protocol

import numpy as np

from asr.text.normalizer import Normalizer
from asr.text.vocabulary import Vocabulary


class Hypothesis(NamedTuple):
    text: str
    tokens: list[int]
    score: float  # In nats, with whatever a language model adds.


class Decoding(Protocol):
    """A search under way, which keeps its state from one chunk of emissions to the next."""

    def extend(self, emissions: np.ndarray) -> None: ...

    def partial(self) -> str:
        """The likeliest text so far, whose last word may be unfinished."""

    def hypotheses(self) -> list[Hypothesis]:
        """What the decoder gives for all the emissions so far."""


class Decoder(Protocol):
    def __call__(self, emissions: np.ndarray, nbest: int = 1) -> list[Hypothesis]:
        """From one to `nbest` different texts, the best first."""

    def start(self) -> Decoding: ...


class Greedy(NamedTuple):
    vocabulary: Vocabulary
    normalize: Normalizer

    def __call__(self, emissions: np.ndarray, nbest: int = 1) -> list[Hypothesis]:
        decoding = self.start()
        decoding.extend(emissions)
        return decoding.hypotheses()

    def start(self) -> Decoding:
        return _GreedyDecoding(self.vocabulary, self.normalize)

    def __str__(self) -> str:
        return "greedy"


class _GreedyDecoding:
    def __init__(self, vocabulary: Vocabulary, normalize: Normalizer) -> None:
        self._vocabulary = vocabulary
        self._normalize = normalize
        self._best = np.zeros(0, int)
        self._score = 0.0

    def extend(self, emissions: np.ndarray) -> None:
        self._best = np.concatenate([self._best, emissions.argmax(-1)])
        self._score += float(emissions.max(-1).sum())

    def partial(self) -> str:
        return self.hypotheses()[0].text

    def hypotheses(self) -> list[Hypothesis]:
        tokens = greedy(self._best, self._vocabulary.blank)
        return [Hypothesis(self._normalize(self._vocabulary.decode(tokens)), tokens, self._score)]


def greedy(best: np.ndarray, blank: int) -> list[int]:
    """Collapses each frame's likeliest symbol: merges runs, then drops blanks."""
    starts_run = np.diff(best, prepend=-1) != 0
    return best[starts_run & (best != blank)].tolist()
