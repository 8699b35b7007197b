"""The words that a search knows, as a tree of their characters."""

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
    first: np.ndarray
    labels: np.ndarray  # Code points.
    words: np.ndarray  # The language model's number for the word that ends at each node, or -1.
    likeliest: np.ndarray  # The best unigram at or under each node, by which a word is judged until it ends.
    heat: np.ndarray  # The most of a hot word that a node has spelt: 1 at its end.


def build_dictionary(model: LanguageModel, search: Search, normalize: Normalizer, alphabet: set[str]) -> Dictionary:
    """Words are spelt as `normalize` has them, so that a language model in capitals suits any recogniser."""
    unigrams, unknown = model.grams.probabilities[1 : len(model.words) + 1], int(model.grams.marks[2])
    # The likeliest comes last, and so stands for any others that are spelt like it.
    ordinary = (n for n in np.argsort(unigrams).tolist() if not is_special(model.words[n]))
    known = {normalize(model.words[number]): number for number in ordinary}
    words = _spellable(known, alphabet, search.lm) if search.lm else []
    if search.lexicon not in ("", LM_WORDS):
        # A pronouncing dictionary has the word first, with a number in brackets for each further pronunciation.
        listed = (re.sub(r"\(\d+\)$", "", line.split()[0]) for _, line in read_lines(Path(search.lexicon).expanduser()))
        words = _spellable((part for word in listed for part in normalize(word).split()), alphabet, search.lexicon)
        if search.lm and 2 * (lacking := sum(word not in known for word in words)) > len(words):
            log.warning(
                f"{search.lm} lacks {lacking:,} of the lexicon's {count(len(words), 'word')}, so it can't rank them. "
                "In an unspaced script, build it with `asr.lm --segmented`."
            )
    hot = set(normalize(" ".join(search.hotwords)).split())
    for word in sorted(hot):
        if foreign := set(word) - alphabet:
            raise Refusal(
                f"the model can't write the hot word {word!r}: it has no {min(foreign)!r}. Spell it as it sounds."
            )

    by_length = collections.defaultdict(list)
    for word in {*words, *hot}:
        by_length[len(word)].append(word)
    codes = [np.frombuffer("".join(group).encode("utf-32-le"), "<i4").reshape(-1, n) for n, group in by_length.items()]
    tree, ends = trie.build(codes)
    size = len(tree.labels)
    numbers, likeliest, heat = np.full(size, -1, np.int32), np.full(size, -np.inf), np.zeros(size)
    for group, nodes in zip(by_length.values(), ends, strict=True):
        numbers[nodes], heat[nodes] = [known.get(word, unknown) for word in group], [word in hot for word in group]
        likeliest[nodes] = unigrams[numbers[nodes]]
    for depth, nodes in reversed(list(enumerate(tree.levels, 1))):
        np.maximum.at(likeliest, tree.parents[nodes], likeliest[nodes])
        np.maximum.at(heat, tree.parents[nodes], heat[nodes] * (depth - 1) / depth)
    return Dictionary(tree.first, tree.labels, numbers, likeliest, heat)


def _spellable(words: Iterable[str], alphabet: set[str], source: str) -> list[str]:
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
