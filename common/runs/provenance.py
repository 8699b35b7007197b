"""What a config.json records of how its run was made: the packages' versions, and the code's git commit."""

import contextlib
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from common.config import sources
from common.config.values import pieces_in
from common.hardware.accelerators import package_versions

_GIT_SECONDS = 20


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
