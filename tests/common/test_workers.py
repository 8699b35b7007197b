import signal

import numpy as np
import psutil

from common.stopping import SIGNALS
from tests.toy import last_weights, on_step, saved_steps


def workers():
    return [child for child in psutil.Process().children() if "common.workers" in " ".join(child.cmdline())]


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
    assert "a loader worker ended with status -9" in ran.err and saved_steps(tmp_path / "run") == [4]
