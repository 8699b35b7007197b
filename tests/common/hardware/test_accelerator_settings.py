"""What JAX and XLA are told before they start on an accelerator, of which there is only a description here."""

import os
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jaxlib import xla_client

from common import cluster
from common.hardware import accelerators, devices
from common.io.errors import Refusal, is_out_of_memory


@pytest.fixture
def start(monkeypatch):
    """`devices.start`, which returns the settings that it gave JAX."""

    def run(platform, precision="auto", processes=1, **options):
        settings = {}
        device = SimpleNamespace(platform=platform, compute_capability="9.0")
        monkeypatch.setattr(jax.config, "update", settings.__setitem__)
        monkeypatch.setattr(cluster, "size", lambda: processes)
        monkeypatch.setattr(accelerators, "inspect", lambda: accelerators.Machine({}, {}, tpu_chips=4))
        monkeypatch.setattr(devices, "choose_platform", lambda wanted, _: (wanted, ""))
        monkeypatch.setattr(devices, "_job_devices", lambda *_: [device])
        monkeypatch.setattr(devices, "backends_are_initialized", lambda: False)  # Earlier tests have started the CPU's.
        monkeypatch.setattr(devices, "_gpu_flags_read", [])
        devices.start(platform, precision, **options)
        return settings

    with mock.patch.dict(os.environ):
        for name in "XLA_FLAGS", "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION":
            os.environ.pop(name, None)
        yield run


def test_a_later_run_keeps_to_the_gpus_of_the_first_and_is_told_of_flags_that_came_too_late(start, monkeypatch, caplog):
    picked = []
    start("gpu")
    monkeypatch.setattr(devices, "_gpus_kept", [1, 3])
    monkeypatch.setattr(devices, "backends_are_initialized", lambda: True)
    device = SimpleNamespace(platform="gpu", compute_capability="9.0")
    monkeypatch.setattr(devices, "_job_devices", lambda _, chosen: picked.append(list(chosen)) or [device])
    devices.start("gpu", chosen=(3, 1))
    devices.start("gpu", chosen=(3,))
    assert picked == [[], [1]] and not caplog.text
    with pytest.raises(Refusal, match=r"config.devices=\(1, 3\)"):
        devices.start("gpu", chosen=(0,))

    monkeypatch.setattr(devices, "_gpu_flags_read", [])
    del os.environ["XLA_FLAGS"]
    devices.start("gpu", chosen=(1,))
    assert "already started" in caplog.text


@pytest.mark.parametrize(("platform", "processes", "cached"), [("gpu", 1, True), ("gpu", 2, False), ("tpu", 2, True)])
def test_gpu_processes_never_differ_in_what_they_compile(start, platform, processes, cached):
    assert start(platform, processes=processes).get("jax_enable_compilation_cache", True) == cached


def test_xlas_own_caches_are_off(start):
    assert start("gpu")["jax_persistent_cache_enable_xla_caches"] == "none"


@pytest.mark.parametrize(("given", "share"), [({}, 0.9), ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.3"}, 0.3)])
def test_jax_gets_most_of_a_gpu_unless_the_user_says_otherwise(start, given, share):
    os.environ.update(given)
    start("gpu")
    assert xla_client.generate_pjrt_gpu_plugin_options()["memory_fraction"] == share


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
@pytest.mark.parametrize(("precision", "products"), [("float32", "highest"), ("auto", None)])
def test_float32_is_float32(start, platform, precision, products):
    assert start(platform, precision).get("jax_default_matmul_precision") == products


@pytest.mark.parametrize(
    ("given", "deterministic", "added"),
    [
        ("--xla_dump_to=here", False, " --xla_gpu_enable_triton_gemm=false"),
        ("--xla_gpu_enable_triton_gemm=true", False, ""),
        ("--xla_gpu_enable_triton_gemm=true", True, " --xla_gpu_deterministic_ops=true"),
    ],
)
def test_the_compilers_flags_add_to_the_users(start, given, deterministic, added):
    os.environ["XLA_FLAGS"] = given
    start("gpu", deterministic=deterministic)
    assert os.environ["XLA_FLAGS"] == given + added


@pytest.mark.parametrize(("processes", "bounds"), [(1, "1,1,1"), (4, None)])
def test_a_process_on_its_own_keeps_to_its_hosts_tpus(start, processes, bounds):
    start("tpu", processes=processes)
    assert os.environ.get("TPU_PROCESS_BOUNDS") == bounds


@pytest.mark.parametrize(
    ("message", "lacks_memory"),
    [
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 17179869184 bytes.", True),
        ("RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Ran out of memory in memory space hbm.", True),
        ("RESOURCE_EXHAUSTED: Error allocating device buffer: Attempting to allocate 4.00G.", True),
        ("INTERNAL: Failed to load module: CUDA_ERROR_OUT_OF_MEMORY", True),
        ("RESOURCE_EXHAUSTED: /cache/tmp_per_fusion_cache_1.textproto; No space left on device", False),
        ("RESOURCE_EXHAUSTED: /scratch/allocation-7/cache/1.textproto; Disk quota exceeded", False),
        ("RESOURCE_EXHAUSTED: /cache/1.textproto; Too many open files", False),
    ],
)
def test_only_a_lack_of_memory_is_called_one(message, lacks_memory):
    assert is_out_of_memory(RuntimeError(message)) == lacks_memory


def test_xlas_real_error_is_known():
    with pytest.raises(jax.errors.JaxRuntimeError) as caught:
        jnp.zeros((2**25, 2**25)).block_until_ready()
    assert is_out_of_memory(caught.value)
