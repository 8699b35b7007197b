import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax, logsumexp

from asr.decoding import greedy
from asr.loss.sequence import alignable, ctc_loss, ctc_loss_of_heads
from tests.toy import assert_close

FRAMES, SYMBOLS = 5, 3


def collapse(path, blank):
    return tuple(symbol for symbol, _ in itertools.groupby(path) if symbol != blank)


@pytest.fixture(params=["auto", "closed"])
def form(request):
    return request.param


@jax.jit(static_argnums=(4, 5))
def losses_and_gradient(logits, frames, labels, counts, blank, form):
    losses, backward = jax.vjp(lambda x: ctc_loss(x, frames, labels, counts, blank, form), logits)
    return losses, backward(jnp.ones_like(losses))[0]


@pytest.mark.parametrize("blank", [0, 2])
def test_loss_gradient_and_alignability_equal_brute_force_enumeration(blank, form):
    """Every transcript of up to 4 labels against every length of up to 5 frames, padded with rubbish."""
    letters = [symbol for symbol in range(SYMBOLS) if symbol != blank]
    texts = [text for size in range(5) for text in itertools.product(letters, repeat=size)]
    cases = list(itertools.product(texts, range(1, FRAMES + 1)))
    logits = 2 * np.random.default_rng(0).standard_normal((len(cases), FRAMES, SYMBOLS), np.float32)
    labels = np.array([[*text, *[text[-1] if text else 99] * (4 - len(text))] for text, _ in cases])
    frames, counts = np.array([(size, len(text)) for text, size in cases]).T

    expected, gradient, possible = np.zeros(len(cases)), np.zeros(logits.shape), []
    for row, (text, size) in enumerate(cases):
        log_probs = log_softmax(logits[row, :size].astype(float), -1)
        paths = [path for path in itertools.product(range(SYMBOLS), repeat=size) if collapse(path, blank) == text]
        possible.append(bool(paths))
        if paths:
            scores = log_probs[np.arange(size), paths].sum(1)
            expected[row] = -logsumexp(scores)
            occupancy = np.einsum("p,ptk->tk", np.exp(scores + expected[row]), np.eye(SYMBOLS)[np.array(paths)])
            gradient[row, :size] = np.exp(log_probs) - occupancy
        logits[row, size:] = np.nan

    assert 0 < sum(possible) < len(cases)
    assert alignable(frames, labels, counts).tolist() == possible
    actual = losses_and_gradient(logits, frames, labels, counts, blank, form)
    np.testing.assert_allclose(actual[0], expected, atol=1e-4)
    np.testing.assert_allclose(actual[1], gradient, atol=1e-4)


def test_1100_labels_give_pytorchs_gradient(form):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    logits, labels = rng.standard_normal((1, 1500, 29), np.float32), rng.integers(1, 29, (1, 1100))
    theirs = torch.tensor(logits, dtype=torch.float64, requires_grad=True)
    log_probs = theirs.log_softmax(-1).transpose(0, 1)
    loss = torch.nn.functional.ctc_loss(log_probs, torch.tensor(labels), [1500], [1100], reduction="sum")
    loss.backward()
    losses, gradient = losses_and_gradient(logits, np.array([1500]), labels, np.array([1100]), 0, form)
    assert losses[0] == pytest.approx(loss.item(), rel=1e-5)
    assert_close(gradient, theirs.grad.numpy(), 5e-3)


@pytest.mark.parametrize(("frames", "labels", "sharpness"), [(67, 20, 1), (67, 20, 30), (9, 1, 3), (1, 1, 3)])
def test_the_closed_form_equals_optaxs_under_any_weights_of_the_rows(frames, labels, sharpness):
    rng = np.random.default_rng(0)
    logits = sharpness * rng.standard_normal((8, frames, 4), np.float32)
    targets = rng.integers(frames + 1, size=8), rng.integers(1, 4, (8, labels)), rng.integers(labels + 1, size=8)
    weights = rng.standard_normal(8, np.float32)

    def value_and_gradient(form):
        losses, backward = jax.vjp(jax.jit(lambda x: ctc_loss(x, *targets, 0, form)), logits)
        return losses, backward(weights)

    assert_close(value_and_gradient("closed"), value_and_gradient("optax"), 2e-4)


@pytest.mark.parametrize("frames", [(11, 11), (11, 13)])
def test_each_of_several_heads_has_optaxs_loss_and_gradient(frames):
    rng = np.random.default_rng(0)
    heads = [rng.standard_normal((4, size, 4), np.float32) for size in frames]
    targets = np.array([11, 7, 2, 0]), rng.integers(1, 4, (4, 3)), np.array([3, 2, 3, 0])
    weights = list(rng.standard_normal((2, 4), np.float32))

    def value_and_gradient(function):
        losses, backward = jax.vjp(jax.jit(function), heads)
        return losses, backward(weights)

    expected = value_and_gradient(lambda heads: [ctc_loss(logits, *targets, 0, "optax") for logits in heads])
    assert_close(value_and_gradient(lambda heads: ctc_loss_of_heads(heads, *targets, 0, "closed")), expected)


@pytest.mark.parametrize(
    ("platform", "form", "together"),
    [("cuda", "auto", True), ("cpu", "closed", True), ("cpu", "auto", False), ("cuda", "optax", False)],
)
def test_heads_are_one_batch_in_the_closed_form(platform, form, together):
    targets = np.array([11, 7, 9]), np.ones((3, 2), int), np.array([2, 1, 0])
    losses = jax.jit(lambda heads: ctc_loss_of_heads(heads, *targets, 0, form))
    text = jax.export.export(losses, platforms=[platform])([np.zeros((3, 11, 4), np.float32)] * 2).mlir_module()
    assert ("tensor<2x3x11x4xf32>" in text) == together


def test_bfloat16_logits_give_a_float32_loss():
    logits = jnp.asarray(np.random.default_rng(0).standard_normal((1, 300, 5)), jnp.bfloat16)
    targets = np.array([300]), np.array([[1, 2, 2, 4]]), np.array([4])
    loss = ctc_loss(logits, *targets)
    assert loss.dtype == jnp.float32 and loss == ctc_loss(logits.astype(jnp.float32), *targets)


@pytest.mark.parametrize("blank", [0, 2])
def test_greedy_decoding_is_the_collapse_of_the_path(blank):
    for path in itertools.product(range(SYMBOLS), repeat=4):
        assert tuple(greedy(np.array(path), blank)) == collapse(path, blank)
