"""The words that a search knows, as a trie of their characters."""

import collections
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from asr.decoding import trie
from asr.decoding.ngrams import LanguageModel
from asr.decoding.options import LM_WORDS, Search
from asr.text.normalizer import Normalizer, is_special
from common.data.lists import read_lines
from common.io.console import count, log
from common.io.errors import Refusal


class Dictionary(NamedTuple):
    """Arrays by node, as in `trie.Trie`."""

    first: np.ndarray
    labels: np.ndarray  # Code points.
    words: np.ndarray  # The language model's number for the word that ends at each node, or -1.
    likeliest: np.ndarray  # Unigram look-ahead: the best log-probability of a word at or under each node.
    heat: np.ndarray  # The largest share of a hot word that a node has spelt: 1 at its end.


def build_dictionary(model: LanguageModel, search: Search, normalize: Normalizer, alphabet: set[str]) -> Dictionary:
    """Words are spelt as `normalize` has them, so that a language model in capitals suits any recogniser."""
    unigrams = model.grams.probabilities[1 : len(model.words) + 1]
    start_state, end, unknown = model.grams.marks.tolist()
    if normalize.markers == "keep":
        special = {start_state - 1, end, unknown}
    else:
        special = {number for number, word in enumerate(model.words) if is_special(word)}
    # The likeliest comes last, and so stands for any others that are spelt like it.
    ordinary = (number for number in np.argsort(unigrams).tolist() if number not in special)
    lm_numbers = {normalize(model.words[number]): number for number in ordinary}
    words = _spellable(lm_numbers, alphabet, search.lm) if search.lm else []
    if search.lexicon not in ("", LM_WORDS):
        words = _spellable(_read_lexicon(search.lexicon, normalize), alphabet, search.lexicon)
        lacking = sum(word not in lm_numbers for word in words)
        if search.lm and 2 * lacking > len(words):
            log.warning(
                f"{search.lm} lacks {lacking:,} of the lexicon's {count(len(words), 'word')}, so it can't rank them. "
                "In an unspaced script, build it with `asr.lm --segmented`."
            )
    hotwords = _hotwords(search.hotwords, normalize, alphabet)

    by_length = collections.defaultdict(list)
    for word in {*words, *hotwords}:
        by_length[len(word)].append(word)
    tree, ends = trie.build([_code_points(group) for group in by_length.values()])

    size = len(tree.labels)
    numbers = np.full(size, -1, np.int32)
    likeliest = np.full(size, -np.inf)
    heat = np.zeros(size)
    for group, nodes in zip(by_length.values(), ends, strict=True):
        numbers[nodes] = [lm_numbers.get(word, unknown) for word in group]
        likeliest[nodes] = unigrams[numbers[nodes]]
        heat[nodes] = [word in hotwords for word in group]
    for depth, nodes in reversed(list(enumerate(tree.levels, 1))):
        np.maximum.at(likeliest, tree.parents[nodes], likeliest[nodes])
        np.maximum.at(heat, tree.parents[nodes], heat[nodes] * (depth - 1) / depth)
    return Dictionary(tree.first, tree.labels, numbers, likeliest, heat)


def _read_lexicon(path: str, normalize: Normalizer) -> Iterable[str]:
    """A pronouncing dictionary has the word first, with a number in brackets for each further pronunciation."""
    for _, line in read_lines(Path(path).expanduser()):
        word = re.sub(r"\(\d+\)$", "", line.split()[0])
        yield from normalize(word).split()


def _hotwords(given: Iterable[str], normalize: Normalizer, alphabet: set[str]) -> set[str]:
    words = set(normalize(" ".join(given)).split())
    for word in sorted(words):
        foreign = set(word) - alphabet
        if foreign:
            raise Refusal(
                f"the model can't write the hot word {word!r}: it has no {min(foreign)!r}. Spell it as it sounds."
            )
    return words


def _code_points(words: list[str]) -> np.ndarray:
    """(words, length), of words that are all as long."""
    return np.frombuffer("".join(words).encode("utf-32-le"), "<i4").reshape(len(words), -1)


def _spellable(words: Iterable[str], alphabet: set[str], source: str) -> list[str]:
    """Those that the model has all the characters of, each once."""
    words = [word for word in dict.fromkeys(words) if word]
    usable = [word for word in words if alphabet.issuperset(word)]
    if not usable:
        raise Refusal(f"{source} has no word that this model can write. Name one for the model's language and script.")
    if len(usable) < 0.9 * len(words):
        example = next(word for word in words if not alphabet.issuperset(word))
        log.warning(
            f"the model can't write {count(len(words) - len(usable), 'word')} of {source}, such as {example!r}."
        )
    return usable
