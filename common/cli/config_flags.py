"""The flags that commands share, and how they become a config."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from absl import flags
from ml_collections import ConfigDict

from common.cli import command
from common.config.declarations import declared, model_families, rules_of
from common.config.editing import Given, parse_as, require, set_field
from common.config.limits import Rule
from common.config.recipes import LENGTHS, load_recipe, settle
from common.io.console import log
from common.io.errors import Refusal

if TYPE_CHECKING:
    from common.hardware.devices import Hardware


class Short(NamedTuple):
    """A short flag for a config field."""

    field: str
    help: str = ""  # By default, that of the field's declaration.
    define: Callable[..., Any] = flags.DEFINE_string  # Text is read as the type that the field has.


class Old(NamedTuple):
    """A flag of a trainer that Keel replaces, where it is more than an alias for one field."""

    kind: type  # Of its value: bool, int or str.
    fields: Callable[[Any], dict[str, Any]]  # What a value sets. Where that is nothing, `help` is printed as a note.
    help: str
    define: Callable[..., Any] = flags.DEFINE_string  # Paddle's took `--use_gpu True` too.


def unused(why: str) -> Old:
    """A PaddlePaddle flag that is accepted and has no effect. `why` is printed as a note."""
    return Old(bool, lambda _: {}, why)


Flags = Mapping[str, Short | Old]


DATA_ROOT = {"data_root": Short("data.root", "Where to find files listed under another machine's paths.")}
_HARDWARE = {"platform": Short("platform"), "devices": Short("devices")}
_TRAINING: Flags = {
    "workdir": Short("workdir"),
    "batch_size": Short("batch_size"),
    "total_step": Short("total_step"),
    "num_epoch": Short("num_epoch"),
    "learning_rate": Short("learning_rate"),
    "seed": Short("seed"),
    "init_from_pretrained_model": Short("init_from_pretrained_model"),
    "freeze": Short("freeze"),
    "memory_limit": Short("memory_limit"),
    "max_minutes": Short("max_minutes"),
    "profile": Short("profile", define=flags.DEFINE_bool),
    "deterministic": Short("deterministic", define=flags.DEFINE_bool),
    "wandb_project": Short("wandb.project"),
    **_HARDWARE,
    **DATA_ROOT,
    "use_gpu": Old(
        bool,
        lambda use: {} if use else {"platform": "cpu"},
        "True takes an accelerator if there is one, and --platform=gpu insists on it.",
    ),
}


class ConfigFlags:
    """Defines `--config`, `--config.any.field` and a command's short flags, and reads them back."""

    def __init__(
        self,
        values: flags.FlagValues,
        task: str,
        recipe: str,
        shorts: Flags,
        rules: Mapping[str, Rule] = {},
    ) -> None:
        """`rules` are limits for the fields of a task of one's own, which have no declarations."""
        self._values = values
        self._task = task
        self._shorts = shorts
        self._rules = rules
        about = "The recipe, as FILE[:variant]. Change any field with --config.name=value."
        flags.DEFINE_string("config", recipe, about, flag_values=values)
        _define(values, shorts, task)
        _define_trust(values)

    def read(self, recipe: str = "") -> ConfigDict:
        """The recipe's config with the command line's changes. `recipe` is used if there is no `--config`."""
        if self._values["config"].present or not recipe:
            recipe = self._values.config
        config = load_recipe(recipe)
        if config.task != self._task:
            raise Refusal(f"{self._values.config} is a recipe for {config.task or 'no task'}, not {self._task}.")
        if self.gives_length():
            config.update(total_step=0, num_epoch=0, min_step=0)
        rules = rules_of(config) | dict(self._rules)
        for name, given in self.given().items():
            try:
                set_field(config, name, given.value)
                require(config, {name: rules[name]} if name in rules else {})
            except Refusal as refusal:
                if given.flag.startswith(f"--{command.FIELD_PREFIX}"):
                    raise
                raise Refusal(f"{given.flag} can't be used: {refusal}") from refusal
        require(config, self._rules)
        settle(config, self.given())
        for name, old in self._shorts.items():
            if isinstance(old, Old) and self._values[name].value is not None and not self._fields(name):
                log.info(f"Note: {self._spelling(name)} changes nothing. {old.help}")
        return config

    def gives_length(self) -> bool:
        """Whether the command line sets the run's length, in steps or epochs."""
        return bool(self.given().keys() & set(LENGTHS))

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
        """The config fields that the flag `name` sets, with their values. Empty if it was not given."""
        value = self._values[name].value
        short = self._shorts.get(name)
        if value is None:
            return {}
        if isinstance(short, Old):
            return short.fields(parse_as(str(value), short.kind(), f"--{name}"))
        if short:
            return {short.field: value}
        if name.startswith(command.FIELD_PREFIX):
            return {name.removeprefix(command.FIELD_PREFIX): value}
        return {}

    def _spelling(self, name: str) -> str:
        """The flag as the user typed it, for messages."""
        value = self._values[name].value
        return f"--{name}={','.join(value) if isinstance(value, list) else value}"


def define_training_flags(
    values: flags.FlagValues, task: str, recipe: str, shorts: Flags, rules: Mapping[str, Rule] = {}
) -> ConfigFlags:
    """Defines the flags that every trainer has, and the task's own `shorts`."""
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


def define_export_flags(values: flags.FlagValues, **own_formats: str) -> None:
    """Defines the flags of an `export` command. `own_formats` says what each of the task's own formats is."""
    define_model_flags(values, runs_it=False)
    flags.DEFINE_string("output_dir", None, "The folder to write in.", required=True, flag_values=values)
    formats = {"safetensors": "a folder that --model reads", "onnx": "the file model.onnx", **own_formats}
    about = " ".join(f"{name} is {what}." for name, what in formats.items())
    flags.DEFINE_enum("format", "safetensors", list(formats), about, flag_values=values)
    about = "Quantise the ONNX model, and report its size, speed and score beside float32's."
    flags.DEFINE_enum("quantize", None, ["int8"], about, flag_values=values)


def require_flag(values: flags.FlagValues, name: str, value: str, *dependents: str) -> None:
    """Refuses any of the `dependents` that would have no effect, because `--name` is not `value`."""
    for dependent in dependents:
        if values[dependent].value and values[name].value != value:
            raise Refusal(f"--{dependent} has no effect without --{name}={value}. Add that, or leave it out.")


def start_hardware(values: flags.FlagValues) -> "Hardware":
    """Starts JAX on the devices that `--platform` and `--devices` choose."""
    from common.hardware import devices

    config = ConfigDict({"devices": ()})
    set_field(config, "devices", values.devices or "")
    return devices.start(values.platform or "auto", "auto", config.devices)


def _define_trust(values: flags.FlagValues) -> None:
    about = "Run the Python code that came inside a model's folder, if its config.json names any."
    flags.DEFINE_bool("trust_code", False, about, flag_values=values)


def _define(values: flags.FlagValues, shorts: Flags, task: str = "") -> None:
    for name, short in shorts.items():
        about = short.help
        if not about and not isinstance(short, Old):
            about = _declared_help(task, short.field)
        short.define(name, None, about, flag_values=values)


def _declared_help(task: str, field: str) -> str:
    for declarations in declared(task), *model_families(task).values():
        if field in declarations:
            return declarations[field].help
    return f"Sets config.{field}."
