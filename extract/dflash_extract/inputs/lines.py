"""Reads text by lines, without ever holding more of a line than a row may have."""

from collections.abc import Iterator
from typing import IO

from dflash_extract.inputs.rows import MAX_ROW_CHARACTERS, Unusable, too_long

_SKIP_CHARACTERS = 1 << 20


def bounded_lines(text: IO[str]) -> Iterator[str | Unusable]:
    """Yield each line with its line end, or the fault in place of a line that is too long."""
    while line := text.readline(MAX_ROW_CHARACTERS + 1):
        if len(line) <= MAX_ROW_CHARACTERS or line.endswith("\n"):
            yield line.lstrip("\ufeff")  # files that were joined keep each part's byte order mark
            continue
        while line and not line.endswith("\n"):
            line = text.readline(_SKIP_CHARACTERS)
        yield too_long()
