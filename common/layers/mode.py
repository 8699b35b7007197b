"""`Mode`, which tells each layer about the forward pass: training or not, the dtype, the padding and randomness."""

import dataclasses
import functools
import zlib
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx

from common.ops.fence import rematerialised


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["real", "key", "row_numbers"],
    meta_fields=["training", "dtype", "axis", "remat", "platform"],
)
@dataclasses.dataclass(frozen=True)
class Mode:
    """`Mode()` is float32 inference on one device. The engine fills in the rest for training."""

    training: bool = False
    dtype: jax.typing.DTypeLike = jnp.float32  # Of activations.
    real: jax.Array | None = None  # (rows,): False for a row that only pads the batch.
    key: jax.Array | None = None  # From the seed and the step.
    row_numbers: jax.Array | None = None  # (rows,): each row's place in the global batch.
    axis: str | None = None  # Names the devices, for collectives.
    remat: bool = False  # Whether to recompute activations in the backward pass, to save memory.
    platform: str = ""  # Of a train step, where it is known while tracing.

    def run(self, block: Any, *inputs: Any) -> Any:
        """Calls `block(*inputs, self)`, with gradient checkpointing if `remat` is set."""
        if not self.remat:
            return block(*inputs, self)
        graph = nnx.graphdef(block)
        params, stats = nnx.state(block, nnx.Param, ...)

        def apply(params: nnx.State, stats: nnx.State, *inputs: Any) -> tuple[Any, nnx.State]:
            block = nnx.merge(graph, params, stats, copy=True)
            return block(*inputs), nnx.state(block, nnx.Not(nnx.Param))

        outputs, stats = rematerialised(apply, params, stats, *inputs, self)
        nnx.update(block, stats)
        return outputs

    def row_keys(self, stream: str) -> jax.Array:
        """(rows,) random keys that depend on (seed, step, stream, global row), and not on the device."""
        assert self.key is not None and self.row_numbers is not None, "only training has random keys"
        key = jax.random.fold_in(self.key, zlib.crc32(stream.encode()))
        return jax.vmap(lambda row: jax.random.fold_in(key, row))(self.row_numbers)

    def branch(self, number: int | jax.Array) -> Self:
        """The same pass with other random keys, for one of several layers that name their streams alike."""
        return self if self.key is None else dataclasses.replace(self, key=jax.random.fold_in(self.key, number))

    def real_rows(self, rows: int) -> jax.Array:
        """(rows,): True for each row that is an example, and False for padding."""
        return jnp.ones(rows, bool) if self.real is None else self.real

    def keeping(self, rows: jax.Array) -> Self:
        """The same pass, with every row that isn't in the mask `rows` treated as padding."""
        return dataclasses.replace(self, real=self.real_rows(len(rows)) & rows)
