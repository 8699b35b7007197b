"""Beam search with an n-gram model, a lexicon and hot words, each of which is optional."""

import copy
import dataclasses
from pathlib import Path
from typing import Self

import numpy as np

from asr.decoding import Decoding, Hypothesis, ngrams, search
from asr.decoding.dictionary import build_dictionary
from asr.decoding.options import Search
from asr.decoding.search import Rules, Spellings
from asr.text.normalizer import Normalizer, is_unspaced
from asr.text.vocabulary import Vocabulary

_NEGLIGIBLE = 5  # Nats. A prefix that is this far behind the last of the n-best is not turned into text.


class BeamDecoder:
    def __init__(self, vocabulary: Vocabulary, normalize: Normalizer, options: Search) -> None:
        self.options = options
        self._vocabulary = vocabulary
        self._normalize = normalize
        letters = "".join(vocabulary.spellings)
        has_no_space = " " not in letters
        self._spellings = Spellings(
            first=np.cumsum([0, *map(len, vocabulary.spellings)]),
            codes=np.array(list(map(ord, letters)), np.int32),
            unspaced=np.array([has_no_space or is_unspaced(letter) for letter in letters], bool),
        )
        model = ngrams.load(Path(options.lm).expanduser()) if options.lm else ngrams.indifferent()
        self._grams = model.grams
        self._dictionary = build_dictionary(model, options, normalize, set(letters) - {" "})

    def __call__(self, emissions: np.ndarray, nbest: int = 1) -> list[Hypothesis]:
        """A text's score sums over every way of writing it in tokens that is still in the beam, and near the best."""
        decoding = _BeamDecoding(self, nbest)
        decoding.extend(emissions)
        return decoding.hypotheses()

    def start(self) -> Decoding:
        return _BeamDecoding(self, 1)

    def __str__(self) -> str:
        return str(self.options)

    def weighted(self, **weights: float) -> Self:
        """A copy with other `options.WEIGHTS`, which shares the loaded language model."""
        other = copy.copy(self)
        other.options = dataclasses.replace(self.options, **weights)  # type: ignore[arg-type]
        return other

    def _text(self, tokens: list[int]) -> str:
        return self._normalize(self._vocabulary.decode(tokens))

    def _best(self, rows: np.ndarray, scores: np.ndarray, unusable: np.ndarray, nbest: int) -> list[Hypothesis]:
        """From what the search gives for each prefix that is left."""
        # Where every prefix stops in the middle of a word that the lexicon lacks, that word is dropped.
        usable = np.flatnonzero(unusable == 0) if 0 in unusable else np.arange(len(rows))

        by_text: dict[str, Hypothesis] = {}
        seen_rows = set()
        last_score = np.inf  # Of the prefix that completed the n-best.
        for n in usable[np.argsort(-scores[usable], kind="stable")]:
            if len(by_text) >= nbest and scores[n] < last_score - _NEGLIGIBLE:
                break
            row = rows[n].tobytes()
            if row in seen_rows:  # The same tokens, with other word boundaries.
                continue
            seen_rows.add(row)
            if len(by_text) < nbest:
                last_score = scores[n]
            tokens = self._tokens(rows[n], unusable[n])
            text = self._text(tokens)
            hypothesis = by_text.get(text) or Hypothesis(text, tokens, -np.inf)
            by_text[text] = hypothesis._replace(score=float(np.logaddexp(hypothesis.score, scores[n])))
        return sorted(by_text.values(), key=lambda hypothesis: -hypothesis.score)[:nbest]

    def _tokens(self, row: np.ndarray, unusable_letters: int) -> list[int]:
        """Without the padding, and without the last tokens that spell `unusable_letters`."""
        tokens = row[row >= 0].tolist()
        while unusable_letters > 0:
            unusable_letters -= len(self._vocabulary.spellings[tokens.pop()])
        return tokens

    def _rules(self, nbest: int) -> Rules:
        """Each value is cast, since Numba would compile the search again for other types."""
        options = self.options
        margin = options.margin
        reach = options.margin / 2
        if options.lexicon:  # It may forbid every likely token, and lead the best prefix into a dead end.
            margin = 1.5 * options.margin
            reach = 3 * options.margin
        elif options.hotwords:
            reach += options.hotword_bonus
        return Rules(
            blank=self._vocabulary.blank,
            beam=max(int(options.beam), nbest),
            margin=float(margin),
            reach=float(reach),
            closed=bool(options.lexicon),
            lm_weight=float(options.lm_weight) if options.lm else 0.0,
            word_bonus=float(options.word_bonus) if options.lm else 0.0,
            unknown_penalty=float(options.unknown_penalty) if options.lm else 0.0,
            hotword_bonus=float(options.hotword_bonus),
        )


class _BeamDecoding:
    def __init__(self, decoder: BeamDecoder, nbest: int) -> None:
        self._decoder = decoder
        self._nbest = nbest
        self._scoring = decoder._grams, decoder._dictionary, decoder._rules(nbest)
        self._state = search.start(decoder._grams)

    def extend(self, emissions: np.ndarray) -> None:
        emissions = np.maximum(np.nan_to_num(np.array(emissions, np.float32, order="C"), nan=-1e4), -1e4)
        self._state = search.extend(self._state, emissions, self._decoder._spellings, *self._scoring)

    def partial(self) -> str:
        return self._decoder._text(search.leading_tokens(self._state))

    def hypotheses(self) -> list[Hypothesis]:
        return self._decoder._best(*search.finish(self._state, *self._scoring), self._nbest)
