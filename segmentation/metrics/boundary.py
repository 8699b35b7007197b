"""Boundary IoU (Cheng et al., 2021): IoU of the bands just inside each class's true and predicted outlines."""

import math

import cv2
import numpy as np

_BAND_SHARE = 0.02  # Of the image's diagonal.
_IGNORED = 65535  # No class has this id.


def band_width(height: int, width: int) -> int:
    return max(round(_BAND_SHARE * math.hypot(height, width)), 1)


def boundary_counts(truth: np.ndarray, predicted: np.ndarray, classes: int, ignore_index: int) -> np.ndarray:
    """(2, classes) int64: the intersection of each class's two bands, and their union.

    Ignored pixels are cut out of both masks, so that what is predicted there changes nothing.
    """
    ignored = truth == ignore_index
    true_band, predicted_band = (_bands(mask, ignored) for mask in (truth, predicted))

    def counted(band: np.ndarray) -> np.ndarray:
        return np.bincount(band[band != _IGNORED], minlength=classes)

    intersection = counted(true_band[true_band == predicted_band])
    return np.stack([intersection, counted(true_band) + counted(predicted_band) - intersection])


def _bands(mask: np.ndarray, ignored: np.ndarray) -> np.ndarray:
    """The class of each pixel that has another class or the image's edge nearby. The rest are as if ignored."""
    ids = mask.astype(np.uint16)
    ids[ignored] = _IGNORED
    side = 2 * band_width(*mask.shape) + 1
    square = np.ones((side, side), np.uint8)
    highest = cv2.dilate(ids, square, borderType=cv2.BORDER_CONSTANT, borderValue=(_IGNORED,))
    ids[cv2.erode(ids, square) == highest] = _IGNORED
    return ids
