"""Pseudo-labels: the EMA teacher's confident transcripts of untranscribed audio."""

from typing import Any

import jax
import jax.numpy as jnp

from asr.decoding.joint import joint_search
from asr.decoding.options import Joint
from asr.models.encoder import emitted, within
from common.layers.mode import Mode
from common.task import Rows


def pseudo_labels(teacher: Any, rows: Rows, mode: Mode, *, blank: int, confidence: float, joint: Joint | None) -> Rows:
    """`pseudo_labels` and `pseudo_count` for the rows' `clean` audio. The count is 0 where a label is rejected.

    A hybrid's are from a `joint` search. Greedy ones would teach its decoder CTC's misspellings.
    """
    if "clean" not in rows:
        return {}
    inputs = rows["clean"], rows["clean_frames"], mode
    if joint:
        logits, encoded, mask = teacher.encode(*inputs)
    else:
        logits = teacher(*inputs)
    labels, count, probability = greedy_labels(logits, emitted(teacher, rows["clean_frames"]), blank)
    if joint:
        emissions = jax.nn.log_softmax(logits.astype(jnp.float32))
        texts = joint_search(teacher.attention_decoder, encoded, emissions, mask, blank, joint)
        labels = texts.tokens[:, 0]
        count = texts.lengths[:, 0]
    # Room for as many labels a second as the paired rows have, rather than one a frame, halves the student's work.
    room = -(-rows["labels"].shape[1] * rows["clean"].shape[1] // rows["features"].shape[1])
    kept = (probability >= confidence) & (count <= room)
    return {"pseudo_labels": labels[:, :room], "pseudo_count": jnp.where(kept, count, 0)}


def greedy_labels(logits: jax.Array, frames: jax.Array, blank: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each row's greedy labels, their number, and the mean probability of its frames that aren't blank."""
    best = logits.argmax(-1)
    probability = jax.nn.softmax(logits.astype(jnp.float32)).max(-1)
    spoken = within(frames, best.shape[1]) & (best != blank)
    starts = spoken & (jnp.diff(best, prepend=-1) != 0)
    labels = jnp.take_along_axis(best, jnp.argsort(~starts, stable=True), 1)
    return labels, starts.sum(1), probability.sum(1, where=spoken) / jnp.maximum(spoken.sum(1), 1)
