"""The steps of overlapping classes, at a working resolution, go through the real CUDA and TPU compilers."""

import json
import subprocess
import sys

import pytest

from tests.segmentation import tiny


@pytest.mark.parametrize(("kind", "target"), [("cuda", "h100x2"), ("tpu", "v5ex4")])
def test_overlapping_classes_compile(kind, target, class_folders, compiler_env, tmp_path):
    fields = "model.name=mlp", "model.auxiliary=0.4", "loss.dice=1", "loss.balance=mild", "resolution.scale=0.5"
    flags = [f"--config={tiny.__file__}", f"--dataset_path={class_folders}", "--multi_label", f"--target={target}"]
    ran = subprocess.run(
        [sys.executable, "-m", "segmentation.train", *flags, *(f"--config.{field}" for field in fields), "--json"],
        cwd=tmp_path,
        env=compiler_env(kind),
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stderr
    assert "which may overlap" in ran.stderr
    facts = json.loads(ran.stdout)["target"]
    assert facts["name"] == target and 0 < facts["peak_bytes"] < facts["memory_bytes"]
