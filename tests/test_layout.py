"""The rules of the code's layout."""

import ast
import collections
import subprocess
import sys
from pathlib import Path

import pytest

from common import compat

ROOT = Path(__file__).parent.parent
PACKAGES = ["asr", "common", "configs", "segmentation"]
ORDER = {
    "common": "cli training reporting exporting task runs data hardware cluster config layers ops io",
    "asr": "cli task config demo serving inference pretrained unpaired metrics data decoding loss models augment "
    "corpus audio text",
    "segmentation": "cli task auto demo inference pretrained unlabelled metrics data loss models datasets "
    "augment images",
}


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


def modules_imported(file):
    """Keel's own, with each name after `import` taken for a submodule where there is one."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if is_module(inner) or inner in compat.MODULES else node.module


def is_module(name):
    path = ROOT.joinpath(*name.split("."))
    return path.with_suffix(".py").is_file() or (path / "__init__.py").is_file()


def sources(package):
    return [file for file in (ROOT / package).rglob("*.py") if "compat" not in file.parts[len(ROOT.parts) :]]


def place(package, parts):
    """In the order. The commands and `__init__.py` are above it all."""
    order = ORDER[package].split()
    name = parts[1].removesuffix(".py") if parts[1:] else ""
    return order.index(name) if name in order else -1


@pytest.mark.parametrize("package", ORDER)
def test_a_folder_imports_only_from_those_below_it(package):
    upwards = []
    for file in sources(package):
        parts = file.relative_to(ROOT).parts
        assert len(parts) == 2 or place(package, parts) >= 0, f"{file} is in a folder that has no place in the order"
        for name in modules_imported(file):
            if name.split(".")[0] == package and place(package, name.split(".")) < place(package, parts):
                upwards.append(f"{'/'.join(parts)} imports {name}")
    assert not upwards, "\n".join(upwards)


@pytest.mark.parametrize("package", ORDER)
def test_only_commands_know_of_flags(package):
    for file in sources(package):
        if place(package, file.relative_to(ROOT).parts) > 0:
            names = set(modules_imported(file))
            assert not [name for name in names if name.startswith(("absl", "common.cli"))], file


@pytest.mark.parametrize("package", ORDER)
def test_the_top_of_a_package_has_only_its_commands_and_its_task(package):
    for file in (ROOT / package).glob("*.py"):
        assert file.name in ("__init__.py", "task.py") or '__name__ == "__main__"' in file.read_text(), file


@pytest.mark.parametrize("package", ORDER)
def test_no_folder_is_crowded(package):
    counts = collections.Counter(file.parent for file in sources(package) if file.name != "__init__.py")
    del counts[ROOT / package]  # It has a file for each command, and the test above keeps all else out.
    assert max(counts.values()) <= 12, counts


@pytest.mark.parametrize("package", [*PACKAGES, "benchmarks", "examples"])
def test_nothing_uses_an_old_path(package):
    for file in sources(package):
        for name in modules_imported(file):
            assert name not in compat.MODULES or is_module(name), f"{file} imports {name}"
            assert ".compat" not in name or file == ROOT / package / "__init__.py", f"{file} imports {name}"


def test_only_sharding_calls_pmap():
    files = [file for package in PACKAGES for file in (ROOT / package).rglob("*.py")]
    assert [file.name for file in files if "jax.pmap(" in file.read_text()] == ["sharding.py"]


@pytest.mark.parametrize(
    "module",
    [f"asr.{name}" for name in ("train", "evaluate", "transcribe", "check", "align", "tune", "lm", "export", "prepare")]
    + ["asr.segment", "asr.score", "asr.serve"]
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
