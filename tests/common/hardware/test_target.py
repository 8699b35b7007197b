"""--target and failures to compile, with the CPU's devices standing in. test_compilers.py has the real compilers."""

import functools
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest
from jax.experimental import topologies

from common.cluster import schedulers
from common.hardware import deviceless, hlo
from common.training import memory
from tests import toy


@pytest.fixture
def stand_in(monkeypatch):
    """Makes --target=v5ex4 compile for the CPU. It is filled with the environment that libtpu would have seen."""
    seen = {}

    def topology(name, platform):
        seen.update(os.environ, topology=name)
        return SimpleNamespace(devices=jax.devices())

    monkeypatch.setattr(deviceless, "has_compiler", lambda chip: True)
    monkeypatch.setattr(topologies, "get_topology_desc", topology)
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    return seen


def test_it_plans_as_a_dry_run_does_and_writes_no_workdir(toy_train, stand_in, tmp_path):
    result = toy_train("--target=v5ex4", "--json", f"--hlo_file={tmp_path}/new/step.hlo").json
    assert not (tmp_path / "run").exists()
    assert "ENTRY" in (tmp_path / "new/step.hlo").read_text()
    assert result["memory"]["need"] == toy_train("--dry_run", "--json").json["memory"]["need"]
    target = result["target"]
    assert 0 < target["peak_bytes"] < result["memory"]["need"]
    assert target["memory_bytes"] == 15.75 * 2**30
    assert target["spare_bytes"] < 0.9 * target["memory_bytes"]
    assert (target["name"], target["micro_batches"], target["remat"]) == ("v5ex4", 1, False)


def test_the_plan_is_made_against_the_chips_memory(toy_train, stand_in, monkeypatch):
    sizes = iter([16 * 2**30, 2**30, 2**20])  # The step as it is, the step with remat, and evaluation.
    monkeypatch.setattr(memory, "step_bytes", functools.cache(lambda compiled: next(sizes)))
    target = toy_train("--target=v5ex4", "--json").json["target"]
    assert (target["peak_bytes"], target["remat"]) == (2**30, True)


def test_a_step_that_fits_only_when_sharded_is_planned_so(toy_train, stand_in, monkeypatch):
    monkeypatch.setattr(memory, "step_bytes", lambda compiled: 2**30 if "all-gather" in compiled.as_text() else 2**40)
    assert toy_train("--target=v5ex4", "--json").json["target"]["sharding"] == "optimizer"


def test_a_job_that_cannot_fit_is_refused(toy_train, stand_in, monkeypatch):
    monkeypatch.setattr(memory, "step_bytes", lambda compiled: 15 * 2**30)  # Within the chip, but not the margin.
    assert "one TPU v5e, less a margin" in toy_train("--target=v5ex4", status=2).err


def test_nothing_asks_for_a_cloud_machine_or_joins_a_cluster(toy_train, stand_in, monkeypatch):
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "first,second")
    monkeypatch.setattr(schedulers, "detect", lambda: pytest.fail("it looked for a cluster"))
    toy_train("--target=v5ex4")
    assert stand_in["topology"] == "v5e:2x2"
    assert stand_in["TPU_SKIP_MDS_QUERY"] == "1"
    assert stand_in["TPU_WORKER_HOSTNAMES"] == "localhost"
    assert stand_in["JAX_PLATFORMS"] == "cpu"


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--target=h101", "t4, l4, a100, a100-80gb, h100, h200, v5e"),
        ("--target=", "t4, l4"),
        ("--target=h100x", "t4, l4"),
        ("--target=h100x0", "a count from 1"),
        ("--target=v5ex3", "1, 4, 8"),
        ("--target=h100", "make compiler-cuda"),
        ("--target=v5e", "pip install 'jax[tpu]=="),
        ("--hlo_file=step.hlo", "Add --target"),
    ],
)
def test_refusals(toy_train, monkeypatch, flag, message):
    monkeypatch.setattr(deviceless, "has_compiler", lambda chip: False)
    assert message in toy_train(flag, status=2).err


def test_a_step_that_fails_to_compile_is_refused_before_step_1(toy_train, monkeypatch, tmp_path):
    def infer(self, model, rows, mode):
        return {"y": jax.ffi.ffi_call("no_such_kernel", rows["y"])(rows["y"])}

    monkeypatch.setattr(toy.Scorer, "infer", infer)
    message = toy_train(status=2).err
    assert "could not compile evaluation for the CPU" in message
    assert "no_such_kernel" in message
    assert not toy.saved_steps(tmp_path / "run")


@pytest.mark.parametrize(("crash", "name"), [("os.abort()", "SIGABRT"), ("ctypes.string_at(0)", "SIGSEGV")])
def test_a_compiler_that_crashes_is_refused_too(tmp_path, crash, name):
    program = f"""
import ctypes, os, sys, jax
from common.cli import command
from tests import toy
jax.stages.Lowered.compile = lambda self: {crash}
sys.exit(command.run(toy.train.main, toy.train.FLAGS, ""))
"""
    command = [sys.executable, "-c", program, f"--workdir={tmp_path}/run", "--json"]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert ran.returncode == 2
    assert f"the train step for the CPU: the compiler crashed with {name}" in json.loads(ran.stdout)["error"]
    assert not (tmp_path / "run/lock.json").exists()


@pytest.mark.parametrize("sharding", ["none", "optimizer", "weights"])
def test_shapes_that_were_compiled_ahead_are_not_compiled_again(toy_train, monkeypatch, sharding):
    fit = memory.Planner.fit
    names = []
    compile_module = jax._src.compiler.compile_or_get_cached

    def spy(backend, module, *rest):
        names.append(str(module.operation.attributes["sym_name"]))
        return compile_module(backend, module, *rest)

    def as_on_an_accelerator(self, *arguments):
        result = fit(self, *arguments)
        self.compile_every_shape(result.plan)
        names.append("planned")
        return result

    monkeypatch.setattr(memory.Planner, "fit", as_on_an_accelerator)
    monkeypatch.setattr(jax._src.compiler, "compile_or_get_cached", spy)
    toy_train(f"--config.sharding={sharding}")
    planned = names.index("planned")
    assert names[planned - 1] not in names[planned:]
    assert not [name for name in names[planned:] if "train_step" in name]


def test_launches_of_a_worked_module():
    module = """HloModule step
%fused (p: f32[]) -> f32[] {
  %p = f32[] parameter(0)
  ROOT %inside = f32[] negate(%p)
}
%turn (p: (f32[], s32[])) -> (f32[], s32[]) {
  %p = (f32[], s32[]) parameter(0)
  %x = f32[] get-tuple-element(%p), index=0
  %one = f32[] fusion(%x), kind=kLoop, calls=%fused
  %two = f32[] custom-call(%one), custom_call_target="__cublas$gemm"
  ROOT %out = (f32[], s32[]) tuple(%two, %n)
}
ENTRY %main (p: f32[]) -> f32[] {
  %p = f32[] parameter(0)
  %ten = (f32[], s32[]) while(%t), condition=%more, body=%turn, backend_config={"known_trip_count":{"n":"10"}}
  %some = (f32[], s32[]) while(%ten), condition=%more, body=%turn
  %either = f32[] conditional(%b, %p, %p), branch_computations={%fused, %turn}
  ROOT %last = f32[] all-reduce(%either), to_apply=%fused
}"""
    assert hlo.launches(module) == 10 * 2 + 2 + 2 + 1
