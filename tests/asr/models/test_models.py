import jax
import jax.numpy as jnp
import numpy as np
import pytest

from asr import models
from asr.models.cells import CELLS
from asr.models.recurrent import scan_both_ways
from common.layers.mode import Mode
from common.layers.network import Network
from configs import ds2
from tests.toy import assert_close, some_weights

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("cell", ["gru", "lstm", "rnn"])
def test_recurrence_equals_pytorch_on_packed_sequences(cell):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    options = dict(bias=False, batch_first=True, bidirectional=True)
    relu = dict(nonlinearity="relu") if cell == "rnn" else {}
    reference = getattr(torch.nn, cell.upper())(5, 4, **options, **relu)
    x, lengths = RNG.standard_normal((3, 7, 5), np.float32), [7, 4, 1]
    packed = torch.nn.utils.rnn.pack_padded_sequence(torch.tensor(x), lengths, batch_first=True)
    expected = torch.nn.utils.rnn.pad_packed_sequence(reference(packed)[0], batch_first=True)[0]

    inputs, hidden, reverse_inputs, reverse_hidden = (p.detach().numpy().T for p in reference.parameters())
    projected, kernel = x @ np.hstack([inputs, reverse_inputs]), np.stack([hidden, reverse_hidden])
    actual = scan_both_ways(CELLS[cell], projected, kernel, np.arange(7) < np.array(lengths)[:, None])
    assert_close(actual, expected.detach().numpy())


def network(**changes):
    options = {**ds2.get_config().model, "rnn_width": 8, "conv_channels": 4, "rnn_layers": 2, **changes}
    return Network(lambda rngs: models.build_model(**options, bins=9, symbols=6, rngs=rngs))


@pytest.mark.parametrize(
    "changes",
    [
        dict(cell="gru"),
        dict(cell="lstm", conv_kernels=((11, 5), (7, 3), (3, 3)), conv_strides=((3, 2), (1, 2), (2, 1))),
        dict(cell="rnn", conv_kernels=(), conv_strides=(), residual=False),
        dict(cell="paddle_gru", dense_width=5),
        dict(cell="paddle_rnn", share_inputs=True),
    ],
)
def test_an_utterance_gives_the_same_output_alone_and_beside_a_longer_one(changes):
    net = network(**changes)
    model, batch = net.bind(some_weights(net)), RNG.standard_normal((2, 50, 9), np.float32)
    batch[0, 23:] = np.nan
    run = jax.jit(lambda features, frames: model(features, frames, Mode()))
    alone, beside = run(batch[:1, :23], np.array([23])), run(batch, np.array([23, 50]))
    assert alone.shape == (1, models.output_frames(23, model.subsampling), 6)
    assert_close(beside[0, : alone.shape[1]], alone[0], 1e-5)


def test_more_padding_changes_nothing_in_training():
    net, frames = network(dropout=0.0), np.array([23, 30])
    batch = RNG.standard_normal((2, 64, 9), np.float32)

    @jax.jit
    def run(features):
        model = net.bind(some_weights(net))
        return model(features, frames, Mode(training=True))[:, :6], net.weights_of(model).stats

    assert_close(run(batch), run(batch[:, :30]), 1e-5)


def test_bfloat16_is_close_to_float32():
    net, features = network(), RNG.standard_normal((1, 40, 9), np.float32)
    model = net.bind(some_weights(net))
    run = jax.jit(lambda dtype: model(features, np.array([40]), Mode(dtype=dtype)), static_argnums=0)
    assert run(jnp.bfloat16).dtype == jnp.bfloat16
    assert_close(run(jnp.bfloat16), run(jnp.float32), 0.05)
