"""Each cause of a missing GPU, on machines that are described rather than had."""

import dataclasses
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest

from common import doctor
from common.hardware import accelerators, devices
from common.hardware.accelerators import Gpu, Machine
from common.io.errors import Refusal
from tests import toy
from tests.conftest import ROOT

CUDA12 = {"jaxlib": "0.10.2", "jax-cuda12-plugin": "0.10.2", "jax-cuda12-pjrt": "0.10.2"}
CUDA13 = {name.replace("12", "13"): version for name, version in CUDA12.items()}
GPUS = tuple(Gpu(f"GPU-{letter * 8}", "NVIDIA A100", "550.54.15") for letter in "abc")
HEALTHY = Machine({}, CUDA12, GPUS, device_files=True)
NO_GPU = dict(gpus=(), device_files=False)


@pytest.mark.parametrize(
    ("changes", "cause", "fix"),
    [
        (NO_GPU | dict(driverless_cards=1), "an NVIDIA GPU but no NVIDIA driver", "install its driver"),
        (dict(gpus=(), driver_error="Driver/library version mismatch"), "version mismatch", "reboot"),
        (dict(gpus=(Gpu("GPU-a", "V100", "470.82"),)), "470.82, is too old for CUDA 12", "525 or later."),
        (dict(packages=CUDA13), "550.54.15, is too old for CUDA 13", "jax[cuda12]"),
        (dict(packages=CUDA13, driver_cuda=12), "too old for CUDA 13", "cuda-compat-13"),
        (dict(packages={"jaxlib": "0.10.2"}), "CPU-only", "make install ACCELERATOR=cuda"),
        (dict(packages=CUDA12 | {"jax-cuda12-pjrt": "0.9.0"}), "jax-cuda12-pjrt is 0.9.0", "jax[cuda12]==0.10.2"),
        (dict(env={"CUDA_VISIBLE_DEVICES": ""}), "CUDA_VISIBLE_DEVICES is empty", "unset"),
        (dict(env={"CUDA_VISIBLE_DEVICES": "0,3"}), "names GPU 3, and this job sees 3 GPUs", "nvidia-smi -L"),
        (dict(env={"CUDA_VISIBLE_DEVICES": "GPU-zz"}), "names GPU GPU-zz", "nvidia-smi -L"),
        (dict(env={"SLURM_JOB_ID": "7", "CUDA_VISIBLE_DEVICES": "NoDevFiles"}), "7 asked for no GPU", "--gres=gpu:1"),
        (NO_GPU | dict(env={"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "0"}), "No NVIDIA driver", "install its driver"),
    ],
)
@pytest.mark.parametrize("wanted", ["gpu", "auto"])
def test_a_gpu_that_cannot_be_used_is_refused_with_its_cause_and_fix(changes, cause, fix, wanted):
    with pytest.raises(Refusal) as refusal:
        devices.choose_platform(wanted, dataclasses.replace(HEALTHY, **changes))
    _, first, *_, last = str(refusal.value).splitlines()
    assert cause in first and fix in first and "--platform=cpu" in last


@pytest.mark.parametrize(
    ("changes", "platform"),
    [
        ({}, "gpu"),
        (dict(env={"CUDA_VISIBLE_DEVICES": "2,GPU-aaa", "SLURM_JOB_ID": "7"}), "gpu"),
        (dict(gpus=(), env={"CUDA_VISIBLE_DEVICES": "0"}), "gpu"),
        (dict(packages=CUDA13, driver_cuda=13), "gpu"),
        (dict(env={"JAX_PLATFORMS": "cpu"}), "cpu"),
        (NO_GPU, "cpu"),
        (NO_GPU | dict(env={"SLURM_JOB_ID": "7", "SLURM_GPUS_ON_NODE": "0"}), "cpu"),
        (NO_GPU | dict(tpu_chips=4, packages={"libtpu": "1"}), "tpu"),
    ],
)
def test_auto_says_what_it_chose(changes, platform):
    chosen, reason = devices.choose_platform("auto", dataclasses.replace(HEALTHY, **changes))
    assert chosen == platform and reason.startswith(f"Chose the {platform.upper()}")


@pytest.mark.parametrize(("wanted", "chips", "cause"), [("tpu", 0, "No TPU is attached"), ("auto", 4, "libtpu")])
def test_a_missing_tpu_is_explained(wanted, chips, cause):
    with pytest.raises(Refusal, match=f"(?s){cause}.*--platform=cpu"):
        devices.choose_platform(wanted, Machine({}, {}, tpu_chips=chips))


def test_a_pod_without_a_gpu_is_told_to_ask_for_one():
    assert "nvidia.com/gpu" in Machine({"KUBERNETES_SERVICE_HOST": "x"}, CUDA12).gpu_faults()[0].fix


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """Puts an nvidia-smi on the path, which leaves a mark when it is run."""
    script = tmp_path / "nvidia-smi"
    script.write_text(f"#!/bin/sh\ntouch {tmp_path}/asked\necho 'GPU-1, NVIDIA T4, 470.82'\n")
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    return tmp_path / "asked"


def test_the_doctor_and_training_give_the_same_diagnosis(keel, driver, tmp_path):
    report = keel(doctor, "--json").json
    assert report["gpus"][0]["name"] == "NVIDIA T4" and report["versions"]["jax"] == jax.__version__
    assert "470.82, is too old" in report["gpu_faults"][0]["cause"]
    assert report["refusal"] in keel(toy.train, f"--workdir={tmp_path / 'run'}", status=2).err
    assert "too old" in keel(doctor, "--platform=gpu", status=2).out


@pytest.mark.skipif(not shutil.which("cc"), reason="it builds a library")
def test_a_forward_compatibility_package_on_the_path_is_found(driver, tmp_path):
    (tmp_path / "cuda.c").write_text("int cuDriverGetVersion(int *version) { *version = 13010; return 0; }")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "libcuda.so.1", "cuda.c"], cwd=tmp_path, check=True)
    program = "from common.hardware import accelerators; print(accelerators.inspect().driver_cuda)"
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, env=env) == b"13\n"


@pytest.mark.parametrize("env", [{}, {"CUDA_VISIBLE_DEVICES": "0", "SLURM_JOB_ID": "7"}])
def test_a_driver_that_is_slow_to_answer_is_not_taken_for_none(driver, tmp_path, monkeypatch, caplog, env):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nexec sleep 60\n")
    monkeypatch.setattr(accelerators, "_SMI_SECONDS", 0.1)
    machine = dataclasses.replace(accelerators.inspect(tmp_path), env=env, packages=CUDA12)
    assert devices.choose_platform("auto", machine)[0] == "gpu"
    assert "nvidia-smi gave no answer" in caplog.text


def test_the_cpu_platform_never_asks_the_driver(keel, driver, tmp_path):
    keel(toy.train, f"--workdir={tmp_path / 'run'}", "--platform=cpu", "--dry_run")
    assert not driver.exists() and os.environ["CUDA_VISIBLE_DEVICES"] == ""


def test_the_doctor_lists_the_devices(keel):
    assert "Training would use 4 CPU devices" in keel(doctor).out
    assert len(keel(doctor, "--json").json["devices"]) == 4


@pytest.mark.parametrize(("in_kernel", "cards"), [(False, 1), (True, 0)])
def test_a_card_on_the_bus_counts_unless_it_is_kept_from_this_container(tmp_path, in_kernel, cards):
    for name, kind in ("gpu", "0x030200"), ("its-audio", "0x040300"):
        device = tmp_path / "sys/bus/pci/devices" / name
        device.mkdir(parents=True)
        (device / "vendor").write_text("0x10de\n")
        (device / "class").write_text(kind)
    if in_kernel:
        (tmp_path / "proc/driver/nvidia").mkdir(parents=True)
    assert accelerators.inspect(tmp_path).driverless_cards == cards


def test_devices_picks_among_the_visible_ones(keel, tmp_path):
    assert devices.start("cpu", chosen=(2, 0)).devices == [jax.devices()[0], jax.devices()[2]]
    assert "2 CPU devices" in keel(toy.train, f"--workdir={tmp_path}", "--devices=1,3").err
    for chosen in "4", "0,0", "first":
        assert "from: 0,1,2,3" in keel(toy.train, f"--workdir={tmp_path}", f"--devices={chosen}", status=2).err


def test_unchosen_gpus_are_hidden_before_jax_starts(monkeypatch):
    settings = {}
    monkeypatch.setattr(accelerators, "inspect", lambda: HEALTHY)
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    monkeypatch.setattr(devices, "_job_devices", lambda *_: jax.devices())
    monkeypatch.setattr(devices, "backends_are_initialized", lambda: False)  # Earlier tests have started the CPU's.
    devices.start("gpu", chosen=(0, 2))
    assert settings["jax_cuda_visible_devices"] == "0,2" and settings["jax_platforms"].startswith("cuda")


@pytest.mark.parametrize(
    ("platform", "capability", "has"),
    [("gpu", "7.5", False), ("gpu", "8.0", True), ("gpu", "12.0", True), ("tpu", "", True), ("cpu", "", False)],
)
def test_bfloat16_is_used_where_the_device_has_it(platform, capability, has):
    assert devices.has_bfloat16(SimpleNamespace(platform=platform, compute_capability=capability)) == has
