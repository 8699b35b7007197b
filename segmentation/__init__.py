"""Semantic segmentation.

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

    from common.ops.upsample import upsample
    from common.training.fit import Run
    from segmentation.inference.scores import Scores
    from segmentation.inference.segmenter import Segmenter
    from segmentation.loss.outputs import Outputs
    from segmentation.models.blocks import ConvUnit, Separable, image_mean

_HOMES = {
    "upsample": "common.ops.upsample",
    "Scores": "segmentation.inference.scores",
    "Segmenter": "segmentation.inference.segmenter",
    "Outputs": "segmentation.loss.outputs",
    "ConvUnit": "segmentation.models.blocks",
    "Separable": "segmentation.models.blocks",
    "image_mean": "segmentation.models.blocks",
}
__all__ = ["ConvUnit", "Outputs", "Scores", "Segmenter", "Separable", "fit", "image_mean", "load", "upsample"]


def fit(config: "ConfigDict", *, allow_config_change: bool = False, trust_code: bool = False) -> "Run":
    """Trains a segmenter, or resumes the run in `config.workdir`, as `python -m segmentation.train` does.

    The result has `metrics`, `workdir` and `model`, which is what `load` gives.
    """
    with leaving_logging_alone():
        from common.training import fit
        from segmentation import task
        from segmentation.images.settings import one_opencv_thread

    with one_opencv_thread:
        return fit.fit(
            config,
            task.SegmentationTask,
            allow_config_change=allow_config_change,
            trust_code=trust_code,
            task="segmentation",
            configure=task.configure,
            load=functools.partial(load, trust_code=True),  # The config is the one that this program wrote.
        )


def load(path: str | os.PathLike[str], *, trust_code: bool = False) -> "Segmenter":
    """Whatever `--model` takes, on JAX's first device. `trust_code` lets code inside the model's folder run."""
    from common.config import trust
    from common.io import os_errors

    with leaving_logging_alone(), os_errors.as_refusals(), trust.trusting(trust_code):
        from common.hardware.devices import as_found
        from segmentation.inference.segmenter import Segmenter

        return Segmenter(os.fspath(path), as_found())


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        with leaving_logging_alone():
            return getattr(importlib.import_module(_HOMES[name]), name)
    return compat.old_submodule(__name__, name)
