"""The one exception that users are meant to see, and the ways to turn another error into it."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager


class DFlashError(Exception):
    """An error that the user can fix. Its message is one sentence that gives the cause and the fix."""


class AccessError(DFlashError):
    """A file could not be read or written. That is no sign that it is damaged, so nothing may be repaired for it."""


def reason(error: BaseException) -> str:
    """Cut another library's error down to a clause that fits inside one of our sentences."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    first_sentence = lines[0].split(". ")[0].rstrip(".")
    return first_sentence[:200]


@contextmanager
def accessing(verb: str, path: object) -> Iterator[None]:
    """Report a failure of the file system during the block as `cannot VERB PATH`, with its cause and its fix.

    The system's own error names no file if it comes from a write, a flush or a close, as that of a full disk does.
    """
    try:
        yield
    except Exception as error:
        number = error_number(error)
        if number is None:
            raise
        fix = "check the path, its permissions and the room that its disk, your quota and `ulimit -f` leave"
        raise AccessError(f"cannot {verb} {path} ({os.strerror(number)}); {fix}, then repeat the command") from None


def require_fits(what: object, size: int) -> None:
    """Refuse to load what would take over a quarter of the machine's memory, or JSON that may once it is parsed."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if size > (1 << 27 if str(what).endswith(".json") else memory // 4):
        raise AccessError(f"{what} is too large to load ({size / 1e6:,.0f} MB); check it, or use a larger machine")


def error_number(error: Exception) -> int | None:
    """Return the system's `errno` that is behind an error, if there is one."""
    if isinstance(error, OSError):
        return error.errno
    # Libraries that are written in Rust, such as safetensors, give it only as text.
    found = re.search(r"\(os error (\d+)\)", str(error))
    return int(found[1]) if found and not isinstance(error, DFlashError) else None
