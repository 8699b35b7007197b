"""What this machine says about its GPUs and TPUs, without starting JAX on them, and why one can't be used."""

import ctypes
import dataclasses
import importlib.metadata
import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from common.cluster import schedulers
from common.io.console import count, log

_OLDEST_DRIVER = {12: 525, 13: 580}  # By the CUDA version that JAX's plugin was built for.
_SLURM_GPU_IDS = "SLURM_STEP_GPUS", "SLURM_JOB_GPUS"  # In these, 0 is a GPU.
_SLURM_GPU_COUNTS = "SLURM_GPUS_ON_NODE", "SLURM_GPUS", "SLURM_GPUS_PER_NODE"  # In these, 0 is none.
_PCI_NVIDIA = "0x10de"
_PCI_GOOGLE = "0x1ae0"
_SMI_SECONDS = 120  # Without persistence mode, it has to wake each GPU first.


class Gpu(NamedTuple):
    uuid: str
    name: str
    driver: str


class Fault(NamedTuple):
    """A reason why an accelerator can't be used, and what to do about it."""

    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.cause} {self.fix}"


@dataclasses.dataclass(frozen=True)
class Machine:
    """What `inspect` found out about this machine's accelerators, drivers and packages."""

    env: Mapping[str, str]
    packages: Mapping[str, str]  # As `package_versions` gives them.
    gpus: tuple[Gpu, ...] = ()  # As the driver lists them.
    driver_error: str = ""  # What nvidia-smi said instead.
    device_files: bool = False  # A driver can work without nvidia-smi.
    driverless_cards: int = 0  # NVIDIA GPUs on the bus, with no driver in the kernel.
    tpu_chips: int = 0
    driver_cuda: int = 0  # The newest major version that libcuda runs. A forward-compatibility package raises it.
    driver_is_slow: bool = False  # nvidia-smi gave no answer in time, so nothing is known of the GPUs.

    @property
    def granted(self) -> bool:
        """Whether a scheduler gave this job a GPU."""
        has_ids = any(self.env.get(name) for name in _SLURM_GPU_IDS)
        has_count = any(self.env.get(name, "0") not in ("", "0") for name in _SLURM_GPU_COUNTS)
        return has_ids or has_count

    @property
    def expects_gpu(self) -> bool:
        """Whether there is any sign of a GPU, usable or not."""
        return bool(self.gpus or self.device_files or self.driverless_cards or self.granted or self.driver_is_slow)

    def visible_gpus(self) -> list[str]:
        """The UUIDs of the GPUs that CUDA_VISIBLE_DEVICES leaves visible, in its order."""
        names = self.env.get("CUDA_VISIBLE_DEVICES")
        if names is None:
            return [gpu.uuid for gpu in self.gpus]
        uuids = [self._uuid_of(name.strip()) for name in names.split(",")]
        return [uuid for uuid in uuids if uuid]

    def gpu_faults(self) -> list[Fault]:
        """Every reason why no GPU can be used, starting with those that are easiest for the user to mend."""
        if self.driver_is_slow:
            faults = [self._plugin_fault()]  # The others go by the list of GPUs. JAX will say if there is none.
        else:
            faults = [self._job_fault(), self._visibility_fault(), self._driver_fault(), self._plugin_fault()]
        return [fault for fault in faults if fault]

    def tpu_faults(self) -> list[Fault]:
        """Every reason why no TPU can be used."""
        faults = []
        if not self.tpu_chips:
            faults.append(Fault("No TPU is attached to this machine.", "Run on a Cloud TPU VM."))
        if "libtpu" not in self.packages:
            faults.append(Fault("JAX's TPU library, libtpu, is not installed.", "Run `make install ACCELERATOR=tpu`."))
        return faults

    def _uuid_of(self, name: str) -> str:
        """The UUID of the GPU that an entry of CUDA_VISIBLE_DEVICES names. Empty if there is none."""
        if name.startswith("MIG-"):  # A slice of a GPU, which the driver's list leaves out.
            return name
        if name.isdecimal():
            return self.gpus[int(name)].uuid if int(name) < len(self.gpus) else ""
        return next((gpu.uuid for gpu in self.gpus if name.startswith("GPU-") and gpu.uuid.startswith(name)), "")

    def _job_fault(self) -> Fault | None:
        # Some sites leave GPUs out of SLURM's accounts, and set only this variable.
        if "SLURM_JOB_ID" in self.env and not self.granted and not self.visible_gpus():
            cause = f"SLURM job {self.env['SLURM_JOB_ID']} asked for no GPU."
            return Fault(cause, "Add --gres=gpu:1 to sbatch, srun or salloc.")
        if "KUBERNETES_SERVICE_HOST" in self.env and not (self.gpus or self.device_files or self.driverless_cards):
            return Fault("This Kubernetes pod asked for no GPU.", "Add nvidia.com/gpu to its resource limits.")
        return None

    def _visibility_fault(self) -> Fault | None:
        names = self.env.get("CUDA_VISIBLE_DEVICES")
        if names is None:
            return None
        if names.strip() in ("", "-1", "NoDevFiles"):
            cause = f"CUDA_VISIBLE_DEVICES is {repr(names) if names.strip() else 'empty'}, which hides every GPU."
            return Fault(cause, "Run `unset CUDA_VISIBLE_DEVICES`.")
        absent = [name.strip() for name in names.split(",") if name.strip() and not self._uuid_of(name.strip())]
        if not absent or (self.device_files and not self.gpus):
            return None
        there = f"{count(len(self.gpus), 'GPU')}, numbered from 0" if self.gpus else "no GPU"
        cause = f"CUDA_VISIBLE_DEVICES={names} names GPU {absent[0]}, and this job sees {there}."
        return Fault(cause, "Unset it, or name a GPU that `nvidia-smi -L` lists.")

    def _driver_fault(self) -> Fault | None:
        if self.driver_error:
            fix = "Check that this job was given a GPU. After a driver update, reboot."
            return Fault(f"The NVIDIA driver doesn't work here. nvidia-smi says: {self.driver_error}", fix)
        if not self.gpus and not self.device_files:
            fix = "On a machine with a GPU, install its driver. In Docker, add --gpus=all."
            if self.driverless_cards:
                return Fault("This machine has an NVIDIA GPU but no NVIDIA driver.", fix)
            return Fault("No NVIDIA driver was found.", fix)
        driver = re.match(r"\d+", self.gpus[0].driver) if self.gpus else None
        cuda = min(self._cuda_versions(), default=min(_OLDEST_DRIVER))
        oldest = _OLDEST_DRIVER.get(cuda, 0)
        if driver and int(driver[0]) < oldest and self.driver_cuda < cuda:
            older = [version for version, least in _OLDEST_DRIVER.items() if int(driver[0]) >= least]
            instead = f", or run `pip install 'jax[cuda{max(older)}]'` in place of this plugin" if older else ""
            cause = f"The NVIDIA driver, {self.gpus[0].driver}, is too old for CUDA {cuda}."
            package = f"On a data-centre GPU, NVIDIA's cuda-compat-{cuda} package on LD_LIBRARY_PATH may also do."
            return Fault(cause, f"Update it to {oldest} or later{instead}. {package}")
        return None

    def _plugin_fault(self) -> Fault | None:
        fix = "Run `make install ACCELERATOR=cuda`, or `pip install 'jax[cuda]'`."
        versions = self._cuda_versions()
        if not versions:
            return Fault("This JAX is CPU-only: it has no CUDA plugin.", fix)
        jaxlib = self.packages.get("jaxlib", "")
        for cuda in versions:
            for name in f"jax-cuda{cuda}-plugin", f"jax-cuda{cuda}-pjrt":
                found = self.packages.get(name, "not installed")
                if found.partition("+")[0] != jaxlib.partition("+")[0]:
                    cause = f"JAX's plugin versions don't match: {name} is {found}, and jaxlib is {jaxlib}."
                    return Fault(cause, f"Run `pip install 'jax[cuda{cuda}]=={jaxlib}'`.")
        return None

    def _cuda_versions(self) -> list[int]:
        """The major versions of CUDA for which a JAX plugin is installed."""
        matches = [re.match(r"jax-cuda(\d+)-", name) for name in self.packages]
        return sorted({int(match[1]) for match in matches if match})


def inspect(root: Path = Path("/")) -> Machine:
    """Asks nvidia-smi, the PCI bus and the environment about this machine. `root` is the file system's."""
    driver_is_slow = False
    try:
        gpus, driver_error = _ask_driver()
    except subprocess.TimeoutExpired:
        log.warning(f"nvidia-smi gave no answer in {_SMI_SECONDS} s, so the GPUs are left for JAX to find.")
        gpus = ()
        driver_error = ""
        driver_is_slow = True
    # With the driver in the kernel and no device files, this is a container that was given no GPU.
    cards = 0 if (root / "proc/driver/nvidia").exists() else _pci_devices(root, _PCI_NVIDIA, "0x03")
    device_files = any((root / "dev").glob("nvidia[0-9]*"))
    return Machine(
        dict(os.environ),
        package_versions(),
        gpus=gpus,
        driver_error=driver_error,
        device_files=device_files,
        driverless_cards=cards,
        tpu_chips=tpu_chips(root),
        driver_cuda=_driver_cuda() if gpus else 0,
        driver_is_slow=driver_is_slow,
    )


def tpu_chips(root: Path = Path("/")) -> int:
    """The number of TPU chips on the PCI bus. It touches no network."""
    if not _pci_devices(root, _PCI_GOOGLE):
        return 0
    from jax._src import hardware_utils  # It knows which of Google's devices are TPUs.

    return hardware_utils.num_available_tpu_chips_and_device_id()[0]


def _ask_driver() -> tuple[tuple[Gpu, ...], str]:
    """The GPUs that nvidia-smi lists, and its error message if it failed."""
    query = ["nvidia-smi", "--query-gpu=uuid,name,driver_version", "--format=csv,noheader"]
    try:
        ran = subprocess.run(query, capture_output=True, text=True, errors="replace", timeout=_SMI_SECONDS)
    except OSError:  # Being absent proves nothing. JAX will say.
        return (), ""
    if ran.returncode:
        return (), (ran.stdout + ran.stderr).strip().partition("\n")[0] or f"exit status {ran.returncode}"
    rows = [[cell.strip() for cell in line.split(",")] for line in ran.stdout.splitlines() if line.strip()]
    return tuple(Gpu(row[0], ", ".join(row[1:-1]), row[-1]) for row in rows), ""


def _driver_cuda() -> int:
    """The newest major version of CUDA that libcuda runs, or 0. Asking starts no GPU.

    This is the library that JAX will load, while nvidia-smi reports on the kernel's driver.
    """
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    return version.value // 1000  # 13.0 is 13000.


def _pci_devices(root: Path, vendor: str, kind: str = "") -> int:
    """The number of PCI devices of this vendor whose class starts with `kind`."""

    def matches(device: Path) -> bool:
        return (device / "vendor").read_text().strip() == vendor and (device / "class").read_text().startswith(kind)

    try:
        return sum(matches(device) for device in root.glob("sys/bus/pci/devices/*"))
    except OSError:
        return 0


def package_versions() -> dict[str, str]:
    """The installed versions of the packages that decide what a run computes, and where."""
    names = ["keel", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy", "libtpu"]
    names += [f"jax-cuda{cuda}-{part}" for cuda in range(11, 16) for part in ("plugin", "pjrt")]
    versions = {}
    for name in names:
        installed = list(importlib.metadata.distributions(name=name))
        if installed:
            versions[name] = installed[0].version
    return versions


def membership(platform: str) -> schedulers.Membership | None:
    """This process's place in a job of several, by its scheduler or its TPU slice."""
    found = schedulers.detect()
    if found is None and platform in ("auto", "tpu") and tpu_chips():
        return schedulers.tpu_vm()
    return found
