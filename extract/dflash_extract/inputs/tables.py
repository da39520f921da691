"""Reads CSV and TSV, with any common separator, below whatever titles a spreadsheet put above the header.

The header is the line that has known column names, and splitting at the right separator gives the most of them.
`csv.Sniffer` goes by the counts of characters instead, which the commas in prose mislead.
"""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import IO

from dflash_extract.inputs.records import (
    BAD_BYTES,
    MAX_RECORD_CHARACTERS,
    Record,
    Unusable,
    bounded_lines,
    folded,
    has_bad_bytes,
    known_columns,
)
from dflash_extract.settings import DataSettings
from dflash_shared.errors import DFlashError
from dflash_shared.terminal import note

_SEPARATORS = ",\t;|"
_MARKUP = re.compile(r'"?sep=|```')  # Excel's hint at the separator, and Markdown's fence
_LINES_SEARCHED = 30  # for the header
_MAX_TITLE_LINES = 2  # from a title that happens to name a column down to the real header, not counting empty ones


@dataclass(frozen=True)
class _Header:
    """A line of the file, read as if it were the header."""

    lines_above: int
    separator: str
    names: list[str]
    known_columns: int

    @property
    def columns(self) -> int:
        """The number of cells, without the empty ones with which a spreadsheet pads a title."""
        return max((number for number, name in enumerate(self.names, 1) if name), default=0)


def table_records(name: str, text: IO[str], settings: DataSettings, *, may_be_prose: bool) -> Iterator[Record]:
    """Yield a table's records. With `may_be_prose`, a file with no header gives each line as a record of plain text."""
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    lines = _lines(name, text)
    first_lines = list(islice(lines, _LINES_SEARCHED))
    filled_lines = [line.strip() for line in first_lines if line.strip()]
    find_header = _header_unlike_prose if may_be_prose else _header_below_titles
    header = find_header(first_lines, known_columns(settings))

    if header:
        above = first_lines[: header.lines_above]
        titles = [line.strip() for line in above if line.strip(_SEPARATORS + " \n") and not _MARKUP.match(line)]
        if titles:
            note(
                f"warning: {name} line {len(above) + 1} is taken as the header, and the lines above it, from "
                f"{titles[0][:80]!r}, are not read; if your header is among them, name its columns with --columns"
            )
        yield from _records_below(name, header, chain(first_lines[len(above) :], lines))
    elif may_be_prose or not filled_lines:
        for number, line in enumerate(chain(first_lines, lines), 1):
            if line.strip():
                yield Record(name, number, Unusable(*BAD_BYTES) if has_bad_bytes(line) else {"text": line.rstrip("\n")})
    else:
        fix = "add a header such as prompt,completion, or map yours with --columns prompt=NAME,completion=NAME"
        if has_bad_bytes("".join(first_lines)):
            fix += f"; {BAD_BYTES[1]}"
        raise DFlashError(f"{name} has no header with a known column (it begins {filled_lines[0][:80]!r}); {fix}")


def _lines(name: str, text: IO[str]) -> Iterator[str]:
    """A line that is too long is fatal here, since it may have opened a quote that later lines continue."""
    for number, line in enumerate(bounded_lines(text), 1):
        if isinstance(line, Unusable):
            raise DFlashError(f"{name} line {number}: {line.explained}")
        yield line


def _as_header(line: str, lines_above: int, known: set[str]) -> _Header:
    """Split the line at whichever separator gives the most known column names."""
    candidates = []
    for separator in _SEPARATORS:
        cells = next(csv.reader([line.rstrip("\n")], delimiter=separator, skipinitialspace=True))
        names = [folded(cell) for cell in cells]
        candidates.append(_Header(lines_above, separator, names, len(known.intersection(names))))
    return max(candidates, key=lambda candidate: candidate.known_columns)


def _header_unlike_prose(lines: list[str], known: set[str]) -> _Header | None:
    """Return the first line with text, if no sentence could look like it."""
    for index, line in enumerate(lines):
        if line.strip():
            header = _as_header(line, index, known)
            cannot_be_prose = header.separator == "\t" or header.known_columns == len(header.names)
            return header if header.known_columns > 1 and cannot_be_prose else None
    return None


def _header_below_titles(lines: list[str], known: set[str]) -> _Header | None:
    """Return the first line that names a column, unless that is a title just above a line that names several.

    A line that has a cell above each of the next one's is no title: the next one is its first record.
    """
    first: _Header | None = None
    # Both count from `first` on. If that is the header, the lines below it are data, whatever words they hold.
    filled_lines = quotes = 0
    for index, line in enumerate(lines):
        candidate = _as_header(line, index, known)
        is_inside_a_cell = quotes % 2 == 1
        if candidate.known_columns > 1 and not is_inside_a_cell and filled_lines <= _MAX_TITLE_LINES:
            is_data = first and first.separator == candidate.separator and first.columns >= candidate.columns
            return first if is_data else candidate
        if first is None and candidate.known_columns:
            first = candidate
        if first is not None and line.strip(_SEPARATORS + " \n"):
            filled_lines += 1
            quotes += line.count('"')
    return first


def _records_below(name: str, header: _Header, lines: Iterator[str]) -> Iterator[Record]:
    """Yield the records of `lines`, of which the first is the header."""
    rows = _split_into_cells(name, header, lines)
    number, columns = next(rows)
    if has_bad_bytes("".join(columns)):
        note(f"warning: {name} line {number}: the header is {Unusable(*BAD_BYTES).explained}")
    folded_columns = [folded(column) for column in columns]
    named_columns = [folded(column) for column in columns if column.strip()]
    if len(set(named_columns)) < len(named_columns):
        raise DFlashError(f"{name} line {number}: the header names a column twice; rename one")
    # A column without a name goes by its place, so that it can be mapped, and is reported if it is not.
    keys = [column if column.strip() else f"column_{place}" for place, column in enumerate(columns, 1)]

    repeated_headers = []  # their lines; concatenated files have one each
    for number, cells in rows:
        content = "".join(cells).strip()
        if has_bad_bytes(content):
            yield Record(name, number, Unusable(*BAD_BYTES))
        elif "".join(cells[len(columns) :]).strip():
            yield Record(
                name, number, Unusable("more cells than the header has", "quote text that holds the separator")
            )
        elif [folded(cell) for cell in cells] == folded_columns:
            repeated_headers.append(number)
        elif content not in ("", "```"):
            yield Record(name, number, {key: cell for key, cell in zip(keys, cells, strict=False) if cell})
    if repeated_headers:
        note(
            f"warning: {name}: {len(repeated_headers):,} records, first line {repeated_headers[0]}, repeat the header "
            "and are not read; if they are data, rename a column and map it with --columns"
        )


def _split_into_cells(name: str, header: _Header, lines: Iterator[str]) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of each record's first line, and its cells. A quoted cell may span lines."""
    header_line = next(lines)
    # Space after a separator is part of the text, unless the header has it too.
    is_padded = f"{header.separator} " in header_line
    record_lines: list[str] = []  # what the reader has taken for the current record

    def remembered_lines() -> Iterator[str]:
        for line in chain([header_line], lines):
            record_lines.append(line)
            yield line

    reader = csv.reader(remembered_lines(), delimiter=header.separator, skipinitialspace=is_padded, strict=True)
    while True:
        number = header.lines_above + reader.line_num + 1
        record_lines.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if header.separator != "\t" or len(record_lines) > 1:
                raise DFlashError(f"{name} line {number}: a quote is out of place ({error}); correct it") from None
            cells = record_lines[0].rstrip("\n").split("\t")  # TSV is often written with no quoting at all
        yield number, [cell.strip(" ") for cell in cells] if is_padded else cells
