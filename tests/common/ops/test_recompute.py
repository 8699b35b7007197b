"""What a GPU computes again for the gradient, run on the CPU against the forms that keep it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from asr.loss.objective import speech_loss
from asr.models import build_model
from asr.models.conformer import FeedForward
from asr.models.positions import ATTENTIONS, RotaryAttention
from common.layers import LayerNorm
from common.layers.mode import Mode
from common.layers.network import Network, Weights
from common.layers.transformer import SelfAttention, keep_scores
from common.ops.recompute import recomputed_on_gpu
from configs import conformer
from tests.toy import assert_close, some_weights

POSITIONS = 7
X = np.random.default_rng(0).standard_normal((3, POSITIONS, 8), np.float32)
MASK = np.array([[1, 1, 1, 1, 1, 0, 0], [1, 0, 1, 1, 0, 0, 1], [0] * POSITIONS], bool)  # A prefix, gaps, and nothing.
KINDS = [SelfAttention, *ATTENTIONS.values()]


def value_and_gradients(network, *others):
    @jax.jit
    def run(params, x):
        y, backward = jax.vjp(lambda params, x: network.bind(Weights(params, {}))(x, *others), params, x)
        return y, backward(np.random.default_rng(1).standard_normal(y.shape, np.float32))

    return run(some_weights(network).params, X)


def kept(layer, *others):
    """The shapes of the arrays that the gradient of the weights and the input needs."""
    backward = jax.eval_shape(lambda *inputs: jax.vjp(lambda layer, x: layer(x, *others), *inputs)[1], layer, X)
    return [array.shape for array in jax.tree.leaves(backward)]


def keeps_scores(layer):
    return (len(X), layer.heads, POSITIONS, POSITIONS) in kept(layer, MASK)


@pytest.mark.parametrize("kind", KINDS)
def test_attention_has_the_same_values_and_gradients(as_on_a_gpu, kind):
    def plain(rngs):
        layer = kind(8, 2, rngs=rngs)
        keep_scores(layer)
        return layer

    expected = value_and_gradients(Network(plain), MASK)
    as_on_a_gpu()
    actual = value_and_gradients(Network(lambda rngs: kind(8, 2, rngs=rngs)), MASK)
    assert all(np.isfinite(array).all() for array in jax.tree.leaves(actual))
    assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_attention_keeps_no_scores_unless_it_is_told_to(as_on_a_gpu, kind):
    as_on_a_gpu()
    layer = kind(8, 2, rngs=nnx.Rngs(0))
    assert not keeps_scores(layer)
    keep_scores(layer)
    assert keeps_scores(layer)


def test_a_subclass_has_its_own_scores_which_may_change_its_state(as_on_a_gpu):
    class Uniform(RotaryAttention):
        def scores(self, query, key):
            self.calls[...] += 1
            return 0 * super().scores(query, key)

    as_on_a_gpu()
    layer = Uniform(8, 2, rngs=nnx.Rngs(0))
    layer.calls = nnx.BatchStat(jnp.zeros(()))
    expected = layer.out(layer.value(X).mean(1, keepdims=True))
    assert_close(layer(X, None), np.broadcast_to(expected, X.shape), 1e-5)
    assert layer.calls[...] == 1


def test_layer_norm_equals_flaxs_and_keeps_one_array(as_on_a_gpu):
    expected = value_and_gradients(Network(lambda rngs: nnx.LayerNorm(8, epsilon=1e-5, rngs=rngs)))
    as_on_a_gpu()
    assert_close(value_and_gradients(Network(lambda rngs: LayerNorm(8))), expected, 1e-5)
    assert kept(LayerNorm(8)).count(X.shape) == 1


def test_a_feed_forward_layer_keeps_only_the_input_and_output_of_its_activation(as_on_a_gpu):
    as_on_a_gpu()
    assert kept(FeedForward(8, 12, rngs=nnx.Rngs(0)), Mode()).count((*X.shape[:2], 12)) == 2


def test_a_conformer_with_two_heads_has_the_same_loss_and_gradients(as_on_a_gpu):
    sizes = {"width": 8, "heads": 2, "hidden": 12, "layers": 2, "conv_channels": 2, "attention": "relative"}
    options = {**conformer.get_config().model, **sizes}
    network = Network(lambda rngs: build_model(**options, bins=9, symbols=6, rngs=rngs))
    weights = some_weights(network)
    rows = {
        "features": np.random.default_rng(0).standard_normal((3, 40, 9), np.float32),
        "frames": np.array([40, 23, 0]),
        "labels": np.array([[1, 2, 2], [5, 4, 0], [0, 0, 0]]),
        "label_count": np.array([3, 2, 0]),
    }

    def run(remat):
        def loss(params):
            mode = Mode(True, key=jax.random.key(0), row_numbers=jnp.arange(3), remat=remat)
            terms = speech_loss(network.bind(weights._replace(params=params)), rows, mode, inter_ctc=0.3).terms
            return sum(term.weight * term.total for term in terms.values())

        value, gradients = jax.jit(jax.value_and_grad(loss))(weights.params)
        # As one array, since the gradient of a key's bias is only rounding.
        return value, np.concatenate([np.ravel(gradient) for gradient in gradients.values()])

    expected = run(remat=False)
    as_on_a_gpu()
    assert_close(run(remat=True), expected, 1e-4)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_only_a_gpu_computes_again(platform):
    step = jax.jit(jax.value_and_grad(lambda x: recomputed_on_gpu(jnp.tanh, x).sum()))
    text = jax.export.export(step, platforms=[platform])(X).mlir_module()
    assert text.count("stablehlo.tanh") == (2 if platform == "cuda" else 1)
