"""What a loss term is given of the model's pass."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from common.io.errors import suggest
from common.ops import upsample
from segmentation.models import Forward

_PUBLIC = "logits", "mask", "labels", "features", "coarse_logits", "auxiliary_logits", "ignore_index"


@dataclasses.dataclass(frozen=True)
class Outputs:
    """The first argument of `term(outputs, rows)`, for the rows on one device.

    If classes overlap, rows["mask"], `mask` and `labels` have a last axis of classes, as the logits do.
    """

    _forward: Forward
    _labels: jax.Array  # rows["mask"].
    ignore_index: int  # What rows["mask"] holds at an unlabelled pixel, and in the padding.
    align_corners: bool

    @property
    def logits(self) -> jax.Array:
        """(rows, height, width, classes) float32, at the mask's size. They are made only if a term reads them."""
        return upsample.upsample_logits(self.coarse_logits, self._labels.shape[1:3], self.align_corners)

    @property
    def mask(self) -> jax.Array:
        """(rows, height, width), and True for a labelled pixel. Padding is never labelled."""
        return self._labels != self.ignore_index

    @property
    def labels(self) -> jax.Array:
        """rows["mask"] with 0 wherever `mask` is False, so that each is safe to index the classes with."""
        return jnp.where(self.mask, self._labels, 0)

    @property
    def features(self) -> list[jax.Array]:
        """The backbone's, from fine to coarse: each (rows, height, width, channels), in the activations' dtype."""
        return self._forward.features

    @property
    def coarse_logits(self) -> jax.Array:
        """float32, at the head's stride."""
        return self._forward.logits

    @property
    def auxiliary_logits(self) -> jax.Array | None:
        """float32, at the auxiliary head's stride. None unless `config.model.auxiliary` is set."""
        return self._forward.auxiliary_logits

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"outputs has no {name!r}. {suggest(name, _PUBLIC)}")
