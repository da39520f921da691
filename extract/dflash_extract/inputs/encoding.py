"""Chooses the encoding of a text file: Unicode, what `--encoding` names, or Windows-1252 as Excel saves it.

`json.detect_encoding` tells UTF-8, -16 and -32 apart. Windows-1252 is chosen by a count, and not by a statistical
detector: those take most UTF-8 files with one stray byte for a legacy encoding, which garbles all their other rows.
"""

import codecs
import io
import json
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import IO

from dflash_shared.errors import DFlashError
from dflash_shared.terminal import note

Opener = Callable[[], AbstractContextManager[IO[bytes]]]  # each call opens the file anew, at its first byte

# Decoding with this turns a bad byte into half of a surrogate pair, which makes its row unusable and leaves the others.
KEEP_BAD_BYTES = "surrogateescape"

_BAD_BYTE = re.compile("[\udc80-\udcff]")
_NON_ASCII_RUN = re.compile("[^\0-\x7f]+")
# Western text seldom has four accented letters in a row, and never the five bytes that Windows-1252 leaves undefined.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]")
_SPOILED_BY_A_STRAY_BYTE = 5  # itself, and up to four bytes of a character that it lands in
_ENOUGH_RUNS = 1000
_BLOCK_CHARACTERS = 1 << 20


def text_encoding(name: str, head: bytes, reopen: Opener, asked: str | None) -> str:
    """Return the codec for a file that begins with `head`. A byte order mark wins over `asked`."""
    unicode_form = json.detect_encoding(head[:4])
    if unicode_form != "utf-8":
        return unicode_form
    if asked:
        return asked
    # Incremental, so that a character that the head's end cuts in two does not count as bad.
    head_text = codecs.getincrementaldecoder("utf-8")(KEEP_BAD_BYTES).decode(head)
    if _is_mostly_utf8(_NON_ASCII_RUN.findall(head_text)):
        return "utf-8"

    # The head alone cannot tell a stray byte from an accent, since the real UTF-8 may all come later.
    with reopen() as file:
        runs = _non_ascii_runs(file)
    bad_runs = [run for run in runs if _BAD_BYTE.search(run)]
    bad_bytes = len(_BAD_BYTE.findall("".join(bad_runs)))
    may_be_one_stray_byte = len(bad_runs) == 1 and bad_bytes <= _SPOILED_BY_A_STRAY_BYTE
    if _is_mostly_utf8(runs) or (may_be_one_stray_byte and len(runs) > 1):
        return "utf-8"
    if not _NOT_WESTERN.search(head):
        note(f"warning: {name} is not UTF-8 and is read as Windows-1252; if that is wrong, give --encoding")
        return "cp1252"
    if may_be_one_stray_byte and bad_bytes < len(head):
        return "utf-8"  # the rest is ASCII, so the byte need cost only its own row
    raise DFlashError(f"{name} is not UTF-8 text; save it as UTF-8 or name its encoding with --encoding")


def _is_mostly_utf8(runs: list[str]) -> bool:
    """Whether at least half of these non-ASCII characters are valid. That holds for plain ASCII too."""
    characters = "".join(runs)
    bad_bytes = len(_BAD_BYTE.findall(characters))
    return 2 * bad_bytes <= len(characters)


def _non_ascii_runs(file: IO[bytes]) -> list[str]:
    """Read the file as UTF-8, and return its first stretches of characters beyond ASCII."""
    text = io.TextIOWrapper(file, "utf-8", errors=KEEP_BAD_BYTES)
    runs: list[str] = []
    while len(runs) < _ENOUGH_RUNS:
        block = text.read(_BLOCK_CHARACTERS)
        if not block:
            break
        runs += _NON_ASCII_RUN.findall(block)
    return runs
