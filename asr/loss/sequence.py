"""Each row's loss: CTC, guarded against the ways in which `optax.ctc_loss` fails silently, and cross-entropy."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax

from asr.loss.forward_backward import negative_log_likelihood
from asr.models.encoder import within
from common.ops.shapes import by_platform


def alignable(frames: jax.Array, labels: jax.Array, label_count: jax.Array) -> jax.Array:
    """(rows,): whether there is a frame for each label, and for a blank between equal neighbours."""
    repeats = (labels[:, 1:] == labels[:, :-1]) & within(label_count, labels.shape[1])[:, 1:]
    return frames >= label_count + repeats.sum(1)


def ctc_loss(
    logits: jax.Array, frames: jax.Array, labels: jax.Array, label_count: jax.Array, blank: int = 0, form: str = "auto"
) -> jax.Array:
    """(rows,) negative log-likelihoods in nats, in float32.

    logits is (rows, frames, symbols) and labels is (rows, labels), both padded at the end with
    anything. A row that is not `alignable` gets no loss and no gradient, where optax would give it
    a loss near 1e5 and a real gradient. `form` is `config.loss.ctc_form`.
    """
    usable = alignable(frames, labels, label_count)
    has_frame = within(jnp.where(usable, frames, 0), logits.shape[1])
    has_label = within(jnp.where(usable, label_count, 0), labels.shape[1])
    # optax masks by multiplying, which would let a NaN in the padding spread.
    logits = jnp.where(has_frame[..., None], logits.astype(jnp.float32), 0)
    labels = jnp.where(has_label, labels, blank)

    def by_optax() -> jax.Array:
        # It looks labels up with a matrix product, which accelerators would round to 16 bits.
        with jax.default_matmul_precision("highest"):
            return optax.ctc_loss(logits, 1.0 - has_frame, labels, 1.0 - has_label, blank_id=blank)

    def in_closed_form() -> jax.Array:
        return negative_log_likelihood(jax.nn.log_softmax(logits), has_frame, labels, has_label.sum(1), blank)

    forms = {
        "auto": lambda: by_platform(logits, cuda=in_closed_form, default=by_optax),
        "optax": by_optax,
        "closed": in_closed_form,
    }
    return jnp.where(usable, forms[form](), 0)


def ctc_loss_of_heads(
    heads: Sequence[jax.Array], frames: jax.Array, labels: jax.Array, label_count: jax.Array, blank: int, form: str
) -> list[jax.Array]:
    """`ctc_loss` of each of several heads' logits. The closed form runs them as one batch, so in one loop."""

    def of_head(logits: jax.Array) -> jax.Array:
        return ctc_loss(logits, frames, labels, label_count, blank, form)

    def apart() -> list[jax.Array]:
        return [of_head(logits) for logits in heads]

    def together() -> list[jax.Array]:
        return list(jax.vmap(of_head)(jnp.stack(heads)))

    can_stack = len(heads) > 1 and all(logits.shape == heads[0].shape for logits in heads)
    if form == "optax" or not can_stack:
        return apart()
    if form == "closed":
        return together()
    return by_platform(heads[0], cuda=together, default=apart)


def attention_loss(
    logits: jax.Array, labels: jax.Array, label_count: jax.Array, end: int = 0, smoothing: float = 0.0
) -> jax.Array:
    """(rows,) cross-entropies in nats, summed over each row's labels and the `end` that follows them.

    logits is (rows, labels + 1, symbols). `smoothing` is the share of each target that is spread over all symbols.
    """
    targets = jnp.where(within(label_count, logits.shape[1]), jnp.pad(labels, [(0, 0), (0, 1)]), end)
    wanted = optax.smooth_labels(jax.nn.one_hot(targets, logits.shape[-1]), smoothing)
    return optax.softmax_cross_entropy(logits, wanted).sum(1, where=within(label_count + 1, logits.shape[1]))
