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
_SLURM_GRANTS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "SLURM_GPUS_ON_NODE", "SLURM_GPUS", "SLURM_GPUS_PER_NODE")
_NVIDIA, _GOOGLE = "0x10de", "0x1ae0"  # PCI vendors.
_SMI_SECONDS = 120  # Without persistence mode, it has to wake each GPU first.


class Gpu(NamedTuple):
    uuid: str
    name: str
    driver: str


class Fault(NamedTuple):
    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.cause} {self.fix}"


@dataclasses.dataclass(frozen=True)
class Machine:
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
        # The first two list ids, where 0 is a GPU. The rest count, where 0 is none.
        ids, counts = _SLURM_GRANTS[:2], _SLURM_GRANTS[2:]
        return any(self.env.get(name) for name in ids) or any(
            self.env.get(name, "0") not in ("", "0") for name in counts
        )

    @property
    def expects_gpu(self) -> bool:
        return bool(self.gpus or self.device_files or self.driverless_cards or self.granted or self.driver_is_slow)

    def visible_gpus(self) -> list[str]:
        """The UUIDs of those that CUDA_VISIBLE_DEVICES leaves, in its order."""
        if (names := self.env.get("CUDA_VISIBLE_DEVICES")) is None:
            return [gpu.uuid for gpu in self.gpus]
        return [uuid for name in names.split(",") if (uuid := self._find(name.strip()))]

    def gpu_faults(self) -> list[Fault]:
        """Each cause that applies, the nearest to the user first."""
        if self.driver_is_slow:
            faults = [self._plugin()]  # The others go by the list of GPUs. JAX will say if there is none.
        else:
            faults = [self._job(), self._visibility(), self._driver(), self._plugin()]
        return [fault for fault in faults if fault]

    def tpu_faults(self) -> list[Fault]:
        chips = Fault("No TPU is attached to this machine.", "Run on a Cloud TPU VM.")
        library = Fault("JAX's TPU library, libtpu, is not installed.", "Run `make install ACCELERATOR=tpu`.")
        return [chips] * (not self.tpu_chips) + [library] * ("libtpu" not in self.packages)

    def _find(self, name: str) -> str:
        if name.startswith("MIG-"):  # A slice of a GPU, which the driver's list leaves out.
            return name
        if name.isdecimal():
            return self.gpus[int(name)].uuid if int(name) < len(self.gpus) else ""
        return next((gpu.uuid for gpu in self.gpus if name.startswith("GPU-") and gpu.uuid.startswith(name)), "")

    def _job(self) -> Fault | None:
        # Some sites leave GPUs out of SLURM's accounts, and set only this variable.
        if "SLURM_JOB_ID" in self.env and not self.granted and not self.visible_gpus():
            cause = f"SLURM job {self.env['SLURM_JOB_ID']} asked for no GPU."
            return Fault(cause, "Add --gres=gpu:1 to sbatch, srun or salloc.")
        if "KUBERNETES_SERVICE_HOST" in self.env and not (self.gpus or self.device_files or self.driverless_cards):
            return Fault("This Kubernetes pod asked for no GPU.", "Add nvidia.com/gpu to its resource limits.")
        return None

    def _visibility(self) -> Fault | None:
        if (names := self.env.get("CUDA_VISIBLE_DEVICES")) is None:
            return None
        if names.strip() in ("", "-1", "NoDevFiles"):
            cause = f"CUDA_VISIBLE_DEVICES is {repr(names) if names.strip() else 'empty'}, which hides every GPU."
            return Fault(cause, "Run `unset CUDA_VISIBLE_DEVICES`.")
        absent = [name.strip() for name in names.split(",") if name.strip() and not self._find(name.strip())]
        if not absent or (self.device_files and not self.gpus):
            return None
        there = f"{count(len(self.gpus), 'GPU')}, numbered from 0" if self.gpus else "no GPU"
        cause = f"CUDA_VISIBLE_DEVICES={names} names GPU {absent[0]}, and this job sees {there}."
        return Fault(cause, "Unset it, or name a GPU that `nvidia-smi -L` lists.")

    def _driver(self) -> Fault | None:
        if self.driver_error:
            fix = "Check that this job was given a GPU. After a driver update, reboot."
            return Fault(f"The NVIDIA driver doesn't work here. nvidia-smi says: {self.driver_error}", fix)
        if not self.gpus and not self.device_files:
            card = "This machine has an NVIDIA GPU but no NVIDIA driver." if self.driverless_cards else ""
            fix = "On a machine with a GPU, install its driver. In Docker, add --gpus=all."
            return Fault(card or "No NVIDIA driver was found.", fix)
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

    def _plugin(self) -> Fault | None:
        fix = "Run `make install ACCELERATOR=cuda`, or `pip install 'jax[cuda]'`."
        if not (versions := self._cuda_versions()):
            return Fault("This JAX is CPU-only: it has no CUDA plugin.", fix)
        jaxlib = self.packages.get("jaxlib", "")
        for name in (f"jax-cuda{cuda}-{part}" for cuda in versions for part in ("plugin", "pjrt")):
            if (found := self.packages.get(name, "not installed")).partition("+")[0] != jaxlib.partition("+")[0]:
                cause = f"JAX's plugin versions don't match: {name} is {found}, and jaxlib is {jaxlib}."
                return Fault(cause, f"Run `pip install 'jax[{name.split('-')[1]}]=={jaxlib}'`.")
        return None

    def _cuda_versions(self) -> list[int]:
        return sorted({int(found[1]) for name in self.packages if (found := re.match(r"jax-cuda(\d+)-", name))})


def inspect(root: Path = Path("/")) -> Machine:
    driver_is_slow = False
    try:
        gpus, driver_error = _ask_driver()
    except subprocess.TimeoutExpired:
        log.warning(f"nvidia-smi gave no answer in {_SMI_SECONDS} s, so the GPUs are left for JAX to find.")
        gpus = ()
        driver_error = ""
        driver_is_slow = True
    # With the driver in the kernel and no device files, this is a container that was given no GPU.
    cards = 0 if (root / "proc/driver/nvidia").exists() else _pci_devices(root, _NVIDIA, "0x03")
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
    """By the PCI bus. It touches no network."""
    if not _pci_devices(root, _GOOGLE):
        return 0
    from jax._src import hardware_utils  # It knows which of Google's devices are TPUs.

    return hardware_utils.num_available_tpu_chips_and_device_id()[0]


def _ask_driver() -> tuple[tuple[Gpu, ...], str]:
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
    """By the library that JAX will load, where nvidia-smi gives the kernel's driver. Asking it starts no GPU."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    return version.value // 1000  # 13.0 is 13000.


def _pci_devices(root: Path, vendor: str, kind: str = "") -> int:
    try:
        devices = list(root.glob("sys/bus/pci/devices/*"))
        return sum(
            (d / "vendor").read_text().strip() == vendor and (d / "class").read_text().startswith(kind) for d in devices
        )
    except OSError:
        return 0


def package_versions() -> dict[str, str]:
    """Those that are installed, of the ones that decide what a run computes and where."""
    names = ["keel", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy", "libtpu"]
    names += [f"jax-cuda{cuda}-{part}" for cuda in range(11, 16) for part in ("plugin", "pjrt")]
    return {name: found.version for name in names for found in list(importlib.metadata.distributions(name=name))[:1]}


def membership(platform: str) -> schedulers.Membership | None:
    """This process's place in a job of several, by its scheduler or its TPU slice."""
    found = schedulers.detect()
    if found is None and platform in ("auto", "tpu") and tpu_chips():
        return schedulers.tpu_vm()
    return found
