"""What a loss term is given: the model's outputs for the rows on one device."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from asr.models.encoder import within
from common.io.errors import suggest


@dataclasses.dataclass(frozen=True)
class Outputs:
    """Frames are the encoder's, after subsampling. Whatever is outside `mask` holds no meaning.

    Under CR-CTC each clip is there twice, in `rows` too: the second half is the first under other masks.
    """

    logits: jax.Array  # (rows, frames, symbols), in the precision of the step.
    lengths: jax.Array  # (rows,): each row's frames.
    real: jax.Array  # (rows,): False for a row that pads the batch, or has too few frames for its labels.
    blank: int  # CTC's symbol.
    # The encoder's hidden frames, each (rows, frames, width): after its middle layer, and after its last.
    # Empty for a model that defines `__call__` in place of `lower` and `upper`.
    layers: tuple[jax.Array, ...] = ()
    middle_logits: jax.Array | None = None  # Read from the middle layer, if `config.loss.inter_ctc` is above 0.

    @property
    def mask(self) -> jax.Array:
        """(rows, frames): False for padded frames, and for every frame of a row that is not `real`."""
        return within(self.lengths, self.logits.shape[1]) & self.real[:, None]

    @property
    def log_probs(self) -> jax.Array:
        """(rows, frames, symbols) in float32. They are uniform outside `mask`, so always finite there."""
        return jax.nn.log_softmax(jnp.where(self.mask[..., None], self.logits.astype(jnp.float32), 0))

    def __getattr__(self, name: str) -> Any:
        known = ["log_probs", "mask", *(field.name for field in dataclasses.fields(self))]
        raise AttributeError(f"outputs has no {name!r}. {suggest(name, known)}")
