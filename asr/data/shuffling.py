"""Paddle's shuffling methods. Each takes the lengths of shuffled clips, and gives batches of their places."""

import numpy as np


def in_turn(places: np.ndarray, size: int) -> list[np.ndarray]:
    """Full batches, and then what is left."""
    return np.split(places, range(size, len(places), size))


def instance_shuffle(lengths: np.ndarray, size: int, rng: np.random.Generator) -> list[np.ndarray]:
    return in_turn(np.arange(len(lengths)), size)


def batch_shuffle(lengths: np.ndarray, size: int, rng: np.random.Generator) -> list[np.ndarray]:
    whole, leftovers = _of_like_length(lengths, size, rng)
    return in_turn(np.concatenate([whole, leftovers]), size)


def batch_shuffle_clipped(lengths: np.ndarray, size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Drops the leftovers, unless they are all there is."""
    whole, leftovers = _of_like_length(lengths, size, rng)
    return in_turn(whole if len(whole) else leftovers, size)


ORDERS = {order.__name__: order for order in (instance_shuffle, batch_shuffle, batch_shuffle_clipped)}


def _of_like_length(lengths: np.ndarray, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Whole batches end to end, shuffled, and the rest. A random start gives each epoch other neighbours."""
    skipped, rest = np.split(np.argsort(lengths, kind="stable"), [rng.integers(size)])
    whole, tail = np.split(rest, [len(rest) // size * size])
    return rng.permutation(whole.reshape(-1, size)).ravel(), np.concatenate([tail, skipped])
