"""Finds a model's class: one of Keel's by name, or a user's own as `FILE.py:Class` or `module:Class`."""

import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from common.errors import Refusal, choose, suggest

CLASS_FIELDS = "name", "backbone"  # Of `config.model`.


def build(table: Mapping[str, Any], name: str, field: str, *arguments: Any, **options: Any) -> Any:
    """An instance of the class that `name`, the value of the config's `field`, stands for."""
    kind = _users_class(name, field) if ":" in name else choose(table, name, field)
    try:
        inspect.signature(kind.__init__).bind(None, *arguments, **options)
    except TypeError as error:
        raise Refusal(f"{name} doesn't take the fields of config.model: {error}. Make the two agree.") from error
    return kind(*arguments, **options)


def identity(name: str) -> str:
    """Without the folder of a class's file, so that a project that has moved has the same model."""
    source, _, attribute = name.rpartition(":")
    return f"{Path(source).stem}:{attribute}" if source.endswith(".py") else name


def class_name(value: type | str, recipe: Path) -> str:
    """What a config stores for a class that a recipe names. A file's path is made whole, to serve from any folder."""
    if isinstance(value, type):
        value = f"{recipe if value.__module__ == '<run_path>' else value.__module__}:{value.__name__}"
    source, _, attribute = value.rpartition(":")
    return f"{Path(source).expanduser().resolve()}:{attribute}" if source.endswith(".py") else value


def refuse_bundled_code(folder: Any, model: Mapping[str, Any]) -> None:
    """An export may come from a stranger, so it must not be able to name code that came with it."""
    if any(":" in str(model.get(field, "")) for field in CLASS_FIELDS):
        for file in folder.rglob("*"):
            if file.suffix in (".py", ".pyc", ".so"):
                raise Refusal(
                    f"{folder} names a model class, and holds code: {file.name}. Keel runs none from an export. "
                    "If you trust it, move it to the folder that you work in."
                )


def _users_class(name: str, field: str) -> Any:
    from flax import nnx

    source, _, attribute = name.rpartition(":")
    members = vars(_module(source, field)).items()
    classes = {name: value for name, value in members if isinstance(value, type) and issubclass(value, nnx.Module)}
    if attribute not in classes:
        hint = suggest(attribute, classes) if classes else "Name one that is."
        raise Refusal(f"config.{field} names {attribute}, which is no nnx.Module in {source}. {hint}")
    return classes[attribute]


@functools.cache
def _module(source: str, field: str) -> ModuleType:
    """A file that has gone, as on another machine, is looked for in the working folder and then as a module."""
    path, is_file = Path(source), source.endswith(".py")
    path = path if path.is_file() else Path(path.name).absolute()
    try:
        if not (is_file and path.is_file()):
            return importlib.import_module(path.stem if is_file else source)
        spec: Any = importlib.util.spec_from_file_location(f"_keel_{path.stem}", path)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    except Exception as error:  # The user's own code.
        raise Refusal(
            f"config.{field} names a class in {source}, which can't be loaded: {type(error).__name__}: {error}.\n"
            "  Put that file in the folder that you work in, or on PYTHONPATH."
        ) from error
