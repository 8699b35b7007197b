"""Waveform augmentations. Each is `change(samples, rate, rng, **settings)`, and keeps the length."""

from collections.abc import Sequence

import numpy as np
import soxr

from asr.audio.files import read_clip
from asr.corpus import Utterance

Samples = np.ndarray
Rng = np.random.Generator

_LEAST_POWER = 1e-20  # What silence counts as.


def volume(samples: Samples, rate: int, rng: Rng, min_gain_dBFS: float, max_gain_dBFS: float) -> Samples:
    return samples * 10 ** (rng.uniform(min_gain_dBFS, max_gain_dBFS) / 20)


def shift(samples: Samples, rate: int, rng: Rng, min_shift_ms: float, max_shift_ms: float) -> Samples:
    """A positive shift makes the sound come earlier. Silence fills the gap."""
    early = int(np.clip(rng.uniform(min_shift_ms, max_shift_ms) * rate / 1000, -len(samples), len(samples)))
    return np.pad(samples, (max(-early, 0), max(early, 0)))[max(early, 0) :][: len(samples)]


def resample(samples: Samples, rate: int, rng: Rng, new_sample_rate: float) -> Samples:
    """There and back again, since the features have a rate of their own."""
    back = soxr.resample(soxr.resample(samples, rate, new_sample_rate), new_sample_rate, rate)[: len(samples)]
    return np.pad(back, (0, len(samples) - len(back)))


def bayesian_normal(
    samples: Samples,
    rate: int,
    rng: Rng,
    target_db: float,
    prior_db: float,
    prior_samples: float,
    startup_delay: float = 0.0,
) -> Samples:
    """Scales each sample by the loudness so far, as a live system would. It first listens for `startup_delay` s."""
    heard = np.maximum(np.arange(len(samples)), min(int(startup_delay * rate), len(samples) - 1))
    energy = np.cumsum(np.square(samples, dtype=float))[heard] + prior_samples * 10 ** (prior_db / 10)
    return samples * np.sqrt(10 ** (target_db / 10) / np.maximum(energy / (heard + 1 + prior_samples), _LEAST_POWER))


def noise(
    samples: Samples, rate: int, rng: Rng, min_snr_dB: float, max_snr_dB: float, sounds: Sequence[Utterance]
) -> Samples:
    """Adds a stretch of one of the sounds. A short one is looped."""
    sound = sounds[int(rng.integers(len(sounds)))]
    length = min(max(len(samples) / rate, 0.01), sound.duration)
    stretch = sound.clip._replace(offset=sound.offset + rng.uniform(0, sound.duration - length), duration=length)
    added = np.resize(read_clip(stretch, rate), len(samples))
    return samples + _at_power(added, _power(samples) / 10 ** (rng.uniform(min_snr_dB, max_snr_dB) / 10))


def impulse(samples: Samples, rate: int, rng: Rng, sounds: Sequence[Utterance]) -> Samples:
    """Reverberates with one of the responses. Its peak is taken for the direct sound, so nothing is delayed."""
    import scipy.signal  # It is slow to import.

    response = sounds[int(rng.integers(len(sounds)))].read(rate)
    wet = scipy.signal.fftconvolve(samples, response)[np.abs(response).argmax() :][: len(samples)]
    return _at_power(wet, _power(samples))


def _power(samples: Samples) -> float:
    return float(np.square(samples, dtype=float).mean())


def _at_power(samples: Samples, power: float) -> Samples:
    return samples * (power / max(_power(samples), _LEAST_POWER)) ** 0.5
