"""CTC speech recognition.

The names below are its public interface. Each is imported when first used, so that `--help` needs no JAX.
"""

import functools
import importlib
import os
from typing import TYPE_CHECKING, Any

from common import compat
from common.io.console import leaving_logging_alone

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from asr.inference.recognizer import Recognizer
    from asr.loss.outputs import Outputs
    from asr.models.encoder import Encoder, within
    from asr.text.tokenizers import Tokenizer
    from common.training.fit import Run

_HOMES = {
    "Encoder": "asr.models.encoder",
    "Outputs": "asr.loss.outputs",
    "Recognizer": "asr.inference.recognizer",
    "Tokenizer": "asr.text.tokenizers",
    "within": "asr.models.encoder",
}
__all__ = ["Encoder", "Outputs", "Recognizer", "Tokenizer", "fit", "load", "within"]


def fit(config: "ConfigDict", *, allow_config_change: bool = False, trust_code: bool = False) -> "Run":
    """Trains a recogniser, or resumes the run in `config.workdir`. With no manifest named, it trains on the demo.

    It changes neither `config` nor anything global. The result's `model` is what `load` gives.
    """
    with leaving_logging_alone():
        from asr.task import Setup
        from common.training import fit as engine

    setup = Setup()
    return engine.fit(
        config,
        setup.make_task,
        allow_config_change=allow_config_change,
        trust_code=trust_code,
        task="asr",
        configure=setup.configure,
        load=functools.partial(load, trust_code=True),  # The config is the one that this program wrote.
    )


def load(
    path: str | os.PathLike[str], decoder: str = "auto", *, trust_code: bool = False, **search: Any
) -> "Recognizer":
    """Whatever `--model` takes, on JAX's first device. The other arguments are as the flags of `asr.transcribe`."""
    from common.config import trust
    from common.io import os_errors

    with leaving_logging_alone(), os_errors.as_refusals(), trust.trusting(trust_code):
        from asr.inference.recognizer import Recognizer
        from common.hardware.devices import as_found

        return Recognizer(os.fspath(path), as_found(), decoder, **search)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        with leaving_logging_alone():
            return getattr(importlib.import_module(_HOMES[name]), name)
    return compat.old_submodule(__name__, name)
