"""Turns the operating system's errors into refusals, around every command and every Python entry point."""

import contextlib
import errno
import os
import traceback
from collections.abc import Iterator

from common.io.errors import Refusal

# Any other code, such as that of a closed descriptor, is a bug and keeps its traceback.
_FIXES = {
    **dict.fromkeys(
        [errno.EACCES, errno.EPERM], "Check its permissions and those of the folders above it, or name another."
    ),
    **dict.fromkeys([errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENXIO], "Check the path."),
    **dict.fromkeys([errno.ENOSPC, errno.EDQUOT, errno.EFBIG], "Free some space, or write elsewhere."),
    **dict.fromkeys(
        [errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ENODEV], "Check the disk or the mount, and run it again."
    ),
    **dict.fromkeys([errno.EMFILE, errno.ENFILE], "Raise the limit with `ulimit -n`."),
    errno.ENAMETOOLONG: "Use a shorter name.",
    errno.ELOOP: "Mend the link, which leads back to itself.",
    errno.EROFS: "Name a place that can be written.",
    errno.ENOMEM: "Find more memory, or raise `ulimit -v`.",
}
_SHOWN = 200  # Characters of a path.


@contextlib.contextmanager
def as_refusals() -> Iterator[None]:
    """Turns an error of the operating system's into a refusal with a fix. It also works as a decorator."""
    try:
        yield
    except (OSError, RuntimeError, ValueError) as error:
        message = _explain(error)
        if message:
            raise Refusal(message) from error
        raise


def _explain(error: BaseException) -> str:
    """The message for a refusal, or "" if the error is a bug. pathlib reports three as other types than OSError."""
    if isinstance(error, OSError):
        if error.errno not in _FIXES:
            return ""
        cause = f"{os.strerror(error.errno)}. {_FIXES[error.errno]}"
        return f"can't use {_shown(error.filename)}: {cause}" if error.filename else f"the system says: {cause}"
    text = str(error)
    if text.startswith("Symlink loop") and error.__context__:
        return _explain(error.__context__)
    if text.startswith("Could not determine home directory"):
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)  # The error doesn't name the path.
        path = frame.f_locals.get("self", "~")
        return f"can't use {_shown(path)}: there is no such user or home folder. Write the path in full."
    if "embedded null" in text:
        return "a path holds a NUL character, which no file's name can. Check the paths."
    return ""


def _shown(path: object) -> str:
    text = str(path)
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}... ({len(text):,} characters)"
