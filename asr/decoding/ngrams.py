"""An n-gram model as a trie for the beam search. It is cached, since a large ARPA file is slow to read."""

import hashlib
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from asr.decoding import trie
from asr.decoding.arpa import END, NEVER, START, UNKNOWN, Arpa, Order, read_arpa
from common.io.cache import cached_arrays
from common.io.console import log
from common.io.errors import Refusal

_SLOW_BYTES = 20e6


class Grams(NamedTuple):
    """A trie of n-grams, in which word n's unigram is node n + 1. A node is also the state after its words."""

    first: np.ndarray
    labels: np.ndarray
    suffixes: np.ndarray  # The node to back off to.
    probabilities: np.ndarray  # Natural logarithms. NaN for a context that pruning left without one.
    backoffs: np.ndarray
    marks: np.ndarray  # The state at the start of a sentence, and the numbers of </s> and <unk>. </s> may be -1.


class LanguageModel(NamedTuple):
    words: list[str]
    grams: Grams


def load(path: Path) -> LanguageModel:
    try:
        with path.open("rb") as file:
            if file.peek(7).startswith(b"mmap lm"):
                raise Refusal(f"{path} is in KenLM's binary format. Name the ARPA file that it was made from.")
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise Refusal(f"can't read {path}: {error.strerror}. Check the path of the language model.") from error

    def read() -> dict[str, np.ndarray]:
        if path.stat().st_size > _SLOW_BYTES:
            log.info(f"Reading {path}. Next time it will come from the cache.")
        words, grams = compiled(read_arpa(path))
        return {"words": np.frombuffer("\n".join(words).encode(), np.uint8), **grams._asdict()}

    arrays = cached_arrays("ngrams-1", digest, read)
    words = arrays.pop("words").tobytes().decode().split("\n")
    return LanguageModel(words, Grams(**arrays))


def compiled(arpa: Arpa) -> LanguageModel:
    """Where the model has no <unk>, an unknown word is as likely as its rarest."""
    words = list(arpa.words)
    orders = list(arpa.orders)
    if not any(word.lower() == UNKNOWN for word in words):
        unigrams = orders[0].probabilities
        rarest = unigrams.min(initial=0, where=unigrams > NEVER + 1)
        orders.insert(0, Order(np.array([[len(words)]]), np.array([rarest]), np.zeros(1)))
        words.append(UNKNOWN)
    tree, ends = trie.build([order.grams for order in orders])
    probabilities = np.full(len(tree.labels), np.nan, np.float32)
    backoffs = np.zeros(len(tree.labels), np.float32)
    for order, nodes in zip(orders, ends, strict=True):
        probabilities[nodes] = order.probabilities * math.log(10)
        if order.grams.shape[1] < len(arpa.orders):  # The longest n-grams are the context of no other.
            backoffs[nodes] = order.backoffs * math.log(10)
    special = {word.lower(): number for number, word in enumerate(words) if word.startswith("<")}
    marks = np.array([special.get(START, -1) + 1, special.get(END, -1), special[UNKNOWN]], np.int32)
    return LanguageModel(words, Grams(tree.first, tree.labels, tree.suffixes(), probabilities, backoffs, marks))


def indifferent() -> LanguageModel:
    """For a search with no language model. It knows no word, and gives any a probability of 1."""
    return compiled(Arpa([UNKNOWN], [Order(np.zeros((1, 1), np.int32), np.zeros(1), np.zeros(1))]))
