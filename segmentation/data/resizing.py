"""Reads examples at the working resolution.

Decoding an image takes far longer than cropping it once it is shrunk, so each process keeps the first that it reads.
"""

import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import numpy as np

from segmentation.data.splits import Reader
from segmentation.datasets import Sample
from segmentation.images.bands import Scene
from segmentation.images.resolution import Resolution, resized_image, resized_mask

_MOST_BYTES = 2**28  # Kept by one reader.


class _Kept:
    """Arrays by their sample's files. Nothing is evicted: each epoch asks for them all, so that would gain nothing."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}
        self._bytes = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Kept, ()  # A worker starts with none.

    def get(self, sample: Sample, make: Callable[[Sample], Any]) -> Any:
        """`make(sample)`, which is a tuple with arrays in it. Files that have changed or gone are read again."""
        key = _version(sample)
        if key in self._results:
            return self._results[key]
        result = make(sample)
        size = sum(part.nbytes for part in result if isinstance(part, np.ndarray))
        with self._lock:
            if key and self._bytes + size <= _MOST_BYTES:
                self._results[key] = result
                self._bytes += size
        return result


class ResizedPairs:
    """A `Reader` at the working resolution."""

    def __init__(self, read: Reader, resolution: Resolution) -> None:
        self._read = read
        self._resolution = resolution
        self._kept = _Kept()

    def __call__(self, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        if self._resolution.scale_of(sample.height, sample.width) >= 1:
            return self._resized(sample)
        image, mask, dtype = self._kept.get(sample, self._packed)
        return image, mask.astype(dtype)

    def _resized(self, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        image, mask = self._read(sample)
        shape = self._resolution.shape_of(sample.height, sample.width)
        return resized_image(image, shape), resized_mask(mask, shape)

    def _packed(self, sample: Sample) -> tuple[np.ndarray, np.ndarray, np.dtype]:
        """With the mask in bytes if it fits them, and its own type."""
        image, mask = self._resized(sample)
        fits = mask.min() >= 0 and mask.max() < 256
        return image, mask.astype(np.uint8) if fits else mask, mask.dtype


class ResizedScenes:
    """The same for images that have no masks."""

    def __init__(self, read: Callable[[Sample], Scene], resolution: Resolution) -> None:
        self._read = read
        self._resolution = resolution
        self._kept = _Kept()

    def __call__(self, sample: Sample) -> Scene:
        shrinks = self._resolution.scale_of(sample.height, sample.width) < 1
        return self._kept.get(sample, self._resized) if shrinks else self._resized(sample)

    def _resized(self, sample: Sample) -> Scene:
        pixels, missing, form = self._read(sample)
        shape = self._resolution.shape_of(sample.height, sample.width)
        return Scene(resized_image(pixels, shape), None if missing is None else resized_mask(missing, shape), form)


class LastPair:
    """A `Reader` that decodes an image once for all its blocks, if they come in a row."""

    def __init__(self, read: Reader) -> None:
        self._read = read
        self._last: tuple[Hashable, Any] = (), None

    def __reduce__(self) -> tuple[type, tuple[Reader]]:
        return LastPair, (self._read,)

    def __call__(self, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        key = _version(sample)
        last_key, pair = self._last
        if not key or key != last_key:
            pair = self._read(sample)
            self._last = key, pair
        return pair


def _version(sample: Sample) -> tuple[Hashable, ...]:
    """Its files, with their sizes and times. Empty if one can't be seen."""
    try:
        statuses = [Path(file).stat() for file in sample.files]
    except OSError:
        return ()
    return sample.shapes, *sample.files, *((status.st_size, status.st_mtime_ns) for status in statuses)
