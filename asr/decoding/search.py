"""CTC prefix beam search (Hannun et al., 2014), compiled with Numba.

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
_MOST_CHOICES = 6  # Characters of a token before which a word boundary is optional. Later ones take it.

# The places in `Grams.marks`.
_START_MARK = 0
_END_MARK = 1
_UNKNOWN_MARK = 2

_PREFIX = np.dtype(
    [
        ("key", np.uint64),  # A hash of the tokens, and of where words end.
        ("on_blank", np.float64),  # The log-probability of the paths that end in a blank: Hannun's p_b.
        ("on_token", np.float64),  # That of those that end in the last token: p_nb.
        ("words_score", np.float64),  # What the language model and the bonuses give the finished words.
        ("lookahead", np.float64),  # The most that they may give the unfinished one. It only ranks the beam.
        ("token", np.int32),  # The last.
        ("history", np.int32),  # Its place in the history, or its parent's while it is `new`.
        ("lm_state", np.int32),
        ("node", np.int32),  # In the dictionary, or -1 once the word has left it.
        ("letters", np.int32),  # In the unfinished word.
        ("unspaced", np.bool_),  # Whether its last character is of an unspaced script.
        ("new", np.bool_),  # Whether this frame made it.
    ],
    align=True,
)

numba_cache.make_optional()
_compiled = numba.njit(cache=True, nogil=True)


class Spellings(NamedTuple):
    first: np.ndarray  # Token n's characters are first[n] up to first[n + 1].
    codes: np.ndarray  # Each character's code point.
    unspaced: np.ndarray  # Whether a word may end beside it with no space.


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


class State(NamedTuple):
    """All that the search knows of the frames so far."""

    beam: Any  # An array of `_PREFIX`.
    history: np.ndarray  # Each prefix that was ever in the beam, as (parent, token), and then room for more.
    used: int  # Of the history's rows.
    frames: int


def search(
    emissions: np.ndarray, spellings: Spellings, grams: Grams, dictionary: Dictionary, rules: Rules
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each prefix that is left: its tokens, padded in front with -1; its score; and its unusable last letters."""
    return finish(extend(start(grams), emissions, spellings, grams, dictionary, rules), grams, dictionary, rules)


def start(grams: Grams) -> State:
    beam = np.zeros(1, _PREFIX)
    beam["on_token"] = -np.inf
    beam["token"] = -1
    beam["history"] = -1
    beam["lm_state"] = grams.marks[_START_MARK]
    return State(beam, np.zeros((256, 2), np.int32), 0, 0)


def leading_tokens(state: State) -> list[int]:
    """Those of the prefix that ranks first, as if the text were to go on."""
    beam = state.beam
    ranks = np.logaddexp(beam["on_blank"], beam["on_token"]) + beam["words_score"] + beam["lookahead"]
    place = beam["history"][ranks.argmax()]
    tokens = []
    while place >= 0:
        place, token = state.history[place].tolist()
        tokens.append(token)
    return tokens[::-1]


@_compiled
def extend(
    state: State, emissions: np.ndarray, spellings: Spellings, grams: Grams, dictionary: Dictionary, rules: Rules
) -> State:
    """The state after these frames too. The one that it is given is of no more use."""
    beam, history, used, frames = state
    pool = np.zeros(4 * rules.beam, _PREFIX)  # The candidates for the next beam.
    tried = np.zeros(emissions.shape[1], np.int64)
    for frame in emissions:
        count = _likely_tokens(frame, rules, tried)
        if not count:
            for prefix in beam:  # Most frames add no token to any prefix.
                _stay(prefix, frame, rules.blank)
            continue
        pool, size, floor = _advance(beam, pool, frame, tried[:count], spellings, grams, dictionary, rules)
        beam = _prune(pool, size, floor, rules.beam)
        while used + len(beam) > len(history):
            history = np.concatenate((history, history))
        for prefix in beam:
            if prefix.new:
                history[used, 0] = prefix.history
                history[used, 1] = prefix.token
                prefix.history = used
                prefix.new = False
                used += 1
    return State(beam, history, used, frames + len(emissions))


@_compiled
def finish(
    state: State, grams: Grams, dictionary: Dictionary, rules: Rules
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """What `search` gives, if the text ends here. The state is left as it is."""
    beam = state.beam.copy()
    tokens = np.full((len(beam), state.frames), -1, np.int32)
    scores = np.zeros(len(beam))
    unusable = np.zeros(len(beam), np.int32)
    longest = 0
    for n, prefix in enumerate(beam):
        if not _end_word(prefix, grams, dictionary, rules):
            unusable[n] = prefix.letters
        if grams.marks[_END_MARK] >= 0:
            end_score, _ = word_score(grams, prefix.lm_state, grams.marks[_END_MARK])
            prefix.words_score += rules.lm_weight * end_score
        scores[n] = _log_add(prefix.on_blank, prefix.on_token) + prefix.words_score
        length = 0
        while prefix.history >= 0:
            length += 1
            tokens[n, -length] = state.history[prefix.history, 1]
            prefix.history = state.history[prefix.history, 0]
        longest = max(longest, length)
    return tokens[:, state.frames - longest :], scores, unusable


@_compiled
def word_score(grams: Grams, state: int, word: int) -> tuple[float, int]:
    """ln P(word | state), backing off as ARPA says, and the state after it."""
    backoff = 0.0
    after = -1
    while True:
        node = _child(grams.first, grams.labels, state, word) if state else word + 1
        if node >= 0:
            if after < 0:
                after = node
            if not math.isnan(grams.probabilities[node]):
                return backoff + grams.probabilities[node], after
        backoff += grams.backoffs[state]
        state = grams.suffixes[state]


@_compiled
def _likely_tokens(frame: np.ndarray, rules: Rules, tried: np.ndarray) -> int:
    """Puts them in `tried`, the likeliest first and without the blank, and returns how many there are."""
    top = -np.inf
    for value in frame:
        top = max(top, value)
    count = 0
    for token in range(len(frame)):
        if frame[token] >= top - rules.reach and token != rules.blank:
            # An insertion sort, which drops what falls off its end.
            count = min(count, _MOST_TOKENS)
            place = count
            while place and frame[tried[place - 1]] < frame[token]:
                tried[place] = tried[place - 1]
                place -= 1
            tried[place] = token
            count += 1
    return min(count, _MOST_TOKENS)


@_compiled
def _stay(prefix: Any, frame: np.ndarray, blank: int) -> None:
    """Takes a frame that adds no token: a blank, or the last token again."""
    prefix.on_blank = _log_add(prefix.on_blank, prefix.on_token) + frame[blank]
    prefix.on_token += frame[prefix.token]


@_compiled
def _prune(pool: Any, size: int, floor: float, most: int) -> Any:
    """The next beam: the `most` best of the first `size` in `pool`, without those that rank under `floor`."""
    kept = 0
    for n in range(size):
        if _rank(pool[n]) >= floor:
            pool[kept] = pool[n]
            kept += 1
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
    size = len(beam)
    best = -np.inf
    worst = np.inf
    for n, prefix in enumerate(beam):
        pool[n] = prefix
        _stay(pool[n], frame, rules.blank)
        rank = _rank(pool[n])
        best = max(best, rank)
        worst = min(worst, rank)
    if size != rules.beam:  # The beam has room, so a new prefix need not beat any.
        worst = -np.inf

    # A prefix has one parent, so a longer one can only meet one that is in the beam already.
    places = np.full(4 * size, -1, np.int32)  # A hash table of them.
    for n in range(size):
        places[_slot(places, beam, beam[n].key)] = n

    for prefix in beam:
        total = _log_add(prefix.on_blank, prefix.on_token)
        for token in tokens:
            if total + frame[token] + prefix.words_score + prefix.lookahead < best - rules.margin:
                break
            # A repeated token must follow a blank.
            paths = (prefix.on_blank if token == prefix.token else total) + frame[token]
            if paths == -np.inf:
                continue
            for ends in range(_boundary_choices(prefix, token, spellings)):
                key = (prefix.key + np.uint64(1 + (token << _MOST_CHOICES | ends))) * np.uint64(0x9E3779B97F4A7C15)
                key ^= key >> np.uint64(29)
                place = places[_slot(places, beam, key)]
                if place >= 0:
                    pool[place].on_token = _log_add(pool[place].on_token, paths)
                    continue
                if size == len(pool):
                    pool = np.concatenate((pool, pool))
                pool[size] = prefix
                longer = pool[size]
                longer.key = key
                longer.on_blank = -np.inf
                longer.on_token = paths
                longer.token = token
                longer.new = True
                if _spell(longer, ends, spellings, grams, dictionary, rules):
                    rank = paths + longer.words_score + longer.lookahead
                    if rank >= max(best - rules.margin, worst):
                        size += 1
                        best = max(best, rank)
    return pool, size, best - rules.margin


@_compiled
def _slot(places: np.ndarray, beam: Any, key: Any) -> int:
    """The slot of the hash table that holds `key`, or else the empty one where it would go."""
    slot: Any = np.int64(key >> np.uint64(33)) % len(places)
    while places[slot] >= 0 and beam[places[slot]].key != key:
        slot = (slot + 1) % len(places)
    return slot


@_compiled
def _boundary_choices(prefix: Any, token: Any, spellings: Spellings) -> int:
    """How many ways there are for words to end inside `token`. Bit n of a way ends a word before character n."""
    start = spellings.first[token]
    stop = spellings.first[token + 1]
    any_unspaced = prefix.unspaced
    for at in range(start, stop):
        any_unspaced |= spellings.unspaced[at]
    return 1 << min(stop - start, _MOST_CHOICES) if any_unspaced else 1


@_compiled
def _spell(prefix: Any, ends: int, spellings: Spellings, grams: Grams, dictionary: Dictionary, rules: Rules) -> bool:
    """Adds the characters of the prefix's last token, with the word boundaries `ends`. False if that is forbidden."""
    start = spellings.first[prefix.token]
    for n in range(spellings.first[prefix.token + 1] - start):
        code = spellings.codes[start + n]
        unspaced = spellings.unspaced[start + n]
        may_end = prefix.letters > 0 and code != _SPACE and (unspaced or prefix.unspaced)
        wants_end = ((ends >> n) & 1) == 1 if n < _MOST_CHOICES else may_end
        if wants_end and not may_end:
            return False
        if (wants_end or code == _SPACE) and not _end_word(prefix, grams, dictionary, rules):
            return False
        prefix.unspaced = unspaced
        if code != _SPACE:
            if prefix.node >= 0:
                prefix.node = _child(dictionary.first, dictionary.labels, prefix.node, code)
            prefix.letters += 1
            # An unknown word of an unspaced script is one character, or it could swallow the whole sentence.
            if prefix.node < 0 and (rules.closed or (may_end and not wants_end)):
                return False

    prefix.lookahead = 0
    if prefix.letters:
        unigram = grams.probabilities[grams.marks[_UNKNOWN_MARK] + 1] - rules.unknown_penalty * prefix.letters
        if prefix.node >= 0:
            likeliest = dictionary.likeliest[prefix.node]
            unigram = likeliest if rules.closed else max(unigram, likeliest)
            prefix.lookahead = rules.hotword_bonus * dictionary.heat[prefix.node]
        prefix.lookahead += rules.lm_weight * unigram + rules.word_bonus
    return True


@_compiled
def _end_word(prefix: Any, grams: Grams, dictionary: Dictionary, rules: Rules) -> bool:
    """Scores the unfinished word, and starts another. False if it is forbidden."""
    if not prefix.letters:
        return True
    word = dictionary.words[prefix.node] if prefix.node >= 0 else -1
    penalty = 0.0
    if word < 0:
        if rules.closed or (prefix.unspaced and prefix.letters > 1):
            return False
        word = grams.marks[_UNKNOWN_MARK]
        penalty = rules.unknown_penalty * prefix.letters
    elif dictionary.heat[prefix.node] == 1:
        prefix.words_score += rules.hotword_bonus
    score, prefix.lm_state = word_score(grams, prefix.lm_state, word)
    prefix.words_score += rules.lm_weight * (score - penalty) + rules.word_bonus
    prefix.node = 0
    prefix.letters = 0
    return True


@_compiled
def _child(first: np.ndarray, labels: np.ndarray, node: int, label: int) -> int:
    """The child of a trie's `node` that has `label`, or -1."""
    low = first[node]
    high = first[node + 1]
    while low < high:
        middle = (low + high) // 2
        if labels[middle] == label:
            return middle
        if labels[middle] < label:
            low = middle + 1
        else:
            high = middle
    return -1


@_compiled
def _rank(prefix: Any) -> float:
    return _log_add(prefix.on_blank, prefix.on_token) + prefix.words_score + prefix.lookahead


@_compiled
def _log_add(one: float, other: float) -> float:
    """`np.logaddexp`, which skips its work where one is negligible, as is usual."""
    most = max(one, other)
    least = min(one, other)
    return most + math.log1p(math.exp(least - most)) if least > most - 20 else most
