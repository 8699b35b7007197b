"""Audio front ends, which run on the host: log mel or linear spectrograms, MFCCs, or the waveform."""

import functools
from typing import Any

import numpy as np
import scipy.fft
import scipy.sparse

from common.io.errors import Refusal, choose
from common.io.files import stand_in_for_home

Statistics = dict[str, list[float]]  # A corpus's `mean` and `std` for each bin.

FLOOR = 1e-10
RANGE_DB = 80.0  # Anything further below the peak is clamped, so digital silence is no outlier.
CEPSTRA = 13
PREEMPHASIS = 0.97  # NeMo's.
# Of the recent peak that causal features are measured from:
QUIETEST_DB = -30.0  # Its least, from full scale. It starts there, and comes back there in a long pause.
FALL_DB = 3.0  # How fast it falls, each second.
CAUSAL_RANGE_DB = 100.0  # Anything further below it is clamped.

_TAIL_SECONDS = 0.24


class Frontend:
    """Centred Hann frames, as in librosa: n samples give 1 + n // hop frames."""

    needs_statistics = False
    statistics: Statistics  # Only if it needs them.
    tail = 0  # Frames of silence that it adds after a clip.

    def __init__(self, kind: str, sample_rate: int, window_ms: float, hop_ms: float, mels: int) -> None:
        self.kind = kind
        self.sample_rate = sample_rate
        self.window = round(window_ms * sample_rate / 1000)  # In samples, as is the hop.
        self.hop = round(hop_ms * sample_rate / 1000)
        self.fft_size = self.window
        self._mels = mels
        if min(self.window, self.hop, mels) < 1:
            raise Refusal("config.features needs a window and a hop of a sample or more, and mels above 0.")
        sizes = {"mel": mels, "linear": self.window // 2 + 1, "mfcc": 3 * min(CEPSTRA, mels)}
        self.bins = choose(sizes, kind, "features.kind")

    def frames(self, seconds: float) -> int:
        return 1 + round(seconds * self.sample_rate) // self.hop

    def levels(self, samples: np.ndarray) -> np.ndarray:
        """(frames, bins) of power in dB, or of MFCCs with their deltas and delta-deltas."""
        left = self.window // 2
        padded = np.pad(samples.astype(np.float32, copy=False), (left, self.window - left))
        periodic_hann = np.hanning(self.window + 1)[:-1].astype(np.float32)
        power = self._power(padded, periodic_hann)
        level = 10 * np.log10(np.maximum(self._banded(power), FLOOR))
        return self._transformed(np.maximum(level, level.max() - RANGE_DB))

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """(frames, bins) float32, with each bin standardised over the clip. Silence gives zeros."""
        peak = np.abs(samples).max(initial=0)
        level = self.levels(samples / peak if peak > FLOOR else samples)
        return (level - level.mean(0)) / np.maximum(level.std(0), 1.0)

    def _power(self, samples: np.ndarray, taper: np.ndarray) -> np.ndarray:
        """The power spectrogram, as (frames, fft_size // 2 + 1)."""
        windows = np.lib.stride_tricks.sliding_window_view(samples, self.window)[:: self.hop]
        spectrum = scipy.fft.rfft(windows * taper, self.fft_size)
        return np.square(spectrum.real) + np.square(spectrum.imag)

    def _banded(self, power: np.ndarray) -> np.ndarray:
        """Applies the mel filters, unless the features are linear."""
        return power if self.kind == "linear" else (self.filters @ power.T).T

    def _transformed(self, level: np.ndarray) -> np.ndarray:
        """For mfcc, the cepstra with their deltas and delta-deltas. Other kinds are left as they are."""
        if self.kind != "mfcc":
            return level
        cepstra = scipy.fft.dct(level, norm="ortho")[:, :CEPSTRA]
        deltas = _deltas(cepstra)
        return np.hstack([cepstra, deltas, _deltas(deltas)])

    @functools.cached_property
    def filters(self) -> scipy.sparse.csr_array:
        """Sparse, because a dense product would wake BLAS threads that fight the step for cores."""
        import librosa  # It takes a second, which linear features need not pay.

        from common.io import numba_cache

        # librosa loads its parts on first use, and they look for their caches then.
        numba_cache.make_optional()
        stand_in_for_home()
        return scipy.sparse.csr_array(librosa.filters.mel(sr=self.sample_rate, n_fft=self.fft_size, n_mels=self._mels))


class PaddleFrontend(Frontend):
    """Paddle's DeepSpeech2 features: normalised loudness, no padding, and global CMVN from `statistics`."""

    needs_statistics = True

    def frames(self, seconds: float) -> int:
        return 1 + max(round(seconds * self.sample_rate) - self.window, 0) // self.hop

    def levels(self, samples: np.ndarray) -> np.ndarray:
        """(frames, bins) of the natural logarithm of the power density, at an RMS of 0.1."""
        samples = samples.astype(np.float64)
        rms = np.sqrt(np.mean(np.square(samples)))
        samples *= 0.1 / (rms or 1)
        taper = np.hanning(self.window)
        power = self._power(_padded_to(samples, self.window), taper)
        power[:, 1:-1] *= 2  # For the negative frequencies.
        density = power / (self.sample_rate * np.square(taper).sum())
        return self._transformed(np.log(self._banded(density) + 1e-14))

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        mean = self.statistics["mean"]
        std = np.add(self.statistics["std"], 1e-14)
        return ((self.levels(samples) - mean) / std).astype(np.float32)


class NemoFrontend(Frontend):
    """NeMo's log mel features, which Parakeet takes: n samples give n // hop centred frames, and at least two."""

    def __init__(self, kind: str, sample_rate: int, window_ms: float, hop_ms: float, mels: int) -> None:
        if kind != "mel":
            raise Refusal("NeMo's features are log mel. Add --config.features.kind=mel.")
        super().__init__(kind, sample_rate, window_ms, hop_ms, mels)
        self.fft_size = 1 << (self.window - 1).bit_length()

    def frames(self, seconds: float) -> int:
        return max(round(seconds * self.sample_rate) // self.hop, 2)

    def levels(self, samples: np.ndarray) -> np.ndarray:
        """(frames, bins) of the natural logarithm of the power, after pre-emphasis."""
        samples = _padded_to(samples.astype(np.float32, copy=False), 2 * self.hop)
        emphasised = np.append(samples[0], samples[1:] - PREEMPHASIS * samples[:-1])
        left = -(-self.window // 2)
        power = self._power(np.pad(emphasised, left), np.hanning(self.window).astype(np.float32))
        return np.log(self._banded(power[: len(samples) // self.hop]) + 2**-24)

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        level = self.levels(samples).astype(np.float64)
        return ((level - level.mean(0)) / (level.std(0, ddof=1) + 1e-5)).astype(np.float32)


class CausalFrontend(Frontend):
    """Features for streaming: a frame ends where its hop does, and owes nothing to later audio.

    An automatic gain control takes the place of the clip's own statistics, and global CMVN follows it. A model that
    can't look ahead writes a word late, so a `tail` of silence gives it time to finish the last one.
    """

    needs_statistics = True

    def __init__(self, kind: str, sample_rate: int, window_ms: float, hop_ms: float, mels: int) -> None:
        super().__init__(kind, sample_rate, window_ms, hop_ms, mels)
        if kind == "mfcc":
            raise Refusal("causal features can't be MFCCs, whose deltas look ahead. Add --config.features.kind=mel.")
        if self.hop > self.window:
            raise Refusal("causal features need a config.features.hop_ms of at most window_ms.")
        self.tail = round(_TAIL_SECONDS * sample_rate / self.hop)
        self.fall = FALL_DB * self.hop / sample_rate  # Each frame.
        periodic_hann = np.hanning(self.window + 1)[:-1]
        # At this scale a frame's power spectrum adds up to its mean square.
        self.taper = (periodic_hann * np.sqrt(2 / self.window / np.square(periodic_hann).sum())).astype(np.float32)

    def frames(self, seconds: float) -> int:
        return super().frames(seconds) + self.tail

    def levels(self, samples: np.ndarray) -> np.ndarray:
        """(frames, bins) of power, in dB from the recent peak."""
        padded = np.pad(samples.astype(np.float32, copy=False), (self.window - self.hop, (1 + self.tail) * self.hop))
        return self.levels_after(QUIETEST_DB, padded)[0]

    def levels_after(self, peak: float, samples: np.ndarray) -> tuple[np.ndarray, float]:
        """The levels of each whole window of `samples`, given the recent peak before them. Also the one after them."""
        power = self._power(samples, self.taper)
        loudness = _decibels(power[:, 2:].sum(1))  # A constant offset would show in the first two bins.
        fallen = self.fall * np.arange(1, len(power) + 1)
        peaks = np.maximum(np.maximum.accumulate(np.maximum(loudness + fallen, peak)) - fallen, QUIETEST_DB)
        level = _decibels(self._banded(power)) - peaks[:, None].astype(np.float32)
        return np.maximum(level, -CAUSAL_RANGE_DB), float(peaks[-1])

    def standardised(self, levels: np.ndarray) -> np.ndarray:
        return ((levels - self.statistics["mean"]) / np.maximum(self.statistics["std"], 1.0)).astype(np.float32)

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        return self.standardised(self.levels(samples))


class Waveform(Frontend):
    """A frame for each sample. `waveform` is standardised over the clip, and `raw` is left as it is."""

    def __init__(self, kind: str, sample_rate: int, window_ms: float, **_: Any) -> None:
        """A clip shorter than the window is padded to it."""
        self.kind = kind
        self.sample_rate = sample_rate
        self.window = round(window_ms * sample_rate / 1000)
        self.hop = 1
        self.bins = 1

    def frames(self, seconds: float) -> int:
        return max(round(seconds * self.sample_rate), self.window)

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        if self.kind == "waveform":
            samples = (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)
        return _padded_to(samples.astype(np.float32), self.window)[:, None]


_CONVENTIONS = {"librosa": Frontend, "nemo": NemoFrontend, "paddle": PaddleFrontend, "causal": CausalFrontend}


def build_frontend(convention: str, statistics: Statistics | None = None, **options: Any) -> Frontend:
    """From the fields of `config.features`. One that lacks its `statistics` gives only `frames` and `levels`."""
    if options["kind"] in ("waveform", "raw"):
        return Waveform(**options)
    frontend = choose(_CONVENTIONS, convention, "features.convention")(**options)
    if statistics and frontend.needs_statistics:
        frontend.statistics = statistics
    return frontend


def _padded_to(samples: np.ndarray, length: int) -> np.ndarray:
    """With zeros at the end, if it is shorter."""
    return np.pad(samples, (0, max(length - len(samples), 0)))


def _decibels(power: np.ndarray) -> np.ndarray:
    return 10 * np.log10(np.maximum(power, FLOOR**2))


def _deltas(x: np.ndarray) -> np.ndarray:
    """The slope of the regression line through each five frames. The first and the last frames repeat."""
    x = np.pad(x, [(2, 2), (0, 0)], mode="edge")
    return (2 * (x[4:] - x[:-4]) + x[3:-1] - x[1:-3]) / 10
