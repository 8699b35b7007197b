"""The state that a new run starts from: random weights, with a pretrained model's in their place."""

import contextlib

import jax
import numpy as np
from ml_collections import ConfigDict

from common.io.console import log
from common.io.errors import Refusal
from common.layers import lora
from common.layers.network import Network, Weights
from common.runs.state import State
from common.task import Task
from common.training.program import Program


def first_state(task: Task, config: ConfigDict, program: Program) -> State:
    """On the host."""
    network = program.network
    drawn = network.initial_weights(config.seed, leaving_out=network.base)
    weights = warm_start(task, network, drawn, config.init_from_pretrained_model)
    frozen_kernels = [name for name in drawn.stats if name.endswith("kernel")]
    untrained = [name for name in frozen_kernels if drawn.stats[name] is weights.stats[name]]
    if untrained:
        log.warning(f"--freeze holds {untrained[0]} at its random start, since no pretrained model supplies it.")

    host = jax.local_devices(backend="cpu")[0]  # State that is to be sharded may fit on no one device.
    with jax.default_device(host) if program.layout.shards else contextlib.nullcontext():
        state = jax.device_get(jax.jit(program.initial_state)(weights.without(network.base)))
    return state._replace(weights=state.weights.adding(weights.only(network.base)))


def warm_start(task: Task, network: Network, weights: Weights, source: str) -> Weights:
    """`weights`, with what `source` can supply, if there is one. It must supply all of `network.base`."""
    if not network.lora:
        return task.warm_start(weights, source) if source else weights
    if not source:
        raise Refusal(
            "config.lora.rank adapts a pretrained model, and this run has none. "
            "Add --init_from_pretrained_model, or set --config.lora.rank=0."
        )
    # These take no memory, and show what the source leaves out.
    shapes = network.shapes.only(network.base)
    blanks = {name: np.broadcast_to(np.array(np.nan, like.dtype), like.shape) for name, like in shapes.items()}
    weights = weights.adding(blanks)
    adapters = set(filter(lora.is_adapter, weights.params))
    weights = weights.replacing(task.warm_start(weights.without(adapters), source).named())
    for name, array in weights.only(network.base).items():
        if np.isnan(array).any():
            raise Refusal(
                f"{source} doesn't supply {name}, which LoRA would freeze at its random start.\n"
                "  To train that layer, name it in --config.lora.whole, and not in --freeze."
            )
    return weights
