import librosa
import numpy as np
import pytest

from asr.audio.features import CAUSAL_RANGE_DB, QUIETEST_DB, CausalFrontend, Frontend, PaddleFrontend
from asr.augment.masking import spec_augment

MASKS = dict(frequency_masks=2, frequency_width=0.15, time_masks=1.0, time_width=10)


def chirp(rate, samples):
    noise = 1e-3 * np.random.default_rng(0).standard_normal(samples)
    return (0.5 * librosa.chirp(fmin=100, fmax=rate / 3, sr=rate, length=samples)[:samples] + noise).astype(np.float32)


@pytest.mark.parametrize(("rate", "window_ms", "samples"), [(16000, 25, 16000), (8000, 20, 4321), (22050, 25, 9999)])
@pytest.mark.parametrize("kind", ["mel", "linear"])
def test_spectra_equal_librosa(kind, rate, window_ms, samples):
    frontend, audio = Frontend(kind, rate, window_ms, 10, 40), chirp(rate, samples)
    framing = dict(n_fft=frontend.window, hop_length=frontend.hop)
    if kind == "mel":
        power = librosa.feature.melspectrogram(y=audio, sr=rate, n_mels=40, **framing)
    else:
        power = np.abs(librosa.stft(audio, **framing)) ** 2
    actual = frontend.levels(audio)
    np.testing.assert_allclose(actual, librosa.power_to_db(power).T, atol=0.02)
    assert actual.shape == (frontend.frames(samples / rate), frontend.bins)


def test_features_are_standardised_whatever_the_loudness():
    frontend, audio = Frontend("mel", 16000, 25, 10, 40), chirp(16000, 8000)
    features = frontend(audio)
    assert features.dtype == np.float32
    np.testing.assert_allclose([features.mean(0), features.std(0) - 1], 0, atol=1e-4)
    np.testing.assert_allclose(frontend(audio * 1e-4), features, atol=1e-3)


@pytest.mark.parametrize("audio", [np.zeros(8000), np.zeros(0), np.array([0.3]), np.full(100, 1e30)])
def test_silence_and_single_frames_give_zeros(audio):
    features = Frontend("mel", 16000, 25, 10, 40)(audio.astype(np.float32))
    assert len(features) and (features == 0).all()


def test_spec_augment_masks_whole_bands_and_spans_within_their_limits():
    features, seen = np.ones((300, 40), np.float32), []
    for seed in range(50):
        masked = spec_augment(features, 3.0, np.random.default_rng(seed), **MASKS) == 0
        bands, spans = masked.all(0), masked.all(1)
        assert (masked == (bands | spans[:, None])).all()
        seen.append((bands.sum(), spans.sum()))
    assert (features == 1).all()
    assert (np.max(seen, 0) <= [12, 30]).all() and (np.mean(seen, 0) > [4, 10]).all()


def test_mfcc_equals_librosa():
    audio = chirp(16000, 8000)
    cepstra = librosa.feature.mfcc(y=audio, sr=16000, n_mfcc=13, n_fft=400, hop_length=160, n_mels=26)
    slope = librosa.feature.delta(cepstra, width=5, mode="nearest")
    expected = np.vstack([cepstra, slope, librosa.feature.delta(slope, width=5, mode="nearest")]).T
    np.testing.assert_allclose(Frontend("mfcc", 16000, 25, 10, 26).levels(audio), expected, atol=0.02)


@pytest.mark.parametrize("kind", ["linear", "mfcc"])
@pytest.mark.parametrize("samples", [1, 319, 320, 479, 480])
def test_paddles_frames_are_counted_rightly_and_silence_is_finite(kind, samples):
    frontend = PaddleFrontend(kind, 16000, 20, 10, 26)
    levels = frontend.levels(np.zeros(samples, np.float32))
    assert levels.shape == (1 + samples // 480, frontend.bins) == (frontend.frames(samples / 16000), frontend.bins)
    assert np.isfinite(levels).all()


def test_causal_levels_equal_their_definition_and_ignore_what_follows():
    frontend = CausalFrontend("mel", 16000, 25, 10, 40)
    audio = chirp(16000, 40_000) * np.repeat(np.float32([1e-3, 0.2, 0, 0.02, 1]), 8000)
    power = np.abs(librosa.stft(np.pad(audio, (240, 4000)), n_fft=400, hop_length=160, center=False)) ** 2 / 30_000
    peak = QUIETEST_DB
    expected = []
    for frame, bands in zip(power.T, librosa.feature.melspectrogram(S=power, sr=16000, n_mels=40).T, strict=True):
        peak = max(peak - 0.03, 10 * np.log10(frame[2:].sum() + 1e-30), QUIETEST_DB)
        expected.append(np.maximum(10 * np.log10(bands + 1e-30) - peak, -CAUSAL_RANGE_DB))
    levels = frontend.levels(audio)
    assert len(levels) == frontend.frames(2.5)
    np.testing.assert_allclose(levels, expected, atol=0.01)
    np.testing.assert_allclose(frontend.levels(audio[:16_000])[:100], levels[:100], atol=1e-4)
    np.testing.assert_allclose(frontend.levels(4 * audio)[55:], levels[55:], atol=0.01)  # From the first loud frame.
