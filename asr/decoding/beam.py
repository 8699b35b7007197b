"""Beam search with an n-gram model, a lexicon and hot words, each of which is optional."""

import copy
import dataclasses
from pathlib import Path
from typing import Self

import numpy as np

from asr.decoding import Hypothesis, ngrams
from asr.decoding.dictionary import build_dictionary
from asr.decoding.options import Search
from asr.decoding.search import Rules, Spellings, search
from asr.text.normalizer import Normalizer, is_unspaced
from asr.text.vocabulary import Vocabulary

_NEGLIGIBLE = 5  # Nats behind the last text that is wanted, past which a prefix is not even spelt out.


class BeamDecoder:
    def __init__(self, vocabulary: Vocabulary, normalize: Normalizer, options: Search) -> None:
        self.options, self._vocabulary, self._normalize = options, vocabulary, normalize
        letters = "".join(vocabulary.spellings)
        self._spellings = Spellings(
            np.cumsum([0, *map(len, vocabulary.spellings)]),
            np.array(list(map(ord, letters)), np.int32),
            np.array([is_unspaced(letter) or " " not in letters for letter in letters], bool),
        )
        model = ngrams.load(Path(options.lm).expanduser()) if options.lm else ngrams.indifferent()
        self._grams, self._dictionary = model.grams, build_dictionary(model, options, normalize, set(letters) - {" "})

    def __call__(self, emissions: np.ndarray, nbest: int = 1) -> list[Hypothesis]:
        """A text's score sums over every way of writing it in tokens that is still in the beam, and near the best."""
        emissions = np.maximum(np.nan_to_num(np.array(emissions, np.float32, order="C"), nan=-1e4), -1e4)
        rows, scores, unusable = search(emissions, self._spellings, self._grams, self._dictionary, self._rules(nbest))
        # Where every prefix stops in the middle of a word that the lexicon lacks, that word is dropped.
        usable = np.flatnonzero(unusable == 0) if 0 in unusable else np.arange(len(rows))
        texts: dict[str, Hypothesis] = {}
        seen, least = set(), np.inf
        for n in usable[np.argsort(-scores[usable], kind="stable")]:
            if len(texts) >= nbest and scores[n] < least - _NEGLIGIBLE:
                break
            if (row := rows[n].tobytes()) in seen:  # The same tokens, with other ends to their words.
                continue
            seen.add(row)
            tokens, spare = rows[n][rows[n] >= 0].tolist(), unusable[n]
            while spare > 0:
                spare -= len(self._vocabulary.spellings[tokens.pop()])
            text = self._normalize(self._vocabulary.decode(tokens))
            least = scores[n] if len(texts) < nbest else least
            best = texts.get(text) or Hypothesis(text, tokens, -np.inf)
            texts[text] = best._replace(score=float(np.logaddexp(best.score, scores[n])))
        return sorted(texts.values(), key=lambda hypothesis: -hypothesis.score)[:nbest]

    def __str__(self) -> str:
        return str(self.options)

    def weighted(self, **weights: float) -> Self:
        """The same with other `options.WEIGHTS`, which takes no loading."""
        other = copy.copy(self)
        other.options = dataclasses.replace(self.options, **weights)  # type: ignore[arg-type]
        return other

    def _rules(self, nbest: int) -> Rules:
        options = self.options
        weights = (options.lm_weight, options.word_bonus, options.unknown_penalty) if options.lm else (0, 0, 0)
        margin, reach = options.margin, options.margin / 2 + options.hotword_bonus * bool(options.hotwords)
        if options.lexicon:  # It may forbid every likely token, and lead the best prefix into a dead end.
            margin, reach = 1.5 * options.margin, 3 * options.margin
        limits = (
            self._vocabulary.blank,
            max(int(options.beam), nbest),
            float(margin),
            float(reach),
            bool(options.lexicon),
        )
        return Rules(*limits, *map(float, (*weights, options.hotword_bonus)))
