"""The steps of overlapping classes, at a working resolution, go through the real CUDA and TPU compilers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.segmentation import tiny

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(("kind", "target"), [("cuda", "h100x2"), ("tpu", "v5ex4")])
def test_overlapping_classes_compile(kind, target, class_folders, tmp_path):
    compiler = ROOT / ".compilers" / kind
    if not compiler.is_dir():
        excused = kind == "tpu" and os.environ.get("KEEL_NO_LIBTPU")
        (pytest.fail if os.environ.get("CI") and not excused else pytest.skip)(f"run make compiler-{kind}")
    fields = "model.name=mlp", "model.auxiliary=0.4", "loss.dice=1", "loss.balance=mild", "resolution.scale=0.5"
    flags = [f"--config={tiny.__file__}", f"--dataset_path={class_folders}", "--multi_label", f"--target={target}"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    ran = subprocess.run(
        [sys.executable, "-m", "segmentation.train", *flags, *(f"--config.{field}" for field in fields), "--json"],
        cwd=tmp_path,
        env=env | {"PYTHONPATH": f"{ROOT}:{compiler}"},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stderr
    assert "which may overlap" in ran.stderr
    facts = json.loads(ran.stdout)["target"]
    assert facts["name"] == target and 0 < facts["peak_bytes"] < facts["memory_bytes"]
