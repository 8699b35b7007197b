"""Layers that give the same result on any number of devices, with any padding.

Arrays are channels-last. Weights are float32, and are cast to the input's type where they are used.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from common.layers.mode import Mode
from common.ops import conv, norm
from common.ops.recompute import costly, keeping_costly_values, recomputed_on_gpu

_FEW_BLOCKS = 3  # Unrolling more would take too long to compile.


def random_kernel(rngs: nnx.Rngs, shape: tuple[int, ...], variance: float) -> nnx.Param:
    """Weights drawn from a uniform distribution with mean 0 and this variance."""
    bound = math.sqrt(3 * variance)
    values = jax.random.uniform(rngs.params(), (math.prod(shape),), jnp.float32, -bound, bound)
    return nnx.Param(values.reshape(shape))


class Dense(nnx.Module):
    """A linear layer on the last axis: (..., inputs) to (..., outputs)."""

    def __init__(self, inputs: int, outputs: int, *, bias: bool = True, rngs: nnx.Rngs) -> None:
        self.kernel = random_kernel(rngs, (inputs, outputs), 1 / (3 * inputs))
        self.bias = nnx.Param(jnp.zeros(outputs)) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = conv.pointwise(x, self.kernel[...].astype(x.dtype))
        return y if self.bias is None else y + self.bias[...].astype(x.dtype)


class Conv(nnx.Module):
    """A 2-D convolution with no bias, of (rows, height, width, channels).

    It is padded as in PyTorch: an axis of n becomes ceil(n / stride).
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int | tuple[int, int] = 1,
        stride: int | tuple[int, int] = 1,
        dilation: int = 1,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        size = _pair(size)
        self.kernel = random_kernel(rngs, (*size, inputs, outputs), 1 / (math.prod(size) * inputs))
        self.stride = _pair(stride)
        self.dilation = dilation

    def __call__(self, x: jax.Array) -> jax.Array:
        return conv.dense(x, self.kernel[...].astype(x.dtype), self.stride, self.dilation)


class DepthwiseConv(nnx.Module):
    """A 3x3 depthwise convolution with no bias, padded as `Conv` is."""

    def __init__(self, channels: int, stride: int = 1, dilation: int = 1, *, rngs: nnx.Rngs) -> None:
        self.kernel = random_kernel(rngs, (3, 3, 1, channels), 1 / 9)
        if dilation > 1:
            # A tap that reaches past a training crop never learns. At zero, it can't spoil a whole image.
            self.kernel = nnx.Param(jnp.zeros((3, 3, 1, channels)).at[1, 1].set(1))
        self.stride = _pair(stride)
        self.dilation = dilation

    def __call__(self, x: jax.Array) -> jax.Array:
        return conv.depthwise(x, self.kernel[...].astype(x.dtype), self.stride, self.dilation)


class BatchNorm(nnx.Module):
    """Synchronised batch normalisation, over the positions on all devices that aren't padding.

    It pools sums and counts. Flax's averages the devices' means, which uneven padding biases.
    """

    def __init__(self, channels: int, *, scale: float = 1.0, momentum: float = 0.9, epsilon: float = 1e-5) -> None:
        self.scale = nnx.Param(jnp.full(channels, scale))
        self.bias = nnx.Param(jnp.zeros(channels))
        self.mean = nnx.BatchStat(jnp.zeros(channels))
        self.variance = nnx.BatchStat(jnp.ones(channels))
        self.momentum = momentum
        self.epsilon = epsilon
        self.frozen = False  # If set, training also uses the running statistics, and doesn't update them.

    def __call__(self, x: jax.Array, mode: Mode, mask: jax.Array | None = None) -> jax.Array:
        """`mask` covers the leading axes of x, and by default marks the real rows.

        Positions outside it must be finite, and their outputs mean nothing.
        """
        scale = self.scale[...]
        bias = self.bias[...]
        gain = scale * jax.lax.rsqrt(self.variance[...] + self.epsilon)
        by_running = ((x - self.mean[...]) * gain + bias).astype(x.dtype)
        if self.frozen or not mode.training:
            return by_running
        mask = mode.real_rows(len(x)) if mask is None else mask
        y, (mean, variance, count) = norm.batch_norm(x, scale, bias, mask, self.epsilon, mode.axis)
        # A single value has no spread, so it must neither pull the running statistics nor be its own.
        rate = jnp.where(count > 1, 1 - self.momentum, 0)
        unbiased_variance = variance * count / jnp.maximum(count - 1, 1)
        for running, measured in (self.mean, mean), (self.variance, unbiased_variance):
            running.set_value(running[...] + rate * (measured - running[...]))
        one_value_a_row = math.prod(x.shape[1:-1]) == 1
        return jnp.where(count > 1, y, by_running) if one_value_a_row else y


class GroupNorm(nnx.Module):
    """Group normalisation, with the number of groups nearest to 32 that divides the channels."""

    def __init__(self, scale: nnx.Param, bias: nnx.Param, epsilon: float) -> None:
        self.scale = scale
        self.bias = bias
        self.epsilon = epsilon
        channels = scale.shape[-1]
        divisors = [n for n in range(channels, 0, -1) if channels % n == 0]
        self.groups = min(divisors, key=lambda n: abs(n - 32))

    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        def group_mean(values: jax.Array) -> jax.Array:
            # Summing the pixels first keeps the channels, which lie side by side in memory, in one piece.
            means = values.mean(1, jnp.float32).reshape(x.shape[0], 1, self.groups, -1).mean(-1)
            return jnp.repeat(means, x.shape[-1] // self.groups, -1)

        pixels = x.reshape(x.shape[0], -1, x.shape[-1])
        centred = pixels - group_mean(pixels)
        gain = self.scale[...] * jax.lax.rsqrt(group_mean(jnp.square(centred)) + self.epsilon)
        return (centred * gain + self.bias[...]).astype(x.dtype).reshape(x.shape)


class LayerNorm(nnx.Module):
    """Layer normalisation over the last axis, with its statistics in float32."""

    def __init__(self, channels: int, epsilon: float = 1e-5) -> None:
        self.scale = nnx.Param(jnp.ones(channels))
        self.bias = nnx.Param(jnp.zeros(channels))
        self.epsilon = epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        def normalise(centred: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
            gain = jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + self.epsilon)
            return (centred * gain * scale + bias).astype(x.dtype)

        # Centring inside `normalise` would sum the gradients of x in another order, and so change a CPU's results.
        centred = x - x.mean(-1, jnp.float32, keepdims=True)
        return recomputed_on_gpu(normalise, centred, self.scale[...], self.bias[...])


def gelu(x: jax.Array) -> jax.Array:
    """The exact GELU, which pretrained weights expect. `jax.nn.gelu` approximates by default."""
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


def use_group_norm(model: nnx.Module) -> None:
    """Puts a GroupNorm in the place of each BatchNorm, under the same name."""
    for _, parent in list(nnx.iter_modules(model)):
        for name, layer in list(vars(parent).items()):
            if isinstance(layer, BatchNorm):
                setattr(parent, name, GroupNorm(layer.scale, layer.bias, layer.epsilon))


class Repeated(nnx.Module):
    """Blocks of one shape in sequence. Their weights are stacked for a scan, which a CPU unrolls if it is short."""

    frozen = False  # LoRA sets it. The weights then take far more memory than all that is learned.

    def __init__(self, make_block: Callable[[], nnx.Module], count: int, *, recomputable: bool = False) -> None:
        """`recomputable` says that a block has no side effect, so that a CPU may run parts again for the gradient."""
        graphs, states = zip(*(nnx.split(make_block()) for _ in range(count)), strict=True)
        self.blocks = nnx.merge(graphs[0], jax.tree.map(lambda *leaves: jnp.stack(leaves), *states))
        self.count = count
        self.recomputable = recomputable

    def __call__(self, x: jax.Array, mode: Mode, *context: jax.Array) -> jax.Array:
        """Each block is called as `block(x, *context, mode)`, and draws random numbers of its own."""
        graph = nnx.graphdef(self.blocks)
        params, stats = nnx.state(self.blocks, nnx.Param, ...)
        # Where a block rematerialises its own parts, the scan keeps a copy of their weights.
        remat_whole = mode.remat and self.frozen and self.recomputable
        inner = dataclasses.replace(mode, remat=False) if remat_whole else mode

        def apply(x: jax.Array, layer: tuple) -> tuple[jax.Array, nnx.State]:
            number, *weights = layer
            block = nnx.merge(graph, *weights, copy=True)
            return block(x, *context, inner.branch(number)), nnx.state(block, nnx.Not(nnx.Param))

        # On a CPU, stacking values for the gradient is slow. A few blocks are unrolled, and many keep fewer values.
        tuned = mode.platform == "cpu" and not mode.remat
        unroll = tuned and self.count <= _FEW_BLOCKS
        body = keeping_costly_values(apply) if tuned and self.recomputable and not unroll else apply
        if remat_whole:
            body = jax.checkpoint(apply, prevent_cse=False)
        x, stats = jax.lax.scan(body, x, (jnp.arange(self.count), params, stats), unroll=unroll)
        nnx.update(self.blocks, stats)
        return x

    def step(self, x: jax.Array, caches: Any, mode: Mode, *context: jax.Array) -> tuple[jax.Array, Any]:
        """For inference in chunks: each block's `step(x, cache, *context, mode)` gives x and its next cache.

        The arrays of `caches` are (rows, blocks, ...).
        """
        graph, weights = nnx.split(self.blocks)

        def apply(x: jax.Array, layer: tuple) -> tuple[jax.Array, Any]:
            weights, cache = layer
            return nnx.merge(graph, weights, copy=True).step(x, cache, *context, mode)

        def swapped(caches: Any) -> Any:
            return jax.tree.map(lambda array: array.swapaxes(0, 1), caches)

        x, caches = jax.lax.scan(apply, x, (weights, swapped(caches)))
        return x, swapped(caches)


def dropout(x: jax.Array, rate: float, mode: Mode, stream: str) -> jax.Array:
    """Dropout for x with rows first. Each use in a model needs a `stream` name of its own."""
    if not mode.training or rate == 0:
        return x
    keep = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, x.shape[1:]))(mode.row_keys(stream))
    return jnp.where(costly(keep), x / (1 - rate), 0)


def _pair(value: int | tuple[int, int]) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[1])
