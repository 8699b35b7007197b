"""Where Keel keeps its caches, and the folders that commands write their results in."""

import collections
import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from common.errors import Refusal


def cache_dir(name: str) -> Path:
    """The folder `name` under `$KEEL_CACHE` (by default `~/.cache/keel`), made if need be."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("KEEL_CACHE") or home / "keel") / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Refusal(
            f"can't make the cache folder {folder}: {error.strerror}. Set KEEL_CACHE to a folder that you can write."
        ) from error
    return folder


def walk(folder: Path) -> list[str]:
    """Every visible file under `folder`, in a fixed order, through links but each folder once."""

    def refuse(error: OSError) -> None:
        raise Refusal(f"can't read the folder {error.filename}: {error.strerror}.")

    files: list[str] = []
    visited = set()
    for parent, folders, names in os.walk(folder.absolute(), onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        files += [f"{parent}/{name}" for name in sorted(names) if not name.startswith(".")]
    return files


def expand_folders(arguments: Sequence[str], find: Callable[[Path], Iterable[str]], kind: str) -> list[str]:
    """The arguments, with the files that `find` gives in the place of each folder."""
    files = []
    for argument in arguments:
        folder = Path(argument).expanduser()
        found = list(find(folder)) if argument and folder.is_dir() else [argument]
        if not found:
            raise Refusal(f"{argument} holds no {kind}. Name a folder that does, or the files themselves.")
        files += found
    return files


def claim_outputs(folders: Sequence[Path], inputs: Sequence[str], suffix: str, flag: str) -> None:
    """Makes the folders for a `<stem><suffix>` of each input, unless those would replace each other or an input."""
    by_stem = collections.defaultdict(set)
    for file in inputs:
        by_stem[Path(file).stem].add(Path(file).resolve())
    sources = set().union(*by_stem.values())
    for stem, paths in by_stem.items():
        if len(paths) > 1:
            first, second, *_ = sorted(paths)
            raise Refusal(f"{first} and {second} would both be written as {stem}{suffix}. Run them apart.")
        for output in (folder / f"{stem}{suffix}" for folder in folders):
            if output.resolve() in sources:
                raise Refusal(f"the result would overwrite the input {output}. Choose another {flag}.")
    for folder in folders:
        with writing_in(folder, flag):
            folder.mkdir(parents=True, exist_ok=True)


def claim_output(output: Path, inputs: Sequence[str], flag: str) -> None:
    """Makes the folder of one output file, and refuses now whatever would stop it from being written."""
    if output.resolve() in {Path(file).expanduser().resolve() for file in inputs if file}:
        raise Refusal(f"the result would overwrite the input {output}. Choose another {flag}.")
    if output.is_dir():
        raise Refusal(f"{flag} names the folder {output}. Name a file.")
    with writing_in(output.parent, flag):
        output.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output.parent).close()


@contextlib.contextmanager
def writing_in(folder: Path, flag: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Refusal(f"can't write in {folder}: {error.strerror or error}. Choose another {flag}.") from error
