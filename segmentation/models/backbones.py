"""Keel's backbones, by their names in `config.model.backbone`."""

from typing import Any

from segmentation.models.dinov2 import Dinov2
from segmentation.models.resnet import RESNETS
from segmentation.models.xception import Xception65

# They take `config.model.vit` and `config.model.zoom`, and their memory grows with the square of the pixels.
TRANSFORMERS: dict[str, Any] = {"dinov2": Dinov2}

BACKBONES: dict[str, Any] = {**RESNETS, "xception65": Xception65, **TRANSFORMERS}
