"""Keel's own loss terms. Each is `term(outputs, rows, ...)`, as a user's is.

`per` is `config.loss_per`: "label" divides by the labels, and the other two by the utterances.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from asr.loss.outputs import Outputs
from asr.loss.sequence import attention_loss, ctc_loss_of_heads
from asr.models.encoder import within
from common.layers.mode import Mode
from common.task import Rows, Term


def ctc_of_heads(outputs: Outputs, rows: Rows, form: str) -> list[jax.Array]:
    """(rows,) CTC losses of the last layer, and then of the middle one if it was read."""
    heads = [logits for logits in (outputs.logits, outputs.middle_logits) if logits is not None]
    return ctc_loss_of_heads(heads, outputs.lengths, rows["labels"], rows["label_count"], outputs.blank, form)


def ctc(outputs: Outputs, rows: Rows, head_losses: Sequence[jax.Array], per: str, batch: int) -> Term:
    """In nats, from `ctc_of_heads`. `batch` is the rows of a full global batch, which only Paddle's scaling needs."""
    return _ctc(head_losses[0], outputs, rows, per, batch)


def inter_ctc(outputs: Outputs, rows: Rows, head_losses: Sequence[jax.Array], per: str, batch: int) -> Term:
    """Intermediate CTC (Lee and Watanabe, 2021): the same loss on the encoder's middle layer."""
    return _ctc(head_losses[1], outputs, rows, per, batch)


def attention(outputs: Outputs, rows: Rows, model: Any, mode: Mode, per: str, label_smoothing: float) -> Term:
    """The cross-entropy of a hybrid's attention decoder."""
    targets = rows["labels"], rows["label_count"]
    return decoder_loss(model, outputs.layers[-1], outputs.mask, *targets, mode, outputs.blank, per, label_smoothing)


def consistency(outputs: Outputs, rows: Rows, per: str) -> Term:
    """CR-CTC (Yao et al., 2025), over the same size as CTC."""
    divergences = disagreement(outputs.logits, outputs.lengths)
    return Term(divergences.sum(where=outputs.real), _size(outputs, rows, per))


TERMS: dict[str, Any] = {"ctc": ctc, "inter_ctc": inter_ctc, "attention": attention, "consistency": consistency}


def decoder_loss(
    model: Any,
    encoded: jax.Array,
    mask: jax.Array,
    labels: jax.Array,
    label_count: jax.Array,
    mode: Mode,
    blank: int,
    per: str,
    label_smoothing: float,
) -> Term:
    """The attention decoder's cross-entropy under teacher forcing. The end of a text counts as a label."""
    labels = jnp.where(within(label_count, labels.shape[1]), labels, blank)
    previous = jnp.pad(labels, [(0, 0), (1, 0)], constant_values=blank)
    logits = model.attention_decoder(encoded, mask, previous, mode)
    losses = attention_loss(logits, labels, label_count, blank, label_smoothing)
    real = mode.real_rows(len(labels))
    size = (label_count + 1).sum(where=real) if per == "label" else real.sum()
    return Term(losses.sum(where=real), size)


def disagreement(logits: jax.Array, frames: jax.Array) -> jax.Array:
    """(rows,) KL divergences, summed over the frames, for a batch whose second half is another view of its first.

    No gradient flows through the other view.
    """
    has_frame = within(frames, logits.shape[1])[..., None]
    log_probs = jax.nn.log_softmax(jnp.where(has_frame, logits.astype(jnp.float32), 0))
    other_view = jax.lax.stop_gradient(jnp.roll(log_probs, len(log_probs) // 2, 0))
    return (jnp.exp(other_view) * (other_view - log_probs)).sum((1, 2))


def _ctc(losses: jax.Array, outputs: Outputs, rows: Rows, per: str, batch: int) -> Term:
    if per == "paddle":
        # Only the gradient is scaled. The engine takes a mean, which `batch` turns into Paddle's sum.
        value = jax.lax.stop_gradient(losses)
        losses = value + (losses - value) * batch / jnp.maximum(outputs.lengths, 1)
    return Term(losses.sum(where=outputs.real), _size(outputs, rows, per))


def _size(outputs: Outputs, rows: Rows, per: str) -> jax.Array:
    if per == "label":
        return jnp.maximum(rows["label_count"], 1).sum(where=outputs.real)  # An empty transcript is one label.
    return outputs.real.sum()
