"""The inter-domain distances, against their definitions in NumPy."""

import jax
import numpy as np
import pytest

from asr.unpaired.domain import DISTANCES, RIDGE


def mmd(x, y):
    def kernel(a, b):
        return np.mean([np.exp(-np.mean((one - other) ** 2)) for one in a for other in b])

    return kernel(x, x) + kernel(y, y) - 2 * kernel(x, y)


def gaussian_kl(x, y):
    size, shift = x.shape[1], x.mean(0) - y.mean(0)
    ours, theirs = (np.cov(one.T, bias=True) + RIDGE * np.eye(size) for one in (x, y))
    inverse, ratio = np.linalg.inv(theirs), np.linalg.det(theirs) / np.linalg.det(ours)
    return (np.trace(inverse @ ours) + shift @ inverse @ shift - size + np.log(ratio)) / 2 / size


@pytest.fixture
def sets():
    """Uneven rows with NaN in their padding. The last two are all padding."""
    rng = np.random.default_rng(0)
    heard, read = np.arange(7) < np.c_[[7, 2, 5, 1, 6, 3, 0, 0]], np.arange(4) < np.c_[[1, 4, 0, 3, 2, 4, 0, 0]]
    speech, text = rng.standard_normal((8, 7, 3)), 0.5 + rng.standard_normal((8, 4, 3)) @ rng.uniform(size=(3, 3))
    return np.where(heard[..., None], speech, np.nan), heard, np.where(read[..., None], text, np.nan), read


@pytest.mark.parametrize("reference", [mmd, gaussian_kl])
def test_the_value_and_its_gradient_on_one_device_and_on_four(sets, reference):
    (speech, heard, text, read), distance = sets, DISTANCES[reference.__name__]
    expected = reference(speech[heard], text[read])
    value, gradients = jax.jit(jax.value_and_grad(distance, (0, 2)))(*sets)
    assert expected > 0.05 and value == pytest.approx(expected, rel=1e-4)

    way = np.random.default_rng(1).standard_normal(text.shape)
    slope = (reference(speech[heard], (text + 1e-6 * way)[read]) - expected) / 1e-6
    assert (gradients[1] * way).sum() == pytest.approx(slope, rel=2e-3)

    share = jax.value_and_grad(lambda *own: distance(*own, "devices") / 4, (0, 2))
    values, parts = jax.pmap(share, "devices")(*(x.reshape(4, 2, *x.shape[1:]) for x in sets))
    np.testing.assert_allclose(4 * np.asarray(values), expected, rtol=1e-4)
    for part, whole in zip(parts, gradients, strict=True):
        np.testing.assert_allclose(np.reshape(part, whole.shape), whole, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("distance", DISTANCES.values())
def test_a_set_is_at_no_distance_from_itself_or_from_nothing(sets, distance):
    speech, heard, *_ = sets
    measure = jax.jit(jax.value_and_grad(distance))
    assert abs(measure(speech, heard, speech, heard)[0]) < 1e-5
    value, gradient = measure(speech, heard, speech, heard & False)
    assert value == 0 and not gradient.any()
