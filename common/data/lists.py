"""Reads manifests and other text lists in any common encoding, and finds the files that they name."""

import codecs
import gzip
import io
import os
import re
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path

from common.io.errors import Refusal

MAX_LINE = 1_000_000  # Characters. The transcript of a ten-hour recording would fit.
_MAX_PATH = 4096  # No system has a longer one.

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_ABSOLUTE = re.compile("/|[A-Za-z]:/")


def read_lines(path: Path, *, keep_spaces: bool = False) -> Iterator[tuple[int, str]]:
    """Yields (1-based line number, line without its ending) for each line that isn't blank.

    The file may be UTF-8, UTF-16 or UTF-32, with any line endings, and gzipped. With
    `keep_spaces`, a line that holds only white space is not blank.
    """
    try:
        with path.open("rb") as raw:
            stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            encoding = _encoding(stream.peek(256)[:256])
            with io.TextIOWrapper(stream, encoding, errors="surrogateescape") as text:
                for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), start=1):
                    # Files joined with `cat` carry a mark on later lines too. DOS ends a file with ^Z.
                    line = _checked(line.rstrip("\n"), path, number).lstrip("\ufeff").rstrip("\x1a")
                    if line and (keep_spaces or not line.isspace()):
                        yield number, line
    except FileNotFoundError:
        raise Refusal(f"{path} does not exist. Check the path.") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise Refusal(f"{path} is a damaged gzip file ({error}). Copy it again.") from error
    except UnicodeError as error:
        raise Refusal(f"{path} starts as {encoding} text but is cut off or damaged. Save it again.") from error
    except OSError as error:
        raise Refusal(f"can't read {path}: {error.strerror}.") from error


def _encoding(head: bytes) -> str:
    """The encoding of a file that starts with these bytes."""
    for mark, name in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return name
    # Without a mark, UTF-16 shows as a zero beside each ASCII character.
    even_zeros = head[0::2].count(0)
    odd_zeros = head[1::2].count(0)
    if max(even_zeros, odd_zeros) > len(head) // 8 + 4 * min(even_zeros, odd_zeros):
        return "utf-16-le" if odd_zeros > even_zeros else "utf-16-be"
    return "utf-8"


def _checked(line: str, path: Path, number: int) -> str:
    if "\0" in line:
        raise Refusal(
            f"{path}:{number} holds binary data, so this is not a text list. "
            "If it is a spreadsheet, save it as CSV in UTF-8."
        )
    if len(line) > MAX_LINE:
        raise Refusal(f"{path}:{number} is longer than {MAX_LINE:,} characters. Put one example on each line.")
    found = None if line.isascii() else _UNDECODED.search(line)
    if found:
        # Guessing between Windows-1252, GBK and the rest would change the text without a sign.
        raise Refusal(
            f"{path}:{number} is not UTF-8 (byte 0x{ord(found[0]) & 0xFF:02x} at column {found.end()}). "
            "Save it as UTF-8, or convert it from its encoding, as in: iconv -f WINDOWS-1252 -t UTF-8."
        )
    return line


class Resolver:
    """Turns the paths in one list into absolute paths on this machine.

    It tries the list's `folder`, then the working folder, then the longest tail of the path that
    exists under `data_root`. Where nothing exists it returns its best guess, for the scan to report.
    """

    # Strings, not Paths: this runs for every line, and pathlib would triple its cost.

    def __init__(self, folder: Path, data_root: str = "") -> None:
        self._bases = list(dict.fromkeys([str(folder.absolute()), str(Path.cwd())]))
        self._root = str(Path(data_root).expanduser().absolute()) if data_root else ""
        self._old_roots: set[str] = set()
        if self._root and not Path(self._root).is_dir():
            raise Refusal(f"--data_root names {data_root}, which is not a folder.")

    def __call__(self, name: str) -> str:
        return self.find(name) or self._guess(name.replace("\\", "/"))

    def find(self, name: str) -> str | None:
        """The path of `name` if it exists. For trying several names, such as one for each suffix."""
        spellings = _spellings(name)
        for base in self._bases:
            for spelling in spellings:
                path = os.path.join(base, spelling)  # noqa: PTH118
                if _exists(path):
                    return _tidy(path)
        if not self._root:
            return None
        for spelling in spellings:
            for head, tail in self._splits(spelling.replace("\\", "/")):
                path = f"{self._root}/{tail}"
                if _exists(path):
                    self._old_roots.add(head)
                    return _tidy(path)
        return None

    def _splits(self, name: str) -> list[tuple[str, str]]:
        """The ways to cut `name` into a head that `data_root` replaces and a tail, longest tail first."""
        if len(name) > _MAX_PATH:
            return []  # Its cuts would take memory as the square of its length.
        cuts = [found.end() for found in re.finditer("/+(?=[^/])", name)]
        if not _ABSOLUTE.match(name):
            cuts.insert(0, 0)
        splits = [(name[:cut], name[cut:]) for cut in cuts]
        # Once a head is known, a missing a/1.wav must not be taken for some other 1.wav further up.
        for head, tail in splits:
            if head in self._old_roots:
                return [(head, tail)]
        return splits

    def _guess(self, name: str) -> str:
        """Where a file that doesn't exist was most likely meant to be."""
        for head, tail in self._splits(name)[:1]:
            if head in self._old_roots:
                return _tidy(f"{self._root}/{tail}")
        return name if _ABSOLUTE.match(name) else _tidy(f"{self._bases[0]}/{name}")


def _spellings(name: str) -> list[str]:
    """The forms that `name` may have on this machine: with forward slashes, `~` expanded, or other Unicode."""
    spellings = [name, name.replace("\\", "/")]
    if name.startswith("~"):
        spellings.append(os.path.expanduser(spellings[-1]))  # noqa: PTH111
    if not name.isascii():
        spellings += [unicodedata.normalize(form, spellings[-1]) for form in ("NFC", "NFD")]
    return list(dict.fromkeys(spellings))


_exists = os.path.exists


def _tidy(path: str) -> str:
    """`path` without `.` and `..`. Only the file system knows where `..` leads from a linked folder."""
    if "/../" in path and "\0" not in path:
        folder, _, name = path.rpartition("/")
        path = f"{os.path.realpath(folder)}/{name}"
    return os.path.normpath(path)
