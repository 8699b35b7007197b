"""The attention decoder against NumPy and PyTorch, and the joint search against brute force."""

import itertools

import jax
import numpy as np
import pytest
from scipy.special import expit, log_softmax, softmax

from asr.decoding.joint import NEVER, joint_search
from asr.decoding.options import Joint
from asr.loss.sequence import attention_loss
from asr.models.attention_decoder import AttentionDecoder
from common.layers.mode import Mode
from common.layers.network import Network
from tests.toy import some_weights

SIZES = dict(width=6, attention_width=5, location_channels=2, location_reach=1, dropout=0.0)
NETWORK = Network(lambda rngs: AttentionDecoder(4, 3, **SIZES, rngs=rngs))
WEIGHTS = jax.tree.map(lambda x: 2 * x, some_weights(NETWORK))
RNG, FRAMES = np.random.default_rng(0), [5, 3, 4]
MASK = np.arange(5) < np.c_[FRAMES]
ENCODED = np.where(MASK[..., None], RNG.standard_normal((3, 5, 4)), np.nan).astype(np.float32)
EMISSIONS = np.where(MASK[..., None], log_softmax(2 * RNG.standard_normal((3, 5, 3)), -1), np.nan).astype(np.float32)


def spell(frames, previous):
    """Logits after each of `previous`, for one row with no padding."""
    w = WEIGHTS.params
    frames = (frames - frames.mean(1, keepdims=True)) / np.sqrt(frames.var(1, keepdims=True) + 1e-5)
    hidden, cell, attended = np.zeros(6), np.zeros(6), np.eye(len(frames))[0]
    for symbol in previous:
        nearby = np.stack([np.correlate(np.pad(attended, 1), taps) for taps in w["filters"].T], 1)
        summed = frames @ w["keys.kernel"] + w["keys.bias"] + hidden @ w["query.kernel"] + nearby @ w["location.kernel"]
        attended = softmax(2 * np.tanh(summed) @ w["energy"])
        context = attended @ (frames @ w["values.kernel"] + w["values.bias"])
        gates = (
            w["embedding"][:, symbol] @ w["read.kernel"] + w["read.bias"] + np.r_[context, hidden] @ w["recur.kernel"]
        )
        write, keep, new, read = np.split(gates, 4)
        cell = expit(keep + 1) * cell + expit(write) * np.tanh(new)
        hidden = expit(read) * np.tanh(cell)
        yield np.r_[hidden, context] @ w["output.kernel"] + w["output.bias"]


def brute_force(row, blank, weight, longest):
    """Every text of the row with its score, the best first."""
    frames, by_ctc = FRAMES[row], {}
    for path in itertools.product(range(3), repeat=frames):
        text = tuple(symbol for symbol, _ in itertools.groupby(path) if symbol != blank)
        by_ctc[text] = np.logaddexp(by_ctc.get(text, -np.inf), EMISSIONS[row, range(frames), path].sum())
    scored = []
    for text in (t for n in range(longest + 1) for t in itertools.product({0, 1, 2} - {blank}, repeat=n)):
        logits = np.array(list(spell(ENCODED[row, :frames], [blank, *text])))
        spelt = log_softmax(logits, 1)[range(len(logits)), [*text, blank]].sum()
        scored.append((weight * by_ctc.get(text, NEVER) + (1 - weight) * spelt, text))
    return sorted(scored, reverse=True)


def test_the_decoder_equals_its_definition_whatever_the_padding_holds():
    previous = np.array([[0, 1, 2, 2], [0, 2, 1, 0], [0, 1, 1, 1]])
    logits = jax.jit(lambda weights: NETWORK.bind(weights)(ENCODED, MASK, previous, Mode()))(WEIGHTS)
    for row, frames in enumerate(FRAMES):
        np.testing.assert_allclose(logits[row], list(spell(ENCODED[row, :frames], previous[row])), atol=1e-4)


@pytest.mark.parametrize(
    ("blank", "weight", "max_length"), [(0, 0.4, 1.0), (2, 1.0, 1.0), (0, 0.0, 1.0), (1, 0.7, 0.4)]
)
def test_a_wide_beam_finds_the_best_texts_of_each_row_within_the_bound(blank, weight, max_length):
    options = Joint(32, weight, max_length)
    found = jax.jit(lambda w: joint_search(NETWORK.bind(w), ENCODED, EMISSIONS, MASK, blank, options, 3))(WEIGHTS)
    for row, frames in enumerate(FRAMES):
        scores, texts = zip(*brute_force(row, blank, weight, int(max_length * frames))[:3], strict=True)
        pairs = zip(found.tokens[row].tolist(), found.lengths[row], strict=True)
        assert tuple(tuple(tokens[:length]) for tokens, length in pairs) == texts
        np.testing.assert_allclose(found.scores[row], scores, atol=1e-4)


def test_a_decoder_that_never_wants_to_stop_and_one_that_is_not_finite_both_end():
    search = jax.jit(lambda w: joint_search(NETWORK.bind(w), ENCODED, EMISSIONS, MASK, 0, Joint(1, 0.0)))
    for bias in [-50, 50, 0], [np.nan] * 3:
        found = search(WEIGHTS.replacing({"output.bias": np.float32(bias)}))
        assert (found.lengths[:, 0] <= np.array(FRAMES)).all()


def test_the_loss_is_pytorchs_smoothed_cross_entropy_with_an_end():
    torch = pytest.importorskip("torch")
    logits, labels = RNG.standard_normal((3, 4, 5)).astype(np.float32), np.array([[1, 2, 3], [3, 9, 9], [9, 9, 9]])
    targets = torch.tensor([[1, 2, 3, 4], [3, 4, -100, -100], [4, -100, -100, -100]])
    theirs = torch.nn.functional.cross_entropy(torch.tensor(logits).mT, targets, reduction="none", label_smoothing=0.2)
    np.testing.assert_allclose(attention_loss(logits, labels, np.array([3, 1, 0]), 4, 0.2), theirs.sum(1), rtol=1e-5)
