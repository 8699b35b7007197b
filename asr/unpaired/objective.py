"""The terms that unpaired data adds to the loss (Karita et al., 2018), and those of pseudo-labels."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from asr.loss.terms import TERMS, decoder_loss
from asr.models.attention_decoder import standardised
from asr.models.encoder import within
from asr.unpaired.domain import DISTANCES
from common.config.pieces import Piece
from common.layers.mode import Mode
from common.task import Losses, Rows, Term

# Each pass through the model has random numbers of its own.
_TEXT_PASS = 2**20
_AUDIO_PASS = 2**20 + 1
_PSEUDO_PASS = 2**20 + 2


@dataclasses.dataclass(frozen=True)
class UnpairedLoss:
    """A term is there if it has a weight, and the batch has what it needs. A user's terms see the paired clips only."""

    supervised: Callable[..., Losses]  # `speech_loss`, with the run's settings.
    blank: int
    per: str
    label_smoothing: float
    text: float  # This and the rest are fields of `config.unpaired`.
    text_masks: float
    domain: float
    distance: str
    pseudo: float

    def __call__(self, model: Any, rows: Rows, mode: Mode) -> Losses:
        terms, counts = self.supervised(model, rows, mode)
        if "sentence" in rows:
            terms |= self._text_terms(model, rows, mode)
        if "pseudo_labels" in rows:
            terms |= self._pseudo_terms(model, rows, mode)
            real = mode.real_rows(len(rows["frames"]))
            kept = rows["pseudo_count"] > 0
            counts = {**counts, "pseudo_kept": (real & kept).sum(), "pseudo_rejected": (real & ~kept).sum()}
        return Losses(terms, counts)

    def _text_terms(self, model: Any, rows: Rows, mode: Mode) -> dict[str, Term]:
        """Text reconstruction, and the distance between encoded speech and encoded text."""
        labels = rows["sentence"]
        count = rows["sentence_count"]
        text_mode = mode.branch(_TEXT_PASS)
        text_mask = within(count, labels.shape[1]) & mode.real_rows(len(labels))[:, None]
        draw_masked = jax.vmap(lambda key: jax.random.bernoulli(key, self.text_masks, labels.shape[1:]))
        masked = jnp.where(draw_masked(text_mode.row_keys("masks")), self.blank, labels)
        embedded = model.attention_decoder.embed_text(masked)
        # A copy, so that BatchNorm's running statistics stay those of speech.
        text = nnx.clone(model).upper(embedded.astype(mode.dtype), text_mask, text_mode)

        terms = {}
        if self.text:
            term = decoder_loss(
                model, text, text_mask, labels, count, text_mode, self.blank, self.per, self.label_smoothing
            )
            terms["text"] = term._replace(weight=self.text)
        if self.domain and "sound" in rows:
            audio_mode = mode.branch(_AUDIO_PASS)
            middle, audio_mask = model.lower(rows["sound"], rows["sound_frames"], audio_mode)
            speech = standardised(model.upper(middle, audio_mask, audio_mode))
            distance = DISTANCES[self.distance](speech, audio_mask, standardised(text), text_mask, mode.axis)
            # Every device has the whole micro-batch's value, so the engine's mean over them is that value.
            terms["domain"] = Term(distance, jnp.ones(()), self.domain)
        return terms

    def _pseudo_terms(self, model: Any, rows: Rows, mode: Mode) -> dict[str, Term]:
        """The supervised terms again, on the untranscribed audio with the teacher's labels."""
        labelled = {
            "features": rows["sound"],
            "frames": rows["sound_frames"],
            "labels": rows["pseudo_labels"],
            "label_count": rows["pseudo_count"],
        }
        student_mode = mode.branch(_PSEUDO_PASS).keeping(rows["pseudo_count"] > 0)
        terms = self.supervised(model, labelled, student_mode, consistency=0.0, terms={}).terms
        return {f"pseudo_{name}": term._replace(weight=self.pseudo * term.weight) for name, term in terms.items()}


def refuse_taken_names(terms: Mapping[str, Piece]) -> None:
    """`terms` is `config.loss.terms`."""
    taken = {"text", "domain", *(f"pseudo_{name}" for name in TERMS)}
    for name, piece in terms.items():
        if name in taken:
            raise piece.mistake(
                f"is config.loss.terms.{name}, but unpaired data has a term of that name. Choose another."
            )
