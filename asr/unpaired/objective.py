"""The terms that unpaired data adds to the loss (Karita et al., 2018), and those of pseudo-labels."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from asr.loss.objective import spelling
from asr.loss.sequence import within
from asr.models.attention_decoder import standardised
from asr.unpaired.domain import DISTANCES
from common.layers.mode import Mode
from common.task import Losses, Rows, Term

_TEXT, _SOUND, _PSEUDO = 2**20, 2**20 + 1, 2**20 + 2  # Each pass has random numbers of its own.


@dataclasses.dataclass(frozen=True)
class UnpairedLoss:
    """A term is there if it has a weight, and the batch has what it needs."""

    supervised: Callable[..., Losses]  # `speech_loss`, with the run's settings.
    blank: int
    per: str
    label_smoothing: float
    text: float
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
            real, kept = mode.real_rows(len(rows["frames"])), rows["pseudo_count"] > 0
            counts = {**counts, "pseudo_kept": (real & kept).sum(), "pseudo_rejected": (real & ~kept).sum()}
        return Losses(terms, counts)

    def _text_terms(self, model: Any, rows: Rows, mode: Mode) -> dict[str, Term]:
        labels, count, reading = rows["sentence"], rows["sentence_count"], mode.branch(_TEXT)
        read = within(count, labels.shape[1]) & mode.real_rows(len(labels))[:, None]
        hidden = jax.vmap(lambda key: jax.random.bernoulli(key, self.text_masks, labels.shape[1:]))
        embedded = model.speller.embed_text(jnp.where(hidden(reading.row_keys("masks")), self.blank, labels))
        # A copy, so that BatchNorm's running statistics stay those of speech.
        text = nnx.clone(model).upper(embedded.astype(mode.dtype), read, reading)
        terms = {}
        if self.text:
            term = spelling(model, text, read, labels, count, reading, self.blank, self.per, self.label_smoothing)
            terms["text"] = term._replace(weight=self.text)
        if self.domain and "sound" in rows:
            middle, heard = model.lower(rows["sound"], rows["sound_frames"], listening := mode.branch(_SOUND))
            speech = standardised(model.upper(middle, heard, listening))
            distance = DISTANCES[self.distance](speech, heard, standardised(text), read, mode.axis)
            # Every device has the whole micro-batch's value, so the engine's mean over them is that value.
            terms["domain"] = Term(distance, jnp.ones(()), self.domain)
        return terms

    def _pseudo_terms(self, model: Any, rows: Rows, mode: Mode) -> dict[str, Term]:
        names = {
            "features": "sound",
            "frames": "sound_frames",
            "labels": "pseudo_labels",
            "label_count": "pseudo_count",
        }
        labelled = {name: rows[source] for name, source in names.items()}
        student = mode.branch(_PSEUDO).keeping(rows["pseudo_count"] > 0)
        terms = self.supervised(model, labelled, student, consistency=0.0).terms
        return {f"pseudo_{name}": term._replace(weight=self.pseudo * term.weight) for name, term in terms.items()}
