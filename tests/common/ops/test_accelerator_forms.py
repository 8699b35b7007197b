"""The forms that only accelerators get, run on the CPU against their definitions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from asr.models.cells import CELLS
from asr.models.positions import ATTENTIONS
from asr.models.recurrent import scan_both_ways
from asr.models.wav2vec2 import Strided
from common.layers.transformer import SelfAttention
from common.ops import conv, resize, upsample
from tests.toy import assert_close

X = np.random.default_rng(0).standard_normal((2, 5, 7, 3), np.float32)


def value_and_gradient(function, x=X):
    @jax.jit
    def run(x):
        y, backward = jax.vjp(function, x)
        return y, backward(np.random.default_rng(1).standard_normal(y.shape, np.float32))

    return run(x)


@pytest.mark.parametrize("size", [(5, 9), (12, 11), (2, 3), (3, 21), (1, 1)])
def test_resizing(as_on_a_gpu, size):
    as_on_a_gpu()
    expected = value_and_gradient(lambda x: resize.plain(x, size))
    assert_close(value_and_gradient(lambda x: resize.resize(x, size)), expected, 1e-6)


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("size", [(20, 28), (17, 25), (5, 13), (33, 7)])
@pytest.mark.parametrize("operation", [upsample.upsample, upsample.upsample_logits])
def test_upsampling(as_on_a_gpu, operation, size, aligned):
    as_on_a_gpu()
    expected = value_and_gradient(lambda x: upsample.plain(x, size, aligned))
    assert_close(value_and_gradient(lambda x: operation(x, size, aligned)), expected, 1e-6)


@pytest.mark.parametrize(("size", "stride"), [(10, 5), (3, 2), (2, 2)])
def test_wav2vec2s_convolutions(as_on_a_gpu, size, stride):
    layer = Strided(3, 4, size, stride, bias=True, norm=False, rngs=nnx.Rngs(0))
    layer.conv.bias.set_value(jnp.arange(4.0))
    x = X.reshape(2, 35, 3)
    expected = value_and_gradient(layer, x)
    as_on_a_gpu()
    assert_close(value_and_gradient(layer, x), expected, 1e-5)


@pytest.mark.parametrize("cell", CELLS.values(), ids=CELLS)
def test_unrolled_recurrence(as_on_a_gpu, cell):
    rng = np.random.default_rng(0)
    projected = rng.standard_normal((3, 19, 2 * cell.gates * 4), np.float32)
    kernel = rng.standard_normal((2, 4, cell.gates * 4), np.float32) / 2
    mask = np.arange(19) < np.array([19, 9, 0])[:, None]

    def run():
        return value_and_gradient(lambda operands: scan_both_ways(cell, *operands, mask), (projected, kernel))

    expected = run()
    as_on_a_gpu()
    assert_close(run(), expected, 1e-5)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_a_1x1_kernel_is_a_product_only_on_a_cpu(platform):
    step = jax.jit(jax.grad(lambda x, kernel: conv.dense(x, kernel, (2, 2), 1).sum(), (0, 1)))
    text = jax.export.export(step, platforms=[platform])(X, np.zeros((1, 1, 3, 4), np.float32)).mlir_module()
    assert ("dot_general" in text) == (platform == "cpu") != ("convolution" in text)


@pytest.mark.parametrize("attention", [SelfAttention, *ATTENTIONS.values()])
def test_attentions_scores_are_not_rounded_to_bfloat16(attention):
    query, key = np.random.default_rng(0).standard_normal((2, 1, 2, 9, 8)).astype(jnp.bfloat16)
    scores = attention(16, 2, rngs=nnx.Rngs(0)).scores(jnp.asarray(query), jnp.asarray(key))
    assert scores.dtype == jnp.float32
    assert (scores != scores.astype(jnp.bfloat16)).mean() > 0.9
