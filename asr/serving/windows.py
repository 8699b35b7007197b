"""Runs the windows of many recordings in shared batches, and decides whose turn it is.

A window is padded just as `asr.transcribe` pads it, and shares a batch only with others of that length. Each length has
one compiled shape, however many rows are real, so not even rounding depends on a window's neighbours.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from asr.inference.recognizer import Recognizer
from common.hardware.devices import products_as_trained
from common.layers.network import Weights
from common.ops.shapes import by_platform

Emitted = tuple[jax.Array, jax.Array]  # Padded emissions, and their true length in frames.
Forward = Callable[[jax.Array, jax.Array], Emitted]  # From one window's padded features, and their true length.


class Window(NamedTuple):
    features: np.ndarray  # (padded frames, bins)
    frames: int
    recording_seconds: float  # Of the whole that it is cut from.


class Windows:
    """The `choose` and the `run` of a `Batcher`."""

    def __init__(self, recognizer: Recognizer, batch_seconds: float) -> None:
        self._recognizer = recognizer
        self._batch_frames = recognizer.frontend.frames(batch_seconds)
        self._favours_the_shortest = itertools.cycle([True, False])
        self.forward = jax.jit(functools.partial(_forward_batch, recognizer))

    def rows(self, padded_frames: int) -> int:
        return max(self._batch_frames // padded_frames, 1)

    def choose(self, waiting: list[Window]) -> list[int]:
        """Turns alternate between the shortest recording and the longest wait, so neither kind starves the other."""
        order = list(range(len(waiting)))
        if next(self._favours_the_shortest):
            order.sort(key=lambda index: waiting[index].recording_seconds)
        length = len(waiting[order[0]].features)
        return [index for index in order if len(waiting[index].features) == length][: self.rows(length)]

    def run(self, windows: list[Window]) -> list[tuple[np.ndarray, np.ndarray]]:
        emissions, frames = self._run(windows, windows[0].features.shape)
        return [(emissions[row].copy(), frames[row]) for row in range(len(windows))]

    def compile(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Runs an empty batch of the window's shape. It returns a row of that batch, which means nothing."""
        emissions, frames = self._run([], window.features.shape)
        return emissions[0], frames[0]

    def _run(self, windows: list[Window], shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        rows = self.rows(shape[0])
        features = np.zeros((rows, *shape), np.float32)
        frames = np.full(rows, shape[0], np.int32)
        for row, window in enumerate(windows):
            features[row] = window.features
            frames[row] = window.frames
        with products_as_trained(self._recognizer.config.precision):
            return jax.device_get(self.forward(self._recognizer.weights, features, frames, np.int32(len(windows))))


def _forward_batch(
    recognizer: Recognizer, weights: Weights, features: jax.Array, frames: jax.Array, real_rows: jax.Array
) -> Emitted:
    def forward(features: jax.Array, frames: jax.Array) -> Emitted:
        return recognizer.forward(weights, features, frames, bool(recognizer.joint))

    return by_platform(
        features,
        default=lambda: jax.vmap(forward)(features, frames),
        cpu=lambda: _row_by_row(forward, features, frames, real_rows),
    )


def _row_by_row(forward: Forward, features: jax.Array, frames: jax.Array, real_rows: jax.Array) -> Emitted:
    """One window is work enough for a CPU, which would pay in full for each row of padding."""

    def fill(row: jax.Array, batch: Emitted) -> Emitted:
        return jax.tree.map(lambda rows, one: rows.at[row].set(one), batch, forward(features[row], frames[row]))

    shapes = jax.eval_shape(forward, features[0], frames[0])
    empty = jax.tree.map(lambda one: jnp.zeros((len(features), *one.shape), one.dtype), shapes)
    return jax.lax.fori_loop(0, real_rows, fill, empty)
