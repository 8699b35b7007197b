"""The folder of results. People correct them in place, so it replaces only files that are still as it wrote them."""

import contextlib
import hashlib
import json
import os
import urllib.parse
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from common.io.errors import Refusal
from common.io.files import writing_in

FLAG = "--output_dir"

_RECORD = ".keel-predictions"  # A line for each file that was written: its SHA-256, and its quoted name.


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._digests: dict[str, str] = {}
        with writing_in(path, FLAG), contextlib.suppress(FileNotFoundError):
            for line in (path / _RECORD).read_text(errors="replace").splitlines():
                digest, _, name = line.partition(" ")
                self._digests[os.fsdecode(urllib.parse.unquote_to_bytes(name))] = digest

    def wrote(self, file: Path) -> bool:
        """Whether `file` is the result of an earlier run."""
        return os.path.relpath(file.resolve(), self.path.resolve()) in self._digests

    def claim(self, names: Iterable[str]) -> None:
        """Refuses if writing these files would lose somebody's work."""
        with writing_in(self.path, FLAG):
            for name in names:
                file = self.path / name
                if file.exists() and not (file.is_file() and _digest(file) == self._digests.get(name)):
                    cause = "was changed after it was predicted" if name in self._digests else "is no prediction"
                    raise Refusal(f"{file} {cause}, and would be overwritten. Move it, or choose another {FLAG}.")

    @contextlib.contextmanager
    def draft(self, name: str) -> Iterator[Path]:
        """A hidden file to write, which is gone afterwards."""
        draft = (self.path / name).with_name(f".draft-{os.getpid()}{Path(name).suffix}")
        with writing_in(self.path, FLAG):
            try:
                yield draft
            finally:
                draft.unlink(missing_ok=True)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """A draft that becomes the file `name` if the block ends well."""
        with self.draft(name) as draft:
            yield draft
            self.claim([name])  # Somebody may have begun to correct it during a long run.
            self._digests[name] = _digest(draft)
            with (self.path / _RECORD).open("a") as record:
                record.write(f"{self._digests[name]} {urllib.parse.quote(os.fsencode(name))}\n")
            draft.replace(self.path / name)

    def write_json(self, name: str, contents: Any) -> None:
        with self.writing(name) as draft:
            draft.write_text(json.dumps(contents))


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
