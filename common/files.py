"""Where Keel keeps its caches, and the folders that commands write their results in."""

import collections
import contextlib
import os
from collections.abc import Iterator, Sequence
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


@contextlib.contextmanager
def writing_in(folder: Path, flag: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Refusal(f"can't write in {folder}: {error.strerror or error}. Choose another {flag}.") from error
