"""Semantic segmentation."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from segmentation.segmenter import Segmenter


def load(path: str | os.PathLike[str]) -> "Segmenter":
    """Whatever `--model` takes, on JAX's first device."""
    from common.console import leaving_logging_alone

    with leaving_logging_alone():
        from common.devices import as_found
        from segmentation.segmenter import Segmenter

        return Segmenter(os.fspath(path), as_found())
