import json
import subprocess
import sys
import threading
import time

import pytest

from common.io.errors import Refusal
from common.io.storage import open_path
from common.runs import lock
from common.runs.lock import Lock


@pytest.fixture(autouse=True)
def short_lease(monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.6)


def held_elsewhere(workdir, age=0):
    holder = {"host": "node7", "pid": 1, "started": 0, "job": "theirs", "renewed": time.time() - age}
    (workdir / "lock.json").write_text(json.dumps(holder))


@pytest.mark.parametrize("scheme", ["", "memory:/"])
def test_a_live_workdir_is_refused_until_it_is_released(tmp_path, scheme):
    workdir = open_path(f"{scheme}{tmp_path}")
    with Lock(workdir), pytest.raises(Refusal, match="is in use by process"), Lock(workdir):
        pass
    with Lock(workdir):
        assert (workdir / "lock.json").exists()
    assert not (workdir / "lock.json").exists()


def test_a_job_killed_on_this_host_blocks_no_one(tmp_path, monkeypatch):
    code = "from common.runs.lock import *; import sys; Lock(Path(sys.argv[1])).__enter__(); os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", code, tmp_path]).returncode == -9 and (tmp_path / "lock.json").exists()
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it waited"))
    with Lock(tmp_path) as mine:
        mine.check(look=True)


@pytest.mark.parametrize(("age", "waits"), [(0, True), (3600, False)])
def test_a_lease_from_another_host_is_taken_once_it_stops_changing(tmp_path, caplog, age, waits):
    held_elsewhere(tmp_path, age)
    with caplog.at_level("INFO", "keel"), Lock(tmp_path):
        assert json.loads((tmp_path / "lock.json").read_text())["job"] != "theirs"
    assert ("Waiting up to" in caplog.text) == waits


def test_a_lease_that_is_renewed_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 10)
    held_elsewhere(tmp_path)
    monkeypatch.setattr(time, "sleep", lambda _: held_elsewhere(tmp_path, -1))
    with pytest.raises(Refusal, match="in use by process 1 on node7"), Lock(tmp_path):
        pass


def test_a_job_that_lost_its_lease_stops_and_leaves_the_new_one_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", threading.TIMEOUT_MAX)
    with Lock(tmp_path) as mine:
        held_elsewhere(tmp_path)
        with pytest.raises(Refusal, match="node7 has taken over"):
            mine.check(look=True)
    assert json.loads((tmp_path / "lock.json").read_text())["job"] == "theirs"
