import jax
import numpy as np
import pytest

from common.data import batches
from common.hardware import sharding
from common.hardware.devices import Hardware
from common.layers.mode import Mode
from common.layers.network import Network, Weights
from common.training.evaluation import Evaluator
from tests import toy


def step(devices, micro_batches=1, norm=True):
    config = toy.get_config()
    config.update(batch_size=11, micro_batches=micro_batches)
    config.model.norm = norm
    return toy.one_step(toy.Task(config), config, devices)


def test_the_step_has_the_gradient_of_the_plain_global_loss():
    config = toy.get_config()
    config.batch_size = 11
    task = toy.Task(config)
    network = Network(task.build_model)
    weights = toy.some_weights(network)
    rows, real, numbers = jax.tree.map(lambda x: x[0, 0], batches.assemble(task.batches, 0, jax.devices()[:1]).batch)

    def loss(params):
        mode = Mode(True, real=real, key=jax.random.fold_in(jax.random.key(0), 0), row_numbers=numbers)
        error = network.bind(Weights(params, weights.stats))(rows["x"], mode) - rows["y"]
        return (error**2).mean() + 0.5 * abs(error[rows["y"] > 0]).mean()

    report, grads, _ = step(devices=4)
    toy.assert_close((report.loss, grads), jax.value_and_grad(loss)(weights.params))


@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize("devices", [3, 4])
def test_the_number_of_devices_changes_nothing(devices, micro_batches):
    toy.assert_close(jax.device_get(step(devices, micro_batches)), jax.device_get(step(1, micro_batches)))


def test_accumulation_equals_the_whole_batch_without_batch_norm():
    toy.assert_close(step(2, micro_batches=4, norm=False)[:2], step(2, norm=False)[:2])


def test_replicas_stay_equal():
    for leaf in jax.tree.leaves(step(4, micro_batches=2)[2]):
        first, *others = (np.asarray(shard.data) for shard in leaf.addressable_shards)
        assert len(others) == 3 and all((other == first).all() for other in others)


@pytest.mark.parametrize("devices", [1, 3, 4])
def test_evaluation_counts_each_example_once(devices):
    task = toy.Task(toy.get_config())
    network = Network(task.build_model)
    weights = toy.some_weights(network)
    metrics = Evaluator(network, task.scorer, Hardware(jax.devices()[:devices]))(weights, toy.Points(11, 5)).metrics
    points = [toy.point(number) for number in range(11)]
    errors = [abs(network.bind(weights)(point["x"][None], Mode())[0] - point["y"]) for point in points]
    assert metrics == {"marks": 2**11 - 1, "error": pytest.approx(np.mean(errors), rel=1e-5)}


def test_replicated_state_owns_its_memory_so_that_the_first_step_can_reuse_it():
    aligned = jax.device_get(jax.numpy.ones(1024))
    assert sharding.replicate(aligned, jax.devices()[:1]).unsafe_buffer_pointer() != aligned.ctypes.data
