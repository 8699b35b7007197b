"""Semantic segmentation."""

import os
from typing import TYPE_CHECKING, Any

from common import compat

if TYPE_CHECKING:
    from segmentation.inference.segmenter import Segmenter


def load(path: str | os.PathLike[str], *, trust_code: bool = False) -> "Segmenter":
    """Whatever `--model` takes, on JAX's first device. `trust_code` lets code inside the model's folder run."""
    from common.config import trust
    from common.io import os_errors
    from common.io.console import leaving_logging_alone

    with leaving_logging_alone(), os_errors.as_refusals(), trust.trusting(trust_code):
        from common.hardware.devices import as_found
        from segmentation.inference.segmenter import Segmenter

        return Segmenter(os.fspath(path), as_found())


def __getattr__(name: str) -> Any:
    return compat.old_submodule(__name__, name)
