"""The code that a run was made with: the packages' versions, the git commit, and the user's own classes."""

import ast
import contextlib
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from common.config import classes, sources
from common.config.values import pieces_in
from common.hardware.accelerators import package_versions
from common.io import storage
from common.io.console import log
from common.io.errors import Refusal

_GIT_SECONDS = 20


class OwnClasses:
    """The user's classes that opening the model will import, as their files were when the job began."""

    def __init__(self, config: ConfigDict) -> None:
        """It warns of one that no other program could import."""
        self._texts: dict[tuple[Path, str], bytes] = {}  # By the file, and the class's name.
        for field, name in classes.class_fields(config).items():
            source, _, attribute = name.rpartition(":")
            if source == "__main__" or "." in attribute:
                log.warning(
                    f"config.{field} is {attribute}, which is not at the top level of a file. "
                    "Move it there before you open this model in another program."
                )
                continue
            for file in classes.files_imported(source)[-1:]:
                if sources.is_users(str(file)):
                    self._texts[file, attribute] = file.read_bytes()

    def require_unchanged(self, workdir: storage.AnyPath) -> None:
        """At the end of a run. If a class has gone or been edited, its file is first saved as it was."""
        for (file, name), text in self._texts.items():
            if _definition(file.read_bytes() if file.is_file() else b"", name) != _definition(text, name):
                copy = workdir / "code" / file.name
                copy.parent.mkdir(exist_ok=True)
                copy.write_bytes(text)
                raise Refusal(
                    f"training is done and saved, but {name} in {file} has changed or gone since it began, so the "
                    f"model would not open as it was trained.\n  Put it back from {copy}, and run this again."
                )


def _definition(text: bytes, name: str) -> list[str]:
    """The syntax tree of a file's class, which its comments and its place are no part of."""
    try:
        statements = ast.parse(text).body
    except (SyntaxError, ValueError):
        return []
    return [ast.dump(one) for one in statements if isinstance(one, ast.ClassDef) and one.name == name]


def describe(config: ConfigDict) -> dict[str, Any]:
    """`git` is that of the user's pieces, or else of their script or working folder. `git.keel` is Keel's own."""
    files = [sources.definition(piece.code)[0] for piece in pieces_in(config).values() if piece.code]
    files.append(getattr(sys.modules["__main__"], "__file__", ""))
    own = [Path(file).resolve() for file in files if sources.is_users(file) and Path(file).is_file()]
    git = _checkout(own[0].parent if own else Path(), own)
    keel = Path(__file__).parents[2]
    if (keel / ".git").exists():
        git["keel"] = _checkout(keel, [])
    return {"versions": {"python": platform.python_version(), **package_versions()}, "git": git}


def task_class(task: object) -> str:
    """The name of a user's own class of Task, with a hash of its source. Empty for one of Keel's."""
    kind = type(task)
    return "" if sources.is_keels(sources.definition(kind)[0]) else f"{kind.__name__} {sources.source_hash(kind)[:12]}"


def _checkout(folder: Path, files: list[Path]) -> dict[str, Any]:
    """The `commit` of the repository that holds `folder`, and whether it is `dirty`.

    Untracked files, such as workdirs, don't make it dirty, unless they are among `files`.
    """

    def git(*arguments: Any) -> str:
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        return subprocess.check_output(
            command, stderr=subprocess.DEVNULL, timeout=_GIT_SECONDS, errors="replace"
        ).strip()

    with contextlib.suppress(OSError, subprocess.SubprocessError):  # No git, or no repository.
        inside = [file for file in files if file.is_relative_to(git("rev-parse", "--show-toplevel"))]
        changed = git("status", "--porcelain", "--untracked-files=no")
        untracked = inside and git("ls-files", "--others", "--", *inside)
        return {"commit": git("rev-parse", "HEAD"), "dirty": bool(changed or untracked)}
    return {"commit": None, "dirty": None}
