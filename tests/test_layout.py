"""The rules of the code's layout."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = ["asr", "common", "configs", "segmentation"]


def imported(package):
    names = set()
    for file in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                names.add(node.module)
    assert names
    return {name.split(".")[0] for name in names}


@pytest.mark.parametrize("package", PACKAGES)
def test_no_package_imports_a_task_or_another_framework(package):
    assert not imported(package) & ({"asr", "segmentation", "torch", "tensorflow"} - {package})


def test_only_sharding_calls_pmap():
    files = [file for package in PACKAGES for file in (ROOT / package).rglob("*.py")]
    assert [file.name for file in files if "jax.pmap(" in file.read_text()] == ["sharding.py"]


@pytest.mark.parametrize(
    "module",
    [f"asr.{name}" for name in ("train", "evaluate", "transcribe", "check", "align", "tune", "lm", "export", "prepare")]
    + [f"segmentation.{name}" for name in ("train", "evaluate", "predict", "check", "export")]
    + ["common.report", "common.doctor"],
)
def test_help_shows_an_example_without_importing_jax(module):
    ran = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", module, "--help"], capture_output=True, text=True, cwd=ROOT
    )
    assert ran.returncode == 0
    assert f"python -m {module}" in ran.stdout and "--json" in ran.stdout
    assert "jaxlib" not in ran.stderr


def test_a_reader_that_closes_the_pipe_causes_no_traceback():
    program = "from common import command; input(); command.show(command.Outcome({}, 'text'), False)"
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, **pipes) as process:
        process.stdout.close()
        process.stdin.write(b"\n")
        process.stdin.close()
        assert process.stderr.read() == b"" and process.wait() == 0
