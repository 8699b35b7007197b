import json
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

from benchmarks.drill import free_port
from common.cluster.stopping import SIGNALS
from tests.conftest import ROOT
from tests.toy import last_weights, on_step, saved_steps


def workers():
    return [child for child in psutil.Process().children() if "common.data.workers" in " ".join(child.cmdline())]


def test_workers_change_no_result_and_leave_signals_to_their_parent(toy_train, tmp_path, monkeypatch):
    toy_train("--config.data.broken=3", name="threads")

    def signal_them():
        assert len(workers()) == 2
        for worker in workers():
            for number in SIGNALS:
                worker.send_signal(number)

    on_step(monkeypatch, 2, signal_them)
    assert "point3.txt: it is gone" in toy_train("--config.data.broken=3", "--config.loader.workers=2").err
    np.testing.assert_equal(last_weights(tmp_path / "run"), last_weights(tmp_path / "threads"))
    assert not workers()


def test_the_death_of_a_worker_is_explained(toy_train, tmp_path, monkeypatch):
    on_step(monkeypatch, 5, lambda: workers()[0].send_signal(signal.SIGKILL))
    ran = toy_train("--config.loader.workers=1", "--config.loader.prefetch=1", status=2)
    assert "a loader worker ended with status -9" in ran.err
    assert saved_steps(tmp_path / "run")[-1] >= 5  # The steps so far are kept. A batch or two may have been read ahead.


# One task of a job, on a described host of 64 cores, with 8 GPUs of its own so that only its cores limit it.
TASK = """
import json, os, socket, sys, types
from common import cluster
from common.cluster import schedulers
from common.data import workers
from common.hardware import capacity
address, rank, size, host, first, end = json.loads(sys.argv[1])
socket.gethostname = lambda: host
os.cpu_count = lambda: 64
os.sched_getaffinity = lambda pid: set(range(first, end))
workers.host_room = lambda: capacity.Room(2**40, "plenty")
cluster.join(schedulers.Membership("SLURM", rank, size, address), 60, print)
count = workers.suitable_count(8 * [types.SimpleNamespace(platform="gpu")], cluster.neighbours())
with cluster.leaving(0, ""):
    print(count)
"""


@pytest.mark.parametrize(
    ("tasks", "counts"),
    [
        ([("a", 0, 8), ("a", 8, 16), ("a", 16, 24)], [7, 7, 7]),
        ([("a", 0, 64), ("a", 0, 64)], [31, 31]),
        ([("a", 0, 16), ("a", 0, 16), ("a", 32, 48), ("b", 0, 16)], [7, 7, 15, 15]),
        ([("a", 0, 1), ("a", 1, 2)], [0, 0]),
    ],
    ids=["cores of its own", "unbound", "some share their cores", "one core each"],
)
def test_a_core_is_divided_only_among_the_tasks_that_may_use_it(tasks, counts):
    address = f"127.0.0.1:{free_port()}"
    processes = []
    for rank, task in enumerate(tasks):
        command = [sys.executable, "-c", TASK, json.dumps([address, rank, len(tasks), *task])]
        processes.append(subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
    outputs = [process.communicate(timeout=120) for process in processes]
    assert [out for out, _ in outputs] == [f"{count}\n" for count in counts], outputs
    assert ("--bind-to none" in outputs[0][1]) == (counts[0] == 0)
