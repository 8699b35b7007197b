"""From samples to log spectra, on the host."""

import functools

import numpy as np
import scipy.fft
import scipy.sparse

from common.errors import Refusal, choose

_FLOOR = 1e-10
_RANGE_DB = 80.0  # Anything further below the peak is clamped, so digital silence is no outlier.


class Frontend:
    """Centred Hann frames, as in librosa: n samples give 1 + n // hop frames."""

    def __init__(self, kind: str, sample_rate: int, window_ms: float, hop_ms: float, mels: int) -> None:
        self.sample_rate = sample_rate
        self.window, self.hop = round(window_ms * sample_rate / 1000), round(hop_ms * sample_rate / 1000)
        if min(self.window, self.hop, mels) < 1:
            raise Refusal("config.features needs a window and a hop of a sample or more, and mels above 0.")
        self.bins = choose({"mel": mels, "linear": self.window // 2 + 1}, kind, "features.kind")
        self._mel = kind == "mel"
        self._taper = np.hanning(self.window + 1)[:-1].astype(np.float32)

    def frames(self, seconds: float) -> int:
        return 1 + round(seconds * self.sample_rate) // self.hop

    def decibels(self, samples: np.ndarray) -> np.ndarray:
        """(frames, bins) of power in dB."""
        left = self.window // 2
        padded = np.pad(samples.astype(np.float32, copy=False), (left, self.window - left))
        windows = np.lib.stride_tricks.sliding_window_view(padded, self.window)[:: self.hop]
        spectrum = scipy.fft.rfft(windows * self._taper)
        power = np.square(spectrum.real) + np.square(spectrum.imag)
        if self._mel:
            power = (self._filters @ power.T).T
        level = 10 * np.log10(np.maximum(power, _FLOOR))
        return np.maximum(level, level.max() - _RANGE_DB)

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """(frames, bins) float32, with each bin standardised over the clip. Silence gives zeros."""
        peak = np.abs(samples).max(initial=0)
        level = self.decibels(samples / peak if peak > _FLOOR else samples)
        return (level - level.mean(0)) / np.maximum(level.std(0), 1.0)

    @functools.cached_property
    def _filters(self) -> scipy.sparse.csr_array:
        """Sparse, because a dense product would wake BLAS threads that fight the step for cores."""
        import librosa  # It takes a second, which linear features need not pay.

        return scipy.sparse.csr_array(librosa.filters.mel(sr=self.sample_rate, n_fft=self.window, n_mels=self.bins))
