"""Outages of Weights & Biases, with its own client and a loopback server."""

import http.server
import json
import os
import subprocess
import sys
import threading

import pytest

from tests.conftest import ROOT

pytest.importorskip("wandb")

JOB = """
import pathlib, sys
from common.runs.logs import tracking
from configs import base
tracking._FINISH_SECONDS = 1
config = base.get_config()
config.workdir = sys.argv[1]
config.wandb.project = "keel-test"
tracker = tracking.Tracker(pathlib.Path(config.workdir), config)
(pathlib.Path(config.workdir) / "started").touch()
tracker.write(1, "train", {"loss": 1.0})
tracker.close(failed=False)
"""
RUN = {"id": "1", "name": "1", "displayName": "run", "project": {"name": "keel-test", "entity": {"name": "me"}}}
ANSWER = {"data": {"viewer": {"id": "1", "entity": "me"}, "model": None, "upsertBucket": {"bucket": RUN}}}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.dumps(ANSWER).encode()
        self.send_response(503 if self.server.is_down() else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("starts", [False, True], ids=["from the start", "once the run has begun"])
def test_a_job_goes_on_and_ends_in_an_outage(tmp_path, starts):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.is_down = lambda: not starts or (tmp_path / "started").exists()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        env = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
        env |= {
            "no_proxy": "127.0.0.1",
            "WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}",
            "WANDB_API_KEY": "0" * 40,
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_CACHE_DIR": str(tmp_path),
            "WANDB_CONFIG_DIR": str(tmp_path),
            "WANDB_INIT_TIMEOUT": "60" if starts else "1",
        }
        command = [sys.executable, "-c", JOB, tmp_path]
        ran = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=120)
        server.shutdown()
    assert ran.returncode == 0, ran.stderr
    assert ("could not start" in ran.stderr) == (not starts), ran.stderr
