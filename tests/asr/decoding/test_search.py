"""Beam search against an exhaustive one, which scores every path with a language model of plain dictionaries."""

import collections
import itertools
import math

import numpy as np
import pytest
from scipy.special import log_softmax, logsumexp

from asr.decoding import greedy
from asr.decoding.arpa import encode_arpa
from asr.decoding.beam import BeamDecoder
from asr.decoding.kneser_ney import estimate
from asr.decoding.options import Search
from asr.text.normalizer import Normalizer
from asr.text.vocabulary import Vocabulary
from common.io.errors import Refusal
from tests.asr.decoding.plain import PlainModel

LETTERS = Vocabulary(("<blank>", " ", "a", "b"))
BLANK_LAST = Vocabulary(("a", "b", " ", "<blank>"), 3)
PIECES = Vocabulary(("<blank>", "▁a", "▁", "b", "ab"), 0, "sentencepiece", "unused")
HAN = Vocabulary(("<blank>", "中", "国", "人"))
HAN_PIECES = Vocabulary(("<blank>", "中国", "国", "人", "▁"), 0, "sentencepiece", "unused")
SPACED = ["a ab b", "ab a", "b b ba a", "a ab ab", "bab"]
EXACT = dict(beam=5000, margin=1e3, lm_weight=0.7, word_bonus=0.4, unknown_penalty=0.6, hotword_bonus=2.5)


def write_model(path, sentences, order=3):
    path.write_bytes(encode_arpa(estimate(map(str.split, sentences), order), gzipped=False))
    return str(path)


def cuts(run, known):
    """Each way to cut unspaced text into known words and single characters."""
    if not run:
        yield []
    for n in range(1, len(run) + 1):
        if n == 1 or run[:n] in known:
            yield from ([run[:n], *rest] for rest in cuts(run[n:], known))


def exhaustive(emissions, vocabulary, options, lexicon):
    paths = collections.defaultdict(list)
    for path in itertools.product(range(len(vocabulary)), repeat=len(emissions)):
        text = " ".join(vocabulary.decode(greedy(np.array(path), vocabulary.blank)).split())
        paths[text].append(emissions[np.arange(len(path)), path].sum())
    model = PlainModel(options.lm) if options.lm else None
    known = {*(lexicon or (model.words if model else ())), *options.hotwords}

    def language(words):
        if lexicon and not known.issuperset(words):
            return -math.inf
        score = options.hotword_bonus * sum(word in options.hotwords for word in words)
        if model:
            penalty = options.unknown_penalty * sum(len(word) for word in words if word not in known)
            score += options.lm_weight * (model.sentence(words) - penalty) + options.word_bonus * len(words)
        return score

    def readings(text):
        if text.isascii():
            return [text.split()]
        return [sum(parts, []) for parts in itertools.product(*(cuts(run, known) for run in text.split()))]  # noqa: RUF017

    scores = {text: logsumexp(each) + max(map(language, readings(text))) for text, each in paths.items()}
    return {text: score for text, score in scores.items() if score > -math.inf}


@pytest.mark.parametrize(
    ("vocabulary", "sentences", "lexicon", "hotwords"),
    [
        (LETTERS, None, None, ()),
        (LETTERS, None, ["ab", "b"], ("aa",)),
        (LETTERS, SPACED, None, ()),
        (BLANK_LAST, SPACED, None, ("bb", "ab")),
        (LETTERS, SPACED, ["a", "ab", "bb"], ()),
        (PIECES, SPACED, None, ("abb",)),
        (PIECES, SPACED, ["a", "ab", "bab"], ()),
        (HAN, ["中 国 人", "人 人", "中 国"], None, ()),
        (HAN, ["中国 人", "中国人 中", "人 中国"], None, ("人人",)),
        (HAN_PIECES, ["中 国 人", "国人 中", "人 中国"], None, ()),
    ],
)
@pytest.mark.parametrize("seed", [0, 1])
def test_every_text_has_the_score_of_an_exhaustive_search(tmp_path, vocabulary, sentences, lexicon, hotwords, seed):
    (tmp_path / "words.txt").write_text("\n".join(lexicon or ()))
    lm = write_model(tmp_path / "lm.arpa", sentences) if sentences else ""
    options = Search(lm, str(tmp_path / "words.txt") if lexicon else "", hotwords, **EXACT)
    emissions = log_softmax(2 * np.random.default_rng(seed).standard_normal((5, len(vocabulary))), -1)
    found = BeamDecoder(vocabulary, Normalizer(), options)(emissions, 5000)
    assert {one.text: one.score for one in found} == pytest.approx(
        exhaustive(emissions, vocabulary, options, lexicon), abs=1e-3
    )
    assert [one.score for one in found] == sorted((one.score for one in found), reverse=True)


def spoken(text, doubts=()):
    """Emissions with a blank after each letter. `doubts` are (place, letter) that come a close second."""
    logits = np.full((2 * len(text), 4), -9.0)
    logits[1::2, 0] = logits[np.arange(0, len(logits), 2), LETTERS.encode(text)] = 0
    for place, letter in doubts:
        logits[2 * place, LETTERS.encode(letter)] = -0.5
    return log_softmax(logits, -1)


def test_a_narrow_beam_follows_the_language_model_the_lexicon_and_hot_words(tmp_path):
    lm, emissions = write_model(tmp_path / "lm.arpa", ["A AB B"] * 5), spoken("a aa b", [(3, "b"), (5, "a")])

    def heard(**options):
        return BeamDecoder(LETTERS, Normalizer(), Search(beam=4, **options))(emissions)[0].text

    assert [heard(), heard(lm=lm), heard(lm=lm, lm_weight=0.0)] == ["a aa b", "a ab b", "a aa b"]
    assert heard(lm=lm, lm_weight=0.0, lexicon="lm") == "a ab b" and heard(lm=lm, hotwords=("AA",)) == "a aa b"


def test_a_last_word_that_the_lexicon_cannot_finish_is_dropped(tmp_path):
    (tmp_path / "words.txt").write_text("a A\nbaba(2) B A B A\n")
    decoder = BeamDecoder(LETTERS, Normalizer(), Search(lexicon=str(tmp_path / "words.txt"), beam=1))
    assert decoder(spoken("a ba"))[0].text == "a" and decoder(spoken("a baba"))[0].text == "a baba"


@pytest.mark.parametrize("emissions", [np.zeros((0, 4)), np.array([[0, -np.inf, -np.inf, np.nan]] * 3)])
def test_no_frames_or_only_blanks_give_no_text(emissions):
    assert [one.text for one in BeamDecoder(LETTERS, Normalizer(), Search())(emissions, 3)] == [""]


def test_words_that_the_model_cannot_write_are_refused(tmp_path):
    with pytest.raises(Refusal, match="hot word 'abc': it has no 'c'"):
        BeamDecoder(LETTERS, Normalizer(), Search(hotwords=("abc",)))
    with pytest.raises(Refusal, match=r"lm\.arpa has no word that this model can write"):
        BeamDecoder(LETTERS, Normalizer(), Search(write_model(tmp_path / "lm.arpa", ["中 国"])))
