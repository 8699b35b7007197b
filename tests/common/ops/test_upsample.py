import jax
import numpy as np
import pytest

from common.ops import upsample
from tests.toy import assert_close


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize(("small", "size"), [((5, 4), (17, 16)), ((1, 3), (2, 23)), ((6, 7), (6, 7))])
def test_the_products_equal_the_definition(small, size, aligned):
    rng = np.random.default_rng(0)
    x, dy = (rng.standard_normal((2, *shape, 3), np.float32) for shape in (small, size))

    def value_and_gradient(operation):
        y, backward = jax.vjp(lambda x: operation(x, size, aligned), x)
        return y, backward(dy)

    assert_close(value_and_gradient(upsample.upsample), value_and_gradient(upsample.plain), 1e-6)
