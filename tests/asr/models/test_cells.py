import jax
import numpy as np
import pytest

from asr.models import cells
from tests.toy import assert_close


@pytest.mark.parametrize("cell", cells.CELLS.values(), ids=cells.CELLS)
def test_the_tuned_gradient_equals_that_of_the_definition(cell):
    rng = np.random.default_rng(0)
    shapes = (7, 2, 3, cell.gates * 5), (2, 5, cell.gates * 5), (7, 2, 3, 5)
    inputs, kernel, dy = (rng.standard_normal(shape, np.float32) for shape in shapes)
    real = np.arange(7)[:, None, None] < np.array([7, 4, 0])[:, None]
    real = np.stack([real, real[::-1]], 1)

    def value_and_gradients(operation):
        y, backward = jax.vjp(lambda *operands: operation(cell, *operands, real), inputs, kernel)
        return y, backward(dy)

    assert_close(value_and_gradients(cells.recur), value_and_gradients(cells.plain), 1e-5)
