"""Finds the class that a config names: Keel's, or a user's own as `use(Class)`, `FILE.py:Class` or `module:Class`.

A stored config may be a stranger's, so a name is only ever taken for a subclass of a given class.
"""

import contextlib
import contextvars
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

import cloudpickle

from common.config.declarations import Code, Field, own_declarations, tasks
from common.config.pieces import Piece
from common.config.sources import import_name, source_hash
from common.config.values import Config, fields
from common.io.console import log
from common.io.errors import Refusal, choose, suggest

# The file whose top-level code is being run for the sake of a class in it.
importing: contextvars.ContextVar[str] = contextvars.ContextVar("importing", default="")


class ImportWouldTrain(Refusal):
    """`fit` was called by a file that is only being imported."""


def build(table: Mapping[str, Any], name: str, field: str, *arguments: Any, **options: Any) -> Any:
    """An instance of the nnx.Module that `name`, the value of the config's `field`, stands for.

    A piece gets its own arguments, and those of `options` that it has parameters for. Any other class gets them all.
    """
    from flax import nnx

    if isinstance(name, Piece):
        return load_piece(name, field, nnx.Module)(*arguments, **options)
    kind = class_of(table, name, field)
    try:
        inspect.signature(kind.__init__).bind(None, *arguments, **options)
    except TypeError as error:
        raise Refusal(f"{name} doesn't take the fields of config.model: {error}. Make the two agree.") from error
    return kind(*arguments, **options)


def class_of(table: Mapping[str, Any], name: str, field: str) -> Any:
    """The subclass of nnx.Module that `name`, the value of the config's `field`, stands for."""
    from flax import nnx

    if isinstance(name, Piece):
        return load_piece(name, field, nnx.Module).code
    return find_class(name, field, nnx.Module) if ":" in name else choose(table, name, field)


def load_piece(piece: Piece, field: str, base: type) -> Piece:
    """`piece` with its code, which must be a subclass of `base`."""
    if piece.code is None:
        kind = find_class(piece, field, base)
        if source_hash(kind) != piece.sha256:
            _warn_of_other_source(piece[:])
        return Piece(piece, piece.arguments, piece.sha256, kind)
    if not (isinstance(piece.code, type) and issubclass(piece.code, base)):
        raise piece.mistake(f"is config.{field}, so it must be a subclass of {base.__name__}.")
    return piece


def find_class(name: str, field: str, base: type) -> Any:
    source, _, attribute = name.rpartition(":")
    attribute = attribute.rpartition(".")[2]  # One that was made in a function is found once it is moved to the top.
    module = import_source(source, field)

    def is_wanted(member: str) -> bool:
        value = getattr(module, member, None)
        return isinstance(value, type) and issubclass(value, base)

    if not is_wanted(attribute):
        others = list(filter(is_wanted, vars(module)))
        hint = suggest(attribute, others) if others else "Name one that is."
        kind = "nnx.Module" if base.__name__ == "Module" else base.__name__
        raise Refusal(f"config.{field} names {attribute}, which is no {kind} in {source}. {hint}")
    return getattr(module, attribute)


def class_fields(config: Config) -> dict[str, str]:
    """By dotted name, the fields that name a user's own class, which opening the model imports."""
    every = [item for task in tasks() for item in own_declarations(task).items()]  # A stored `task` may be a lie.
    names = {name for name, field in every if isinstance(field, Field) and field.code is Code.INFERENCE}
    return {name: value for name, value in fields(config) if name in names and isinstance(value, str) and ":" in value}


def identity(name: str) -> str:
    """Without the folder of a class's file, so that a project that has moved has the same model."""
    if isinstance(name, Piece):  # Its hash tells it from others of that name.
        return name.short_name
    source, _, attribute = name.rpartition(":")
    return f"{Path(source).stem}:{attribute}" if source.endswith(".py") else name


def class_name(value: type | str, recipe: Path) -> str:
    """What a config stores for a class that a recipe names. A file's path is made whole, to serve from any folder."""
    if isinstance(value, Piece):
        return value
    if isinstance(value, type) and value.__module__ == "__main__":
        value = import_name(value)
    elif isinstance(value, type):
        value = f"{recipe if value.__module__ == '<run_path>' else value.__module__}:{value.__name__}"
    source, _, attribute = value.rpartition(":")
    return f"{Path(source).expanduser().resolve()}:{attribute}" if source.endswith(".py") else value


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


@functools.cache
def _warn_of_other_source(name: str) -> None:
    log.warning(f"the source of {name} has changed since this model was trained. Its results may differ.")


@functools.cache
def import_source(source: str, field: str) -> ModuleType:
    """`source` is a `FILE.py` or a module's name."""
    token = importing.set(source)
    found = _locate(source)
    try:
        if isinstance(found, str):
            return importlib.import_module(found)
        spec: Any = importlib.util.spec_from_file_location(f"_keel_{found.stem}", found)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        with contextlib.suppress(ImportWouldTrain):  # A script has defined its classes by the time it calls `fit`.
            spec.loader.exec_module(module)
        cloudpickle.register_pickle_by_value(module)  # A loader worker could not import it by this name.
        return module
    except Exception as error:  # The user's own code.
        what = "a class" if field.startswith("model") else "code"
        raise Refusal(
            f"config.{field} names {what} in {source}, which can't be loaded: {type(error).__name__}: {error}.\n"
            "  Put that file in the folder that you work in, or on PYTHONPATH."
        ) from error
    finally:
        importing.reset(token)
