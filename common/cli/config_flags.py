"""The flags that commands share, and how they become a config."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from absl import flags
from ml_collections import ConfigDict

from common.cli import command
from common.config import trust
from common.config.values import (
    BELOW_ONE,
    NOT_NEGATIVE,
    POSITIVE,
    SHARE,
    Rule,
    load_recipe,
    parse_as,
    require,
    set_field,
)
from common.hardware.capacity import parse_size
from common.io.console import log
from common.io.errors import Refusal

if TYPE_CHECKING:
    from common.hardware.devices import Hardware


class Short(NamedTuple):
    """A short flag for a config field."""

    field: str
    help: str
    define: Callable[..., Any] = flags.DEFINE_string  # Text is read as the type that the field has.


class Old(NamedTuple):
    """A flag of a trainer that Keel replaces, where it is more than another name for a field."""

    kind: type  # Of its value: bool or int.
    fields: Callable[[Any], dict[str, Any]]  # What a value sets. Where that is nothing, `help` is printed as a note.
    help: str
    define: Callable[..., Any] = flags.DEFINE_string  # Paddle's took `--use_gpu True` too.


def unused(why: str) -> Old:
    return Old(bool, lambda _: {}, why)


Flags = Mapping[str, Short | Old]


class Given(NamedTuple):
    flag: str  # As it was typed.
    value: Any


DATA_ROOT = {"data_root": Short("data.root", "Where to find files listed under another machine's paths.")}
_HARDWARE = {
    "platform": Short("platform", "auto, cpu, gpu or tpu."),
    "devices": Short("devices", "Which of the visible devices to use, as 0,2; by default all."),
}
_TRAINING: Flags = {
    "workdir": Short("workdir", "A folder or gs:// address; by default runs/<recipe>. Run again to resume."),
    "batch_size": Short("batch_size", "Examples in one update, over all devices."),
    "total_step": Short("total_step", "The run's length in updates, in place of the recipe's."),
    "num_epoch": Short("num_epoch", "The run's length in passes over the data, in place of the recipe's."),
    "learning_rate": Short("learning_rate", "The peak learning rate."),
    "seed": Short("seed", "Decides the first weights, the order of the data and the augmentation."),
    "init_from_pretrained_model": Short("init_from_pretrained_model", "Start from this model's weights."),
    "freeze": Short("freeze", "Layers to leave as they are, as convs,rnns.0 or backbone."),
    "memory_limit": Short("memory_limit", "The most that a step may take on one device, as 4GiB."),
    "max_minutes": Short("max_minutes", "Save and exit with status 75 after this long."),
    "profile": Short("profile", "Write a trace of five steps to profile/ in the workdir.", flags.DEFINE_bool),
    "deterministic": Short("deterministic", "Make a GPU's results repeat bit for bit.", flags.DEFINE_bool),
    "wandb_project": Short("wandb.project", "Also log to this Weights & Biases project."),
    **_HARDWARE,
    **DATA_ROOT,
    "use_gpu": Old(
        bool,
        lambda use: {} if use else {"platform": "cpu"},
        "True takes an accelerator if there is one, and --platform=gpu insists on it.",
    ),
}

_RULES: dict[str, Rule] = {
    **dict.fromkeys(
        ["batch_size", "micro_batches", "learning_rate", "keep_checkpoints", "average.best", "slow.rate"], POSITIVE
    ),
    **dict.fromkeys(["total_step", "num_epoch", "min_step", "max_minutes", "data.outage_seconds"], NOT_NEGATIVE),
    **dict.fromkeys(["log_every", "eval_every", "checkpoint_every", "checkpoint_minutes"], NOT_NEGATIVE),
    **dict.fromkeys(["eval_epochs", "checkpoint_epochs", "schedule.power", "schedule.period"], NOT_NEGATIVE),
    **dict.fromkeys(["optimizer.weight_decay", "optimizer.clip_norm", "optimizer.clip_value"], NOT_NEGATIVE),
    **dict.fromkeys(["optimizer.momentum", "optimizer.beta2", "schedule.warmup", "average.ema"], BELOW_ONE),
    **dict.fromkeys(["schedule.final", "schedule.factor", "data.max_unusable"], SHARE),
    **dict.fromkeys(["max_skipped_steps", "loader.threads", "loader.prefetch"], POSITIVE),
    "loader.workers": (lambda workers: workers >= -1, "0 or more, or -1 to choose"),
    "data.dev_fraction": BELOW_ONE,
    "seed": (lambda seed: 0 <= seed < 2**31, "from 0 to 2147483647"),
    "workdir": (bool, "a folder"),
    "memory_limit": (lambda text: not text or parse_size(text) > 0, "a size"),
}


class ConfigFlags:
    """Defines `--config`, `--config.any.field` and a command's short flags, and reads them back."""

    def __init__(
        self,
        values: flags.FlagValues,
        task: str,
        recipe: str,
        shorts: Flags,
        rules: Mapping[str, Rule],
    ) -> None:
        self._values, self._task, self._shorts, self._rules = values, task, shorts, {**_RULES, **rules}
        about = "The recipe, as FILE[:variant]. Change any field with --config.name=value."
        flags.DEFINE_string("config", recipe, about, flag_values=values)
        _define(values, shorts)
        _define_trust(values)

    def read(self, recipe: str = "") -> ConfigDict:
        """`recipe` takes the place of the default one."""
        config = load_recipe(recipe if recipe and not self._values["config"].present else self._values.config)
        if config.task != self._task:
            raise Refusal(f"{self._values.config} is a recipe for {config.task or 'no task'}, not {self._task}.")
        if self.gives_length():
            config.update(total_step=0, num_epoch=0, min_step=0)
        for name, given in self.given().items():
            try:
                set_field(config, name, given.value)
                require(config, {name: self._rules[name]} if name in self._rules else {})
            except Refusal as refusal:
                if given.flag.startswith(f"--{command.FIELD_PREFIX}"):
                    raise
                raise Refusal(f"{given.flag} can't be used: {refusal}") from refusal
        require(config, self._rules)
        trust.vouch_for(config.get("model", {}))
        for name, old in self._shorts.items():
            if isinstance(old, Old) and self._values[name].value is not None and not self._fields(name):
                log.info(f"Note: {self._spelling(name)} changes nothing. {old.help}")
        if not (config.total_step or config.num_epoch):
            raise Refusal("the run has no length. Give --total_step or --num_epoch a value above 0.")
        if config.total_step and "num_epoch" in self.given():
            log.warning("--total_step sets the length, so --num_epoch has no effect.")
        if config.micro_batches > config.batch_size:
            raise Refusal(f"config.micro_batches must be at most the batch size, {config.batch_size}.")
        return config

    def gives_length(self) -> bool:
        return bool(self.given().keys() & {"total_step", "num_epoch"})

    def given(self) -> dict[str, Given]:
        """The fields that the command line sets."""
        given: dict[str, Given] = {}
        for name in self._values:
            for field, value in self._fields(name).items():
                first = given.setdefault(field, Given(self._spelling(name), value))
                if str(first.value) != str(value):
                    raise Refusal(f"{first.flag} and {self._spelling(name)} set the same field. Give only one.")
        return given

    def _fields(self, name: str) -> dict[str, Any]:
        value, short = self._values[name].value, self._shorts.get(name)
        if value is None:
            return {}
        if isinstance(short, Old):
            return short.fields(parse_as(str(value), short.kind(), f"--{name}"))
        if short:
            return {short.field: value}
        return {name.removeprefix(command.FIELD_PREFIX): value} if name.startswith(command.FIELD_PREFIX) else {}

    def _spelling(self, name: str) -> str:
        value = self._values[name].value
        return f"--{name}={','.join(value) if isinstance(value, list) else value}"


def define_training_flags(
    values: flags.FlagValues, task: str, recipe: str, shorts: Flags, rules: Mapping[str, Rule]
) -> ConfigFlags:
    config_flags = ConfigFlags(values, task, recipe, {**shorts, **_TRAINING}, rules)
    define: list[tuple[Any, str, Any, str]] = [
        (flags.DEFINE_bool, "dry_run", False, "Make every check, and take no step."),
        (flags.DEFINE_string, "target", None, "A dry run with another machine's compiler, as h100x8 or v5ex4."),
        (flags.DEFINE_string, "hlo_file", None, "With --target, write the largest train step's optimised HLO here."),
        (flags.DEFINE_bool, "allow_config_change", False, "Resume the workdir with other settings or data."),
        (flags.DEFINE_string, "coordinator_address", None, "HOST:PORT of process 0, where none is detected."),
        (flags.DEFINE_integer, "num_processes", None, "Processes in the job. 1 ignores any that are detected."),
        (flags.DEFINE_integer, "process_id", None, "This process's number, from 0."),
        (flags.DEFINE_float, "cluster_timeout", 300, "Seconds to wait for the other processes to start."),
    ]
    for kind, name, default, about in define:
        kind(name, default, about, flag_values=values)
    return config_flags


def define_model_flags(values: flags.FlagValues, *, runs_it: bool = True) -> None:
    """The flags of a command that uses a trained model."""
    about = "A workdir D, or D:best, D:last, D:average or D:STEP; an export; or a wav2vec 2.0 or Paddle speech model."
    flags.DEFINE_string("model", None, about, required=True, flag_values=values)
    _define(values, _HARDWARE if runs_it else {})
    _define_trust(values)


def define_export_flags(values: flags.FlagValues) -> None:
    define_model_flags(values, runs_it=False)
    flags.DEFINE_string("output_dir", None, "The folder to write in.", required=True, flag_values=values)
    about = "safetensors, a folder that --model reads, or onnx, the one file model.onnx."
    flags.DEFINE_enum("format", "safetensors", ["safetensors", "onnx"], about, flag_values=values)


def start_hardware(values: flags.FlagValues) -> "Hardware":
    """The devices that `define_model_flags` lets a user choose."""
    from common.hardware import devices

    config = ConfigDict({"devices": ()})
    set_field(config, "devices", values.devices or "")
    return devices.start(values.platform or "auto", "auto", config.devices)


def _define_trust(values: flags.FlagValues) -> None:
    about = "Run the Python code that came inside a model's folder, if its config.json names any."
    flags.DEFINE_bool("trust_code", False, about, flag_values=values)


def _define(values: flags.FlagValues, shorts: Flags) -> None:
    for name, short in shorts.items():
        short.define(name, None, short.help, flag_values=values)
