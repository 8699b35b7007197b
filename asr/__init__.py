"""CTC speech recognition."""

import os
from typing import TYPE_CHECKING, Any

from common import compat

if TYPE_CHECKING:
    from asr.inference.recognizer import Recognizer


def load(
    path: str | os.PathLike[str], decoder: str = "auto", *, trust_code: bool = False, **search: Any
) -> "Recognizer":
    """Whatever `--model` takes, on JAX's first device. The other arguments are as the flags of `asr.transcribe`."""
    from common.config import trust
    from common.io import os_errors
    from common.io.console import leaving_logging_alone

    with leaving_logging_alone(), os_errors.as_refusals(), trust.trusting(trust_code):
        from asr.inference.recognizer import Recognizer
        from common.hardware.devices import as_found

        return Recognizer(os.fspath(path), as_found(), decoder, **search)


def __getattr__(name: str) -> Any:
    return compat.old_submodule(__name__, name)
