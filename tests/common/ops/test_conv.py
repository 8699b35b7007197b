import jax
import numpy as np
import pytest

from common.ops import conv
from common.ops.bilinear import best_scheme
from tests.toy import assert_close


def value_and_gradients(operation, x, kernel, stride, dilation):
    y, backward = jax.vjp(lambda x, kernel: operation(x, kernel, stride, dilation), x, kernel)
    return y, backward(np.random.default_rng(1).standard_normal(y.shape, np.float32))


DEPTHWISE = conv.depthwise, (3, 3, 1, 5)


@pytest.mark.parametrize(
    ("operation", "shape", "size", "stride", "dilation"),
    [
        (*DEPTHWISE, (7, 9), (1, 1), 1),
        (*DEPTHWISE, (8, 5), (2, 2), 1),
        (*DEPTHWISE, (9, 6), (2, 3), 2),
        (*DEPTHWISE, (5, 13), (1, 1), 6),
        (*DEPTHWISE, (1, 1), (1, 1), 18),
        (conv.dense, (1, 1, 5, 4), (9, 6), (2, 3), 1),
        (conv.dense, (3, 3, 5, 4), (17, 10), (1, 1), 1),
        (conv.dense, (3, 3, 5, 4), (17, 7), (1, 1), 2),
        (conv.dense, (3, 3, 5, 4), (2, 1), (1, 1), 4),
        (conv.dense, (3, 3, 5, 4), (9, 12), (2, 2), 1),
        (conv.dense, (3, 3, 5, 4), (11, 8), (2, 3), 2),
        (conv.dense, (7, 7, 5, 4), (21, 16), (2, 2), 1),
        (conv.dense, (11, 41, 5, 4), (50, 61), (3, 2), 1),
        (conv.dense, (11, 21, 5, 4), (1, 13), (1, 2), 1),
        (conv.dense, (1, 9, 5, 4), (6, 31), (4, 1), 3),
    ],
)
def test_tuned_forms_equal_the_definition(operation, shape, size, stride, dilation):
    rng = np.random.default_rng(0)
    arguments = rng.standard_normal((2, *size, 5), np.float32), rng.standard_normal(shape, np.float32), stride, dilation
    run = jax.jit(value_and_gradients, static_argnums=(0, 3, 4))
    assert_close(run(operation, *arguments), run(conv.plain, *arguments), 2e-5)


@pytest.mark.parametrize("taps", [1, 2, 3, 4, 5, 11, 21])
@pytest.mark.parametrize("length", [1, 9, 65])
def test_each_scheme_correlates(taps, length):
    scheme = best_scheme(taps, length)
    rng = np.random.default_rng(0)
    signal = rng.standard_normal(scheme.outputs + taps - 1)
    kernel = rng.standard_normal(taps)
    products = (scheme.signal @ signal) * (scheme.kernel @ kernel)
    np.testing.assert_allclose(scheme.output.T @ products, np.correlate(signal, kernel), atol=1e-10)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize(("operation", "shape"), [DEPTHWISE, (conv.dense, (3, 3, 5, 4))])
def test_only_the_cpu_avoids_the_native_convolution(operation, shape, platform):
    step = jax.jit(jax.grad(lambda x, kernel: operation(x, kernel, (1, 1), 1).sum(), (0, 1)))
    shapes = np.zeros((1, 8, 8, 5), np.float32), np.zeros(shape, np.float32)
    text = jax.export.export(step, platforms=[platform])(*shapes).mlir_module()
    assert ("stablehlo.convolution" in text) == (platform != "cpu") != ("stablehlo.slice" in text)


def test_bfloat16_is_rounded_once():
    rng = np.random.default_rng(0)
    x, kernel = (rng.standard_normal(shape).astype(jax.numpy.bfloat16) for shape in [(1, 9, 9, 8), (3, 3, 8, 4)])
    assert_close(conv.dense(x, kernel, (1, 1), 1), conv.plain(np.float32(x), np.float32(kernel), (1, 1), 1), 2**-8)
