"""Reads rows of JSON text: one on each line, or in an array, or printed one after another over many lines.

With one row on each line, a bad row costs only itself. In the other layouts nobody knows where the next row begins
after a syntax error, so one ends the reading.
"""

import json
import re
import shlex
from collections.abc import Iterator
from typing import IO, Any

from dflash_extract.inputs.fields import Field
from dflash_extract.inputs.lines import bounded_lines
from dflash_extract.inputs.rows import (
    COMMENT_OR_FENCE,
    MAX_ROW_CHARACTERS,
    InputRow,
    Unusable,
    folded,
    is_ignored,
    known_columns,
    not_an_object,
    too_deep,
    too_long,
)
from dflash_extract.settings import DataSettings
from dflash_shared.errors import DFlashError
from dflash_shared.terminal import note

_BLOCK_CHARACTERS = 1 << 20
_LONGEST_TOKEN = 16  # an error this near the buffer's end may be a literal or an escape that was cut in two
_LINE_PADDING = "\0\x1a \t\n"  # \x1a ends a file from DOS
_BETWEEN_ROWS = re.compile(rf"(?:[\s,\[\]\ufeff]+|{COMMENT_OR_FENCE.pattern})*+")
# An object that only holds the array of rows, as in {"data": [{...}, {...}]}.
_WRAPPER = re.compile(r'\{\s*"(?P<key>data|rows|records|items|examples|instances|train)"\s*:\s*(?=\[\s*\{)')
_MAX_NAMED_KEYS = 100


def json_rows(name: str, text: IO[str], opening: str, settings: DataSettings) -> Iterator[InputRow]:
    """Yield the rows of `text`. Its layout is told from `opening`, which is how it begins after space and comments."""
    if _has_wrapper(opening, known_columns(settings)):
        return _JsonStream(name, text).wrapped_rows(settings)
    if _is_array(opening) or _is_indented(opening):
        return _JsonStream(name, text).rows()
    return _line_rows(name, text)


def _has_wrapper(opening: str, columns: set[str]) -> bool:
    wrapper = _WRAPPER.match(opening)
    if not wrapper or wrapper["key"] in columns:
        return False
    first_line, _, rest = opening.partition("\n")
    first_value = _parsed_or_none(first_line)
    if not isinstance(first_value, dict):
        return True
    # A whole object on the first line is itself a row if others follow it, or if it has a column of a row.
    has_column = any(folded(key) in columns for key in first_value)
    return not rest.strip() and not has_column


def _is_array(opening: str) -> bool:
    if not opening.startswith("["):
        return False
    first_line, _, rest = opening.partition("\n")
    is_one_array_per_line = rest.lstrip().startswith("[") and _parsed_or_none(first_line) is not None
    return not is_one_array_per_line


def _is_indented(opening: str) -> bool:
    first_line, _, rest = opening.partition("\n")
    second_line_is_a_key = rest.startswith((" ", "\t")) and rest.lstrip().startswith('"')
    return first_line.strip() == "{" or second_line_is_a_key


def _parsed_or_none(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _line_rows(name: str, text: IO[str]) -> Iterator[InputRow]:
    for number, line in enumerate(bounded_lines(text), 1):
        if isinstance(line, Unusable):
            yield InputRow(name, number, line)
            continue
        content = line.strip(_LINE_PADDING).removesuffix(",")
        if content and not COMMENT_OR_FENCE.fullmatch(content):
            yield InputRow(name, number, content)


class _JsonStream:
    """Parses rows that do not keep to lines, from a buffer that moves through the text."""

    def __init__(self, name: str, text: IO[str]) -> None:
        self._name = name
        self._text = text
        self._decoder = json.JSONDecoder()
        self._buffer = text.read(_BLOCK_CHARACTERS)
        self._position = 0  # in the buffer
        self._line = 1  # of that position, in the file
        self._open_arrays = 0

    def wrapped_rows(self, settings: DataSettings) -> Iterator[InputRow]:
        """Yield the rows of the first array, and name the keys after it. A second array of rows is refused."""
        self._advance_to(self._buffer.index("["))
        yield from self.rows(one_array=True)
        after = self._buffer[self._position :] + self._text.read(MAX_ROW_CHARACTERS)
        after = after.lstrip(", \t\r\n")
        try:
            others, end = self._decoder.raw_decode("{" + after)
        except (ValueError, RecursionError):
            raise self._fatal(Unusable("what follows the rows is too long or not valid JSON", "remove it")) from None
        if not _BETWEEN_ROWS.fullmatch(after, end - 1):
            raise self._fatal(Unusable("more JSON follows the object that holds the rows", "give each its own file"))

        unread = [field for field in Field(others).unread() if not is_ignored(field.path, settings)]
        for field in unread:
            if isinstance(field.value, list) and isinstance(field.value[0], dict):
                cure = f"keep only the rows, or add --ignore-columns {shlex.quote(field.path)}"
                raise DFlashError(f"{self._name} has a second array of objects after line {self._line}; {cure}")
        if unread:
            names = [field.path for field in unread[:_MAX_NAMED_KEYS]]
            note(
                f"warning: {self._name}: {len(unread):,} keys beside its rows not read; put them in each row, "
                f"or add --ignore-columns {shlex.quote(','.join(names))}"
            )

    def rows(self, *, one_array: bool = False) -> Iterator[InputRow]:
        number = 0
        while True:
            self._skip_to_next_value()
            if one_array and not self._open_arrays:
                return
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
            except RecursionError:
                raise self._fatal(too_deep()) from None
            except ValueError as error:
                if self._may_be_cut_short(error) and self._read_more():
                    continue
                if self._position == len(self._buffer) and not self._open_arrays:
                    return
                raise self._syntax_error(error) from None
            number += 1
            content = value if isinstance(value, dict) else not_an_object()
            yield InputRow(self._name, number, content, "row")
            self._advance_to(end)

    def _advance_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _skip_to_next_value(self) -> None:
        gap = _BETWEEN_ROWS.match(self._buffer, self._position)
        assert gap  # the pattern also matches nothing
        punctuation = COMMENT_OR_FENCE.sub("", gap[0])
        self._open_arrays += punctuation.count("[") - punctuation.count("]")
        self._advance_to(gap.end())

    def _may_be_cut_short(self, error: ValueError) -> bool:
        """Tell whether the error may only mean that the buffer ends inside a row."""
        if not isinstance(error, json.JSONDecodeError):
            return True
        return error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - _LONGEST_TOKEN

    def _read_more(self) -> bool:
        """Drop what has been parsed and add to the rest. Return False at the text's end, or if the row is too long."""
        rest = self._buffer[self._position :]
        if len(rest) > MAX_ROW_CHARACTERS:
            return False
        more = self._text.read(max(_BLOCK_CHARACTERS, len(rest)))  # by doubling, a long row is parsed only a few times
        if not more:
            return False
        self._buffer = rest + more
        self._position = 0
        return True

    def _syntax_error(self, error: ValueError) -> DFlashError:
        unparsed = len(self._buffer) - self._position
        detail = ""
        if isinstance(error, json.JSONDecodeError):
            detail = error.msg
            self._advance_to(error.pos)
        if unparsed > MAX_ROW_CHARACTERS:
            return self._fatal(too_long())
        if not unparsed:
            detail = "the array is never closed"
        return self._fatal(Unusable("not valid JSON", "correct it", detail))

    def _fatal(self, fault: Unusable) -> DFlashError:
        return DFlashError(f"{self._name} line {self._line}: {fault.explained}")
