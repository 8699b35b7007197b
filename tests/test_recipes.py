"""Each recipe's step at least lowers for the accelerators, and the benchmarks time what they say."""

import jax
import jax.numpy as jnp
import pytest

from benchmarks import workloads
from benchmarks.workloads import WORKLOADS, Workload
from common.config.declarations import PACKAGED
from common.config.recipes import load_recipe
from common.hardware import sharding
from common.layers.network import Network
from common.training.optim import make_optimizer
from common.training.step import initial_state, make_train_step

RECIPES = [f"configs/{path.name}" for path in sorted(PACKAGED.glob("*.py")) if path.stem not in ("__init__", "base")]


def with_a_step_of_their_own(recipes):
    """Recipes that differ only in their data and their length have one step between them."""
    parts = "model", "loss", "loss_per", "hybrid", "features", "freeze", "optimizer", "schedule"
    return {str([load_recipe(recipe).get(part) for part in parts]): recipe for recipe in recipes}.values()


@pytest.mark.parametrize(
    ("recipe", "dtype", "short_of_memory"),
    [
        *((recipe, jnp.float32, False) for recipe in with_a_step_of_their_own(RECIPES)),
        ("configs/ds2.py:large", jnp.bfloat16, True),
        ("configs/deeplab.py:large", jnp.bfloat16, True),
        ("configs/conformer_librispeech.py:cr", jnp.bfloat16, True),
        ("configs/conformer_an4.py:streaming", jnp.bfloat16, False),
        ("configs/wav2vec2_an4.py", jnp.bfloat16, True),
        ("xception", jnp.bfloat16, True),
    ],
)
def test_each_recipes_step_lowers_for_cuda_and_tpu(recipe, dtype, short_of_memory):
    config = workloads.recipe(WORKLOADS[recipe]) if recipe in WORKLOADS else load_recipe(recipe)
    devices = jax.devices()
    build, loss, rows = workloads.random_job(config, 16, 65)
    network, optimizer = Network(build, config.freeze), make_optimizer(config, 10)
    step = sharding.parallel_step(make_train_step(network, loss, optimizer, 0, dtype, short_of_memory), devices)
    state = jax.eval_shape(lambda weights: initial_state(weights, optimizer), network.shapes)
    batch = workloads.as_batch(rows, len(devices), 2 if short_of_memory else 1)
    exported = jax.export.export(jax.jit(step), platforms=["cuda", "tpu"])(state, batch)
    text = exported.mlir_module()
    assert ("bf16" in text) == (dtype == jnp.bfloat16) and all(out.dtype != jnp.bfloat16 for out in exported.out_avals)
    assert "stablehlo.convolution" in text and "callback" not in text


@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=WORKLOADS)
def test_each_workload_has_the_parameters_of_its_peer(workload):
    pytest.importorskip("torch")
    from benchmarks.torch_models import torch_step

    build, _, _ = workloads.random_job(workloads.recipe(workload), 2, 33)
    assert Network(build).size == torch_step(Workload(workload.model, 2, 33), "cpu", eager=True).parameters


@pytest.mark.parametrize(("variant", "millions"), [("", 121), (":medium", 30), (":small", 13)])
def test_the_conformers_have_their_published_sizes(variant, millions):
    build, _, _ = workloads.random_job(load_recipe(f"configs/conformer_librispeech.py{variant}"), 2, 33)
    assert Network(build).size == pytest.approx(1e6 * millions, rel=0.03)
