import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from common import use
from common.layers.network import Network
from common.training import optim
from common.training.optim import complete
from configs import base, deeplab_cityscapes, ds2_mxnet
from segmentation.models import SegmentationModel
from tests import toy


@pytest.mark.parametrize(("name", "midway"), [("cosine", 0.5), ("polynomial", 0.5**0.9), ("constant", 1)])
@pytest.mark.parametrize("steps", [100, 5000])
def test_schedules_scale_with_the_run(name, midway, steps):
    config = toy.get_config()
    config.learning_rate, config.schedule.name = 2.0, name
    rate = optim.make_optimizer(config, steps).rate
    assert 0 < rate(0) < rate(steps // 20) < rate(steps // 10) == 2
    assert rate(steps * 55 // 100) == pytest.approx(2 * midway, rel=1e-4)


def test_a_run_of_one_step_learns_at_the_peak_rate():
    assert optim.make_optimizer(toy.get_config(), 1).rate(0) == pytest.approx(0.05)


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_updates_equal_pytorch_with_clipping_and_decay_on_kernels_only(name):
    torch = pytest.importorskip("torch")
    config, rng = toy.get_config(), np.random.default_rng(0)
    config.optimizer.update(name=name, weight_decay=0.3, clip_norm=1.0)
    direction = optim.make_optimizer(config, 3).direction
    params = {key: rng.standard_normal(4, np.float32) for key in ("a.kernel", "a.bias")}
    theirs = {key: torch.tensor(value, requires_grad=True) for key, value in params.items()}
    groups = [{"params": [theirs[key]], "weight_decay": decay} for key, decay in [("a.kernel", 0.3), ("a.bias", 0)]]
    reference = torch.optim.AdamW(groups, 0.1) if name == "adamw" else torch.optim.SGD(groups, 0.1, 0.9)
    state = direction.init(params)
    for _ in range(3):
        grads = {key: rng.standard_normal(4, np.float32) for key in params}
        updates, state = direction.update(grads, state, params)
        params = {key: params[key] - 0.1 * updates[key] for key in params}
        for key, tensor in theirs.items():
            tensor.grad = torch.tensor(grads[key])
        torch.nn.utils.clip_grad_norm_(theirs.values(), 1.0)
        reference.step()
    toy.assert_close(params, {key: tensor.detach().numpy() for key, tensor in theirs.items()})


@pytest.mark.parametrize(("period", "falls"), [(0, [0, 0, 0, 1, 1, 1, 2]), (10, [0, 0, 0, 1, 1, 2, 2])])
def test_a_staircase_falls_after_each_epoch_or_so_many_examples(period, falls):
    config = toy.get_config()
    config.schedule.update(name="staircase", warmup=0.0, factor=0.5, period=period)
    rate = optim.make_optimizer(config, 100, epoch_steps=3, rows=4).rate
    assert [rate(step) for step in range(7)] == pytest.approx([0.05 / 2**n for n in falls])


def test_clipping_by_value():
    direction, grads = optim.make_optimizer(ds2_mxnet.get_config(), 1).direction, {"kernel": np.array([3e3, -5, -200])}
    assert direction.update(grads, direction.init(grads), grads)[0]["kernel"].tolist() == [100, -5, -100]


def test_paddles_deeplab_decays_all_but_depthwise_kernels_and_norms():
    config = deeplab_cityscapes.get_config()
    names = Network(lambda rngs: SegmentationModel(**config.model, classes=19, rngs=rngs)).shapes.params
    params, direction = dict.fromkeys(names, np.float32(1)), optim.make_optimizer(config, 1).direction
    updates, _ = direction.update(dict.fromkeys(names, np.float32(0)), direction.init(params), params)
    for name, update in updates.items():
        dense = names[name].ndim > 3 and names[name].shape[-2] > 1
        assert update == pytest.approx(4e-5 * (dense or "classifier" in name)), name


def descend(name, steps, skip=None):
    """The weights after each step on a quadratic, by the engine's optimiser. The step `skip` is not applied."""
    config = base.get_config()
    config.optimizer.update(name=name, clip_norm=0.0)
    optimizer = optim.make_optimizer(config, 10)
    params = {"layer.kernel": jnp.array([[1.0, -2.0], [0.5, 3.0]]), "layer.bias": jnp.array([1.0, 2.0])}
    state = optimizer.direction.init(params)
    update = jax.jit(optimizer.update)
    path = [params]
    for step in range(steps):
        if step != skip:
            updates, state = update(params, state, params, jnp.int32(step), optim.global_norm(params) ** 2 / 2)
            params = optax.apply_updates(params, updates)
        path.append(params)
    return path, optimizer.rate


@pytest.mark.parametrize("name", sorted(complete.in_optax().keys() - {"sophia"}))
def test_every_optimiser_of_optax_can_be_named_and_descends(name):
    path, _ = descend(name, 4)
    norms = [np.linalg.norm(np.asarray(params["layer.kernel"], np.float64)) for params in (path[0], path[-1])]
    assert norms[1] < norms[0] or (name in ("dadapt_adamw", "prodigy", "dog", "dowg") and norms[1] == norms[0])


def test_a_named_optimiser_is_optaxs_with_the_configs_fields():
    path, rate = descend("lamb", 3)
    plain = optax.lamb(rate, 0.9, 0.999, weight_decay=0.01, mask={"layer.kernel": True, "layer.bias": False})
    params = path[0]
    state = plain.init(params)
    for _ in range(3):
        updates, state = plain.update(params, state, params)
        params = optax.apply_updates(params, updates)
    jax.tree.map(np.testing.assert_allclose, path[-1], params)


def test_an_own_optimiser_keeps_to_the_runs_schedule_after_a_skipped_step():
    path, rate = descend(use(optax.sgd), 7, skip=2)
    np.testing.assert_allclose(path[7]["layer.bias"], path[6]["layer.bias"] * (1 - rate(6)), rtol=1e-6)
