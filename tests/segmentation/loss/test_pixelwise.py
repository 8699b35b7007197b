import jax
import numpy as np
import pytest

from common.ops import upsample
from segmentation.loss.pixelwise import cross_entropy, upsampled_cross_entropy
from segmentation.metrics.iou import class_iou, confusion_matrix
from tests.toy import assert_close

RNG = np.random.default_rng(0)


def total_and_gradient(logits, labels, ignore_index=255):
    return jax.value_and_grad(lambda x: cross_entropy(x, labels, ignore_index).total)(logits)


@pytest.mark.parametrize("ignore_index", [255, 0, -1])
def test_loss_gradient_and_denominator_equal_pytorch(ignore_index):
    torch = pytest.importorskip("torch")
    logits, labels = 3 * RNG.standard_normal((2, 5, 7, 19), np.float32), RNG.integers(0, 19, (2, 5, 7))
    labels[RNG.random(labels.shape) < 0.4] = ignore_index
    theirs = torch.tensor(logits, requires_grad=True)
    expected = torch.nn.functional.cross_entropy(
        theirs.permute(0, 3, 1, 2), torch.tensor(labels), ignore_index=ignore_index
    )
    expected.backward()

    logits[labels == ignore_index] = np.nan
    size, (total, gradient) = (
        cross_entropy(logits, labels, ignore_index).size,
        total_and_gradient(logits, labels, ignore_index),
    )
    assert_close((total / size, gradient / size), (expected.item(), theirs.grad.numpy()), 1e-5)
    assert not np.asarray(gradient)[labels == ignore_index].any()


def test_iou_of_a_worked_case():
    truth, predicted = np.array([0, 0, 0, 1, 1, 255, 255]), np.array([0, 0, 1, 1, 3, 2, 0])
    confusion = confusion_matrix(truth, predicted, 4)
    assert confusion.tolist() == [[2, 1, 0, 0], [0, 1, 0, 1], [0, 0, 0, 0], [0, 0, 0, 0]]
    assert class_iou(confusion) == [2 / 3, 1 / 3, None, 0]


def test_counts_stay_exact_past_float32_and_for_8_bit_ids():
    truth = np.full(2**24 + 1, 199, np.uint8)
    confusion = confusion_matrix(truth, truth, 200)
    assert confusion.dtype == np.int64 and confusion[199, 199] == confusion.sum() == 2**24 + 1


@pytest.mark.parametrize(("ignore_index", "aligned"), [(255, False), (1, True)])
@pytest.mark.parametrize(("small", "size"), [((5, 4), (17, 16)), ((1, 3), (2, 23)), ((6, 7), (6, 7))])
def test_the_fused_loss_equals_upsampling_and_then_the_loss(small, size, ignore_index, aligned):
    rng = np.random.default_rng(0)
    logits, labels = rng.standard_normal((3, *small, 4), np.float32), rng.choice([0, 2, 3, ignore_index], (3, *size))
    labels[1] = ignore_index

    def mean(term):
        return term.total / term.size

    fused = jax.value_and_grad(lambda x: mean(upsampled_cross_entropy(x, labels, ignore_index, aligned)))
    plain = jax.value_and_grad(lambda x: mean(cross_entropy(upsample.plain(x, size, aligned), labels, ignore_index)))
    assert_close(jax.jit(fused)(logits), jax.jit(plain)(logits), 1e-5)
