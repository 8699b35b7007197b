"""Works out from the environment whether this process is one of several, and where they meet.

JAX's own detection gives each process one GPU, misses Open MPI 5, and asks the cloud's metadata
server wherever a TPU library is installed.
"""

import os
import re
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from common.io.errors import Refusal

_LOOPBACK = "127.0.0.1"


class Membership(NamedTuple):
    """A process's place in a multi-process job."""

    launcher: str
    rank: int
    size: int
    address: str  # HOST:PORT of process 0. Empty if the launcher doesn't say.

    def __str__(self) -> str:
        return f"process {self.rank} of {self.size}, by {self.launcher}"


def detect(env: Mapping[str, str] = os.environ) -> Membership | None:
    """None for a process on its own. The innermost launcher comes first: mpirun may run under SLURM."""
    for reader in _open_mpi, _slurm, _kubernetes, _tpu_pod:
        try:
            found = reader(env)
        except (KeyError, ValueError) as error:
            raise Refusal(
                f"the cluster's environment variables are incomplete ({error}). "
                "Give --coordinator_address, --num_processes and --process_id, or --num_processes=1."
            ) from error
        if found:
            found = found._replace(address=env.get("JAX_COORDINATOR_ADDRESS") or found.address)
            return found if found.size > 1 else None
    return None


def tpu_vm() -> Membership | None:
    """A worker of a Cloud TPU slice. It asks the metadata server, so call it only where there are TPU chips."""
    from jax._src.clusters.cloud_tpu_cluster import GceTpuCluster

    if not GceTpuCluster.is_env_present():
        return None
    size = GceTpuCluster.get_process_count()
    if size == 1:
        return None
    address = GceTpuCluster.get_coordinator_address(timeout_secs=300, override_coordinator_port=str(_port("tpu")))
    return Membership("Cloud TPU", GceTpuCluster.get_process_id(), size, address)


def _port(job: str) -> int:
    """A port derived from the job's name, below the range that the kernel hands out by itself."""
    return 20000 + zlib.crc32(job.encode()) % 10000


def _slurm(env: Mapping[str, str]) -> Membership | None:
    # Only srun sets a step's nodes. A batch script that asks for 8 tasks and starts one is alone.
    if "SLURM_STEP_NODELIST" not in env or "SLURM_PROCID" not in env:
        return None
    size = int(env.get("SLURM_STEP_NUM_TASKS") or env["SLURM_NTASKS"])
    # The first node of "gpu[03-05,09],cpu1" is gpu03.
    first = re.sub(r"\[(\w+)[^]]*\]", r"\1", env["SLURM_STEP_NODELIST"]).partition(",")[0]
    host = _LOOPBACK if env.get("SLURM_STEP_NUM_NODES") == "1" else first
    port = _port(f"{env['SLURM_JOB_ID']}.{env.get('SLURM_STEP_ID')}")
    return Membership("SLURM", int(env["SLURM_PROCID"]), size, f"{host}:{port}")


def _open_mpi(env: Mapping[str, str]) -> Membership | None:
    if "OMPI_COMM_WORLD_SIZE" not in env:
        return None
    size = env["OMPI_COMM_WORLD_SIZE"]
    launcher = env.get("OMPI_MCA_orte_hnp_uri", "")
    port = _port(env.get("PMIX_NAMESPACE", launcher))
    # Version 4 names mpirun's host, which by default runs rank 0. Version 5 names none.
    named_host = re.search(r"tcp://([\d.]+)", launcher)
    if env.get("OMPI_COMM_WORLD_LOCAL_SIZE") == size:
        address = f"{_LOOPBACK}:{port}"
    elif named_host:
        address = f"{named_host[1]}:{port}"
    else:
        address = ""
    return Membership("Open MPI", int(env["OMPI_COMM_WORLD_RANK"]), int(size), address)


def _kubernetes(env: Mapping[str, str]) -> Membership | None:
    """An indexed Job or a Kubeflow job. Without WORLD_SIZE, an indexed Job is a sweep of separate runs."""
    if "KUBERNETES_SERVICE_HOST" not in env or "WORLD_SIZE" not in env:
        return None
    address = ""
    if "MASTER_ADDR" in env:
        port = env.get("MASTER_PORT", _port("kubernetes"))
        address = f"{env['MASTER_ADDR']}:{port}"
    rank = int(env.get("RANK") or env["JOB_COMPLETION_INDEX"])
    return Membership("Kubernetes", rank, int(env["WORLD_SIZE"]), address)


def _tpu_pod(env: Mapping[str, str]) -> Membership | None:
    """A TPU pod on GKE. A job may have several slices, and each lists and numbers only its own hosts."""
    listed = env.get("TPU_PROCESS_ADDRESSES") or env.get("TPU_WORKER_HOSTNAMES")
    if not listed:
        return None
    hosts = listed.split(",")
    slices = int(env.get("MEGASCALE_NUM_SLICES") or 1)
    if slices * len(hosts) == 1:
        return None
    rank = int(env["TPU_WORKER_ID"])
    leader = hosts[0]
    if slices > 1:
        rank += int(env["MEGASCALE_SLICE_ID"]) * len(hosts)
        leader = env["MEGASCALE_COORDINATOR_ADDRESS"]
    address = f"{leader.partition(':')[0]}:{_port('tpu')}"
    return Membership("Cloud TPU", rank, slices * len(hosts), address)
