"""A small step of each family goes through the real CUDA and TPU compilers, which `make compilers` installs."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import matrix
from benchmarks.matrix import Row

ROOT = Path(__file__).parent.parent
SHORT = "batch_size=4 data.max_duration=2.3"
TRANSFORMER = "model.layers=2 model.width=32 model.heads=2 model.hidden=64"
EVERY_PART = "model.name=tests.every_conformer:EveryConformer model.attention=relative"
LORA = "lora.rank=2 lora.whole=backbone.embedding"
VIT = "model.vit.layers=1 model.width=32 model.detail=0 freeze="
RELATIVES = f"{matrix.WAVLM} model.adapter_width=4"  # The layers that WavLM and MMS add.
RECURRENT = f"{SHORT} model.rnn_layers=1 model.rnn_width=32 model.conv_channels=8"
ONE_DIRECTION = "model.name=streaming_deepspeech2 features.convention=causal"
SMALL = {
    "ds2": Row("ds2.py", "h100x8", "auto", RECURRENT),
    "conformer": Row("conformer.py:streaming", "l4", "auto", f"{SHORT} {TRANSFORMER} {EVERY_PART} remat=true"),
    "wav2vec2": Row("wav2vec2.py", "t4", "auto", f"{SHORT} {TRANSFORMER} model.position_groups=2 {RELATIVES}"),
    "hybrid": Row("semi_an4.py:pseudo", "h100", "auto", f"{RECURRENT} {ONE_DIRECTION} micro_batches=2"),
    "resnet": Row("deeplab.py", "h100x8", "auto"),
    "xception": Row("deeplab_cityscapes.py", "a100", "auto", "augment.crop_size=65"),
    "dinov2": Row("semi_camvid.py", "h100", "auto", f"{VIT} {LORA} layer_decay.rate=0.8"),
}


def run_module(env, folder, *arguments):
    """Runs a module, with `--json`."""
    command = [sys.executable, "-m", *arguments, "--json"]
    ran = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return ran


def compiled(row, env, folder):
    """The JSON's `target`, the log, and the optimised module."""
    ran = run_module(env, folder, *matrix.command_of(row, folder), "--hlo_file=step.hlo")
    assert not (folder / "runs").exists()
    return json.loads(ran.stdout)["target"], ran.stderr, (folder / "step.hlo").read_text()


@pytest.mark.parametrize("family", matrix.FAMILIES)
def test_each_family_compiles_for_a_gpu(family, compiler_env, tmp_path):
    row = SMALL[family]
    target, log, module = compiled(row, compiler_env("cuda"), tmp_path)
    assert target["name"] == row.target
    assert 0 < target["peak_bytes"] < target["memory_bytes"]
    assert target["launches"] > 100
    assert "__cudnn$conv" in module
    assert "__cublas" in module and "gemm_fusion_dot" not in module
    assert ("all-reduce" in module) == row.target.endswith("x8")
    # A CPU's fence has two branches. Choosing by platform leaves one, which XLA keeps around a collective.
    assert not re.search(r"branch_computations=\{[^}]*,|true_computation=", module), "a CPU's fence reached the GPU"
    has_bfloat16 = row.target != "t4"
    assert ("bfloat16" in log) == ("bf16[" in module) == has_bfloat16


@pytest.mark.parametrize("family", ["ds2", "conformer", "hybrid"])
def test_a_step_compiles_for_a_tpu(family, compiler_env, tmp_path):
    target, log, module = compiled(SMALL[family]._replace(target="v5ex4"), compiler_env("tpu"), tmp_path)
    assert "4 TPU devices" in log
    assert "all-reduce" in module
    assert "launches" not in target


@pytest.mark.parametrize(("kind", "target"), [("cuda", "h100"), ("tpu", "v5ex4")])
def test_the_streaming_steps_compile(kind, target, compiler_env, tmp_path):
    recipes = "--recipe=configs/conformer.py:streaming", "--recipe=configs/ds2.py:streaming"
    ran = run_module(compiler_env(kind), tmp_path, "benchmarks.streaming", f"--target={target}", *recipes)
    steps = json.loads(ran.stdout)
    assert len(steps["steps"]) == 2
    for step in steps["steps"]:
        assert step["peak_bytes"] > step["rows"] * step["cache_bytes"] > 0
        if kind == "cuda":
            assert 20 < step["launches"] < 1000


def test_the_matrix_has_every_recipe_and_variant():
    recipes = matrix.recipes()
    assert {name.partition(":")[0] for name in recipes} == {
        path.name for path in (ROOT / "configs").glob("*.py") if path.stem not in ("__init__", "base")
    }
    assert {"ds2.py:large", "semi_an4.py:pseudo", "conformer_librispeech.py:cr"} <= set(recipes)
    assert "ds2_an4.py:large" not in recipes
