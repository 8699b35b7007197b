"""The gradient of the writer's loss, and its beam search, go through the real CUDA and TPU compilers in bfloat16."""

import subprocess
import sys

import pytest

PROGRAM = """
import sys
import jax, jax.numpy as jnp, numpy as np
from common import Mode
from common.hardware import deviceless, devices, targets
from common.layers.network import Network
from examples.paper_writer import model, recipe, search, task

settings = recipe.get_config().model
settings.update(width=16, attention_width=8, hops=1)
network = Network(lambda rngs: model.Writer(50, settings, rngs))
rows = {name: np.ones((4, 6), np.int32) for name in ("title", "terms", "target")} | {"is_target": np.ones((4, 6), bool)}

def loss(weights, rows):
    mode = Mode(dtype=jnp.bfloat16)
    return sum(term.total for term in task.writing_loss(network.bind(weights), rows, mode, 0.5).terms.values())

def both(weights, rows):
    writer, mode = network.bind(weights), Mode(dtype=jnp.bfloat16)
    one = lambda *row: search.beam_search(writer, np.array([2]), search.Search(4, 4, 9), mode, *row)
    return jax.grad(loss)(weights, rows), jax.vmap(one)(*writer.encode(rows["title"], rows["terms"], mode))

target = targets.parse_target(sys.argv[1])
with deviceless.cpu_only(target):
    if isinstance(target.chip, targets.Gpu):
        devices.set_gpu_compiler_flags(deterministic=False)
    device = deviceless.devices_of(target)[0]
    step = jax.jit(both, in_shardings=jax.sharding.SingleDeviceSharding(device))
    print(device.platform, step.lower(network.shapes, rows).compile().as_text())
"""


@pytest.mark.parametrize(("kind", "target", "platform"), [("cuda", "h100", "gpu"), ("tpu", "v5ex4", "tpu")])
def test_the_loss_and_the_search_compile(compiler_env, kind, target, platform):
    env = compiler_env(kind)
    ran = subprocess.run([sys.executable, "-c", PROGRAM, target], env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.startswith(platform) and "bf16[" in ran.stdout
    assert ("__cublas" in ran.stdout) == (kind == "cuda")
