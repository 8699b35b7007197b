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
    def __init__(self, workdir: AnyPath) -> None:
        self._workdir, self._file = workdir, workdir / LOCK
        started = psutil.Process().create_time()
        self._me = {"host": socket.gethostname(), "pid": os.getpid(), "started": started, "job": uuid.uuid4().hex}
        self._released, self._cleanup = threading.Event(), contextlib.ExitStack()
        self._usurper: dict[str, Any] = {}

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as cleanup:
            self._lock_folder(cleanup)
            self._wait_out(self._holder())
            self._renew()
            keeper = threading.Thread(target=self._keep, daemon=True)
            keeper.start()
            cleanup.callback(self._release, keeper)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def check(self, *, look: bool = False) -> None:
        """Refuses to go on if another job has taken over, as it may while this one is suspended."""
        if look:
            self._look()
        if self._usurper:
            raise Refusal(f"{_name(self._usurper)} has taken over {self._workdir}, so this job stops.")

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

    def _wait_out(self, holder: dict[str, Any]) -> None:
        if not holder or time.time() - holder["renewed"] > _CLOCK_SKEW:
            return
        if holder["host"] == self._me["host"] and not _is_running(holder):
            return
        log.info(f"{_name(holder)} held {self._workdir}. Waiting up to {LEASE_SECONDS:g} s to see if it lives.")
        deadline = time.monotonic() + LEASE_SECONDS
        while time.monotonic() < deadline and (now := self._holder()):
            if now != holder:
                raise self._in_use(now)
            time.sleep(LEASE_SECONDS / 30)

    def _in_use(self, holder: dict[str, Any]) -> Refusal:
        who = _name(holder) if holder else "another job"
        return Refusal(f"{self._workdir} is in use by {who}. Stop that job, or choose another --workdir.")

    def _holder(self) -> dict[str, Any]:
        with contextlib.suppress(FileNotFoundError, ValueError, AttributeError), reading(self._file):
            holder = json.loads(self._file.read_bytes())
            if holder.keys() >= {*self._me, "renewed"}:
                return holder
        return {}

    def _look(self) -> None:
        holder = self._holder()
        if holder and holder["job"] != self._me["job"]:
            self._usurper = holder

    def _renew(self) -> None:
        write_file(self._file, json.dumps(self._me | {"renewed": time.time()}).encode())

    def _keep(self) -> None:
        while not self._released.wait(LEASE_SECONDS / _RENEWALS):
            # A full disk or a network fault may pass, and the loop's own writes report one that doesn't.
            with contextlib.suppress(Exception):
                self._look()
                if self._usurper:
                    return
                self._renew()

    def _release(self, keeper: threading.Thread) -> None:
        self._released.set()
        keeper.join()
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
