"""The segmentation training loss: Keel's terms, and those of `config.loss.terms`. Each is `term(outputs, rows)`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from common.config.pieces import Piece, use
from common.layers.mode import Mode
from common.task import Losses, Rows, Term
from common.training.terms import add_terms, compute_terms
from segmentation.loss.objective import Objective
from segmentation.loss.outputs import Outputs

# Keel's terms on the head's logits are computed together, since each alone would upsample the logits again.
# They ask for that pass by the name `fused`.
Fused = Mapping[str, Term]


def cross_entropy(outputs: Outputs, rows: Rows, fused: Fused) -> Term:
    return fused["cross_entropy"]


def dice(outputs: Outputs, rows: Rows, fused: Fused) -> Term:
    return fused["dice"]


def lovasz(outputs: Outputs, rows: Rows, fused: Fused) -> Term:
    return fused["lovasz"]


def auxiliary(outputs: Outputs, rows: Rows, objective: Objective) -> Term:
    """The same cross-entropy, on the auxiliary head's logits."""
    assert outputs.auxiliary_logits is not None
    alone = dataclasses.replace(objective, dice=0, lovasz=0)
    terms = alone.terms(outputs.auxiliary_logits, rows["mask"], outputs.ignore_index, outputs.align_corners)
    return terms["cross_entropy"]


TERMS: dict[str, Any] = {"cross_entropy": cross_entropy, "dice": dice, "lovasz": lovasz, "auxiliary": auxiliary}

_PLAIN = Objective()


def scene_loss(
    model: Any,
    rows: Rows,
    mode: Mode,
    ignore_index: int = 255,
    objective: Objective = _PLAIN,
    own_terms: Mapping[str, Piece] = {},
    more_terms: Mapping[str, Piece] = {},
) -> Losses:
    """A padding row's mask is all ignored, so it adds to no term. `more_terms` are Keel's, as that of pseudo-labels."""
    outputs = Outputs(model.forward(rows["image"], mode), rows["mask"], ignore_index, model.align_corners)
    fused = objective.terms(outputs.coarse_logits, rows["mask"], ignore_index, outputs.align_corners)
    pieces = {name: use(TERMS[name]) for name in fused}
    pieces["cross_entropy"] = use(TERMS["cross_entropy"], weight=objective.cross_entropy)
    if model.auxiliary_weight:
        pieces["auxiliary"] = use(TERMS["auxiliary"], weight=model.auxiliary_weight)
    terms = compute_terms(
        {**pieces, **more_terms}, outputs, rows, fused=fused, objective=objective, model=model, mode=mode
    )
    return Losses(add_terms(terms, own_terms, outputs, rows, model=model, mode=mode))
