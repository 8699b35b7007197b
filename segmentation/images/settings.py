"""The process-wide settings that Keel needs of its image libraries. Each holds only while Keel is using one."""

import contextlib
import logging
import threading
from collections.abc import Callable
from typing import Any

import cv2
from PIL import Image


class _Setting(contextlib.ContextDecorator):
    """The first thread to enter sets it, and the last to leave puts it back."""

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], None], value: Any) -> None:
        self._read = read
        self._write = write
        self._value = value
        self._before = None
        self._users = 0
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._before = self._read()
                self._write(self._value)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._write(self._before)


def _set_pixel_limit(limit: int | None) -> None:
    Image.MAX_IMAGE_PIXELS = limit


# Keel has a limit of its own, with a message that names the file.
no_pillow_limit = _Setting(lambda: Image.MAX_IMAGE_PIXELS, _set_pixel_limit, None)

# It would log each odd tag at every reading, without the file's name. What matters becomes a BadFile.
_tifffile_log = logging.getLogger("tifffile")
quiet_tifffile = _Setting(lambda: _tifffile_log.level, _tifffile_log.setLevel, logging.CRITICAL)

# The loader's threads are the parallelism. OpenCV's own would fight the step for cores.
one_opencv_thread = _Setting(cv2.getNumThreads, cv2.setNumThreads, 0)
