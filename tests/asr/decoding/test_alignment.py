import itertools

import numpy as np
import pytest
from scipy.special import log_softmax

from asr.decoding import alignment, greedy
from asr.decoding.alignment import Word, align_tokens, align_words
from asr.inference.transcripts import Transcript, as_srt, as_vtt
from asr.text.vocabulary import Vocabulary


def peaked(path, symbols):
    return np.log(np.where(np.eye(symbols)[path] > 0, 0.9, 0.1 / (symbols - 1)))


@pytest.mark.parametrize("tokens", [[], [1], [1, 1], [1, 2, 1], [2, 2, 1, 1], [1, 2, 1, 2, 1, 2]])
@pytest.mark.parametrize("seed", range(3))
def test_the_path_is_the_likeliest_of_all_that_spell_the_tokens(tokens, seed):
    emissions = log_softmax(3 * np.random.default_rng(seed).standard_normal((6, 3)), -1)
    paths = [path for path in itertools.product(range(3), repeat=6) if greedy(np.array(path), 0) == tokens]
    best = max(paths, key=lambda path: emissions[np.arange(6), path].sum())
    assert np.array([*tokens, 0])[align_tokens(emissions, tokens, 0)].tolist() == list(best)


def test_a_band_finds_the_same_path_in_a_long_text_and_ends_even_if_the_text_is_wrong(monkeypatch):
    rng = np.random.default_rng(0)
    path = rng.integers(5, size=3000) * (rng.random(3000) < 0.4)
    tokens = greedy(path, 0)
    monkeypatch.setattr(alignment, "_MOST_CELLS", 1)
    monkeypatch.setattr(alignment, "_NARROWEST", 32)
    assert (np.array([*tokens, 0])[align_tokens(peaked(path, 5), tokens, 0)] == path).all()
    assert greedy(np.array([*tokens, 0])[align_tokens(peaked(0 * path, 5), tokens, 0)], 0) == tokens


def test_words_have_their_frames_and_their_weakest_tokens_probability():
    vocabulary = Vocabulary(("<blank>", "▁a", "b", "▁", "中", "国"), 0, "sentencepiece", "unused")
    path = [0, 1, 1, 0, 2, 0, 3, 2, 0, 4, 5, 5]
    emissions = peaked(path, 6)
    emissions[4, 2] = np.log(0.5)
    words = align_words(emissions, greedy(np.array(path), 0), vocabulary)
    assert [word.timed(0.5) for word in words] == [
        ("ab", 0.5, 2.5, 0.5),
        ("b", 3.5, 4.0, 0.9),
        ("中", 4.5, 5.0, 0.9),
        ("国", 5.0, 6.0, 0.9),
    ]
    assert align_words(emissions, [], vocabulary) == []


def test_subtitles_break_at_a_pause():
    words = [Word("a", 0.5, 1, 1), Word("<b>", 1.2, 1.5, 1), Word("中", 3661, 3661.25, 1), Word("国", 3661.3, 3662, 1)]
    assert as_srt(Transcript("", words)) == (
        "1\n00:00:00,500 --> 00:00:01,500\na <b>\n\n2\n01:01:01,000 --> 01:01:02,000\n中国\n"
    )
    assert as_vtt(Transcript("", words[:2])) == "WEBVTT\n\n00:00:00.500 --> 00:00:01.500\na &lt;b&gt;\n"
