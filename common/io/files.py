"""Where Keel keeps its caches, and the folders that commands write their results in."""

import atexit
import collections
import contextlib
import functools
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from common.io.errors import Refusal


def cache_dir(name: str) -> Path:
    """The folder `name` under `$KEEL_CACHE` (by default `~/.cache/keel`), made if need be. It never fails.

    Where that can't be written, it is under the system's temporary folder. Where nothing can, it is the first all the
    same, so whoever writes there must be able to do without.
    """
    folder = cache_root() / name
    if can_write(folder):
        return folder
    try:
        spare = _spare_root(tempfile.gettempdir()) / name
    except OSError:
        return folder
    return spare if can_write(spare) else folder


def cache_root() -> Path:
    """Where the caches should be: `$KEEL_CACHE`, or `keel` in the user's cache folder."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = os.path.expanduser(os.environ.get("KEEL_CACHE") or f"{home}/keel")  # noqa: PTH111
    # A container's user may have no home at all. Nothing can be made under the null device.
    return Path(os.devnull if root.startswith("~") else root)


def stand_in_for_home() -> None:
    """Sets XDG_CACHE_HOME for a user who has no home folder. Some libraries can't be imported without either."""
    if not os.environ.get("XDG_CACHE_HOME") and not os.path.expanduser("~").startswith("/"):  # noqa: PTH111
        os.environ["XDG_CACHE_HOME"] = str(cache_dir("libraries").absolute())


def can_write(folder: Path) -> bool:
    """Whether the folder can be made and written in. It writes a byte, so a full disk fails too."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"\0")
    except OSError:
        return False
    return True


@functools.cache
def _spare_root(parent: str) -> Path:
    """A cache folder under `parent`, the temporary folder, that only this user can open, since caches hold code.

    Its name is fixed where possible, so that a run of the demo can resume.
    """
    root = Path(parent, f"keel-cache-{os.getuid()}")
    with contextlib.suppress(FileExistsError):
        root.mkdir(mode=0o700)
    status = root.lstat()
    if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077:
        return root
    own = tempfile.mkdtemp(prefix="keel-cache-", dir=parent)
    atexit.register(shutil.rmtree, own, ignore_errors=True)
    return Path(own)


def walk(folder: Path) -> list[str]:
    """Every visible file under `folder`, in a fixed order, through links but each folder once."""

    def refuse(error: OSError) -> None:
        raise Refusal(f"can't read the folder {error.filename}: {error.strerror}.")

    files: list[str] = []
    visited = set()
    for parent, folders, names in os.walk(folder.absolute(), onerror=refuse, followlinks=True):
        real = os.path.realpath(parent)
        if real in visited:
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
        # Unlike pathlib's, this test doesn't raise, so a bad path is reported beside the other files' results.
        is_folder = argument and os.path.isdir(folder)  # noqa: PTH112
        found = list(find(folder)) if is_folder else [argument]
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
    """Turns a failure to write in `folder` into a refusal that names the `flag` which chose it."""
    try:
        yield
    except OSError as error:
        raise Refusal(f"can't write in {folder}: {error.strerror or error}. Choose another {flag}.") from error
