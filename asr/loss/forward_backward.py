"""CTC by the forward-backward algorithm (Graves et al., 2006), with a closed-form gradient.

Differentiating optax's recursion takes about 20 GPU kernels a frame. Here one short loop runs both recursions, and the
gradient is their product. A text of n labels has 2n + 1 states: each label, with a blank on either side.
"""

import jax
import jax.numpy as jnp

_NEVER = -1e30  # A log-probability. It is finite, so that differences of two are too.
_UNROLL = 8


def negative_log_likelihood(
    log_probs: jax.Array, has_frame: jax.Array, labels: jax.Array, label_count: jax.Array, blank: int
) -> jax.Array:
    """(rows,) in nats. log_probs is (rows, frames, symbols) and finite, and `labels` is padded with `blank`.

    Each row must have frames enough for its labels.
    """
    of_labels = jnp.einsum("rtk,rlk->trl", log_probs, jax.nn.one_hot(labels, log_probs.shape[-1]), precision="highest")
    emissions = _between_blanks(of_labels, log_probs[..., blank].T[..., None])
    states = _between_blanks(labels, jnp.full((len(labels), 1), blank))
    return _over_paths(emissions, has_frame.T[..., None], states, 2 * label_count)


def _between_blanks(labels: jax.Array, blank: jax.Array) -> jax.Array:
    """From (..., n) and (..., 1) to (..., 2n + 1)."""
    pairs = jnp.stack([labels, jnp.broadcast_to(blank, labels.shape)], -1)
    return jnp.concatenate([blank, pairs.reshape(*labels.shape[:-1], 2 * labels.shape[-1])], -1)


@jax.custom_vjp
def _over_paths(emissions: jax.Array, has_frame: jax.Array, states: jax.Array, last_state: jax.Array) -> jax.Array:
    """emissions is (frames, rows, states), has_frame (frames, rows, 1), and `states` has each one's symbol."""
    return _loss_and_occupancy(emissions, has_frame, states, last_state)[0]


def _loss_and_occupancy(
    emissions: jax.Array, has_frame: jax.Array, states: jax.Array, last_state: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The occupancy is each state's posterior probability at each frame."""
    # The backward recursion is the forward one with the frames and the states reversed.
    arrivals = _arrivals(
        jnp.stack([emissions, emissions[::-1, :, ::-1]], 1),
        jnp.stack([has_frame, has_frame[::-1]], 1),
        jnp.stack([states, states[:, ::-1]]),
        jnp.stack([jnp.zeros_like(last_state), states.shape[1] - 1 - last_state]),
    )
    through = arrivals[:, 0] + emissions + arrivals[::-1, 1, :, ::-1]
    loss = jnp.where(has_frame[0, :, 0], -jax.nn.logsumexp(through[0], -1), 0)
    # Every frame's states sum to the likelihood. Dividing each by its own sum cancels most of the rounding.
    return loss, jnp.where(has_frame, jax.nn.softmax(through), 0)


def _arrivals(emissions: jax.Array, has_frame: jax.Array, states: jax.Array, first_state: jax.Array) -> jax.Array:
    """For each frame, the log-probability of all paths that arrive at each state, before it emits."""
    may_skip = states != _shifted(states, 2, -1)  # Over a blank, between two labels that differ.

    def step(alpha: jax.Array, frame: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        emission, is_frame = frame
        advanced = _shifted(alpha, 1, _NEVER)
        skipped = jnp.where(may_skip, _shifted(alpha, 2, _NEVER), _NEVER)
        most = jnp.maximum(alpha, jnp.maximum(advanced, skipped))
        arrival = most + jnp.log(jnp.exp(alpha - most) + jnp.exp(advanced - most) + jnp.exp(skipped - most))
        alpha = jnp.where(is_frame, arrival + emission, alpha)
        return alpha, alpha

    start = jnp.where(jnp.arange(states.shape[-1]) == first_state[..., None], 0, jnp.float32(_NEVER))
    _, alphas = jax.lax.scan(step, start, (emissions, has_frame), unroll=_UNROLL)
    return alphas - emissions


def _shifted(x: jax.Array, places: int, fill: float) -> jax.Array:
    """Moved along the last axis, so that each state holds the value of an earlier one."""
    return jax.lax.pad(x, jnp.array(fill, x.dtype), [(0, 0, 0)] * (x.ndim - 1) + [(places, -places, 0)])


_over_paths.defvjp(_loss_and_occupancy, lambda occupancy, d_loss: (-d_loss[:, None] * occupancy, None, None, None))
