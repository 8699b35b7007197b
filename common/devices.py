"""Finds the devices, picks the precision, and turns on the compilation cache."""

import os
from typing import NamedTuple

import jax
import jax.numpy as jnp

from common.console import count
from common.errors import Refusal, choose
from common.files import cache_dir

# JAX's own "gpu" also demands ROCm.
_BACKENDS = {"auto": None, "cpu": "cpu", "gpu": "cuda", "tpu": "tpu"}
_PRECISIONS = {"auto": None, "float32": jnp.float32, "bfloat16": jnp.bfloat16}


class Hardware(NamedTuple):
    devices: list[jax.Device]
    dtype: jax.typing.DTypeLike = jnp.float32  # Of activations. Weights and losses stay float32.

    def __str__(self) -> str:
        first = self.devices[0]
        kind = "" if first.platform == "cpu" else f" ({first.device_kind})"
        devices = count(len(self.devices), f"{first.platform.upper()} device")
        return f"{devices}{kind}, {jnp.dtype(self.dtype).name}"


def start(platform: str = "auto", precision: str = "auto") -> Hardware:
    """Call it before anything else touches a device."""
    backend = choose(_BACKENDS, platform, "platform")
    dtype = choose(_PRECISIONS, precision, "precision")
    if not os.environ.get("JAX_COMPILATION_CACHE_DIR"):
        jax.config.update("jax_compilation_cache_dir", str(cache_dir("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    if backend:
        jax.config.update("jax_platforms", backend)
    try:
        devices = jax.devices(backend)
    except (RuntimeError, AssertionError) as error:
        raise Refusal(
            f"JAX found no usable {'device' if platform == 'auto' else platform.upper()}. "
            f"{str(error).partition(chr(10))[0]}\n"
            "  Install its plugin with `make install ACCELERATOR=cuda` or `tpu`, or add --platform=cpu."
        ) from error
    return Hardware(devices, dtype or (jnp.bfloat16 if has_bfloat16(devices[0]) else jnp.float32))


def has_bfloat16(device: jax.Device) -> bool:
    """TPUs, and NVIDIA GPUs from Ampere on. Elsewhere XLA emulates most of it, which is slower."""
    if device.platform == "gpu":
        major = str(getattr(device, "compute_capability", "")).partition(".")[0]
        return major.isdigit() and int(major) >= 8
    return device.platform == "tpu"
