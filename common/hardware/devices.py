"""Chooses the devices and the precision, or says why the wanted ones can't be had."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax._src.xla_bridge import backends_are_initialized
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from common import cluster
from common.hardware import accelerators, allocator
from common.hardware.accelerators import Fault, Machine
from common.io.console import count, log
from common.io.errors import Refusal, choose
from common.io.files import cache_dir

# JAX's own "gpu" also demands ROCm. Libraries expect the CPU to be there beside any accelerator.
_BACKENDS = {"auto": "", "cpu": "cpu", "gpu": "cuda,cpu", "tpu": "tpu,cpu"}
_PRECISIONS = {"auto": None, "float32": jnp.float32, "bfloat16": jnp.bfloat16}
_TPU_HOST_BOUNDS = {1: "1,1,1", 4: "2,2,1", 8: "2,4,1"}  # How a host's chips are laid out.

GPU_POOL = 0.9  # The share of a GPU's memory that JAX gets. CUDA's own code and NCCL's buffers take from the rest.
_FUSED_PRODUCTS = "--xla_gpu_enable_triton_gemm"
_DETERMINISTIC = "--xla_gpu_deterministic_ops"
_gpu_flags_read: list[str] = []  # XLA reads its flags once in a process.
_gpus_kept: list[int] = []  # Those that the program's first run chose, after which JAX sees no others.


class Hardware(NamedTuple):
    """The devices that a job runs on, and the dtype that it computes in."""

    devices: list[jax.Device]  # Of the whole job, in the order of its processes.
    dtype: jax.typing.DTypeLike = jnp.float32  # Of activations. Weights and losses stay float32.
    reason: str = ""  # Why --platform=auto chose them.

    def __str__(self) -> str:
        first = self.devices[0]
        kind = "" if first.platform == "cpu" else f" ({first.device_kind})"
        parts = [count(len(self.devices), f"{first.platform.upper()} device") + kind, jnp.dtype(self.dtype).name]
        if cluster.describe():
            parts.append(cluster.describe())
        text = ", ".join(parts)
        return f"{text}. {self.reason}" if self.reason else text


def start(
    platform: str = "auto", precision: str = "auto", chosen: Sequence[int] = (), deterministic: bool = False
) -> Hardware:
    """Starts JAX on a platform. Call it before anything else touches a device.

    `chosen` are indices into the devices that this process sees. By default it uses them all.
    """
    choose(_BACKENDS, platform, "platform")
    choose(_PRECISIONS, precision, "precision")
    reason = ""
    if platform != "cpu":
        machine = accelerators.inspect()
        platform, reason = choose_platform(platform, machine)
    if len(set(cluster.gather(platform))) > 1:
        raise Refusal("the processes chose different platforms. Run `python -m common.doctor` on each node.")
    if platform == "cpu":
        # JAX's CUDA plugin would otherwise wake the driver as it loads, to check its versions.
        os.environ.update(CUDA_VISIBLE_DEVICES="", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")
        jax.config.update("jax_cpu_enable_async_dispatch", False)  # See `allocator`.
    elif platform == "tpu" and cluster.size() == 1:
        _keep_to_this_host(machine.tpu_chips)
    elif platform == "gpu" and backends_are_initialized():
        _require_started_as(deterministic)
        chosen = _among_gpus_kept(chosen)
    elif platform == "gpu":
        _widen_gpu_pool()
        set_gpu_compiler_flags(deterministic)
        _gpu_flags_read.append(os.environ["XLA_FLAGS"])
        # Picking before JAX starts keeps it from reserving memory on the others.
        visible = machine.visible_gpus()
        places = _pick(list(range(len(visible))), chosen) if visible else []
        uuids = [visible[place] for place in places]
        mine = [places[index] for index in cluster.own_gpus(uuids)]
        if mine:
            jax.config.update("jax_cuda_visible_devices", ",".join(map(str, mine)))
            _gpus_kept[:] = sorted(chosen)
            chosen = ()

    _start_compilation_cache(platform)
    jax.config.update("jax_platforms", _BACKENDS[platform])
    cluster.start_jax()
    return choose_numerics(_job_devices(platform, chosen), precision)._replace(reason=reason)


@contextlib.contextmanager
def leaving_settings_alone() -> Iterator[None]:
    """Puts back what `start` and a run change: the environment, JAX's options and the allocator's."""
    environment = dict(os.environ)
    options = dict(jax.config.values)
    reset_cache()  # JAX opens the folder of its compilation cache only once.
    try:
        yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        for name, value in options.items():
            if jax.config.values[name] != value:
                jax.config.update(name, value)
        reset_cache()
        allocator.stop_reusing()


def choose_numerics(devices: list[jax.Device], precision: str) -> Hardware:
    """The hardware for these devices and `config.precision`. It turns off reduced precision under float32."""
    fastest = jnp.bfloat16 if has_bfloat16(devices[0]) else jnp.float32
    dtype: Any = choose(_PRECISIONS, precision, "precision") or fastest
    if dtype == jnp.float32 and devices[0].platform != "cpu" and not jax.default_matmul_precision.value:
        # By default, a GPU rounds the factors of a product to TF32, and a TPU to bfloat16.
        jax.config.update("jax_default_matmul_precision", "highest")
    return Hardware(devices, dtype)


def as_trained(hardware: Hardware, precision: str) -> Hardware:
    """For running a stored model. One that was trained with `config.precision` at float32 stays in float32."""
    return hardware._replace(dtype=jnp.float32) if precision == "float32" else hardware


def products_as_trained(precision: str) -> contextlib.AbstractContextManager[Any]:
    """Around each call of such a model, so that no accelerator rounds the factors of its products."""
    return jax.default_matmul_precision("highest") if precision == "float32" else contextlib.nullcontext()


def set_gpu_compiler_flags(deterministic: bool) -> None:
    """Call it before JAX starts on a GPU. A flag that the user has set in XLA_FLAGS is left as it is."""
    # Products go to cuBLAS. XLA's own kernels for them take in the reshapes around them, and fail on some shapes.
    wanted = {_FUSED_PRODUCTS: "false"}
    if deterministic:
        wanted[_DETERMINISTIC] = "true"
    given = os.environ.get("XLA_FLAGS", "")
    added = [f"{flag}={value}" for flag, value in wanted.items() if flag not in given]
    os.environ["XLA_FLAGS"] = " ".join([given, *added]).strip()


def as_found() -> Hardware:
    """The hardware for use inside a caller's own program: JAX's first device, with no setting changed."""
    device = jax.local_devices()[0]
    return Hardware([device], jnp.bfloat16 if has_bfloat16(device) else jnp.float32)


def choose_platform(wanted: str, machine: Machine) -> tuple[str, str]:
    """The platform, and for `auto` the reason. It never falls back to the CPU past an accelerator."""
    platform = wanted
    reason = ""
    if wanted == "auto":
        if machine.env.get("JAX_PLATFORMS") == "cpu" and not machine.granted:
            return "cpu", "Chose the CPU, because JAX_PLATFORMS is cpu."
        if not (machine.tpu_chips or machine.expects_gpu):
            return "cpu", "Chose the CPU, because no GPU or TPU was found; `python -m common.doctor` says why."
        platform = "tpu" if machine.tpu_chips else "gpu"
        reason = f"Chose the {platform.upper()}, because this job has one."
    faults = machine.gpu_faults() if platform == "gpu" else machine.tpu_faults()
    if not faults:
        return platform, reason
    name = platform.upper()
    if wanted != "auto":
        raise _unusable(f"no {name} can be used.", faults)
    how = "was granted to this job" if machine.granted and platform == "gpu" else "is present"
    raise _unusable(f"a {name} {how}, but can't be used.", faults)


def has_bfloat16(device: jax.Device) -> bool:
    """Whether bfloat16 is native: on TPUs, and NVIDIA GPUs from Ampere on. Elsewhere XLA emulates it, slowly."""
    if device.platform == "gpu":
        major = str(getattr(device, "compute_capability", "")).partition(".")[0]
        return major.isdigit() and int(major) >= 8
    return device.platform == "tpu"


def _require_started_as(deterministic: bool) -> None:
    """Refuses `deterministic` if JAX has already started on the GPU without it."""
    read = " ".join([*_gpu_flags_read, os.environ.get("XLA_FLAGS", "")])
    if deterministic and _DETERMINISTIC not in read:
        raise Refusal(
            "config.deterministic comes too late, since JAX has already started on the GPU. "
            f"Set XLA_FLAGS={_DETERMINISTIC}=true before the program starts."
        )
    if _FUSED_PRODUCTS not in read:
        log.warning(
            "JAX has already started on the GPU, as making any array does, so Keel can't set its compiler's flags or "
            f"its share of the memory. Set XLA_FLAGS={_FUSED_PRODUCTS}=false and XLA_CLIENT_MEM_FRACTION={GPU_POOL} "
            "before the program starts, or make constants with NumPy."
        )


def _among_gpus_kept(chosen: Sequence[int]) -> Sequence[int]:
    """For a program's later runs: `chosen`, as indices into the GPUs that JAX started on."""
    if not _gpus_kept:
        return chosen
    if not chosen or not set(chosen) <= set(_gpus_kept):
        raise Refusal(
            f"this program's first run chose config.devices={tuple(_gpus_kept)}, and JAX can't reach other GPUs until "
            "it ends. Choose among those, or start another program."
        )
    return () if sorted(chosen) == _gpus_kept else [_gpus_kept.index(place) for place in chosen]


def _widen_gpu_pool() -> None:
    """Raises JAX's share of a GPU's memory from 75%, unless the user has set it in either variable."""
    # JAX refuses to start if both are set.
    if not (os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION")):
        os.environ["XLA_CLIENT_MEM_FRACTION"] = str(GPU_POOL)


def _keep_to_this_host(chips: int) -> None:
    """Makes libtpu use only this host's chips. On one host of a slice, it would wait for all the others."""
    if chips in _TPU_HOST_BOUNDS and "TPU_PROCESS_BOUNDS" not in os.environ:
        os.environ.update(TPU_PROCESS_BOUNDS="1,1,1", TPU_CHIPS_PER_PROCESS_BOUNDS=_TPU_HOST_BOUNDS[chips])


def _start_compilation_cache(platform: str) -> None:
    if platform == "gpu" and cluster.size() > 1:
        # GPU processes autotune together, and only process 0 writes the cache. One that found a step there
        # would leave those that didn't waiting for it for ever.
        jax.config.update("jax_enable_compilation_cache", False)
        return
    if not os.environ.get("JAX_COMPILATION_CACHE_DIR"):
        jax.config.update("jax_compilation_cache_dir", str(cache_dir("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    # JAX forgives a full or damaged cache of its own. XLA's autotuning cache would fail the compilation.
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


def _job_devices(platform: str, chosen: Sequence[int]) -> list[jax.Device]:
    """The chosen devices of every process, in the order of the processes."""
    backend = _BACKENDS[platform].partition(",")[0]
    try:
        local = jax.local_devices(backend=backend)
        every = jax.devices(backend)
    except (RuntimeError, AssertionError) as error:
        cause = str(error).partition("\n")[0] or "It found no device."
        fault = Fault(f"JAX says: {cause}", "Check that no other job holds it, and reinstall with `make install`.")
        raise _unusable(f"JAX could not start the {platform.upper()}.", [fault]) from error
    ids = cluster.gather([local[place].id for place in _pick(list(range(len(local))), chosen)])
    if len(set(map(len, ids))) > 1:
        raise Refusal(f"the processes have {[len(own) for own in ids]} devices. Even them out with --devices.")
    by_id = {device.id: device for device in every}
    return [by_id[number] for own in ids for number in own]


def _pick(places: list[int], chosen: Sequence[int]) -> list[int]:
    """The `chosen` device indices, checked against those in `places`. All of them if none is chosen."""
    if any(type(place) is not int or place not in places for place in chosen) or len(set(chosen)) < len(chosen):
        raise Refusal(
            f"--devices={','.join(map(str, chosen))} can't be met: this process sees {count(len(places), 'device')}. "
            f"Name each once, from: {','.join(map(str, places))}."
        )
    return sorted(chosen) or places


def _unusable(headline: str, faults: list[Fault]) -> Refusal:
    return Refusal("\n  ".join([headline, *map(str, faults), "To run on the CPU instead, add --platform=cpu."]))
