"""The declared fields as text: for `--help`, and as the manual's reference, which `make docs` writes."""

from ml_collections import ConfigDict

from common.config.declarations import (
    ENGINE,
    Declarations,
    Field,
    change_of,
    declared,
    fields_of,
    model_families,
    own_declarations,
    tasks,
)

_INTRODUCTION = """\
# Field reference

Set a field with `--config.NAME=VALUE`, in a recipe, or [from Python](research.md). A recipe changes some of these
defaults. `make docs` writes this page from `configs/fields/`.

A field whose last column says "free" may change when a run resumes. Any other needs `--allow_config_change`, and
[what it changes](resuming.md#one-experiment-in-a-workdir) decides whether the earlier checkpoints keep their scores.
"""


def help_lines(config: ConfigDict) -> list[str]:
    """Each declared field, with its value in this recipe."""
    lines = []
    for name, field in fields_of(config).items():
        if name.split(".")[0] in config:
            lines += [f"  --config.{name}={_shown(config[name])}", f"      {_about(field)}"]
    return lines


def page() -> str:
    parts = [_INTRODUCTION]
    for task in ENGINE, *tasks():
        parts += [f"## {'Every task' if task == ENGINE else task}\n", _table(own_declarations(task), declared(task))]
        for family, own in model_families(task).items():
            parts += [f"### {task}: {family}\n", _table(own, declared(task, family))]
    return "\n".join(parts)


def _table(own: Declarations, every: Declarations) -> str:
    lines = ["| field | default | meaning | a change on resuming |", "|---|---|---|---|"]
    for name, one in own.items():
        if isinstance(one, Field):
            lines.append(f"| `{name}` | `{one.default!r}` | {_about(one)} | {change_of(name, every).value} |")
        else:
            lines.append(f"| **{name}** | | {one.help} | |")
    return "\n".join(lines) + "\n"


def _about(field: Field) -> str:
    return f"{field.help} It must be {field.limits[1]}." if field.limits else field.help


def _shown(value: object) -> str:
    if isinstance(value, ConfigDict):
        return str(value.to_dict())
    return repr(value).replace(" ", "") if isinstance(value, tuple) else str(value)
