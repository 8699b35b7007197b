"""Long audio, through a model whose samples are the symbols themselves."""

import numpy as np
import pytest
import soundfile

from asr.audio import files as audio
from asr.decoding import greedy
from asr.inference import chunking as windows
from asr.text.vocabulary import Vocabulary

VOCABULARY = Vocabulary(("<blank>", " ", *"abcdefgh"))


def speech(words, rng):
    """Frames in which each token is followed by four blanks or more."""
    tokens = [token for _ in range(words) for token in [*rng.integers(2, 10, rng.integers(1, 5)), 1]]
    return np.concatenate([[0, 0, 0]] + [[token] + [0] * rng.integers(4, 9) for token in tokens])


@pytest.mark.parametrize("words", [1, 9, 10, 11, 400])
def test_no_token_is_lost_or_doubled_though_each_window_times_it_differently(words):
    rng = np.random.default_rng(words)
    frames, heard = speech(words, rng), []

    def emit(samples):
        heard.append(len(samples))
        shifted = np.roll(np.pad(samples[::2].astype(int), 2), rng.integers(-2, 3))[2:-2]
        return np.log(np.eye(10)[shifted] + 1e-6)

    blocks = np.array_split(np.repeat(frames, 2), 7)
    emissions = np.concatenate(list(windows.stitched(blocks, emit, 120, 2, 0)))
    assert len(emissions) == len(frames) and max(heard) <= 480 and (len(heard) > 1) == (len(frames) > 240)
    assert greedy(emissions.argmax(-1), 0) == greedy(frames, 0)


@pytest.mark.parametrize("silent", [False, True])
def test_pieces_end_between_words(silent):
    frames = speech(200, np.random.default_rng(0)) * (not silent)
    pieces = list(windows.between_pauses(np.array_split(np.log(np.eye(10)[frames] + 1e-6), 9), 300, VOCABULARY))
    texts = [VOCABULARY.decode(greedy(piece.argmax(-1), 0)) for piece in pieces]
    assert sum(map(len, pieces)) == len(frames) and max(map(len, pieces)) <= 300
    assert " ".join(texts).split() == VOCABULARY.decode(greedy(frames, 0)).split()


def test_streaming_gives_the_samples_of_reading_whole_with_no_limit(tmp_path, monkeypatch):
    soundfile.write(tmp_path / "a.wav", 0.1 * np.random.default_rng(0).standard_normal((50_000, 2)), 22050)
    whole = audio.read_audio(str(tmp_path / "a.wav"), 16000)
    monkeypatch.setattr(audio, "_BLOCK_SAMPLES", 9000)
    monkeypatch.setattr(audio, "MAX_SECONDS", 1)
    blocks = list(audio.stream_clip(audio.Clip(str(tmp_path / "a.wav")), 16000))
    assert len(blocks) > 5
    np.testing.assert_allclose(np.concatenate(blocks), whole, atol=1e-5)
