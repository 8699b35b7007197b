"""Calls the functions that make a loss's terms, whether they are Keel's or a user's, and checks what each returns."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from common.config.pieces import Piece
from common.task import Rows, Term


def compute_terms(pieces: Mapping[str, Piece], outputs: Any, rows: Rows, **offered: Any) -> dict[str, Term]:
    """Each piece is called as `piece(outputs, rows)`, with those of `offered`, such as `model`, that it asks for."""
    return {name: _term(piece, outputs, rows, offered) for name, piece in pieces.items()}


def add_terms(
    terms: Mapping[str, Term], pieces: Mapping[str, Piece], outputs: Any, rows: Rows, **offered: Any
) -> dict[str, Term]:
    """A recipe's `terms`, and those that the `pieces` of `config.loss.terms` make."""
    for name, piece in pieces.items():
        if name in terms:
            raise piece.mistake(f"is config.loss.terms.{name}, but the recipe has a term of that name. Choose another.")
    return {**terms, **compute_terms(pieces, outputs, rows, **offered)}


def _term(piece: Piece, outputs: Any, rows: Rows, offered: dict[str, Any]) -> Term:
    """The argument `weight` multiplies the term, unless the function has that parameter and so applies it itself."""
    arguments = dict(piece.arguments)
    weight = 1.0 if "weight" in piece.parameters else arguments.pop("weight", 1.0)
    if not isinstance(weight, int | float):
        raise piece.mistake(f"is given weight={weight!r}, which is no number.")
    term = piece.with_arguments(arguments)(outputs, dict(rows), **offered)
    if not isinstance(term, Term):
        found = "an array" if isinstance(term, jax.Array) else type(term).__name__
        raise piece.mistake(
            f"must return Term(total, size), and returned {found}. "
            "Give the sum, and the count of what it is over: Keel divides once it has pooled both."
        )
    total = _scalar(piece, "total", term.total)
    size = _scalar(piece, "size", term.size)
    if isinstance(term.weight, int | float):  # So that it is rounded to float32 only once.
        return Term(total, size, weight * term.weight)
    return Term(total, size, weight * _scalar(piece, "weight", term.weight))


def _scalar(piece: Piece, part: str, value: Any) -> Any:
    try:
        array = jnp.asarray(value, jnp.float32)
    except (TypeError, ValueError) as error:
        raise piece.mistake(f"returned a Term whose {part} is {value!r:.60}, which is no number.") from error
    if value is None or array.shape:
        found = f"has shape {array.shape}" if array.shape else "is None"
        raise piece.mistake(f"returned a Term whose {part} {found}. It must be one number, summed over the rows.")
    return array
