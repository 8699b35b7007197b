"""Serves the names of earlier releases from where they now are. Only the packages' `__init__.py` import it.

Each `*_paths.py` has two tables. `MODULES` gives, for an old module, the modules to search for its names, in order. An
adapter for an old signature comes first there. `RENAMED` gives an old name's new one.
Nothing is imported until an old name is used.
"""

import collections
import importlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from common.compat import engine_paths, segmentation_paths, speech_paths

MODULES = engine_paths.MODULES | speech_paths.MODULES | segmentation_paths.MODULES
RENAMED = engine_paths.RENAMED | speech_paths.RENAMED | segmentation_paths.RENAMED

_ROOT = Path(__file__).parents[2]
_replaced: dict[tuple[str, str], list[Any]] = collections.defaultdict(list)  # Earlier values, by old module and name.


def install() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


def old_submodule(package: str, name: str) -> ModuleType:
    """For a package's `__getattr__`: `common.errors` was there once anything had imported it."""
    if f"{package}.{name}" not in MODULES:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return importlib.import_module(f"{package}.{name}")


def _home(old: str, name: str) -> tuple[ModuleType, str]:
    """The module that has `old.name` now, and its name there."""
    new_name = RENAMED.get(f"{old}.{name}", name)
    # `from package import submodule` asks for the attribute first, and must not be given another module's import.
    is_submodule = f"{old}.{name}" in MODULES or _is_on_disk(f"{old}.{name}")
    if not name.startswith("__") and not is_submodule:
        for module in map(importlib.import_module, MODULES[old]):
            if new_name in vars(module):
                return module, new_name
    raise AttributeError(f"module {old!r} has no attribute {name!r}")


def _is_on_disk(module: str) -> bool:
    path = _ROOT.joinpath(*module.split("."))
    return path.with_suffix(".py").is_file() or (path / "__init__.py").is_file()


def _public_names(old: str) -> list[str]:
    names = {name for new in MODULES[old] for name in vars(importlib.import_module(new))}
    names |= {path.rpartition(".")[2] for path in RENAMED if path.rpartition(".")[0] == old}
    return sorted(name for name in names if not name.startswith("_"))


class _OldModule(ModuleType):
    """Falls back on the new modules for the names that it lacks."""

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return [name for name in dir(self) if not name.startswith("_")]
        return getattr(*_home(self.__name__, name))

    def __setattr__(self, name: str, value: Any) -> None:
        """A program that changes a module's constant must reach the code that reads it."""
        if name in vars(self) or name.startswith("__") or isinstance(value, ModuleType) or not hasattr(self, name):
            super().__setattr__(name, value)
        else:
            module, new_name = _home(self.__name__, name)
            _replaced[self.__name__, name].append(getattr(module, new_name))
            setattr(module, new_name, value)

    def __delattr__(self, name: str) -> None:
        """`mock.patch` undoes its change in this way."""
        if _replaced[self.__name__, name]:
            setattr(*_home(self.__name__, name), _replaced[self.__name__, name].pop())
        else:
            super().__delattr__(name)

    def __dir__(self) -> list[str]:
        return sorted({*vars(self), *_public_names(self.__name__)})


class _SourceLoader(importlib.machinery.SourceFileLoader):
    """For a module that is still there, though some of its names have left."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        module.__class__ = _OldModule


class _EmptyLoader(importlib.abc.Loader):
    """For one that has gone."""

    def exec_module(self, module: ModuleType) -> None:
        module.__class__ = _OldModule


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in MODULES:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.origin:  # A folder with only a stale __pycache__ has no origin.
            spec.loader = _SourceLoader(name, spec.origin)
            return spec
        is_package = any(old.startswith(f"{name}.") for old in MODULES)
        return importlib.machinery.ModuleSpec(name, _EmptyLoader(), is_package=is_package)
