"""Runs a command: parses its flags, prints its outcome, and turns a refusal into one message.

    FLAGS = command.new_flags()
    NAME = flags.DEFINE_string("name", None, "Who to greet.", required=True, flag_values=FLAGS)

    def main(arguments: list[str]) -> command.Outcome:
        return command.Outcome({"name": NAME.value}, f"Hello, {NAME.value}.")

    if __name__ == "__main__":
        sys.exit(command.run(main, FLAGS, __doc__))

Each command has flags of its own, not absl's global ones, so that commands can share a process.
They import JAX inside `main`, so that `--help` and a mistyped flag answer at once.
"""

import json
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from absl import flags

from common import cluster
from common.config import reference, trust
from common.config.declarations import fields_of
from common.config.recipes import load_recipe
from common.config.values import fields
from common.io import os_errors
from common.io.console import log, print_result, show_messages
from common.io.errors import (
    CRASHED,
    DONE,
    INTERRUPTED,
    REFUSED,
    STOPPED_EARLY,
    Refusal,
    Stopped,
    is_out_of_memory,
    suggest,
)
from common.io.outcome import Outcome

FIELD_PREFIX = "config."


def new_flags() -> flags.FlagValues:
    """A command's own set of flags, which starts with `--json`."""
    values = flags.FlagValues()
    values.set_gnu_getopt()
    flags.DEFINE_bool("json", False, "Print the result as one JSON object.", flag_values=values)
    return values


def run(
    main: Callable[[list[str]], Outcome],
    values: flags.FlagValues,
    doc: str | None,
    argv: Sequence[str] | None = None,
    *,
    takes_arguments: bool = False,
) -> int:
    """Calls `main` with the positional arguments, and returns the exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    if {"-h", "--help"} & set(argv):
        print(_help(values, doc or ""))
        return DONE
    show_messages()
    try:
        arguments = _parse(values, argv)
        if arguments and not takes_arguments:
            raise Refusal(f"unexpected argument {arguments[0]!r}. Write flags as --name=value; see --help.")
        trust_code = "trust_code" in values and values.trust_code
        with os_errors.as_refusals(), trust.trusting(trust_code):
            outcome = main(arguments)
    except Refusal as refusal:
        outcome = failure(REFUSED, str(refusal))
    except Stopped as stop:
        outcome = failure(STOPPED_EARLY, str(stop))
    except KeyboardInterrupt:
        outcome = failure(INTERRUPTED, "interrupted.")
    except Exception as error:
        outcome = _unexpected(error)
    with cluster.leaving(outcome.status, outcome.error):
        show(outcome, values["json"].value or "--json" in argv)
    return outcome.status


def failure(status: int, message: str) -> Outcome:
    """The outcome of a command that has no result, only an error message."""
    return Outcome({"error": message}, "", status, message)


def show(outcome: Outcome, as_json: bool) -> None:
    """Prints the result on standard output, in process 0 only, and any error on standard error."""
    if cluster.is_leader():
        text = _as_json(outcome.data) if as_json else outcome.text
        if text:
            print_result(text)
    if outcome.error:
        log.error(outcome.error)


def _as_json(data: dict[str, Any]) -> str:
    """Strict JSON: NaN and Infinity, which Python would write as they are, become null."""
    return json.dumps(json.loads(json.dumps(data), parse_constant=lambda _: None))


def _unexpected(error: Exception) -> Outcome:
    """Turns a lack of memory into a refusal. Any other error is a bug, and is raised again with its traceback."""
    if is_out_of_memory(error):
        cause = str(error).partition("\n")[0] or type(error).__name__
        message = (
            f"memory ran out: {cause}\n  Use shorter clips, smaller images or a smaller model, or find more memory."
        )
        return failure(REFUSED, message)
    if cluster.size() > 1:
        cluster.await_cause()
        with cluster.leaving(CRASHED, repr(error)):
            traceback.print_exception(error)
    raise error


def _parse(values: flags.FlagValues, argv: list[str]) -> list[str]:
    """Parses `argv` into `values`, and returns the positional arguments."""
    flags.FLAGS.mark_as_parsed()  # Grain and Orbax read global flags, at their defaults.
    values.unparse_flags()
    if "config" in values:
        _accept_config_fields(values, argv)
    try:
        return values(["keel", *argv])[1:]
    except flags.UnrecognizedFlagError as error:
        known = [f"--{name}" for name in values if not name.startswith(FIELD_PREFIX)]
        flag = f"--{error.flagname}"
        raise Refusal(f"there is no flag {flag}. {suggest(flag, known)}") from error
    except flags.Error as error:
        missing = [name for name in values if values[name].validators and values[name].value is None]
        if missing and "must have a value" in str(error):
            raise Refusal(f"--{missing[0]} is needed: {values[missing[0]].help}") from error
        raise Refusal(f"{str(error).strip().rstrip('.')}. See --help.") from error


def _accept_config_fields(values: flags.FlagValues, argv: list[str]) -> None:
    """Defines a flag for each `--config.x` in `argv`, and adds `=true` to one that is given no value.

    The recipe decides which fields exist, so any is accepted here and checked once the recipe is loaded.
    """
    for position, argument in enumerate(argv):
        if not argument.startswith(f"--{FIELD_PREFIX}"):
            continue
        name = argument.removeprefix("--").partition("=")[0]
        if name not in values:
            flags.DEFINE_string(name, None, "A config field.", flag_values=values)
        value_follows = position + 1 < len(argv) and not argv[position + 1].startswith("--")
        if "=" not in argument and not value_follows:
            argv[position] += "=true"


def _help(values: flags.FlagValues, doc: str) -> str:
    lines = [doc.strip(), "", "flags:"]
    for name in values:
        if not name.startswith(FIELD_PREFIX):
            flag = values[name]
            default = f" Default: {flag.default}." if flag.default else ""
            lines += [f"  --{name}", f"      {' '.join(flag.help.split())}{default}"]
    if "config" in values and values["config"].default:
        recipe = str(values["config"].default)
        config = load_recipe(recipe)
        declared = fields_of(config)  # A task of one's own also has fields that are not.
        own = [f"  --config.{name}={value}" for name, value in fields(config) if name not in declared]
        lines += ["", f"fields, with their values in {recipe}:", *own, *reference.help_lines(config)]
    return "\n".join(lines)
