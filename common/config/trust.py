"""Keeps code that came inside a model's folder from running unless the user has said that it may.

A model's config.json can name a class, and opening the model imports it. The folder may be a stranger's.
"""

import contextlib
import contextvars
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common.config.classes import class_fields, files_imported
from common.config.pieces import Piece
from common.config.values import Config
from common.io.errors import Refusal


class UntrustedCode(Refusal):
    pass


@dataclasses.dataclass
class _Consent:
    everything: bool = False
    files: set[Path] = dataclasses.field(default_factory=set)  # Of the classes that the user's own recipe names.


# Models are opened in many places of one command, such as at the start and at the end of training.
_consent: contextvars.ContextVar[_Consent] = contextvars.ContextVar("consent")


@contextlib.contextmanager
def trusting(trust_code: bool) -> Iterator[None]:
    """Around a command, or a call of `load`."""
    token = _consent.set(_Consent(trust_code))
    try:
        yield
    finally:
        _consent.reset(token)


def vouch_for(config: Config) -> None:
    """`config` is the one that the user gave this command. Its classes may lie anywhere."""
    for name in class_fields(config).values():
        files = files_imported(name.rpartition(":")[0])
        _consent.get(_Consent()).files.update(file.resolve() for file in files)


def admit_classes(folder: Any, config: Config) -> dict[str, str]:
    """The class fields of a stored config, by dotted name and as they are to be imported. It imports nothing.

    Raises `UntrustedCode` if one would run code from inside `folder`, the model's own.
    """
    names = class_fields(config)
    if not isinstance(folder, Path):
        if folder.protocol not in ("file", "local"):  # Nothing is imported from a bucket.
            return names
        folder = Path(folder.path)
    consent = _consent.get(_Consent())
    for field, name in names.items():
        source, _, attribute = name.rpartition(":")
        files = files_imported(source)
        copy = None if files else _copy_in(folder, source)
        if copy:
            files = [copy]
            moved = f"{copy}:{attribute}"
            names[field] = Piece(moved, name.arguments, name.sha256, name.code) if isinstance(name, Piece) else moved
        bundled = [file for file in files if _is_inside(file, folder) and file.resolve() not in consent.files]
        if bundled and not consent.everything:
            raise UntrustedCode(
                f"{folder} holds code that opening it would run: {bundled[0]}, for config.{field}.\n"
                "  If you have read it and trust it, add --trust_code, or in Python trust_code=True."
            )
    return names


def _copy_in(folder: Path, source: str) -> Path | None:
    """Code that is nowhere else may have come with the folder, from another machine."""
    places = [source, Path(source).name] if source.endswith(".py") else [f"{source.replace('.', '/')}.py"]
    copies = [folder.absolute() / place for place in places]
    return next(filter(os.path.isfile, copies), None)


def _is_inside(file: Path, folder: Path) -> bool:
    """Whether the way to `file` passes through `folder`, before or after any link on it is followed."""
    seen = set()
    paths = [file.absolute()]
    while paths:
        path = paths.pop()
        if any(parent.exists() and parent.samefile(folder) for parent in path.parents):
            return True
        for link in (path, *path.parents):
            if link.is_symlink() and link not in seen:
                seen.add(link)
                paths.append(link.parent / link.readlink() / path.relative_to(link))
    return False
