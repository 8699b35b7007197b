"""The training engine. It knows nothing of audio or images."""

from typing import Any

from common import compat

compat.install()


def __getattr__(name: str) -> Any:
    return compat.old_submodule(__name__, name)
