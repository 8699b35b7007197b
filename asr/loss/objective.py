"""What a speech model is trained to lower: CTC, a hybrid's cross-entropy, and the terms that regularise them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from asr.loss.sequence import alignable, attention_loss, ctc_loss, within
from asr.models import emitted
from common.layers.mode import Mode
from common.task import Losses, Rows, Term


def speech_loss(
    model: Any,
    rows: Rows,
    mode: Mode,
    blank: int = 0,
    per: str = "label",
    batch: int = 1,
    *,
    inter_ctc: float = 0.0,
    consistency: float = 0.0,
    attention: float = 0.0,
    label_smoothing: float = 0.0,
) -> Losses:
    """CTC in nats, `per` as in `config.loss_per`, and the terms of `config.loss` and `config.hybrid`.

    An empty transcript is one label.
    """
    real = mode.real_rows(len(rows["frames"]))
    fits = alignable(emitted(model, rows["frames"]), rows["labels"], rows["label_count"])
    counts = {"unalignable": (real & ~fits).sum()}
    # Rows that can't be aligned are kept out of BatchNorm too, or they would move the others' loss.
    rows, mode = _both_views(rows, mode.keeping(fits)) if consistency else (rows, mode.keeping(fits))
    frames, label_count = emitted(model, rows["frames"]), rows["label_count"]
    used = mode.real_rows(len(frames))
    size = (jnp.maximum(label_count, 1) if per == "label" else jnp.ones_like(label_count)).sum(where=used)

    def ctc(logits: jax.Array, weight: float) -> Term:
        losses = ctc_loss(logits, frames, rows["labels"], label_count, blank)
        if per == "paddle":
            # The value stays. The engine takes a mean, which `batch` turns into Paddle's sum for a full batch.
            value = jax.lax.stop_gradient(losses)
            losses = value + (losses - value) * batch / jnp.maximum(frames, 1)
        return Term(losses.sum(where=used), size, weight)

    terms = {}
    if inter_ctc or attention:
        middle, mask = model.lower(rows["features"], rows["frames"], mode)
        if inter_ctc:
            terms["inter_ctc"] = ctc(model.readout(middle, mask, mode), (1 - attention) * inter_ctc)
        logits = model.readout(encoded := model.upper(middle, mask, mode), mask, mode)
        if attention:
            term = spelling(model, encoded, mask, rows["labels"], label_count, mode, blank, per, label_smoothing)
            terms["attention"] = term._replace(weight=attention)
    else:
        logits = model(rows["features"], rows["frames"], mode)
    if consistency:
        terms["consistency"] = Term(disagreement(logits, frames).sum(where=used), size, consistency)
    return Losses({"ctc": ctc(logits, (1 - attention) * (1 - inter_ctc)), **terms}, counts)


def spelling(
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
    """The speller's cross-entropy, when it is shown the true label before each. The end of a text is a label too."""
    labels = jnp.where(within(label_count, labels.shape[1]), labels, blank)
    logits = model.speller(encoded, mask, jnp.pad(labels, [(0, 0), (1, 0)], constant_values=blank), mode)
    losses, used = attention_loss(logits, labels, label_count, blank, label_smoothing), mode.real_rows(len(labels))
    return Term(losses.sum(where=used), (label_count + 1).sum(where=used) if per == "label" else used.sum())


def disagreement(logits: jax.Array, frames: jax.Array) -> jax.Array:
    """(rows,): CR-CTC's term (Yao et al., 2025), for a batch whose second half is another view of its first.

    It is each frame's divergence from the other view's, which is held still, summed over the frames.
    """
    ours = jax.nn.log_softmax(jnp.where(within(frames, logits.shape[1])[..., None], logits.astype(jnp.float32), 0))
    theirs = jax.lax.stop_gradient(jnp.roll(ours, len(ours) // 2, 0))
    return (jnp.exp(theirs) * (theirs - ours)).sum((1, 2))


def _both_views(rows: Rows, mode: Mode) -> tuple[Rows, Mode]:
    """The batch twice: the second time under other masks, and other dropout."""
    twice = {name: jnp.concatenate([rows[name]] * 2) for name in ("frames", "labels", "label_count")}
    twice["features"] = jnp.concatenate([rows["features"], rows["second_view"]])
    numbers = None if mode.row_numbers is None else jnp.concatenate([mode.row_numbers, mode.row_numbers + 2**30])
    return twice, dataclasses.replace(mode, real=jnp.tile(mode.real_rows(len(rows["frames"])), 2), row_numbers=numbers)
