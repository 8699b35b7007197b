"""Keeps a second job out of a live workdir, without letting a dead job block anyone.

On one host the kernel knows: its lock on the folder ends with the process. Between hosts, and in a
bucket, the holder renews a lease in `lock.json`, and a lease that stops changing is taken over.
"""

import contextlib
import fcntl
import json
import os
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import Any, Self

import psutil

from common.io.console import log
from common.io.errors import Refusal
from common.io.storage import AnyPath, reading, remove_file, write_file

LOCK = "lock.json"
LEASE_SECONDS = 30.0
_RENEWALS = 6  # In the time of one lease.
_CLOCK_SKEW = 300.0  # A lease that looks older than this needs no watching.


class Lock:
    """A context manager that holds a workdir's lock, and renews its lease in a background thread."""

    def __init__(self, workdir: AnyPath) -> None:
        self._workdir = workdir
        self._file = workdir / LOCK
        started = psutil.Process().create_time()
        self._me = {"host": socket.gethostname(), "pid": os.getpid(), "started": started, "job": uuid.uuid4().hex}
        self._released = threading.Event()
        self._cleanup = contextlib.ExitStack()
        self._new_holder: dict[str, Any] = {}

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as cleanup:
            self._lock_folder(cleanup)
            self._wait_for_expiry(self._holder())
            self._renew()
            renewer = threading.Thread(target=self._keep_renewing, daemon=True)
            renewer.start()
            cleanup.callback(self._release, renewer)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def check(self, *, look: bool = False) -> None:
        """Refuses to go on if another job has taken over, as it may while this one is suspended.

        With `look` it reads the lease now. Otherwise it goes by the last renewal.
        """
        if look:
            self._look_for_takeover()
        if self._new_holder:
            raise Refusal(f"{_name(self._new_holder)} has taken over {self._workdir}, so this job stops.")

    def _lock_folder(self, cleanup: contextlib.ExitStack) -> None:
        if not isinstance(self._workdir, Path):
            return
        folder = os.open(self._workdir, os.O_RDONLY)
        cleanup.callback(os.close, folder)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise self._in_use(self._holder()) from None
        except OSError:
            pass  # Some network file systems have no such locks. The lease still holds.

    def _wait_for_expiry(self, holder: dict[str, Any]) -> None:
        """Returns once `holder` is known to be dead. If it renews its lease, the workdir is in use."""
        if not holder or time.time() - holder["renewed"] > _CLOCK_SKEW:
            return
        if holder["host"] == self._me["host"] and not _is_running(holder):
            return
        log.info(f"{_name(holder)} held {self._workdir}. Waiting up to {LEASE_SECONDS:g} s to see if it lives.")
        deadline = time.monotonic() + LEASE_SECONDS
        while time.monotonic() < deadline:
            current = self._holder()
            if not current:
                return
            if current != holder:
                raise self._in_use(current)
            time.sleep(LEASE_SECONDS / 30)

    def _in_use(self, holder: dict[str, Any]) -> Refusal:
        who = _name(holder) if holder else "another job"
        return Refusal(f"{self._workdir} is in use by {who}. Stop that job, or choose another --workdir.")

    def _holder(self) -> dict[str, Any]:
        """The lease in lock.json. Empty if there is none, or if it is damaged."""
        with contextlib.suppress(FileNotFoundError, ValueError, AttributeError), reading(self._file):
            holder = json.loads(self._file.read_bytes())
            if holder.keys() >= {*self._me, "renewed"}:
                return holder
        return {}

    def _look_for_takeover(self) -> None:
        holder = self._holder()
        if holder and holder["job"] != self._me["job"]:
            self._new_holder = holder

    def _renew(self) -> None:
        write_file(self._file, json.dumps(self._me | {"renewed": time.time()}).encode())

    def _keep_renewing(self) -> None:
        while not self._released.wait(LEASE_SECONDS / _RENEWALS):
            # A full disk or a network fault may pass, and the loop's own writes report one that doesn't.
            with contextlib.suppress(Exception):
                self._look_for_takeover()
                if self._new_holder:
                    return
                self._renew()

    def _release(self, renewer: threading.Thread) -> None:
        self._released.set()
        renewer.join()
        with contextlib.suppress(OSError, Refusal):
            if self._holder().get("job") == self._me["job"]:
                remove_file(self._file)


def _name(holder: dict[str, Any]) -> str:
    return f"process {holder['pid']} on {holder['host']}"


def _is_running(holder: dict[str, Any]) -> bool:
    try:
        process = psutil.Process(holder["pid"])
        return abs(process.create_time() - holder["started"]) < 1 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
