"""`asr.serve` as a process: its refusals, its signal, and the compilers of other devices."""

import importlib.util
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from asr import serve
from tests.asr.serving.running import encoded, form, read_all, speech, until

ROOT = Path(__file__).parents[3]

COMPILE = """
import sys
from common.hardware import deviceless
from common.hardware.targets import parse_target

target = parse_target(sys.argv[2])
with deviceless.cpu_only(target):
    import asr, jax, numpy as np
    from asr.serving.windows import Windows

    where = jax.sharding.SingleDeviceSharding(deviceless.devices_of(target)[0])
    model = asr.load(sys.argv[1])
    inputs = model.weights, np.zeros((4, 512, model.frontend.bins), np.float32), np.ones(4, np.int32), np.int32(4)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), inputs)
    print(Windows(model, 21).forward.lower(*shapes).compile().as_text())
"""


def test_sigterm_finishes_the_requests_under_way_and_exits_0(served, folder):
    audio = encoded(speech(1))
    head, body = form(audio)
    flags = f"--model={folder}", "--port=0", "--paddle_port=0", "--max_seconds=2", "--max_streams=1", "--json"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | {"KEEL_API_KEY": "key"}
    with subprocess.Popen([sys.executable, "-m", "asr.serve", *flags], cwd=ROOT, env=environment, **pipes) as process:
        try:
            log = ""
            while "Ready" not in log and process.poll() is None:
                log += process.stderr.readline()
            paddle_port, port, _ = map(int, re.findall(r"127\.0\.0\.1:(\d+)", log))
            head += f"Content-Length: {len(body)}\r\nExpect: 100-continue\r\n"
            with served.connect(f"{head}\r\n".encode(), port) as keyless:
                assert keyless.recv(12) == b"HTTP/1.1 401"
            on_tcp = served.connect(b"\0\0\0\3key\0\0\1\0", paddle_port)
            upload = served.connect(f"{head}Authorization: Bearer key\r\n\r\n".encode(), port)
            assert b"100 Continue" in upload.recv(999)

            def is_closed():
                with socket.socket() as late:
                    return late.connect_ex(("127.0.0.1", port))

            process.send_signal(signal.SIGTERM)
            until(is_closed)
            with upload, on_tcp:
                upload.sendall(body)
                assert read_all(upload).endswith(served.post(audio).content)
                on_tcp.sendall(bytes(256))
                assert not read_all(on_tcp).startswith(b"error")
            out, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 0 and json.loads(out) == {"answered": 2}
    assert "Traceback" not in errors and "warning" not in log


def test_sigterm_while_it_loads_exits_0_too(folder):
    with subprocess.Popen([sys.executable, "-m", "asr.serve", f"--model={folder}", "--port=0"], cwd=ROOT) as process:
        try:
            until(lambda: "jaxlib" in Path(f"/proc/{process.pid}/maps").read_text())
        finally:
            process.terminate()
    assert process.returncode == 0


def test_what_cannot_work_is_refused_before_the_model_is_read(keel, served, monkeypatch):
    for flags, says in {
        f"--port={served.port}": f"port {served.port} of 127.0.0.1 is in use",
        f"--port=0 --paddle_port={served.port}": "choose another --paddle_port",
        "--host=": "--host is empty",
        "--api_key=": "--api_key is empty",
        "--max_queue=0": "--max_queue can't be 0",
        "--idle_seconds=nan": "--idle_seconds can't be nan",
    }.items():
        error = keel(serve, "--model=absent", *flags.split(), status=2).err
        assert says in error and error.count("\n") == 1
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "pip install '.[serve]'" in keel(serve, "--model=absent", status=2).err


@pytest.mark.parametrize(("kind", "target"), [("cuda", "h100"), ("tpu", "v5e")])
def test_a_batch_of_uploads_compiles_for_an_accelerator(folder, kind, target, compiler_env):
    command = [sys.executable, "-c", COMPILE, folder, target]
    ran = subprocess.run(command, env=compiler_env(kind), capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert "vmap(" in ran.stdout
