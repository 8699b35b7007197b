"""The parts that the tasks' commands share: starting a run or opening a model from flags, and formatting results."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from absl import flags
from ml_collections import ConfigDict

from common import cluster
from common.cli import command, config_flags
from common.cluster.schedulers import Membership
from common.cluster.stopping import StopRequest
from common.data.findings import Findings
from common.hardware import accelerators
from common.io.console import count
from common.io.errors import DONE, REFUSED, BadFile, Refusal

if TYPE_CHECKING:
    from common.hardware.devices import Hardware
    from common.training.evaluation.trained import Build, Trained
    from common.training.fit import MakeTask

_LISTED_PROBLEMS = 100


def train(
    values: flags.FlagValues,
    configure: Callable[[], ConfigDict],
    make_task: "MakeTask",
    epilogue: Callable[[ConfigDict, "Hardware"], str] | None = None,
) -> command.Outcome:
    """Runs a training command. `configure()` reads the config from the flags.

    `epilogue(config, hardware)` returns more text for a finished run to print.
    """
    if "target" in values and values.target is not None:
        from common.training.dry_run import rehearse

        return rehearse(values.target, configure, make_task, values.hlo_file)
    if "hlo_file" in values and values.hlo_file:
        raise Refusal("--hlo_file writes what --target compiles. Add --target, as in --target=h100.")

    def report(status: int, cause: str) -> None:
        command.show(command.failure(status, cause), values.json)

    with StopRequest() as stop:
        # The processes meet first, so that whatever one of them refuses, all hear of it.
        member = _membership(values)
        if member:
            cluster.join(member, values.cluster_timeout, report)
        config = configure()
        from common.training import fit

        allow_change = values.allow_config_change
        ending = fit.train(config, make_task, stop, allow_config_change=allow_change, dry_run=values.dry_run)
        outcome = ending.outcome
        if epilogue and outcome.data.get("finished") and cluster.is_leader():
            texts = [outcome.text, epilogue(config, ending.hardware)]
            return outcome._replace(text="\n".join(text for text in texts if text))
        return outcome


def load(values: flags.FlagValues, task: str, build: "Build") -> "Trained":
    """`common.load` for a command that has called `define_model_flags`: `--model`, on the devices that they choose."""
    from common.training.evaluation.trained import Trained

    return Trained(values.model, task, build, config_flags.start_hardware(values))


def _membership(values: flags.FlagValues) -> Membership | None:
    """This process's place in the job, from the flags or else the scheduler. None if it runs alone."""
    address = values.coordinator_address
    size = values.num_processes
    rank = values.process_id
    if size == 1:
        return None
    if None not in (address, size, rank):
        return Membership("flags", rank, size, address)
    found = accelerators.membership(values.platform or "auto")
    if size is None and rank is None:
        if found:
            return found._replace(address=address) if address else found
        if address is None:
            return None
    raise Refusal("give all of --coordinator_address, --num_processes and --process_id, or none of them.")


def checked(findings: Findings, lines: list[str]) -> command.Outcome:
    """The outcome of a `check` command: the report, and status 2 where training would refuse."""
    listed = [f"  {finding}" for finding in findings.problems[:_LISTED_PROBLEMS]]
    unlisted = len(findings.problems) - len(listed)
    if unlisted:
        listed.append(f"  and {unlisted:,} more, which --json lists.")
    text = [*lines, f"Usable: {findings.usable:,}", *findings.summary()]
    if len(findings.problems) > 1:
        text += ["Each one left out:", *listed]
    if findings.refusals:
        return command.Outcome(findings.to_json(), "\n".join(text), REFUSED, findings.refusals[0])
    return command.Outcome(findings.to_json(), "\n".join(text), DONE)


def each_file(data: dict[str, Any], lines: list[str], faults: list[BadFile]) -> command.Outcome:
    """The outcome of a command that went on past the files that it couldn't read."""
    if not faults:
        return command.Outcome(data, "\n".join(lines))
    headline = f"{len(faults):,} of {count(len(faults) + len(lines), 'file')} can't be read."
    return command.Outcome(data, "\n".join(lines), REFUSED, "\n  ".join([headline, *map(str, faults)]))
