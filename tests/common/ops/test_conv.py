import jax
import numpy as np
import pytest

from common.ops import conv
from tests.toy import assert_close


def value_and_gradients(operation, x, kernel, stride, dilation):
    y, backward = jax.vjp(lambda x, kernel: operation(x, kernel, stride, dilation), x, kernel)
    return y, backward(np.random.default_rng(1).standard_normal(y.shape, np.float32))


@pytest.mark.parametrize(
    ("size", "stride", "dilation"),
    [
        ((7, 9), (1, 1), 1),
        ((8, 5), (2, 2), 1),
        ((9, 6), (2, 3), 2),
        ((5, 13), (1, 1), 6),
        ((1, 1), (1, 1), 18),
    ],
)
@pytest.mark.parametrize(("operation", "shape"), [(conv.depthwise, (3, 3, 1, 5)), (conv.dense, (1, 1, 5, 4))])
def test_tuned_forms_equal_the_definition(operation, shape, size, stride, dilation):
    rng = np.random.default_rng(0)
    arguments = (
        rng.standard_normal((2, *size, 5), np.float32),
        rng.standard_normal(shape, np.float32),
        stride,
        dilation,
    )
    run = jax.jit(value_and_gradients, static_argnums=(0, 3, 4))
    assert_close(run(operation, *arguments), run(conv.plain, *arguments), 1e-5)


@pytest.mark.parametrize(("platform", "grouped"), [("cpu", False), ("cuda", True), ("tpu", True)])
def test_only_the_cpu_avoids_the_grouped_convolution(platform, grouped):
    step = jax.jit(jax.grad(lambda x, kernel: conv.depthwise(x, kernel, (1, 1), 1).sum(), (0, 1)))
    shapes = np.zeros((1, 8, 8, 5), np.float32), np.zeros((3, 3, 1, 5), np.float32)
    text = jax.export.export(step, platforms=[platform])(*shapes).mlir_module()
    assert ("feature_group_count = 5" in text) == grouped
