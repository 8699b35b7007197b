"""CTC prefix beam search (Hannun et al., 2014), compiled.

A token is spelt out character by character, so one search serves characters and subwords. A space ends a word.
Beside a character of an unspaced script a word may end too, and each choice is a prefix of its own.

All that the search calls is in this file, since Numba's cache would not notice a change in another.
"""

import math
from typing import Any, NamedTuple

import numba
import numpy as np

from asr.decoding.dictionary import Dictionary
from asr.decoding.ngrams import Grams
from common.io import numba_cache

_SPACE = ord(" ")
_MOST_TOKENS = 40  # Tried at each frame.
_MOST_CHOICES = 6  # Characters of a token before which an end is optional. Later ones take it.
_PREFIX = np.dtype(
    [
        ("key", np.uint64),  # A hash of the tokens, and of where words end.
        ("blank", np.float64),  # The log-probability of the paths that end in a blank,
        ("label", np.float64),  # and of those that end in the last token.
        ("earned", np.float64),  # By the finished words.
        ("hoped", np.float64),  # For the unfinished one. It only ranks the beam.
        ("token", np.int32),
        ("trail", np.int32),  # Its place in the history, or its parent's while it is `new`.
        ("state", np.int32),  # Of the language model.
        ("node", np.int32),  # In the dictionary, or -1 once the word has left it.
        ("letters", np.int32),  # In the unfinished word.
        ("unspaced", np.bool_),  # Whether its last character is.
        ("new", np.bool_),
    ],
    align=True,
)

numba_cache.make_optional()
_compiled = numba.njit(cache=True, nogil=True)


class Spellings(NamedTuple):
    first: np.ndarray  # Token n's characters are first[n] up to first[n + 1].
    codes: np.ndarray
    unspaced: np.ndarray


class Rules(NamedTuple):
    """As in `options.Search`."""

    blank: int
    beam: int
    margin: float
    reach: float  # How far under a frame's likeliest token another is still tried, in nats.
    closed: bool  # Whether only the dictionary's words are allowed.
    lm_weight: float
    word_bonus: float
    unknown_penalty: float
    hotword_bonus: float


@_compiled
def search(
    emissions: np.ndarray, spellings: Spellings, grams: Grams, dictionary: Dictionary, rules: Rules
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each prefix that is left: its tokens, padded in front with -1; its score; and its unusable last letters."""
    beam: Any = np.zeros(1, _PREFIX)
    pool = np.zeros(4 * rules.beam, _PREFIX)
    beam[0].label, beam[0].token, beam[0].trail, beam[0].state = -np.inf, -1, -1, grams.marks[0]
    history = [(np.int32(0), np.int32(0))][:0]  # Each prefix's (parent, token).
    tried = np.zeros(emissions.shape[1], np.int64)
    for frame in emissions:
        count = _likely_tokens(frame, rules, tried)
        if not count:
            for prefix in beam:  # Most frames add no token to any prefix.
                _stay(prefix, frame, rules.blank)
            continue
        pool, size, floor = _advance(beam, pool, frame, tried[:count], spellings, grams, dictionary, rules)
        beam = _survivors(pool, size, floor, rules.beam)
        for prefix in beam:
            if prefix.new:
                history.append((prefix.trail, prefix.token))
                prefix.trail, prefix.new = len(history) - 1, False

    tokens, scores = np.full((len(beam), len(emissions)), -1, np.int32), np.zeros(len(beam))
    unusable, longest = np.zeros(len(beam), np.int32), 0
    for n, prefix in enumerate(beam):
        if not _end_word(prefix, grams, dictionary, rules):
            unusable[n] = prefix.letters
        if grams.marks[1] >= 0:
            prefix.earned += rules.lm_weight * word_score(grams, prefix.state, grams.marks[1])[0]
        scores[n], length = _add(prefix.blank, prefix.label) + prefix.earned, 0
        while prefix.trail >= 0:
            length += 1
            prefix.trail, tokens[n, -length] = history[prefix.trail]
        longest = max(longest, length)
    return tokens[:, len(emissions) - longest :], scores, unusable


@_compiled
def word_score(grams: Grams, state: int, word: int) -> tuple[float, int]:
    """ln P(word | state), backing off as ARPA says, and the state after it."""
    total, after = 0.0, -1
    while True:
        node = _child(grams.first, grams.labels, state, word) if state else word + 1
        if node >= 0:
            after = node if after < 0 else after
            if not math.isnan(grams.probabilities[node]):
                return total + grams.probabilities[node], after
        total, state = total + grams.backoffs[state], grams.suffixes[state]


@_compiled
def _likely_tokens(frame: np.ndarray, rules: Rules, tried: np.ndarray) -> int:
    """Puts them in `tried`, the likeliest first and without the blank, and returns how many there are."""
    top, count = -np.inf, 0
    for value in frame:
        top = max(top, value)
    for token in range(len(frame)):
        if frame[token] >= top - rules.reach and token != rules.blank:
            place = count = min(count, _MOST_TOKENS)
            while place and frame[tried[place - 1]] < frame[token]:
                tried[place], place = tried[place - 1], place - 1
            tried[place], count = token, count + 1
    return min(count, _MOST_TOKENS)


@_compiled
def _stay(prefix: Any, frame: np.ndarray, blank: int) -> None:
    prefix.blank = _add(prefix.blank, prefix.label) + frame[blank]
    prefix.label += frame[prefix.token]


@_compiled
def _survivors(pool: Any, size: int, floor: float, most: int) -> Any:
    kept = 0
    for n in range(size):
        if _rank(pool[n]) >= floor:
            pool[kept], kept = pool[n], kept + 1
    if kept <= most:
        return pool[:kept].copy()
    return pool[np.argsort(np.array([-_rank(pool[n]) for n in range(kept)]))[:most]]


@_compiled
def _advance(
    beam: Any,
    pool: Any,
    frame: np.ndarray,
    tokens: np.ndarray,
    spellings: Spellings,
    grams: Grams,
    dictionary: Dictionary,
    rules: Rules,
) -> tuple[Any, int, float]:
    """Fills `pool` with what the beam becomes in one frame. Returns it, its size, and the least rank worth keeping."""
    size, best, worst = len(beam), -np.inf, np.inf
    for n, prefix in enumerate(beam):
        pool[n] = prefix
        _stay(pool[n], frame, rules.blank)
        rank = _rank(pool[n])
        best, worst = max(best, rank), min(worst, rank)
    worst = worst if size == rules.beam else -np.inf
    # A prefix has one parent, so a longer one can only meet one that is in the beam already.
    places = np.full(4 * size, -1, np.int32)  # A hash table of them.
    for n in range(size):
        places[_slot(places, beam, beam[n].key)] = n

    for prefix in beam:
        total = _add(prefix.blank, prefix.label)
        for token in tokens:
            if total + frame[token] + prefix.earned + prefix.hoped < best - rules.margin:
                break
            paths = (prefix.blank if token == prefix.token else total) + frame[token]
            if paths == -np.inf:
                continue
            for ends in range(_choices(prefix, token, spellings)):
                key = (prefix.key + np.uint64(1 + (token << _MOST_CHOICES | ends))) * np.uint64(0x9E3779B97F4A7C15)
                key ^= key >> np.uint64(29)
                place = places[_slot(places, beam, key)]
                if place >= 0:
                    pool[place].label = _add(pool[place].label, paths)
                    continue
                if size == len(pool):
                    pool = np.concatenate((pool, pool))
                pool[size] = prefix
                longer = pool[size]
                longer.key, longer.blank, longer.label, longer.token, longer.new = key, -np.inf, paths, token, True
                if _spell(longer, ends, spellings, grams, dictionary, rules):
                    rank = paths + longer.earned + longer.hoped
                    if rank >= max(best - rules.margin, worst):
                        size, best = size + 1, max(best, rank)
    return pool, size, best - rules.margin


@_compiled
def _slot(places: np.ndarray, beam: Any, key: Any) -> int:
    """The one that holds `key`, or else the empty one where it would go."""
    slot: Any = np.int64(key >> np.uint64(33)) % len(places)
    while places[slot] >= 0 and beam[places[slot]].key != key:
        slot = (slot + 1) % len(places)
    return slot


@_compiled
def _choices(prefix: Any, token: Any, spellings: Spellings) -> int:
    """The ways in which words may end inside `token`, each of which is a set of bits."""
    start, stop = spellings.first[token], spellings.first[token + 1]
    loose = prefix.unspaced
    for at in range(start, stop):
        loose |= spellings.unspaced[at]
    return 1 << min(stop - start, _MOST_CHOICES) if loose else 1


@_compiled
def _spell(prefix: Any, ends: int, spellings: Spellings, grams: Grams, dictionary: Dictionary, rules: Rules) -> bool:
    """Adds the characters of the prefix's last token, and says whether they are allowed."""
    start = spellings.first[prefix.token]
    for n in range(spellings.first[prefix.token + 1] - start):
        code, unspaced = spellings.codes[start + n], spellings.unspaced[start + n]
        may_end = prefix.letters > 0 and code != _SPACE and (unspaced or prefix.unspaced)
        wants_end = ends >> n & 1 == 1 if n < _MOST_CHOICES else may_end
        if wants_end and not may_end:
            return False
        if (wants_end or code == _SPACE) and not _end_word(prefix, grams, dictionary, rules):
            return False
        prefix.unspaced = unspaced
        if code != _SPACE:
            prefix.node = _child(dictionary.first, dictionary.labels, prefix.node, code) if prefix.node >= 0 else -1
            prefix.letters += 1
            # An unknown word of an unspaced script is one character, or it could swallow the whole sentence.
            if prefix.node < 0 and (rules.closed or (may_end and not wants_end)):
                return False
    prefix.hoped = 0
    if prefix.letters:
        unigram = grams.probabilities[grams.marks[2] + 1] - rules.unknown_penalty * prefix.letters
        if prefix.node >= 0:
            likeliest = dictionary.likeliest[prefix.node]
            unigram = likeliest if rules.closed else max(unigram, likeliest)
            prefix.hoped = rules.hotword_bonus * dictionary.heat[prefix.node]
        prefix.hoped += rules.lm_weight * unigram + rules.word_bonus
    return True


@_compiled
def _end_word(prefix: Any, grams: Grams, dictionary: Dictionary, rules: Rules) -> bool:
    if not prefix.letters:
        return True
    word, penalty = dictionary.words[prefix.node] if prefix.node >= 0 else -1, 0.0
    if word < 0:
        if rules.closed or (prefix.unspaced and prefix.letters > 1):
            return False
        word, penalty = grams.marks[2], rules.unknown_penalty * prefix.letters
    elif dictionary.heat[prefix.node] == 1:
        prefix.earned += rules.hotword_bonus
    score, prefix.state = word_score(grams, prefix.state, word)
    prefix.earned += rules.lm_weight * (score - penalty) + rules.word_bonus
    prefix.node = prefix.letters = 0
    return True


@_compiled
def _child(first: np.ndarray, labels: np.ndarray, node: int, label: int) -> int:
    low, high = first[node], first[node + 1]
    while low < high:
        middle = (low + high) // 2
        if labels[middle] == label:
            return middle
        low, high = (middle + 1, high) if labels[middle] < label else (low, middle)
    return -1


@_compiled
def _rank(prefix: Any) -> float:
    return _add(prefix.blank, prefix.label) + prefix.earned + prefix.hoped


@_compiled
def _add(one: float, other: float) -> float:
    """`np.logaddexp`, which skips its work where one is negligible, as is usual."""
    most, least = max(one, other), min(one, other)
    return most + math.log1p(math.exp(least - most)) if least > most - 20 else most
