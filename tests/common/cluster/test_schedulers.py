import os
import subprocess
from types import SimpleNamespace

import pytest
import yaml

from common import cluster
from common.cluster import schedulers
from common.io.errors import Refusal
from tests.conftest import ROOT

SRUN = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "4", "SLURM_PROCID": "3"}
MPI = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}
POD = {"KUBERNETES_SERVICE_HOST": "api", "JOB_COMPLETION_INDEX": "3"}


@pytest.mark.parametrize(
    ("env", "launcher", "host"),
    [
        (SRUN | {"SLURM_STEP_NODELIST": "gpu[03-05,09],cpu1"}, "SLURM", "gpu03"),
        (SRUN | {"SLURM_STEP_NODELIST": "a1,b[1-2]"}, "SLURM", "a1"),
        (SRUN | {"SLURM_STEP_NODELIST": "r[1-2]n[07,09]-ib"}, "SLURM", "r1n07-ib"),
        (SRUN | {"SLURM_STEP_NODELIST": "gpu1", "SLURM_STEP_NUM_NODES": "1"}, "SLURM", "127.0.0.1"),
        (MPI | {"OMPI_MCA_orte_hnp_uri": "15.0;tcp://192.0.2.1,192.0.2.9:349"}, "Open MPI", "192.0.2.1"),
        (MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4", "PMIX_NAMESPACE": "prterun-a-9@1"}, "Open MPI", "127.0.0.1"),
        (MPI | {"PMIX_NAMESPACE": "prterun-a-9@1"}, "Open MPI", ""),
        (SRUN | MPI | {"SLURM_STEP_NODELIST": "a", "JAX_COORDINATOR_ADDRESS": "b:1"}, "Open MPI", "b"),
        (POD | {"WORLD_SIZE": "4", "MASTER_ADDR": "keel-0.keel"}, "Kubernetes", "keel-0.keel"),
        ({"TPU_WORKER_HOSTNAMES": "w0,w1,w2,w3", "TPU_WORKER_ID": "3"}, "Cloud TPU", "w0"),
    ],
)
def test_each_launcher_is_detected(env, launcher, host):
    member = schedulers.detect(env)
    assert (member.launcher, member.rank, member.size, member.address.partition(":")[0]) == (launcher, 3, 4, host)


@pytest.mark.parametrize(
    "env",
    [{}, SRUN, SRUN | {"SLURM_STEP_NODELIST": "a", "SLURM_STEP_NUM_TASKS": "1"}, POD, {"TPU_WORKER_HOSTNAMES": "w0"}],
    ids=["laptop", "batch script without srun", "one task", "sweep of pods", "one TPU host"],
)
def test_a_process_on_its_own_waits_for_no_one(env):
    assert schedulers.detect(env) is None


def test_a_tpu_vm_is_asked_through_jax(monkeypatch):
    from jax._src.clusters import cloud_tpu_cluster as tpu

    answers = {"agent-worker-number": "1", "worker-network-endpoints": "a:b:127.0.0.1,a:b:127.0.0.2", "tpu-env": ""}
    monkeypatch.setattr(tpu, "get_metadata", lambda key: (answers[key], 200))
    monkeypatch.setattr(tpu, "running_in_cloud_tpu_vm", True)
    monkeypatch.delenv("TPU_SKIP_MDS_QUERY", raising=False)
    member = schedulers.tpu_vm()
    assert (member.rank, member.size, member.address.partition(":")[0]) == (1, 2, "127.0.0.1")


@pytest.mark.parametrize("variable", ["TPU_WORKER_HOSTNAMES", "TPU_PROCESS_ADDRESSES"])
@pytest.mark.parametrize(("hosts", "worker"), [("s1w0", 0), ("s1w0:8471,s1w1:8471,s1w2:8471", 2)])
def test_a_job_of_several_slices_is_numbered_as_jax_numbers_it(monkeypatch, variable, hosts, worker):
    from jax._src.clusters import cloud_tpu_cluster as tpu

    env = {variable: hosts, "TPU_WORKER_ID": str(worker), "MEGASCALE_COORDINATOR_ADDRESS": "s0w0:8080"}
    env |= {"MEGASCALE_NUM_SLICES": "3", "MEGASCALE_SLICE_ID": "1"}
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(tpu, "get_metadata", pytest.fail)
    member = schedulers.detect(env)
    assert member.rank == tpu.GkeTpuCluster.get_process_id()
    assert member.size == tpu.GkeTpuCluster.get_process_count()
    assert member.address.startswith("s0w0:")


def test_jobs_on_one_node_meet_on_different_ports():
    envs = [SRUN | {"SLURM_STEP_NODELIST": "a", "SLURM_JOB_ID": str(job)} for job in range(20)]
    assert len({schedulers.detect(env).address for env in envs}) == 20


NODE_A = ["a0", "a1", "a2", "a3"]
NODE_B = ["b0", "b1", "b2", "b3"]


@pytest.mark.parametrize(
    ("visible", "shares"),
    [
        ([NODE_A, NODE_B], [[0, 1, 2, 3]] * 2),
        ([NODE_A] * 4 + [NODE_B] * 4, [[0], [1], [2], [3]] * 2),
        ([["a0"], ["a1"], ["b0"], ["b1"]], [[0]] * 4),
        ([NODE_A, NODE_B, NODE_A, NODE_B], [[0, 1], [0, 1], [2, 3], [2, 3]]),
    ],
    ids=["a task a node", "a task a GPU", "a task a GPU, bound by the scheduler", "two tasks a node, dealt in turn"],
)
def test_every_gpu_goes_to_one_process(visible, shares):
    assert [cluster.share_gpus(visible, rank) for rank in range(len(visible))] == shares


def test_more_tasks_than_gpus_are_refused():
    with pytest.raises(Refusal, match="3 processes can't share a node's 2 GPUs"):
        cluster.share_gpus([["a0", "a1"]] * 3, 0)


@pytest.mark.parametrize(
    ("hosts", "visible", "warns"),
    [("aa", [["a0"], ["a1"]], True), ("aa", [NODE_A, NODE_A], False), ("ab", [NODE_A, NODE_B], False)],
)
def test_gpus_that_slurm_hides_from_a_neighbour_are_warned_of(monkeypatch, caplog, hosts, visible, warns):
    monkeypatch.setattr(cluster, "_member", schedulers.Membership("SLURM", 0, 2, ""))
    monkeypatch.setattr(cluster, "_channel", SimpleNamespace(gather=lambda _: visible))
    monkeypatch.setattr(cluster, "_hosts", list(hosts))
    cluster.own_gpus(visible[0])
    assert ("--gpus-per-task" in caplog.text) == warns


def test_the_batch_script_hands_its_cores_to_srun(tmp_path):
    (tmp_path / "srun").write_text("#!/bin/sh\necho $SRUN_CPUS_PER_TASK\n")
    (tmp_path / "srun").chmod(0o755)
    env = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "SLURM_CPUS_PER_TASK": "8"}
    assert subprocess.check_output(["bash", ROOT / "deploy/train.sbatch", "asr.train"], env=env) == b"8\n"


def test_the_pods_have_shared_memory_for_nccl():
    _, job = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    mounts = {mount["mountPath"]: mount["name"] for mount in pod["containers"][0]["volumeMounts"]}
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    assert volumes[mounts["/dev/shm"]]["emptyDir"]["medium"] == "Memory"
