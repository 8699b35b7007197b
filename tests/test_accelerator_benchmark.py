"""The accelerator benchmark's budget and its file, with quick commands in the place of its measurements."""

import json
import sys

import psutil
import pytest

from benchmarks import accelerator
from benchmarks.budget import run_within


def python(program):
    return [sys.executable, "-c", program]


def printing(result):
    return python(f"print('a library speaks'); print({json.dumps(result)!r})")


def test_a_failure_is_recorded_and_the_rest_go_on():
    commands = {"raises": python("import absent"), "silent": python(""), "works": printing({"a": 1})}
    records = dict(run_within(commands, 60, at_once=2))
    assert records["raises"]["status"] == records["silent"]["status"] == "failed"
    assert "No module named 'absent'" in records["raises"]["error"]
    assert records["works"]["result"] == {"a": 1}


def test_at_the_deadline_a_command_is_killed_with_its_children_and_no_other_starts(tmp_path, monkeypatch):
    mark = tmp_path / "pid"
    hangs = ["sh", "-c", f"sleep 600 & echo $! > {mark}.new; mv {mark}.new {mark}; wait"]
    monkeypatch.setattr("benchmarks.budget.time.monotonic", lambda: 99 if mark.exists() else 0)
    records = dict(run_within({"hangs": hangs, "late": printing(1)}, 10))
    assert {name: record["status"] for name, record in records.items()} == {"hangs": "timed out"}
    left = [process for process in psutil.process_iter() if process.pid == int(mark.read_text())]
    _, alive = psutil.wait_procs(left, timeout=1)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


@pytest.fixture
def benchmark_with(keel, tmp_path, monkeypatch):
    def run(checks, timings, *flags, status=0):
        monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        monkeypatch.setattr(accelerator, "check_commands", lambda *_: checks)
        monkeypatch.setattr(accelerator, "timing_commands", lambda *_: timings)
        ran = keel(accelerator, "--platform=cpu", f"--output={tmp_path / 'out.json'}", *flags, status=status)
        return ran.out, json.loads((tmp_path / "out.json").read_text())

    return run


def test_the_file_has_each_result_before_the_next_part_starts(benchmark_with, tmp_path):
    checks = {"agreement/ds2/cpu": printing([[2, 4]]), "agreement/ds2/bfloat16": printing([[2, 4.2]])}
    timings = {
        "keel/ds2/bfloat16": printing({"step_seconds": 3}),
        "reads": python(f"import json; print(json.dumps(json.load(open({str(tmp_path / 'out.json')!r}))))"),
        "memory/ds2/bfloat16": printing({"predicted_bytes": 100, "peak_bytes": 110, "peak_before_steps": 20}),
    }
    text, data = benchmark_with(checks, timings)
    midway = data["parts"]["reads"]["result"]
    assert midway["checks"] == [{"model": "ds2", "precision": "bfloat16", "error": pytest.approx(0.05), "ok": True}]
    assert midway["timings"][0]["keel_seconds"] == 3
    assert midway["parts"]["memory/ds2/bfloat16"] == {"status": "not run"}
    assert data["memory"][0]["peak_over_predicted"] == pytest.approx(1.1)
    assert "Every check passed" in text


@pytest.mark.parametrize(
    ("checks", "flags", "fault"),
    [
        ({"agreement/ds2/cpu": printing([[2]]), "agreement/ds2/float32": printing([[2.1]])}, [], "DIFFERS"),
        ({"agreement/ds2/cpu": printing([[2]]), "agreement/ds2/float32": printing([[float("nan")]])}, [], "DIFFERS"),
        ({"resume/asr.train": printing({"identical": False})}, [], "DIFFERENTLY"),
        ({"resume/asr.train": printing({"identical": True})}, ["--minutes=0"], "not run"),
    ],
)
def test_a_check_that_differs_or_does_not_run_is_no_pass(benchmark_with, checks, flags, fault):
    text, _ = benchmark_with(checks, {}, *flags, status=1)
    assert fault in text and "passed" not in text


def test_without_pytorch_keel_is_still_timed(benchmark_with, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    timings = {"pytorch/ds2/float32": python("import absent"), "keel/ds2/float32": printing({"step_seconds": 3})}
    _, data = benchmark_with({}, timings)
    assert "not installed" in data["parts"]["pytorch/ds2/float32"]["error"]
    assert data["timings"][0]["keel_seconds"] == 3


def test_the_ratio_is_against_the_faster_peer():
    seconds = {"keel": 3, "pytorch_eager": 2, "pytorch": 6}
    records = {f"{side}/ds2/bfloat16": {"status": "ok", "result": {"step_seconds": s}} for side, s in seconds.items()}
    assert accelerator.summarise(records, "gpu")["timings"][0]["ratio"] == 1.5
