"""Rows of CSV and TSV, with any common separator, below whatever titles a spreadsheet put above the header."""

import csv
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO

from dflash_extract.inputs.json_rows import lines_of
from dflash_extract.inputs.rows import MAX_ROW_CHARACTERS, InputRow, Unusable, folded, known_columns
from dflash_extract.settings import DataSettings
from dflash_shared.errors import DFlashError

_SEPARATORS = ",\t;|"
_TITLE_LINES, _TITLE_GAP = 30, 2


def table_rows(name: str, text: IO[str], settings: DataSettings, *, else_lines: bool) -> Iterator[InputRow]:
    """else_lines: without a header, each line is a row of plain text."""
    lines = _whole_lines(name, text)
    head, known = list(islice(lines, _TITLE_LINES)), known_columns(settings)
    if header := _header(head, known, strict=else_lines):
        above, separator = header
        return _cells(name, chain(head[above:], lines), above, separator)
    if else_lines or not "".join(head).strip():
        numbered = enumerate(chain(head, lines), 1)
        return (InputRow(name, number, {"text": line.rstrip("\n")}) for number, line in numbered if line.strip())
    first = next(line.strip() for line in head if line.strip())
    raise DFlashError(
        f"{name} has no header with a known column (it begins {first[:80]!r}); "
        "add a header such as prompt,completion, or map yours with --columns prompt=NAME,completion=NAME"
    )


def _header(head: list[str], known: set[str], *, strict: bool) -> tuple[int, str] | None:
    """Its line and separator: the first line to name a column, unless that is a title just above a better one."""
    found, since, quotes = None, 0, 0
    for at, line in enumerate(head):
        count, separator = max(
            ((len(known & set(_names(line, each))), each) for each in _SEPARATORS), key=lambda t: t[0]
        )
        if strict and line.strip():  # prose must not pass for a header
            is_header = count > 1 and (separator == "\t" or count == len(_names(line, separator)))
            return (at, separator) if is_header else None
        if count > 1 and not quotes % 2 and since <= _TITLE_GAP:
            return at, separator
        found = found or ((at, separator) if count else None)
        since, quotes = since + bool(found and line.strip(_SEPARATORS + " \n")), quotes + line.count('"') * bool(found)
    return found


def _whole_lines(name: str, text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(lines_of(text), 1):
        if isinstance(line, Unusable):
            raise DFlashError(f"{name} line {number}: {line.explained}")
        yield line


def _names(line: str, separator: str) -> list[str]:
    return [folded(cell.strip().strip('"')) for cell in line.split(separator)]


def _cells(name: str, lines: Iterator[str], above: int, separator: str) -> Iterator[InputRow]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    first = next(lines)
    # Space after a separator is part of the text, unless the header has it too.
    padded = f"{separator} " in first
    record: list[str] = []

    def remembered() -> Iterator[str]:
        for line in chain([first], lines):
            record.append(line)
            yield line

    reader = csv.reader(remembered(), delimiter=separator, skipinitialspace=padded, strict=True)
    header: list[str] = []
    while True:
        number = above + reader.line_num + 1
        record.clear()
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if separator != "\t" or len(record) > 1:
                raise DFlashError(f"{name} line {number}: a quote is out of place ({error}); correct it") from None
            cells = record[0].rstrip("\n").split("\t")  # TSV is often written with no quoting at all
        if cells is None:
            return
        cells = [cell.strip(" ") for cell in cells] if padded else cells
        if not header:
            header = cells
            names = [folded(cell) for cell in header if cell.strip()]
            if len(set(names)) < len(names):
                raise DFlashError(f"{name} line {number}: the header names a column twice; rename one")
        elif "".join(cells[len(header) :]).strip():
            yield InputRow(
                name, number, Unusable("more cells than the header has", "quote text that holds the separator")
            )
        elif "".join(cells).strip() not in ("", "```") and list(map(folded, cells)) != list(map(folded, header)):
            yield InputRow(name, number, {column: cell for column, cell in zip(header, cells, strict=False) if cell})
