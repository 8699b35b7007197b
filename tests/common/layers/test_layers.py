import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from common.layers import BatchNorm, Conv, Dense, DepthwiseConv, GroupNorm, Repeated, dropout
from common.layers.mode import Mode
from common.layers.network import Network, Weights
from common.ops import norm
from common.training.memory import step_bytes
from tests.toy import assert_close, some_weights

RNG = np.random.default_rng(0)
X = (5 + 3 * RNG.standard_normal((4, 6, 2, 3))).astype(np.float32)
MASK = np.arange(6) < np.array([6, 1, 0, 3])[:, None]


def test_batch_norm_equals_pytorch_on_the_real_positions():
    torch = pytest.importorskip("torch")
    layer = BatchNorm(3)
    reference = torch.nn.BatchNorm1d(3)
    real = torch.tensor(X[MASK].reshape(-1, 3))
    trained = layer(X, Mode(training=True), MASK)[MASK].reshape(-1, 3)
    assert_close(trained, reference(real).detach().numpy())
    assert_close(layer(X, Mode())[MASK].reshape(-1, 3), reference.eval()(real).detach().numpy())


def test_batch_norm_over_uneven_and_empty_devices_has_the_definitions_gradient():
    scale, bias = RNG.standard_normal((2, 3), np.float32)
    direction = RNG.standard_normal(X.shape, np.float32)

    def gradients(operation, axis, x, mask, direction):
        def total(x, scale, bias):
            return (operation(x, scale, bias, mask, 1e-5, axis)[0] * direction).sum()

        return jax.grad(total, (0, 1, 2))(x, scale, bias)

    spread = jax.pmap(lambda *parts: gradients(norm.batch_norm, "i", *parts), "i")
    dx, d_scale, d_bias = jax.device_get(spread(X[:, None], MASK[:, None], direction[:, None]))
    assert_close((dx[:, 0], d_scale.sum(0), d_bias.sum(0)), gradients(norm.plain, None, X, MASK, direction))


def test_batch_norm_keeps_its_statistics_when_there_is_nothing_to_measure():
    layer = BatchNorm(3)
    assert np.isfinite(layer(X, Mode(training=True), np.zeros_like(MASK))).all()
    assert (layer.mean[...] == 0).all() and (layer.variance[...] == 1).all()


def test_one_pooled_image_is_normalised_in_training_as_in_evaluation():
    layer = BatchNorm(3)
    pooled = X[:, :1, :1]
    assert_close(layer(pooled, Mode(training=True), np.arange(4) == 0)[0], layer(pooled, Mode())[0])


def test_a_large_mean_does_not_swamp_the_variance():
    y = BatchNorm(3)(X + 1e4, Mode(training=True))
    np.testing.assert_allclose(y.std((0, 1, 2)), 1, atol=1e-3)


def test_dropout_follows_the_global_row_and_the_stream():
    def drop(rows, stream="a"):
        mode = Mode(training=True, key=jax.random.key(0), row_numbers=np.array(rows))
        return np.asarray(dropout(np.ones((len(rows), 4000), np.float32), 0.25, mode, stream))

    both = drop([0, 7])
    assert (both[1] == drop([7])[0]).all()
    assert (both[0] != both[1]).any() and (both != drop([0, 7], "b")).any()
    assert (both == 0).mean() == pytest.approx(0.25, abs=0.02)
    assert both.mean() == pytest.approx(1, abs=0.03)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.dense = Dense(3, 3, bias=False, rngs=rngs)
        self.norm = BatchNorm(3)

    def __call__(self, x, mode):
        return x + jnp.tanh(mode.run(self.norm, self.dense(x)))


@pytest.mark.parametrize(
    ("count", "remat", "platform"), [(4, False, ""), (4, True, "cpu"), (4, False, "cpu"), (3, False, "cpu")]
)
def test_repeated_blocks_equal_a_loop(count, remat, platform):
    stacked = Network(lambda rngs: Repeated(lambda: Block(rngs), count, recomputable=True))
    mode = Mode(training=True, remat=remat, platform=platform)
    single = Network(Block)
    weights = some_weights(stacked)
    x = np.random.default_rng(0).standard_normal((5, 2, 3), np.float32)

    def scanned(params):
        model = stacked.bind(weights._replace(params=params))
        return jnp.sin(model(x, mode)).sum(), list(stacked.weights_of(model).stats.values())

    def looped(params):
        y = x
        stats = []
        for n in range(count):
            parts = (
                {name.removeprefix("blocks."): a[n] for name, a in part.items()} for part in (params, weights.stats)
            )
            block = single.bind(Weights(*parts))
            y = block(y, Mode(training=True))
            stats.append(single.weights_of(block).stats.values())
        return jnp.sin(y).sum(), [jnp.stack(each) for each in zip(*stats, strict=True)]

    assert_close(*(jax.jit(jax.value_and_grad(run, has_aux=True))(weights.params) for run in (scanned, looped)))


@pytest.mark.parametrize(("count", "loops"), [(3, False), (4, True)])
def test_a_cpu_unrolls_few_blocks_and_runs_a_users_block_once(count, loops):
    calls = []

    class Logged(Block):
        def __call__(self, x, mode):
            jax.debug.callback(lambda _: calls.append(1), x)
            return super().__call__(x, mode)

    network = Network(lambda rngs: Repeated(lambda: Logged(rngs), count))
    weights = some_weights(network)

    def loss(params):
        return network.bind(weights._replace(params=params))(X, Mode(training=True, platform="cpu")).sum()

    step = jax.jit(jax.grad(loss)).lower(weights.params).compile()
    jax.block_until_ready(step(weights.params))
    jax.effects_barrier()
    assert len(calls) == count
    assert (" while(" in step.as_text()) == loops


class Separable(nnx.Module):
    def __init__(self, rngs):
        self.depthwise = DepthwiseConv(8, rngs=rngs)
        self.norm = BatchNorm(8)
        self.pointwise = Conv(8, 8, rngs=rngs)

    def __call__(self, x, mode):
        return x + dropout(self.pointwise(jax.nn.silu(self.norm(self.depthwise(x), mode))), 0.2, mode, "block")


def test_many_repeated_blocks_keep_less_on_a_cpu_for_the_same_gradient():
    network = Network(lambda rngs: Repeated(lambda: Separable(rngs), 8, recomputable=True))
    weights = some_weights(network)
    x = np.random.default_rng(0).standard_normal((2, 24, 24, 8), np.float32)

    def compiled(platform):
        def loss(params, x):
            mode = Mode(training=True, key=jax.random.key(0), row_numbers=jnp.arange(2), platform=platform)
            return jnp.sin(network.bind(weights._replace(params=params))(x, mode)).mean()

        return jax.jit(jax.value_and_grad(loss)).lower(weights.params, x).compile()

    tuned = compiled("cpu")
    plain = compiled("")
    assert_close(tuned(weights.params, x), plain(weights.params, x))
    assert step_bytes(tuned) < 0.8 * step_bytes(plain)


@pytest.mark.parametrize(("channels", "groups"), [(64, 32), (728, 28), (304, 38), (48, 24)])
def test_group_norm_equals_pytorch(channels, groups):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    x = rng.normal(3, 2, (2, 3, 5, channels)).astype(np.float32)
    scale, bias = rng.random((2, channels), np.float32)
    theirs = torch.tensor(x).permute(0, 3, 1, 2), groups, torch.tensor(scale), torch.tensor(bias)
    ours = jax.jit(lambda x: GroupNorm(nnx.Param(scale), nnx.Param(bias), 1e-5)(x, Mode()))(x)
    np.testing.assert_allclose(ours, torch.nn.functional.group_norm(*theirs).permute(0, 2, 3, 1), atol=1e-5)
