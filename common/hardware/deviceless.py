"""Devices that can be compiled for and not run, from the CUDA or TPU compiler on a machine that has neither."""

import contextlib
import importlib.metadata
import importlib.util
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

from common.hardware.targets import Gpu, Target, Tpu
from common.io.errors import Refusal

_GPUS_A_HOST = 8
_CUDA_PLUGINS = "jax_cuda12_plugin", "jax_cuda13_plugin"

_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
    # Without these, libtpu asks the cloud's metadata server what machine it is on.
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
}


def has_compiler(chip: Gpu | Tpu) -> bool:
    """Whether the JAX plugin that compiles for this chip is installed."""
    return any(map(importlib.util.find_spec, _CUDA_PLUGINS if isinstance(chip, Gpu) else ["libtpu"]))


@contextlib.contextmanager
def cpu_only(target: Target) -> Iterator[None]:
    """Keeps JAX from starting any backend but the CPU's. Enter it before JAX has started one."""
    _require_compiler(target)
    with mock.patch.dict(os.environ, _ENVIRONMENT):
        import jax
        from jax._src import xla_bridge

        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_enable_compilation_cache", False)  # Nothing could load what it would store.
        # The devices call their platform "gpu", which JAX takes for CUDA only once a CUDA backend has started.
        resolve = xla_bridge.canonicalize_platform
        with mock.patch.object(xla_bridge, "canonicalize_platform", lambda name: resolve(name.replace("gpu", "cuda"))):
            yield


def devices_of(target: Target) -> list[Any]:
    """The target's devices, to compile for. Call it inside `cpu_only`. XLA reads its flags now, and never again."""
    import jax
    from jax.experimental import topologies

    jax.devices()  # Loads the plugins.
    if isinstance(target.chip, Tpu):
        topology = topologies.get_topology_desc(target.chip.slices[target.chips], "tpu")
    else:
        hosts = -(-target.chips // _GPUS_A_HOST)
        layout = f"1x{hosts}x{min(target.chips, _GPUS_A_HOST)}"
        topology = topologies.get_topology_desc(platform="cuda", target_config=_describe(target), topology=layout)
    return topology.devices[: target.chips]


def _require_compiler(target: Target) -> None:
    if has_compiler(target.chip):
        return
    kind = "cuda" if isinstance(target.chip, Gpu) else "tpu"
    extra = "cuda12" if kind == "cuda" else "tpu"
    raise Refusal(
        f"--target={target.name} needs JAX's {kind.upper()} compiler, which is not installed.\n"
        f"  Run `pip install 'jax[{extra}]=={importlib.metadata.version('jax')}'`. Or in a checkout, to keep it apart "
        f"from PyTorch's libraries, run `make compiler-{kind}` and then `export PYTHONPATH=$PWD/.compilers/{kind}`."
    )


def _describe(target: Target) -> str:
    """XLA's GpuTargetConfigProto, as text."""
    gpu = target.chip
    assert isinstance(gpu, Gpu)
    major, minor = gpu.capability
    device = {
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} }}",
        "device_memory_size": target.memory_bytes,
        "memory_bandwidth": gpu.gigabytes_a_second * 10**9,
        "l2_cache_size": gpu.cache_mib * 2**20,
        "clock_rate_ghz": gpu.gigahertz,
        "core_count": gpu.multiprocessors,
        "fpus_per_core": gpu.float_units,
        "threads_per_core_limit": gpu.threads,
        "shared_memory_per_core": gpu.shared_kib * 2**10,
        "shared_memory_per_block_optin": gpu.block_shared_kib * 2**10,
        # The rest are CUDA's limits on every GPU.
        "shared_memory_per_block": 48 * 2**10,
        "threads_per_warp": 32,
        "threads_per_block_limit": 2**10,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
    }
    return "\n".join(
        [
            'platform_name: "CUDA"',
            f'device_description_str: "{gpu.name}"',
            "dnn_version_info { major: 9 minor: 8 }",
            "runtime_version { major: 12 minor: 8 }",
            "gpu_device_info {",
            *(f"{field}: {value}" for field, value in device.items()),
            "}",
        ]
    )
