"""Makes Numba's cache of compiled code only a speed-up, for Keel's decoders and for librosa.

Numba raises where it finds no folder to write in, where the disk is full and where an entry is damaged. It has no
setting for any of these, and librosa asks for the cache as it is imported, so two of its classes are amended.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Self

from numba.core import caching

from common.io.files import cache_dir

_load = caching.Cache.load_overload
_save = caching.Cache.save_overload


@functools.cache
def make_optional() -> None:
    """Call it before defining or importing a function that has `cache=True`."""
    caching.CacheImpl._locator_classes.append(_KeelLocator)
    caching.Cache.load_overload = _load_if_whole  # type: ignore[method-assign]
    caching.Cache.save_overload = _save_if_possible  # type: ignore[method-assign]


class _KeelLocator(caching.InTreeCacheLocator):
    """Keel's cache, for when none of Numba's own folders can be written."""

    def __init__(self, py_func: Callable[..., Any], py_file: str) -> None:
        super().__init__(py_func, py_file)
        self._cache_path = str(cache_dir("numba") / self.get_suitable_cache_subpath(py_file))

    @classmethod
    def from_function(cls, py_func: Callable[..., Any], py_file: str) -> Self:
        return cls(py_func, py_file)


def _load_if_whole(self: caching.Cache, sig: Any, target_context: Any) -> Any:
    try:
        return _load(self, sig, target_context)
    except Exception:  # A damaged pickle raises many kinds.
        with contextlib.suppress(OSError):
            self.flush()
        return None


def _save_if_possible(self: caching.Cache, sig: Any, data: Any) -> None:
    with contextlib.suppress(Exception):  # Saving reads the index too.
        _save(self, sig, data)
