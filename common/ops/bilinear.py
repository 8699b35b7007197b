"""Short correlations with few multiplications, as three real matrices each.

For a `Scheme` s, a signal d of m + k - 1 values and a kernel g of k values, the m values of
sum_j g[j] d[i + j] are `s.output.T @ ((s.signal @ d) * (s.kernel @ g))`.
"""

import functools
from typing import NamedTuple

import numpy as np

_NODES = 0.0, 1.0, -1.0, 0.5, -2.0  # With more, Winograd's scheme loses too much of float32's precision.
_LONGEST_TILE = 48  # In outputs. A longer one saves little, and makes the transformed kernel larger.


class Scheme(NamedTuple):
    """A fast correlation algorithm: the transforms of the signal, the kernel and the output."""

    signal: np.ndarray  # (products, m + k - 1)
    kernel: np.ndarray  # (products, k)
    output: np.ndarray  # (products, m)

    @property
    def outputs(self) -> int:
        return self.output.shape[1]


@functools.cache
def best_scheme(taps: int, length: int) -> Scheme:
    """The scheme for a kernel of `taps` values that makes `length` outputs, in tiles, with the fewest products."""
    if taps <= 4:
        options = [winograd(outputs, taps) for outputs in range(1, len(_NODES) + 3 - taps)]
    else:
        options = [fourier(outputs, taps) for outputs in range(1, min(2 * taps, _LONGEST_TILE) + 2)]
    return min(options, key=lambda scheme: -(-length // scheme.outputs) * len(scheme.signal))


def winograd(outputs: int, taps: int) -> Scheme:
    """Winograd's scheme, which evaluates polynomials at the nodes and at infinity (Lavin and Gray, 2016)."""
    size = outputs + taps - 1

    def powers(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_NODES[: size - 1], terms, increasing=True), np.eye(terms)[-1]])

    return Scheme(np.linalg.inv(powers(size)).T, powers(taps), powers(outputs))


def fourier(outputs: int, taps: int) -> Scheme:
    """The Fourier transform, with each complex product made of three real ones.

    That rests on cos(a + b + c) = 4/3 of the sum of cos(a + p) cos(b + p) cos(c + p) over three phases p.
    """
    size = outputs + taps - 1
    period = size | 1
    frequency = np.append(0, np.repeat(np.arange(1, period // 2 + 1), 3))[:, None] * 2 * np.pi / period
    phase = np.arange(len(frequency))[:, None] * 2 * np.pi / 3
    signal = np.cos(frequency * np.arange(size) + phase)
    kernel = np.cos(frequency * -np.arange(taps) + phase)
    output = np.cos(frequency * -np.arange(outputs) + phase)
    return Scheme(signal, kernel, output * np.where(frequency == 0, 1, 8 / 3) / period)
