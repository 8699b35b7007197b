"""From flags to a finished run: flags -> cluster -> config -> devices -> task -> the loop."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from absl import flags
from ml_collections import ConfigDict

from common import cluster
from common.cli import command
from common.cluster import schedulers
from common.cluster.stopping import StopRequest
from common.data.findings import Findings
from common.hardware import accelerators
from common.io.console import count
from common.io.errors import DONE, REFUSED, STOPPED_EARLY, BadFile, Refusal

if TYPE_CHECKING:
    from common.data.examples import ExampleIndex
    from common.hardware.devices import Hardware
    from common.task import Task
    from common.training.trainer import Trainer


def train(
    values: flags.FlagValues,
    configure: Callable[[], ConfigDict],
    make_task: Callable[[ConfigDict, "ExampleIndex"], "Task"],
    epilogue: Callable[[ConfigDict, "Hardware"], str] | None = None,
) -> command.Outcome:
    """`epilogue(config, hardware)` adds to what a finished run prints."""
    if "target" in values and values.target is not None:
        from common.training.dry_run import rehearse

        return rehearse(values.target, configure, make_task, values.hlo_file)
    if "hlo_file" in values and values.hlo_file:
        raise Refusal("--hlo_file writes what --target compiles. Add --target, as in --target=h100.")
    with StopRequest() as stop:
        # The processes meet first, so that whatever one of them refuses, all hear of it.
        if member := _membership(values):
            cluster.join(member, values.cluster_timeout, lambda *why: command.show(command.failure(*why), values.json))
        config = configure()
        from common.hardware import devices
        from common.runs import workdir
        from common.runs.logs import tracking, writers
        from common.training import trainer

        # The quick refusals come before the scan of the data, which can take minutes.
        tracking.require_wandb(config)
        hardware = devices.start(config.platform, config.precision, config.devices, config.deterministic)
        if config.batch_per_device:
            workdir.make_batch_global(config, len(hardware.devices))
        with workdir.Workdir(config, allow_change=values.allow_config_change) as folder:
            task = make_task(config, folder.examples)
            loop = trainer.Trainer(task, config, hardware, folder)
            if values.dry_run:
                data = {"dry_run": True, "workdir": config.workdir, "memory": loop.memory.to_json()}
                return command.Outcome(data, "Every check passed.")
            result = loop.run(stop)
            added = _finish(loop, hardware, stop) if result.finished else command.Outcome({}, "")
        cluster.gather(None)  # Each process keeps heeding signals until the leader has saved.

        data = {"workdir": config.workdir, "step": result.step, "finished": result.finished}
        data |= {"best_step": result.best_step, **result.metrics, **added.data}
        if not result.finished:
            text = f"Stopped and saved at step {result.step:,}. Run the same command again to go on."
            if not result.step:
                text = "Stopped before the first step. Run the same command again."
            return command.Outcome(data, text, STOPPED_EARLY)
        lines = [f"Trained for {count(result.step, 'step')}. The model is --model={config.workdir}"]
        if result.metrics:
            lines.append(f"Its best checkpoint is step {result.best_step:,}: {task.scorer.headline(result.metrics)}")
        lines.append(added.text)
        if cluster.is_leader():
            if (folder.path / workdir.REPORT).is_file():
                lines.append(f"Its report is {folder.path / workdir.REPORT}")
            if config.kpis:
                lines += writers.kpis(folder.path, len(hardware.devices))
            if epilogue:
                lines.append(epilogue(config, hardware))
        return command.Outcome(data, "\n".join(filter(None, lines)))


def _finish(loop: "Trainer", hardware: "Hardware", stop: StopRequest) -> command.Outcome:
    """The work that follows the last checkpoint: averaging, and then the task's own, such as tuning a decoder."""
    finish = getattr(loop.task, "finish", None)
    if not (finish or loop.config.average.best > 1):
        return command.Outcome({}, "")
    stop.heed_at_once()
    average = loop.score_average()
    added = finish(hardware) if finish else command.Outcome({}, "")
    lines = [line for line in (_averaged(loop.task, average), added.text) if line]
    loop.reporter.add(lines)
    data = {"average": average} if average else {}
    return command.Outcome(data | added.data, "\n".join(lines))


def _averaged(task: "Task", average: dict[str, Any]) -> str:
    if not average:
        return ""
    verdict = "That is the model." if average["used"] else "It is not used."
    return f"The mean of its {len(average['steps'])} best: {task.scorer.headline(average['metrics'])}. {verdict}"


def _membership(values: flags.FlagValues) -> schedulers.Membership | None:
    address, size, rank = values.coordinator_address, values.num_processes, values.process_id
    if size == 1:
        return None
    if None not in (address, size, rank):
        return schedulers.Membership("flags", rank, size, address)
    found = schedulers.detect()
    if found is None and values.platform in (None, "auto", "tpu") and accelerators.tpu_chips():
        found = schedulers.tpu_vm()
    if size is None and rank is None and (found or address is None):
        return found._replace(address=address) if found and address else found
    raise Refusal("give all of --coordinator_address, --num_processes and --process_id, or none of them.")


def checked(findings: Findings, lines: list[str]) -> command.Outcome:
    """The outcome of a `check` command: the report, and status 2 where training would refuse."""
    every = [f"  {finding}" for finding in findings.problems[:100]]
    if len(findings.problems) > len(every):
        every.append(f"  and {len(findings.problems) - len(every):,} more, which --json lists.")
    text = [*lines, f"Usable: {findings.usable:,}", *findings.summary()]
    if len(findings.problems) > 1:
        text += ["Each one left out:", *every]
    status = REFUSED if findings.refusals else DONE
    return command.Outcome(findings.to_json(), "\n".join(text), status, "".join(findings.refusals[:1]))


def each_file(data: dict[str, Any], lines: list[str], faults: list[BadFile]) -> command.Outcome:
    """The outcome of a command that went on past the files that it couldn't read."""
    if not faults:
        return command.Outcome(data, "\n".join(lines))
    headline = f"{len(faults):,} of {count(len(faults) + len(lines), 'file')} can't be read."
    return command.Outcome(data, "\n".join(lines), REFUSED, "\n  ".join([headline, *map(str, faults)]))
