"""Reads JSON records: one on each line (JSONL), or in an array, or pretty-printed one after another.

In JSONL, a syntax error costs only its own line. In the other layouts nobody knows where the next record begins, so it
ends the reading.

Those are streamed with the standard library's `raw_decode`, so that a record parses the same in every layout. ijson's C
parser would silently turn half a surrogate pair into "?", and refuse a file for one NaN, big integer or stray byte.
"""

import json
import re
import shlex
from collections.abc import Iterator
from typing import IO, Any

from dflash_extract.inputs.records import (
    BAD_BYTES,
    MAX_RECORD_CHARACTERS,
    NOT_AN_OBJECT,
    TOO_DEEP,
    TOO_LONG,
    Record,
    Unusable,
    bounded_lines,
    folded,
    has_bad_bytes,
    is_empty,
    is_ignored,
    known_columns,
)
from dflash_extract.settings import DataSettings
from dflash_shared.errors import DFlashError
from dflash_shared.terminal import note

COMMENT_OR_FENCE = re.compile(r"```\w*|(?://|#)[^\n]*")  # these surround JSON that was typed, or pasted from Markdown
_BETWEEN_RECORDS = re.compile(rf"(?:[\s,\[\]\ufeff]+|{COMMENT_OR_FENCE.pattern})*+")
# An object that only holds the array of records, as in {"data": [{...}, {...}]}.
_WRAPPER = re.compile(r'\{\s*"(?P<key>data|rows|records|items|examples|instances|train)"\s*:\s*(?=\[\s*\{)')
_LINE_PADDING = "\0\x1a \t\n"  # \x1a ends a file from DOS
_BLOCK_CHARACTERS = 1 << 20
_LONGEST_TOKEN = 16  # an error this near the buffer's end may be a literal or an escape that was cut in two
_MAX_NAMED_KEYS = 100
_DECODER = json.JSONDecoder()


def json_records(name: str, text: IO[str], opening: str, settings: DataSettings) -> Iterator[Record]:
    """Yield the records of `text`. `opening` is how it begins after space and comments, and shows its layout."""
    first_line, _, rest = opening.partition("\n")
    try:
        first_value = json.loads(first_line)
    except (ValueError, RecursionError):
        first_value = None

    columns = known_columns(settings)
    wrapper = _WRAPPER.match(opening)
    # An object that is complete on the first line is itself a record if others follow, or if it has a known column.
    is_record = isinstance(first_value, dict) and (rest.strip() or columns.intersection(map(folded, first_value)))
    is_array_per_line = first_value is not None and rest.lstrip().startswith("[")
    is_indented = first_line.strip() == "{" or (rest.startswith((" ", "\t")) and rest.lstrip().startswith('"'))

    if wrapper and wrapper["key"] not in columns and not is_record:
        return _streamed_records(name, text, settings, is_wrapped=True)
    if is_indented or (opening.startswith("[") and not is_array_per_line):
        return _streamed_records(name, text, settings, is_wrapped=False)
    return _line_records(name, text)


def _line_records(name: str, text: IO[str]) -> Iterator[Record]:
    for number, line in enumerate(bounded_lines(text), 1):
        if isinstance(line, Unusable):
            yield Record(name, number, line)
            continue
        content = line.strip(_LINE_PADDING).removesuffix(",")
        if content and not COMMENT_OR_FENCE.fullmatch(content):
            yield Record(name, number, Unusable(*BAD_BYTES) if has_bad_bytes(content) else content)


def _streamed_records(name: str, text: IO[str], settings: DataSettings, *, is_wrapped: bool) -> Iterator[Record]:
    """Parse one value after another from a buffer that moves through the text, skipping brackets and commas."""
    buffer = text.read(_BLOCK_CHARACTERS)
    position = buffer.index("[") if is_wrapped else 0
    lines_before_buffer = open_arrays = number = 0
    while True:
        gap = _BETWEEN_RECORDS.match(buffer, position)
        assert gap  # the pattern also matches nothing
        punctuation = COMMENT_OR_FENCE.sub("", gap[0])
        open_arrays += punctuation.count("[") - punctuation.count("]")
        start = gap.end()
        if is_wrapped and not open_arrays:
            _check_rest_of_wrapper(name, buffer[start:] + text.read(MAX_RECORD_CHARACTERS), settings)
            return

        try:
            value, position = _DECODER.raw_decode(buffer, start)
        except (ValueError, RecursionError) as error:
            lines_before_buffer += buffer.count("\n", 0, start)
            rest = buffer[start:]
            # By doubling the buffer, a long record is parsed only a few times.
            if _needs_more_text(error, rest) and (more := text.read(max(_BLOCK_CHARACTERS, len(rest)))):
                buffer, position = rest + more, 0
                continue
            if not rest and not open_arrays:
                return
            line = lines_before_buffer + buffer.count("\n", start, getattr(error, "pos", start)) + 1
            raise DFlashError(f"{name} line {line}: {_syntax_fault(error, rest).explained}") from None

        number += 1
        if has_bad_bytes(buffer[start:position]):
            value = Unusable(*BAD_BYTES)
        elif not isinstance(value, dict):
            value = Unusable(*NOT_AN_OBJECT)
        yield Record(name, number, value, "row")


def _needs_more_text(error: Exception, rest: str) -> bool:
    """Say whether the error may only mean that the buffer ends inside a record, of which `rest` is the start."""
    if not isinstance(error, json.JSONDecodeError) or len(rest) > MAX_RECORD_CHARACTERS:
        return False
    return error.msg.startswith("Unterminated") or error.pos > len(error.doc) - _LONGEST_TOKEN


def _syntax_fault(error: Exception, rest: str) -> Unusable:
    if isinstance(error, RecursionError):
        return Unusable(*TOO_DEEP)
    if len(rest) > MAX_RECORD_CHARACTERS:
        return Unusable(*TOO_LONG)
    # In Shift JIS and GBK, a character's second byte can be a backslash.
    fix = BAD_BYTES[1] if has_bad_bytes(rest) else "correct it"
    return Unusable("not valid JSON", fix, getattr(error, "msg", "") if rest else "the array is never closed")


def _check_rest_of_wrapper(name: str, rest: str, settings: DataSettings) -> None:
    """Warn of the keys that follow the array of records. A second array of objects is refused."""
    rest = "{" + rest.lstrip(", \t\r\n")
    others: dict[str, Any]
    try:
        others, end = _DECODER.raw_decode(rest)
    except (ValueError, RecursionError):
        raise DFlashError(f"{name}: what follows the records is too long or not valid JSON; remove it") from None
    if not _BETWEEN_RECORDS.fullmatch(rest, end):
        raise DFlashError(f"{name}: more JSON follows the object that holds the records; give each its own file")

    unread = [key for key, value in others.items() if not is_empty(value) and not is_ignored(key, settings)]
    for key in unread:
        if isinstance(others[key], list) and isinstance(others[key][0], dict):
            fix = f"keep only the records, or add --ignore-columns {shlex.quote(key)}"
            raise DFlashError(f"{name} has a second array of objects; {fix}")
    if unread:
        note(
            f"warning: {name}: {len(unread):,} keys beside its records not read; put them in each record, "
            f"or add --ignore-columns {shlex.quote(','.join(unread[:_MAX_NAMED_KEYS]))}"
        )
