"""Utterances' ends, searches that go on from chunk to chunk, and words' delays, on written-out emissions."""

import itertools

import numpy as np
import pytest
from scipy.special import log_softmax

from asr.decoding import Greedy, search
from asr.decoding.alignment import Word
from asr.decoding.beam import BeamDecoder
from asr.decoding.options import Search
from asr.inference.streaming.delays import Delays
from asr.inference.streaming.endpoints import Endpointer
from asr.inference.transcripts import Transcript
from asr.text.normalizer import Normalizer
from tests.asr.decoding.test_search import LETTERS, SPACED, write_model

GREEDY = Greedy(LETTERS, Normalizer())


@pytest.fixture(params=["greedy", "beam", "lexicon"])
def decoder(request, tmp_path):
    if request.param == "greedy":
        return GREEDY
    options = Search(write_model(tmp_path / "lm.arpa", SPACED), lexicon="lm" if request.param == "lexicon" else "")
    return BeamDecoder(LETTERS, Normalizer(), options)


def emissions_of(frames):
    """A frame for each character, where a dot is the blank."""
    return log_softmax(20 * np.eye(4, dtype=np.float32)[[". ab".index(frame) for frame in frames]], -1)


def endpointer(decoder, pause=4, longest=100):
    return Endpointer(decoder, LETTERS, lambda words, first: [word.timed(1, first) for word in words], pause, longest)


def heard(listener, frames, chunk):
    emissions = emissions_of(frames)
    ended = [one for start in range(0, len(frames), chunk) for one in listener.hear(emissions[start : start + chunk])]
    return [[word[:3] for word in utterance.words] for utterance in ended + listener.end()]


def test_a_search_in_chunks_gives_what_one_search_does(decoder):
    emissions = log_softmax(2 * np.random.default_rng(0).standard_normal((300, 4), np.float32), -1)
    decoding = decoder.start()
    for start, stop in itertools.pairwise([0, 1, 1, 17, 150, 300]):
        decoding.extend(emissions[start:stop])
        (found,) = decoding.hypotheses()
        (expected,) = decoder(emissions[:stop])
        assert found[:2] == expected[:2]
        assert found.score == pytest.approx(expected.score)
    assert len(found.tokens) > 50
    if decoder is not GREEDY:
        whole = search.search(emissions, decoder._spellings, *decoding._scoring)
        np.testing.assert_equal(search.finish(decoding._state, *decoding._scoring), whole)


def test_a_partial_text_has_its_unfinished_word(decoder):
    listener = endpointer(decoder)
    assert listener.hear(emissions_of(".ab ba")) == []
    assert listener.partial == "ab ba"
    assert [one.text for one in listener.hear(emissions_of("b....a"))] == ["ab bab"]
    assert listener.partial == "a"


@pytest.mark.parametrize("chunk", [1, 3, 1000])
def test_a_pause_ends_an_utterance_and_times_count_from_the_start(decoder, chunk):
    frames = "......ab. .a.. .bba" + "." * 250 + "b"
    expected = [[("ab", 6, 8), ("a", 11, 12)], [("ba", 16, 19)], [("b", 269, 270)]]
    assert heard(endpointer(decoder), frames, chunk) == expected


@pytest.mark.parametrize("chunk", [1, 7, 1000])
def test_speech_with_no_pause_is_cut_between_words_and_loses_none(decoder, chunk):
    utterances = heard(endpointer(decoder, longest=18), "b.a.b " * 20, chunk)
    assert [word for words in utterances for word in words] == [("bab", 6 * n, 6 * n + 5) for n in range(20)]
    assert all(words[-1][2] - words[0][1] <= 18 for words in utterances)


def test_an_endless_word_and_endless_silence_are_both_bounded():
    listener = endpointer(GREEDY, longest=10)
    for frames in "ab" * 100, "." * 200:
        ended = listener.hear(emissions_of(frames))
        assert sum(map(len, listener._held)) <= 10
        assert len(ended) >= 19 if "a" in frames else len(ended) <= 1


def test_a_delay_runs_until_a_word_and_those_before_it_stop_changing():
    def utterance(*ends):
        return Transcript(" ".join(word for word, _ in ends), [Word(word, 0, end, 1) for word, end in ends])

    delays = Delays()
    delays.observe([], "one tw", 1)
    delays.observe([], "one too three", 2)
    delays.observe([], "one two three", 3)
    delays.observe([utterance(("one", 0.5), ("two", 1.25), ("three", 2))], "one", 4)
    delays.observe([utterance(("one", 3.75), ("four", 4.5))], "", 5)
    assert [word["delay"] for word in delays.words] == [0.5, 1.75, 1, 0.25, 0.5]
    assert delays.texts == ["one two three", "one four"]
