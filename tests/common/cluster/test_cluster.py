"""Two real processes on loopback, each with two devices."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks.drill import free_port
from tests import toy

ROOT = Path(__file__).parents[3]
LONG = "--total_step=100000", "--config.eval_every=0", "--config.checkpoint_every=0"


@pytest.fixture
def start(tmp_path):
    started = []

    def start(*flags, own=((), ()), env=None, stderr=subprocess.STDOUT):
        """`env(rank)` makes them a scheduler's tasks. Without it they are given the cluster's flags."""
        address = f"127.0.0.1:{free_port()}"
        for rank, extra in enumerate(own):
            by_flags = [f"--coordinator_address={address}", "--num_processes=2", f"--process_id={rank}"]
            command = [sys.executable, "-m", "tests.toy", f"--workdir={tmp_path / 'job'}", "--platform=cpu", *flags]
            variables = os.environ | {"JAX_NUM_CPU_DEVICES": "2"} | (env(rank) if env else {})
            options = dict(cwd=ROOT, env=variables, stdout=subprocess.PIPE, stderr=stderr, text=True)
            started.append(subprocess.Popen([*command, *extra, *([] if env else by_flags)], **options))
        return started[-len(own) :]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def finish(processes, *statuses):
    logs = [process.communicate(timeout=120)[0] for process in processes]
    assert tuple(process.returncode for process in processes) == statuses, logs
    return logs


def wait_for_steps(workdir, processes):
    metrics = workdir / "metrics.jsonl"
    while not (metrics.exists() and metrics.stat().st_size):
        assert all(process.poll() is None for process in processes), finish(processes)
        time.sleep(0.1)


def test_two_tasks_of_a_scheduler_match_one_process_and_only_one_writes(start, toy_train, tmp_path):
    def srun(rank):
        step = {"SLURM_STEP_NODELIST": "localhost", "SLURM_STEP_NUM_NODES": "1", "SLURM_STEP_NUM_TASKS": "2"}
        return step | {"SLURM_JOB_ID": str(os.getpid()), "SLURM_PROCID": str(rank)}

    toy_train("--config.data.broken=3")
    toy_train("--config.data.broken=3", "--max_minutes=1e-9", name="job", status=75)
    leader, follower = finish(start("--config.data.broken=3", env=srun), 0, 0)
    assert "4 CPU devices, float32, 2 processes, by SLURM" in leader and "Resuming from step 1" in leader
    assert leader.count("warning: point3.txt") == 1 and "step" not in follower
    toy.assert_close(toy.last_weights(tmp_path / "job"), toy.last_weights(tmp_path / "run"))
    for ours, alone in zip(toy.untimed_lines(tmp_path / "job"), toy.untimed_lines(tmp_path / "run"), strict=True):
        assert ours == {
            name: pytest.approx(value, rel=1e-4) if isinstance(value, float) else value for name, value in alone.items()
        }


@pytest.mark.parametrize(("rank", "number"), [(1, signal.SIGTERM), (0, signal.SIGUSR1)])
def test_a_signal_to_either_stops_both_at_one_saved_step(start, tmp_path, rank, number):
    processes = start(*LONG)
    wait_for_steps(tmp_path / "job", processes)
    processes[rank].send_signal(number)
    leader, _ = finish(processes, 75, 75)
    (step,) = toy.saved_steps(tmp_path / "job")
    assert f"Stopped and saved at step {step:,}" in leader


def test_state_that_is_sharded_over_two_processes_trains_saves_and_resumes_as_one_process_does(
    start, toy_train, tmp_path
):
    # Only the leader knows that a save is overdue, and which evaluations are the best.
    flags = (
        "--config.average.ema=0.9",
        "--config.average.best=2",
        "--config.checkpoint_every=0",
        "--config.eval_every=1",
    )
    toy_train(*flags)
    overdue = "--config.checkpoint_minutes=1e-9"
    finish(start(*flags, "--config.sharding=optimizer", "--max_minutes=1e-9"), 75, 75)
    leader, _ = finish(start(*flags, "--config.sharding=weights", overdue, "--config.eval_every=4"), 0, 0)
    assert "Resuming from step 1" in leader and "Sharding the weights" in leader and "The mean of its 2" in leader
    assert toy.saved_steps(tmp_path / "job")[-3:] == [10, 11, 12]
    toy.assert_close(toy.last_weights(tmp_path / "job"), toy.last_weights(tmp_path / "run"))
    ours, alone = (toy.metrics_lines(tmp_path / name, "eval")[-1] for name in ("job", "run"))
    assert ours["marks"] == alone["marks"] and ours["error"] == pytest.approx(alone["error"], rel=1e-4)


def test_two_processes_store_their_shards_of_loras_frozen_weights_and_average_its_adapters(start, toy_train, tmp_path):
    toy_train("--total_step=1", name="source")
    flags = f"--init_from_pretrained_model={tmp_path / 'source'}", "--config.lora.rank=2", "--config.average.best=2"
    alone = toy_train(*flags).out.splitlines()
    leader, _ = finish(start(*flags, "--config.sharding=weights"), 0, 0)
    assert next(line for line in alone if line.startswith("The mean of its 2")) in leader
    toy.assert_close(toy.last_weights(tmp_path / "job"), toy.last_weights(tmp_path / "run"))


def test_a_score_that_is_not_among_the_best_is_saved_by_neither_process_of_a_sharded_job(start, toy_train, tmp_path):
    flags = "--config.checkpoint_every=0", "--config.eval_every=1", "--config.keep_checkpoints=99", "--learning_rate=1"
    toy_train(*flags)
    finish(start(*flags, "--config.sharding=optimizer"), 0, 0)
    assert toy.saved_steps(tmp_path / "job") == toy.saved_steps(tmp_path / "run") != list(range(1, 13))


@pytest.mark.parametrize("sharding", ["none", "weights"])
def test_both_save_before_they_report_lost_data(start, tmp_path, sharding):
    processes = start(*LONG, toy.write_points(tmp_path / "data"), f"--config.sharding={sharding}")
    wait_for_steps(tmp_path / "job", processes)
    (tmp_path / "data").rename(tmp_path / "gone")
    finish(processes, 2, 2)
    assert len(toy.saved_steps(tmp_path / "job")) == 1


FAULTY = """
import os, sys
import common
from tests import toy

load = toy.Points.load
loads = iter(range(10**6))

def failing(self, item, rng):
    if os.environ["OMPI_COMM_WORLD_RANK"] == "0" and next(loads) > 60:
        raise common.Refusal("the transform failed.")
    return load(self, item, rng)

toy.Points.load = failing
config = toy.get_config()
config.update(workdir=sys.argv[1], platform="cpu", sharding="weights", total_step=1000, eval_every=0)
common.fit(config, toy.Task)
"""


def test_a_fault_in_one_loader_ends_a_sharded_job_and_leaves_no_process_waiting(tmp_path):
    assert all("the transform failed." in log for log in run_as_job(FAULTY, tmp_path, 2))


@pytest.mark.parametrize("victim", [0, 1])
def test_the_death_of_either_ends_the_other_with_a_message(start, tmp_path, victim):
    processes = start(*LONG)
    wait_for_steps(tmp_path / "job", processes)
    processes[victim].kill()
    (log,) = finish([processes[1 - victim]], 75)
    assert f"error: process {victim} died" in log and "Traceback" not in log


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.sed=1", "Did you mean config.seed?"),
        ("--seed=1", "config.seed: 0 -> 1"),
        ("--devices=0", "[2, 1] devices"),
    ],
)
def test_a_refusal_on_one_ends_both_with_its_reason(start, flag, message):
    for log in finish(start(own=((), (flag,))), 2, 2):
        assert message in log and log.count("error:") == 1 and "Traceback" not in log


def test_a_process_that_never_comes_is_named(start):
    (log,) = finish(start("--cluster_timeout=0.5", own=((),)), 2)
    assert "process 1 of 2 did not reach" in log


def test_the_processes_split_a_scan_and_each_gets_all_of_it(tmp_path):
    code = """if True:
        import sys
        from common import cluster, errors, scan, schedulers
        rank = int(sys.argv[1])
        cluster.join(schedulers.Membership("test", rank, 3, sys.argv[2]), 60, print)
        def probe(name):
            if name == "e":
                raise errors.BadFile(name, "bad", "it is bad.")
            return f"{name}{rank}"
        results = scan.scan(list("abcde"), probe, files=lambda _: [], cache_name="split", label="")
        with cluster.leaving(0, ""):
            print(*results)
    """
    address = f"127.0.0.1:{free_port()}"
    options = dict(cwd=ROOT, stdout=subprocess.PIPE, text=True)
    processes = [subprocess.Popen([sys.executable, "-c", code, str(rank), address], **options) for rank in range(3)]
    assert finish(processes, 0, 0, 0) == ["a0 b1 c2 d0 e: it is bad.\n"] * 3


def test_standard_output_holds_only_the_leaders_json(start):
    leader, follower = finish(start("--json", stderr=subprocess.DEVNULL), 0, 0)
    assert json.loads(leader)["step"] == 12 and follower == ""
    leader, _ = finish(start("--json", own=((), ("--config.sed=1",)), stderr=subprocess.DEVNULL), 2, 2)
    assert "config.seed" in json.loads(leader)["error"]


SWEEP = """
import sys
import common
from tests import toy

for seed in 0, 1:
    config = toy.get_config()
    config.update(workdir=f"{sys.argv[1]}/{seed}", seed=seed, total_step=4, platform="cpu")
    print("error", common.fit(config, toy.Task).metrics["error"], flush=True)
"""


def run_as_job(program, folder, status):
    job = {"OMPI_COMM_WORLD_SIZE": "2", "JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{free_port()}"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", program, folder],
            env=os.environ | job | {"OMPI_COMM_WORLD_RANK": str(rank), "JAX_NUM_CPU_DEVICES": "1"},
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        return finish(processes, status, status)
    finally:
        for process in processes:
            process.kill()


def test_a_program_fits_twice_as_a_job_of_two_processes(tmp_path):
    logs = run_as_job(SWEEP, tmp_path, 0)
    errors = [[line for line in log.splitlines() if line.startswith("error ")] for log in logs]
    assert errors[0] == errors[1] and len(set(errors[0])) == 2
    assert logs[0].count("2 processes") == 2 and "Trained for" not in logs[1]


SIGNALLED = """
import os, signal, sys
import common
from tests import toy

def make_task(config, examples):
    if os.environ["OMPI_COMM_WORLD_RANK"] == "1":
        signal.raise_signal(signal.SIGTERM)
    return toy.Task(config, examples)

config = toy.get_config()
config.update(workdir=sys.argv[1], platform="cpu")
common.fit(config, make_task)
"""


def test_a_signal_to_one_process_of_a_program_before_step_1_ends_both_with_75(tmp_path):
    assert "Traceback" not in "".join(run_as_job(SIGNALLED, tmp_path, 75))
