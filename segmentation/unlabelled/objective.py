"""Pseudo-labels: the EMA teacher labels the weak views, and the student learns those labels from the strong ones."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from common.layers.mode import Mode
from common.ops import upsample
from common.task import Rows, Term
from segmentation.loss.outputs import Outputs
from segmentation.loss.pixelwise import upsampled_cross_entropy
from segmentation.unlabelled.batches import VIEWS

NO_LABEL = -1

_STUDENT_PASS = 2**20  # It has random numbers of its own.


def pseudo_labels(teacher: Any, rows: Rows, mode: Mode, confidence: float) -> Rows:
    """`pseudo_labels` (rows, 2, height, width) for the strong views: NO_LABEL where the teacher is unsure."""
    size = rows["weak_has_data"].shape[2:]
    logits = teacher.coarse_logits(_in_one_list(rows["weak_images"]), _for_views(mode))

    def of_crop(coarse: jax.Array) -> jax.Array:  # One at a time, so that only one's full-size logits exist.
        fine = upsample.upsample_logits(coarse[None], size, teacher.align_corners)[0]
        return jnp.where(jax.nn.softmax(fine).max(-1) >= confidence, fine.argmax(-1), NO_LABEL)

    labels = jax.lax.map(of_crop, logits).reshape(-1, VIEWS, *size)
    return {"pseudo_labels": _mixed(jnp.where(rows["weak_has_data"], labels, NO_LABEL), rows)}


def pseudo_label_loss(outputs: Outputs, rows: Rows, model: Any, mode: Mode) -> Term:
    """The cross-entropy of the confident pixels, over all that have data. So it grows as the teacher gets surer."""
    # A copy, so that BatchNorm's running statistics stay those of images in their natural colours.
    student = nnx.clone(model)
    logits = student.coarse_logits(_in_one_list(rows["strong_images"]), _for_views(mode.branch(_STUDENT_PASS)))
    term = upsampled_cross_entropy(logits, _in_one_list(rows["pseudo_labels"]), NO_LABEL, model.align_corners)
    return Term(term.total, pixels_with_data(rows))


def pixels_with_data(rows: Rows) -> jax.Array:
    """In the strong views. A padding row has none."""
    return _mixed(rows["weak_has_data"], rows).sum()


def _mixed(x: jax.Array, rows: Rows) -> jax.Array:
    """(rows, 2, height, width) of the weak views, with the boxes pasted as they are in the strong ones."""
    return jnp.where(rows["strong_pasted"], x[:, ::-1], x)


def _in_one_list(views: jax.Array) -> jax.Array:
    return views.reshape(-1, *views.shape[2:])


def _for_views(mode: Mode) -> Mode:
    """The mode of a pass in which each view is a row, numbered by its place in the global batch."""
    if mode.real is not None:
        mode = dataclasses.replace(mode, real=jnp.repeat(mode.real, VIEWS))
    if mode.row_numbers is not None:
        mode = dataclasses.replace(mode, row_numbers=(VIEWS * mode.row_numbers[:, None] + jnp.arange(VIEWS)).ravel())
    return mode
