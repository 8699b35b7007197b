"""Each loss against PyTorch's, or its definition."""

import itertools

import jax
import numpy as np
import pytest
from scipy.special import softmax

from common.io.errors import Refusal
from common.ops import upsample
from configs import deeplab
from segmentation.loss.objective import Objective, make_objective
from tests.toy import assert_close

RNG = np.random.default_rng(0)
COARSE = 2 * RNG.standard_normal((3, 3, 4, 4), np.float32)
LABELS = RNG.choice([0, 1, 3, 255], (3, 5, 8))  # No image has class 2, and the last has no labels.
LABELS[2] = 255
LOGITS = np.array(upsample.plain(COARSE, (5, 8)))
EVERY = Objective((1, 2, 3, 4), label_smoothing=0.1, ohem=0.5, dice=1.0, lovasz=1.0)


def mean(objective, name, logits=COARSE, labels=LABELS):
    term = jax.jit(lambda logits: objective.terms(logits, labels, 255)[name])(logits)
    return term.total / term.size


def images():
    """Each one's labelled (probabilities, labels)."""
    return [(softmax(x[y != 255], -1), y[y != 255]) for x, y in zip(LOGITS[:2], LABELS[:2], strict=True)]


@pytest.mark.parametrize(("weights", "smoothing"), [((0.5, 2, 1, 3), 0.0), ((), 0.2), ((0.5, 2, 1, 3), 0.2)])
def test_weights_and_smoothing_equal_pytorchs_with_their_gradients(weights, smoothing):
    torch = pytest.importorskip("torch")
    coarse = torch.tensor(COARSE, requires_grad=True)
    logits = torch.nn.functional.interpolate(coarse.permute(0, 3, 1, 2), (6, 8), mode="bilinear")[:, :, :5]
    options = dict(weight=torch.tensor(weights) if weights else None, ignore_index=255, label_smoothing=smoothing)
    (expected := torch.nn.functional.cross_entropy(logits, torch.tensor(LABELS), **options)).backward()
    ours = jax.value_and_grad(lambda logits: mean(Objective(weights, smoothing), "cross_entropy", logits))(COARSE)
    assert_close(ours, (expected.item(), coarse.grad.numpy()))


@pytest.mark.parametrize(("threshold", "keep"), [(0.3, 0.1), (0.01, 0.5)])
def test_ohem_keeps_the_doubtful_pixels_and_at_least_the_hardest(threshold, keep):
    kept = []
    for probs, labels in images():
        sure = np.sort(probs[np.arange(len(labels)), labels])
        kept += sure[: max((sure < threshold).sum(), int(np.ceil(keep * len(sure))))].tolist()
    assert mean(Objective(ohem=threshold, ohem_keep=keep), "cross_entropy") == pytest.approx(-np.log(kept).mean(), 1e-5)


def test_dice_equals_its_definition():
    scores = [2 * p[y == c, c].sum() / (p[:, c].sum() + (y == c).sum()) for p, y in images() for c in set(y)]
    assert mean(Objective(dice=1.0), "dice") == pytest.approx(1 - np.mean(scores), 1e-5)


def test_lovasz_is_the_integral_of_the_jaccard_loss_over_thresholds_of_the_error():
    losses = []
    for probs, labels in images():
        for true, predicted in ((labels == c, probs[:, c]) for c in set(labels)):
            errors = abs(true - predicted)
            wrong_sets = ((high - low, errors >= high) for low, high in itertools.pairwise([0, *np.sort(errors)]))
            losses.append(sum(width * wrong.sum() / (true | wrong).sum() for width, wrong in wrong_sets))
    assert mean(Objective(lovasz=1.0), "lovasz") == pytest.approx(np.mean(losses), 1e-5)


def test_an_all_ignored_batch_gives_zeros_and_a_split_batch_the_same_sums():
    @jax.jit
    def sums(logits, labels):
        def total(logits):
            terms = EVERY.terms(logits, labels, 255)
            return sum(term.total for term in terms.values()), [term[:2] for term in terms.values()]

        return jax.grad(total, has_aux=True)(logits)

    gradients, parts = zip(*(sums(COARSE[n : n + 1], LABELS[n : n + 1]) for n in range(3)), strict=True)
    assert not np.any(gradients[2]) and not np.any(parts[2]) and np.shape(parts[2]) == (3, 2)
    gradient, whole = sums(COARSE, LABELS)
    assert_close((gradient, np.array(whole)), (np.concatenate(gradients), np.sum(parts, 0)), 1e-5)


def test_weights_are_computed_from_the_pixels_or_refused_if_they_do_not_fit():
    loss = deeplab.get_config().loss
    loss.balance = "median"
    assert make_objective(loss, np.array([60, 30, 10, 0])).class_weights == pytest.approx((0.5, 1, 3, 0))
    loss.balance = "mild"
    assert make_objective(loss, np.array([8, 1, 0])).class_weights == pytest.approx((0.9, 1.8, 0))
    loss.update(balance="", class_weights=(1, 2))
    with pytest.raises(Refusal, match="2 weights for 3 classes"):
        make_objective(loss, np.ones(3))
