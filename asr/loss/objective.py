"""The speech training loss: CTC, plus attention and regularisation terms, plus the user's own."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from asr.loss.outputs import Outputs
from asr.loss.sequence import alignable
from asr.loss.terms import TERMS, ctc_of_heads
from asr.models.encoder import emitted, runs_in_halves
from common.config.pieces import Piece, use
from common.layers.mode import Mode
from common.task import Losses, Rows
from common.training.terms import add_terms, compute_terms

_SECOND_VIEW = 2**30  # Added to its rows' numbers, so that they draw other dropout.


def speech_loss(
    model: Any,
    rows: Rows,
    mode: Mode,
    blank: int = 0,
    per: str = "label",
    batch: int = 1,
    *,
    ctc: float = 1.0,
    ctc_form: str = "auto",
    inter_ctc: float = 0.0,
    consistency: float = 0.0,
    attention: float = 0.0,
    label_smoothing: float = 0.0,
    terms: Mapping[str, Piece] = {},
) -> Losses:
    """Runs the model once, and gives its outputs to each term.

    `per` is `config.loss_per`, and `terms` is `config.loss.terms`. The weights are those of `config.loss` and
    `config.hybrid`.
    """
    fits = alignable(emitted(model, rows["frames"]), rows["labels"], rows["label_count"])
    counts = {"unalignable": (mode.real_rows(len(fits)) & ~fits).sum()}
    # Rows that can't be aligned are kept out of BatchNorm too, or they would move the others' loss.
    mode = mode.keeping(fits)
    if consistency:
        rows, mode = _both_views(rows, mode)

    keep_layers = bool(inter_ctc or attention or (terms and runs_in_halves(model)))
    outputs = _forward(model, rows, mode, blank, keep_layers=keep_layers, read_middle=inter_ctc > 0)
    weights = {
        "ctc": ctc * (1 - attention) * (1 - inter_ctc),
        "inter_ctc": (1 - attention) * inter_ctc,
        "attention": attention,
        "consistency": consistency,
    }
    names = [name for name, weight in weights.items() if weight or name == "ctc"]  # CTC is logged at any weight.
    own = {name: use(TERMS[name], weight=float(weights[name])) for name in names}
    head_losses = ctc_of_heads(outputs, rows, ctc_form)
    settings = {"per": per, "batch": batch, "label_smoothing": label_smoothing}
    computed = compute_terms(own, outputs, rows, model=model, mode=mode, head_losses=head_losses, **settings)
    return Losses(add_terms(computed, terms, outputs, rows, model=model, mode=mode), counts)


def _forward(model: Any, rows: Rows, mode: Mode, blank: int, *, keep_layers: bool, read_middle: bool) -> Outputs:
    lengths = jnp.maximum(emitted(model, rows["frames"]), 0)
    real = mode.real_rows(len(lengths))
    if not keep_layers:
        return Outputs(model(rows["features"], rows["frames"], mode), lengths, real, blank)
    middle, mask = model.lower(rows["features"], rows["frames"], mode)
    middle_logits = model.readout(middle, mask, mode) if read_middle else None
    last = model.upper(middle, mask, mode)
    return Outputs(model.readout(last, mask, mode), lengths, real, blank, (middle, last), middle_logits)


def _both_views(rows: Rows, mode: Mode) -> tuple[Rows, Mode]:
    """The batch twice: the second time under other SpecAugment masks, and other dropout."""
    twice = {name: jnp.concatenate([array, array]) for name, array in rows.items() if name != "second_view"}
    twice["features"] = jnp.concatenate([rows["features"], rows["second_view"]])
    real = jnp.tile(mode.real_rows(len(rows["frames"])), 2)
    numbers = mode.row_numbers
    if numbers is not None:
        numbers = jnp.concatenate([numbers, numbers + _SECOND_VIEW])
    return twice, dataclasses.replace(mode, real=real, row_numbers=numbers)
