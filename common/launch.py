"""From flags to a finished run: flags -> config -> devices -> task -> the loop."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from absl import flags
from ml_collections import ConfigDict

from common import command
from common.config import BELOW_ONE, NOT_NEGATIVE, POSITIVE, SHARE, load_recipe, require, set_field
from common.console import log
from common.errors import BadFile, Refusal
from common.findings import Findings

if TYPE_CHECKING:
    from common.devices import Hardware
    from common.task import Task


class Short(NamedTuple):
    """A short flag for a config field."""

    field: str
    help: str
    repeats: bool = False


PLATFORM = {"platform": Short("platform", "auto, cpu, gpu or tpu.")}
DATA_ROOT = {"data_root": Short("data.root", "Where to find files listed under another machine's paths.")}
TRAINING = {
    "workdir": Short("workdir", "Where the run is kept; by default runs/<recipe>. Run again to resume."),
    **PLATFORM,
    "batch_size": Short("batch_size", "Examples in one update, over all devices."),
    "total_step": Short("total_step", "The run's length in updates, in place of the recipe's."),
    "num_epoch": Short("num_epoch", "The run's length in passes over the data, in place of the recipe's."),
    "learning_rate": Short("learning_rate", "The peak learning rate."),
    "seed": Short("seed", "Decides the first weights, the order of the data and the augmentation."),
    "init_from_pretrained_model": Short("init_from_pretrained_model", "Start from this model's weights."),
    "max_minutes": Short("max_minutes", "Save and exit with status 75 after this long."),
    **DATA_ROOT,
}

_RULES = {
    **dict.fromkeys(["batch_size", "micro_batches", "learning_rate", "keep_checkpoints"], POSITIVE),
    **dict.fromkeys(["total_step", "num_epoch", "min_step", "max_minutes"], NOT_NEGATIVE),
    **dict.fromkeys(["log_every", "eval_every", "checkpoint_every"], NOT_NEGATIVE),
    **dict.fromkeys(["optimizer.weight_decay", "optimizer.clip_norm", "schedule.power"], NOT_NEGATIVE),
    **dict.fromkeys(["optimizer.momentum", "optimizer.beta2", "schedule.warmup"], BELOW_ONE),
    **dict.fromkeys(["schedule.final", "data.max_unusable"], SHARE),
    **dict.fromkeys(["max_skipped_steps", "loader.threads", "loader.prefetch"], POSITIVE),
    "data.dev_fraction": BELOW_ONE,
    "seed": (lambda seed: 0 <= seed < 2**31, "from 0 to 2147483647"),
}


class ConfigFlags:
    """Defines `--config`, `--config.any.field` and a command's short flags, and reads them back."""

    def __init__(self, values: flags.FlagValues, task: str, recipe: str, shorts: Mapping[str, Short]) -> None:
        self._values, self._task, self._shorts = values, task, shorts
        help = "The recipe, as FILE[:variant]. Change any field with --config.name=value."
        flags.DEFINE_string("config", recipe, help, flag_values=values)
        for name, short in shorts.items():
            if short.repeats:
                flags.DEFINE_multi_string(name, None, short.help, flag_values=values)
            else:
                flags.DEFINE_string(name, None, short.help, flag_values=values)

    def read(self) -> ConfigDict:
        config = load_recipe(self._values.config)
        if config.task != self._task:
            raise Refusal(
                f"{self._values.config} is a recipe for {config.task or 'no task'}, not {self._task}."
            )
        given = self._given()
        if given.keys() & {"total_step", "num_epoch"}:
            config.update(total_step=0, num_epoch=0, min_step=0)
        for name, value in given.items():
            set_field(config, name, value)
        require(config, _RULES)
        if not (config.total_step or config.num_epoch):
            raise Refusal("the run has no length. Give --total_step or --num_epoch a value above 0.")
        if config.total_step and "num_epoch" in given:
            log.warning("--total_step sets the length, so --num_epoch has no effect.")
        if config.micro_batches > config.batch_size:
            raise Refusal(f"config.micro_batches must be at most the batch size, {config.batch_size}.")
        return config

    def _given(self) -> dict[str, Any]:
        given = {}
        for name in self._values:
            value = self._values[name].value
            if value is not None and name.startswith(command.FIELD_PREFIX):
                given[name.removeprefix(command.FIELD_PREFIX)] = value
        for name, short in self._shorts.items():
            if (value := self._values[name].value) is not None:
                if given.setdefault(short.field, value) != value:
                    raise Refusal(f"--{name} and --config.{short.field} set the same field. Give only one.")
        return given


def define_training_flags(
    values: flags.FlagValues, task: str, recipe: str, shorts: Mapping[str, Short]
) -> ConfigFlags:
    config_flags = ConfigFlags(values, task, recipe, {**shorts, **TRAINING})
    flags.DEFINE_bool("dry_run", False, "Make every check, and take no step.", flag_values=values)
    flags.DEFINE_bool(
        "allow_config_change", False, "Resume the workdir with other settings or data.", flag_values=values
    )
    return config_flags


def define_model_flags(values: flags.FlagValues) -> None:
    """The flags of a command that uses a trained model."""
    help = "A workdir D: its best checkpoint, or D:last, or D:STEP."
    flags.DEFINE_string("model", None, help, required=True, flag_values=values)
    flags.DEFINE_string("platform", "auto", PLATFORM["platform"].help, flag_values=values)


def train(
    config: ConfigDict,
    values: flags.FlagValues,
    make_task: Callable[[ConfigDict], "Task"],
    epilogue: Callable[[str, "Hardware"], str] | None = None,
) -> command.Outcome:
    """`epilogue(workdir, hardware)` adds to what a finished run prints."""
    from common import devices, trainer, workdir

    # The quick refusals come before the scan of the data, which can take minutes.
    run = workdir.Workdir(config, allow_change=values.allow_config_change)
    hardware = devices.start(config.platform, config.precision)
    loop = trainer.Trainer(make_task(config), config, hardware, run)
    if values.dry_run:
        loop.rehearse()
        return command.Outcome({"dry_run": True, "workdir": config.workdir}, "Every check passed.")
    result = loop.run()
    data = {"workdir": config.workdir, "step": result.step, "finished": result.finished, **result.metrics}
    if not result.finished:
        text = f"Stopped and saved at step {result.step:,}. Run the same command again to go on."
        return command.Outcome(data, text, command.STOPPED_EARLY)
    return command.Outcome(
        data, result.text + (f"\n{epilogue(config.workdir, hardware)}" if epilogue else "")
    )


def checked(findings: Findings, lines: list[str]) -> command.Outcome:
    """The outcome of a `check` command: the report, and status 2 where training would refuse."""
    every = [f"  {finding}" for finding in findings.problems[:100]]
    if len(findings.problems) > len(every):
        every.append(f"  and {len(findings.problems) - len(every):,} more, which --json lists.")
    text = [*lines, f"Usable: {findings.usable:,}", *findings.summary()]
    if len(findings.problems) > 1:
        text += ["Each one left out:", *every]
    status = command.REFUSED if findings.refusals else command.DONE
    return command.Outcome(findings.to_json(), "\n".join(text), status, "".join(findings.refusals[:1]))


def each_file(data: dict[str, Any], lines: list[str], faults: list[BadFile]) -> command.Outcome:
    """The outcome of a command that went on past the files that it couldn't read."""
    if not faults:
        return command.Outcome(data, "\n".join(lines))
    error = "\n  ".join(
        [f"{len(faults):,} of {len(faults) + len(lines):,} files can't be read.", *map(str, faults)]
    )
    return command.Outcome(data, "\n".join(lines), command.REFUSED, error)
