import jax
import jax.numpy as jnp
import numpy as np

from common.ops.fence import rematerialised
from common.training.memory import step_bytes
from tests.toy import assert_close


def test_rematerialising_keeps_the_gradient_and_saves_memory():
    def block(x, kernel):
        for _ in range(4):
            x = jnp.tanh(x @ kernel)
        return x

    def compiled(run):
        def loss(kernel, x):
            for _ in range(8):
                x = run(block, x, kernel)
            return x.sum()

        return jax.jit(jax.grad(loss)).lower(*arguments).compile()

    rng = np.random.default_rng(0)
    arguments = rng.standard_normal((32, 32), np.float32) / 5, rng.standard_normal((4096, 32), np.float32)
    kept = compiled(lambda block, *inputs: block(*inputs))
    again = compiled(rematerialised)
    assert_close(again(*arguments), kept(*arguments))
    assert step_bytes(again) < step_bytes(kept) / 1.5
