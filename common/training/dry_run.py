"""`--target`: every check of a run, with its steps compiled for another machine. It writes no workdir."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ml_collections import ConfigDict

from common.config.pieces import blaming
from common.config.values import pieces_in
from common.data.examples import ExampleIndex
from common.hardware import deviceless, hlo
from common.hardware.capacity import Room, format_size
from common.hardware.targets import Gpu, Target, parse_target
from common.io.console import log
from common.io.files import claim_output, writing_in
from common.io.outcome import Outcome

if TYPE_CHECKING:
    from common.task import Task
    from common.training.memory import Fit

MakeTask = Callable[[ConfigDict, ExampleIndex], "Task"]


def rehearse(name: str, configure: Callable[[], ConfigDict], make_task: MakeTask, hlo_file: str | None) -> Outcome:
    target = parse_target(name)
    if hlo_file:
        claim_output(Path(hlo_file).expanduser(), [], "--hlo_file")
    with deviceless.cpu_only(target):
        if isinstance(target.chip, Gpu):
            from common.hardware.devices import set_gpu_compiler_flags

            set_gpu_compiler_flags(deterministic=False)  # A recipe that makes a JAX array has XLA read its flags.
        config = configure()
        with blaming(pieces_in(config).values()):
            fit, module = _plan(target, config, make_task)
    if hlo_file:
        with writing_in(Path(hlo_file).parent, "--hlo_file"):
            Path(hlo_file).expanduser().write_text(module)
    facts: dict[str, Any] = {
        "name": target.name,
        "peak_bytes": fit.peak,
        "memory_bytes": target.memory_bytes,
        "micro_batches": fit.plan.micro_batches,
        "remat": fit.plan.remat,
        "sharding": fit.plan.sharding,
        "spare_bytes": fit.room.size - fit.need,
    }
    if isinstance(target.chip, Gpu):
        facts["launches"] = hlo.launches(module)
    return Outcome({"dry_run": True, "memory": fit.to_json(), "target": facts}, _verdict(target, fit, facts))


def _plan(target: Target, config: ConfigDict, make_task: MakeTask) -> tuple["Fit", str]:
    """The memory plan, and the optimised HLO of its largest train step."""
    import jax
    import numpy as np

    from common.hardware.devices import GPU_POOL, choose_numerics, set_gpu_compiler_flags
    from common.runs.logs import tracking
    from common.training import memory, start, trial
    from common.training.memory.layout import Layout
    from common.training.program import Program

    tracking.require_wandb(config)
    if config.loader.workers:
        trial.require_picklable(pieces_in(config))
    if isinstance(target.chip, Gpu):
        set_gpu_compiler_flags(config.deterministic)
    hardware = choose_numerics(deviceless.devices_of(target), config.precision)
    hardware = hardware._replace(reason=f"Compiling for --target={target.name}.")
    if config.batch_per_device:
        config.update(batch_size=config.batch_size * target.chips, batch_per_device=False)
    task = make_task(config, ExampleIndex())
    program = Program(task, config, hardware)
    log.info("\n".join(program.summary(task.findings.summary())))

    pool = target.memory_bytes * (GPU_POOL if isinstance(target.chip, Gpu) else 1)
    room = Room(int(memory.HEADROOM * pool), f"one {target.chip.name}, less a margin")
    if config.init_from_pretrained_model:
        most_sharded = Layout(hardware.devices, "weights" if target.chips > 1 else "none")
        memory.Planner(task, config, hardware, program.shapes, room, most_sharded)  # Refuses before any is read.
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), program.network.shapes)
    start.warm_start(task, program.network, zeros, config.init_from_pretrained_model)  # Refuses what doesn't fit.

    largest: dict[tuple[bool, int], Any] = {}

    def compile_step(remat: bool, batch: Any) -> Any:
        compiled = program.train_step(remat).lower(program.shapes, batch).compile()
        plan = remat, batch.real.shape[1]
        largest[plan] = max(largest.get(plan, compiled), compiled, key=memory.step_bytes)
        return compiled

    def attempt(layout: Layout, is_last: bool) -> "Fit":
        planner = memory.Planner(task, config, hardware, program.shapes, room, layout, advises=is_last)
        program.lay_out(layout)
        largest.clear()
        return planner.fit(compile_step, lambda batch: program.evaluator.compile(program.shapes.weights, batch), None)

    fit = memory.least_sharded(attempt, config, hardware.devices)
    return fit, largest[fit.plan.remat, fit.plan.micro_batches].as_text()


def _verdict(target: Target, fit: "Fit", facts: dict[str, Any]) -> str:
    lines = [
        f"It fits on {target.name}, with {format_size(facts['spare_bytes'])} to spare on each device.",
        f"The compiler's peak is {format_size(fit.peak)}, of {format_size(target.memory_bytes)}.",
    ]
    margin = format_size(target.memory_bytes - fit.room.size)
    if isinstance(target.chip, Gpu):
        lines.append(f"That leaves out cuDNN's workspaces, autotuning and NCCL's buffers, so {margin} is kept back.")
        lines.append(f"A train step launches about {facts['launches']:,} kernels.")
    else:
        lines.append("That may leave out scratch space, but the TPU compiler refuses a step that is too large.")
        lines.append(f"A margin of {margin} is kept back.")
    return "\n".join(
        [*lines, "Only the largest shapes were compiled. Nothing was run, and the host's memory was not checked."]
    )
