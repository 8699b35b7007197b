"""Finds a model's class: one of Keel's by name, or a user's own as `FILE.py:Class` or `module:Class`."""

import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from common.io.errors import Refusal, choose, suggest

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


def users_classes(model: Mapping[str, Any]) -> dict[str, str]:
    """The fields of `config.model` that name a user's own class. Keel's have plain names."""
    return {field: model[field] for field in CLASS_FIELDS if isinstance(model.get(field), str) and ":" in model[field]}


def refuse_bundled_code(folder: Any, model: Mapping[str, Any]) -> None:
    """Refuses a stored `config.model` that would run untrusted code from inside its `folder`."""
    from common.config.trust import admit_classes

    admit_classes(folder, model)


def files_imported(source: str) -> list[Path]:
    """Where the code of `FILE.py` or `module` would come from, with that of its packages. It imports nothing."""
    found = _locate(source)
    if isinstance(found, Path):
        return [found]
    files = []
    parts = found.split(".")
    spec = _find_top_level(parts[0])
    for part in [*parts[1:], None]:
        if spec is None:
            break
        if spec.origin and spec.has_location:
            files.append(Path(spec.origin))
        folders = list(spec.submodule_search_locations or ())
        spec = importlib.machinery.PathFinder.find_spec(part, folders) if part else None
    return files


def _find_top_level(name: str) -> importlib.machinery.ModuleSpec | None:
    try:
        return importlib.util.find_spec(name)
    except ValueError:  # No name at all, or the running script.
        return None


def _locate(source: str) -> Path | str:
    """A file or a module's name. A file that has gone is looked for in the working folder, and then as a module."""
    if not source.endswith(".py"):
        return source
    path = Path(source)
    for file in path, Path(path.name):
        if os.path.isfile(file):  # noqa: PTH113 - It may be under another user's home, which can't be entered.
            return file.absolute()
    return path.stem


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
    found = _locate(source)
    try:
        if isinstance(found, str):
            return importlib.import_module(found)
        spec: Any = importlib.util.spec_from_file_location(f"_keel_{found.stem}", found)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    except Exception as error:  # The user's own code.
        raise Refusal(
            f"config.{field} names a class in {source}, which can't be loaded: {type(error).__name__}: {error}.\n"
            "  Put that file in the folder that you work in, or on PYTHONPATH."
        ) from error
