"""The front ends of asr/audio/features.py again, in JAX and for a padded batch, so that an ONNX model can hold them.

Each takes (batch, samples) audio and its lengths, and gives (batch, frames, bins) features and their lengths.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft

from asr.audio.features import (
    CAUSAL_RANGE_DB,
    CEPSTRA,
    FLOOR,
    PREEMPHASIS,
    QUIETEST_DB,
    RANGE_DB,
    CausalFrontend,
    Frontend,
    NemoFrontend,
    PaddleFrontend,
    Waveform,
)
from asr.models.encoder import within

Features = tuple[jax.Array, jax.Array]


def features_of(frontend: Frontend, audio: jax.Array, lengths: jax.Array) -> Features:
    """A row's padding may hold any finite value."""
    return _FORMS[type(frontend)](frontend, _cleared(audio, lengths), lengths)


def _librosa(frontend: Frontend, audio: jax.Array, lengths: jax.Array) -> Features:
    peak = jnp.abs(audio).max(1, keepdims=True)
    audio /= jnp.where(peak > FLOOR, peak, 1)
    frames = 1 + lengths // frontend.hop
    power = _power(frontend, audio, np.hanning(frontend.window + 1)[:-1], left=frontend.window // 2)
    level = 10 / np.log(10) * jnp.log(jnp.maximum(_banded(frontend, power), FLOOR))
    loudest = jnp.where(within(frames, level.shape[1])[..., None], level, -1e30).max((1, 2), keepdims=True)
    centred, variance = _centred(_transformed(frontend, jnp.maximum(level, loudest - RANGE_DB), frames), frames)
    return centred / jnp.maximum(jnp.sqrt(variance), 1), frames


def _paddle(frontend: PaddleFrontend, audio: jax.Array, lengths: jax.Array) -> Features:
    rms = jnp.sqrt(jnp.square(audio).sum(1, keepdims=True) / jnp.maximum(lengths, 1)[:, None])
    audio *= 0.1 / jnp.where(rms > 0, rms, 1)
    frames = 1 + jnp.maximum(lengths - frontend.window, 0) // frontend.hop
    taper = np.hanning(frontend.window)
    power = _power(frontend, audio, taper, left=0)
    sides = np.pad(np.full(power.shape[-1] - 2, 2), 1, constant_values=1)  # For the negative frequencies.
    density = power * (sides / (frontend.sample_rate * np.square(taper).sum())).astype(np.float32)
    level = _transformed(frontend, jnp.log(_banded(frontend, density) + 1e-14), frames)
    mean = np.array(frontend.statistics["mean"], np.float32)
    std = np.array(frontend.statistics["std"], np.float32)
    return (level - mean) / (std + 1e-14), frames


def _nemo(frontend: NemoFrontend, audio: jax.Array, lengths: jax.Array) -> Features:
    lengths = jnp.maximum(lengths, 2 * frontend.hop)
    audio = jnp.pad(audio, [(0, 0), (1, frontend.hop)])
    emphasised = _cleared(audio[:, 1:] - PREEMPHASIS * audio[:, :-1], lengths)
    frames = lengths // frontend.hop
    power = _power(frontend, emphasised, np.hanning(frontend.window), left=-(-frontend.window // 2))
    centred, variance = _centred(jnp.log(_banded(frontend, power) + 2**-24), frames, ddof=1)
    return centred / (jnp.sqrt(variance) + 1e-5), frames


def _causal(frontend: CausalFrontend, audio: jax.Array, lengths: jax.Array) -> Features:
    def decibels(power: jax.Array) -> jax.Array:
        return 10 / np.log(10) * jnp.log(jnp.maximum(power, FLOOR**2))

    def follow(peak: jax.Array, loudness: jax.Array) -> tuple[jax.Array, jax.Array]:
        peak = jnp.maximum(jnp.maximum(peak - frontend.fall, loudness), QUIETEST_DB)
        return peak, peak

    audio = jnp.pad(audio, [(0, 0), (0, frontend.tail * frontend.hop)])
    power = _power(frontend, audio, frontend.taper, left=frontend.window - frontend.hop)
    first = jnp.full(audio.shape[0], QUIETEST_DB, jnp.float32)
    _, peaks = jax.lax.scan(follow, first, decibels(power[..., 2:].sum(-1)).T)
    level = jnp.maximum(decibels(_banded(frontend, power)) - peaks.T[..., None], -CAUSAL_RANGE_DB)
    mean = np.array(frontend.statistics["mean"], np.float32)
    std = np.array(frontend.statistics["std"], np.float32)
    return (level - mean) / np.maximum(std, 1), 1 + lengths // frontend.hop + frontend.tail


def _waveform(frontend: Waveform, audio: jax.Array, lengths: jax.Array) -> Features:
    samples = audio[..., None]
    if frontend.kind == "waveform":
        centred, variance = _centred(samples, lengths)
        samples = centred / jnp.sqrt(variance + 1e-7)
    return jnp.pad(samples, [(0, 0), (0, frontend.window), (0, 0)]), jnp.maximum(lengths, frontend.window)


_FORMS: dict[type[Frontend], Callable[[Any, jax.Array, jax.Array], Features]] = {
    Frontend: _librosa,
    PaddleFrontend: _paddle,
    NemoFrontend: _nemo,
    CausalFrontend: _causal,
    Waveform: _waveform,
}


def _cleared(audio: jax.Array, lengths: jax.Array) -> jax.Array:
    return jnp.where(within(lengths, audio.shape[1]), audio, 0)


def _power(frontend: Frontend, audio: jax.Array, taper: np.ndarray, left: int) -> jax.Array:
    """The power spectrogram of frames that start `left` samples early. A product with the DFT runs on any runtime."""
    padded = jnp.pad(audio, [(0, 0), (left, frontend.window - left)])
    dft = scipy.fft.rfft(np.diag(taper), frontend.fft_size)
    kernel = np.hstack([dft.real, dft.imag]).astype(np.float32)[:, None]
    parts = jax.lax.conv_general_dilated(
        padded[..., None], jnp.asarray(kernel), [frontend.hop], "VALID", None, None, ("NWC", "WIO", "NWC")
    )
    real, imaginary = jnp.split(jnp.square(parts), 2, -1)
    return real + imaginary


def _banded(frontend: Frontend, power: jax.Array) -> jax.Array:
    return power if frontend.kind == "linear" else power @ frontend.filters.toarray().T


def _transformed(frontend: Frontend, level: jax.Array, frames: jax.Array) -> jax.Array:
    if frontend.kind != "mfcc":
        return level
    cepstra = level @ scipy.fft.dct(np.eye(level.shape[-1], dtype=np.float32), norm="ortho")[:, :CEPSTRA]
    deltas = _deltas(cepstra, frames)
    return jnp.concatenate([cepstra, deltas, _deltas(deltas, frames)], -1)


def _deltas(x: jax.Array, frames: jax.Array) -> jax.Array:
    """Each row's first and last frames repeat."""
    places = jnp.arange(x.shape[1])[:, None]
    ends = frames[:, None, None] - 1
    last = jnp.where(places == ends, x, 0).sum(1, keepdims=True)
    x = jnp.concatenate([x[:, :1], x[:, :1], jnp.where(places < ends, x, last), last, last], 1)
    return (2 * (x[:, 4:] - x[:, :-4]) + x[:, 3:-1] - x[:, 1:-3]) / 10


def _centred(x: jax.Array, frames: jax.Array, ddof: int = 0) -> tuple[jax.Array, jax.Array]:
    """x less its mean over each row's own frames, with zeros after them, and its variance."""
    real = within(frames, x.shape[1])[..., None]
    count = jnp.maximum(frames, 1)[:, None, None]
    x -= x[:, :1]  # So that a constant's mean has no rounding error, which dividing by its spread would magnify.
    centred = jnp.where(real, x - jnp.where(real, x, 0).sum(1, keepdims=True) / count, 0)
    return centred, jnp.square(centred).sum(1, keepdims=True) / (count - ddof)
