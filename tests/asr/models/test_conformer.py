import jax
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from asr import models
from asr.loss.objective import speech_loss
from asr.loss.sequence import ctc_loss
from asr.models.positions import ATTENTIONS
from common.layers.mode import Mode
from common.layers.network import Network
from configs import conformer
from tests.toy import assert_close, some_weights

RNG = np.random.default_rng(0)


def tiny(**changes):
    options = {**conformer.get_config().model, "width": 8, "heads": 2, "hidden": 12, "layers": 3, "conv_channels": 2}
    net = Network(lambda rngs: models.build_model(**options | changes, bins=9, symbols=6, rngs=rngs))
    return net, some_weights(net)


@pytest.mark.parametrize("kind", ATTENTIONS)
def test_attention_scores_equal_their_definitions(kind):
    net = Network(lambda rngs: ATTENTIONS[kind](8, 2, rngs=rngs))
    weights, (query, key) = some_weights(net), RNG.standard_normal((2, 1, 2, 5, 4), np.float32)
    expected = np.zeros((1, 2, 5, 5))
    for _, head, i, j in np.ndindex(expected.shape):
        q, k = query[0, head, i], key[0, head, j]
        if kind == "rotary":
            turn = np.exp(1j * (i - j) * 1e4 ** -(np.arange(2) / 2))
            expected[0, head, i, j] = ((q[:2] + 1j * q[2:]) * (k[:2] - 1j * k[2:]) * turn).sum().real
        else:
            angles, (u, v) = (i - j) * 1e4 ** -(np.arange(4) / 4), weights.params["bias"][:, head, 0]
            distance = (np.r_[np.cos(angles), np.sin(angles)] @ weights.params["distance.kernel"]).reshape(2, 4)[head]
            expected[0, head, i, j] = (q + u) @ k + (q + v) @ distance
    assert_close(net.bind(weights).scores(query, key), expected)


@pytest.mark.parametrize("changes", [dict(attention="rotary"), dict(attention="relative", subsampling=2)])
@pytest.mark.parametrize("training", [False, True])
def test_padding_changes_nothing(changes, training):
    net, weights = tiny(dropout=0.0, **changes)
    batch, frames = RNG.standard_normal((2, 50, 9), np.float32), np.array([23, 0])
    batch[0, 23:] = batch[1] = np.nan
    run = jax.jit(lambda x, frames: net.bind(weights)(x, frames, Mode(training)))
    alone = run(batch[:1, :23], frames[:1])
    assert alone.shape == (1, models.emitted(net.bind(weights), 23), 6)
    assert_close(run(batch, frames)[0, : alone.shape[1]], alone[0], 1e-4)


def test_inter_ctc_and_consistency_equal_their_definitions():
    net, weights = tiny(dropout=0.0)
    model, views = net.bind(weights), RNG.standard_normal((2, 2, 32, 9), np.float32)
    rows = {"frames": np.array([32, 20]), "labels": np.array([[1, 2, 2], [3, 0, 0]]), "label_count": np.array([3, 1])}
    both = rows | {"features": views[0], "second_view": views[1]}
    terms = jax.jit(lambda: speech_loss(net.bind(weights), both, Mode(), inter_ctc=0.3, consistency=0.2).terms)()

    @jax.jit
    def outputs(x):
        model = net.bind(weights)
        logits = model(x, rows["frames"], Mode()), model.output(model.lower(x, rows["frames"], Mode())[0])
        return logits[0], [ctc_loss(one, np.array([8, 5]), rows["labels"], rows["label_count"]).sum() for one in logits]

    (one, first), (other, second) = map(outputs, views)
    divergence = ((softmax(one, -1) - softmax(other, -1)) * (log_softmax(one, -1) - log_softmax(other, -1))).sum(-1)
    expected = {
        "ctc": (first[0] + second[0], 8, 0.7),
        "inter_ctc": (first[1] + second[1], 8, 0.3),
        "consistency": (divergence[0].sum() + divergence[1, :5].sum(), 8, 0.2),
    }
    assert model.subsampling == 4
    assert_close({name: tuple(term) for name, term in terms.items()}, expected)
