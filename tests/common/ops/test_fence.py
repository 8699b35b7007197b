import jax
import jax.numpy as jnp
import numpy as np

from common.ops import conv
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


def test_a_depthwise_convolution_is_not_copied_into_its_consumers():
    def consumed_twice(x, kernel):
        y = conv.depthwise(x, kernel, (1, 1), 1)
        return jnp.exp(y), jnp.sin(y)

    module = jax.jit(consumed_twice).lower(jnp.ones((2, 5, 5, 8)), jnp.ones((3, 3, 1, 8))).compile().as_text()
    assert module.count(" multiply(") == 9  # One for each tap.
