import pytest

from common import cluster, schedulers
from common.errors import Refusal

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


def test_jobs_on_one_node_meet_on_different_ports():
    envs = [SRUN | {"SLURM_STEP_NODELIST": "a", "SLURM_JOB_ID": str(job)} for job in range(20)]
    assert len({schedulers.detect(env).address for env in envs}) == 20


NODE_A, NODE_B = ["a0", "a1", "a2", "a3"], ["b0", "b1", "b2", "b3"]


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
