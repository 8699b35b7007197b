"""Class weights, from each class's share of the labelled pixels. A class with none gets 0."""

from collections.abc import Callable

import numpy as np


def enet(shares: np.ndarray) -> np.ndarray:
    """ENet's, which stay bounded however rare a class is, scaled so that the mean pixel weighs 1."""
    weights = (shares > 0) / np.log(1.02 + shares)
    return weights / (weights @ shares or 1)


def median(shares: np.ndarray) -> np.ndarray:
    """Median-frequency balancing: the median class's share, over each one's own."""
    return np.divide(np.median(shares[shares > 0]), shares, out=np.zeros_like(shares), where=shares > 0)


def mild(shares: np.ndarray) -> np.ndarray:
    """The inverse of the cube root, scaled as ENet's are."""
    weights = np.divide(1, np.cbrt(shares), out=np.zeros_like(shares), where=shares > 0)
    return weights / (weights @ shares or 1)


def positive_weights(balance: Callable[[np.ndarray], np.ndarray], shares: np.ndarray) -> np.ndarray:
    """For classes that overlap: the weight that `balance` gives each one's pixels, over that of all the others."""
    weights = np.ones(len(shares))
    for number in np.flatnonzero((shares > 0) & (shares < 1)):
        absent, present = balance(np.array([1 - shares[number], shares[number]]))
        weights[number] = present / absent
    return weights


BALANCES = {"enet": enet, "median": median, "mild": mild}
