"""Reads the records of a text file: JSON in any layout, CSV or TSV with any common separator, or plain lines.

Text is UTF-8, unless a byte order mark or `--encoding` says otherwise. No legacy encoding is guessed: a record with a
byte that does not decode is left out, and the report names `--encoding`.
"""

import csv
import io
import json
import re
import shlex
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any, NamedTuple

from dflash_extract.inputs.records import (
    BAD_BYTES,
    COLUMN_ALIASES,
    MAX_RECORD_CHARACTERS,
    NOT_AN_OBJECT,
    TOO_DEEP,
    TOO_LONG,
    Record,
    Unusable,
    folded,
    has_bad_bytes,
    is_empty,
    is_ignored,
)
from dflash_extract.settings import DataSettings
from dflash_shared.errors import DFlashError
from dflash_shared.terminal import note

_COMMENT_OR_FENCE = re.compile(r"```\w*|(?://|#)[^\n]*")  # these surround JSON that was typed, or pasted from Markdown
_BETWEEN_RECORDS = re.compile(rf"(?:[\s,\[\]\ufeff]+|{_COMMENT_OR_FENCE.pattern})*+")
# An object that only holds the array of records, as in {"data": [{...}, {...}]}.
_WRAPPER = re.compile(r'\{\s*"(?P<key>data|rows|records|items|examples|instances|train)"\s*:\s*(?=\[\s*\{)')
_BLOCK_CHARACTERS = 1 << 20
_DECODER = json.JSONDecoder()
_SEPARATORS = ",\t;|"


def text_records(name: str, file: IO[bytes], start: bytes, settings: DataSettings) -> Iterator[Record]:
    """Read a file that begins with `start`: as JSON if it looks or is named like JSON, or else as a table or lines."""
    encoding: str = json.detect_encoding(start)  # UTF-8, -16 or -32
    if encoding == "utf-8":  # so there is no byte order mark
        encoding = settings.encoding or encoding
    text = io.TextIOWrapper(file, encoding, errors="surrogateescape")

    opening = start.decode(encoding, errors="ignore").lstrip("\ufeff \t\r\n")
    is_binary = opening[:4096].rstrip("\0").count("\0") > 2  # text may have a stray zero or two, and zeros as padding
    if is_binary or start.startswith(b"version https://git-lfs"):
        raise DFlashError(f"{name} is not data that can be read; give JSONL, JSON, Parquet, Arrow, CSV or TSV")
    opening = re.sub(rf"\A(?:(?:{_COMMENT_OR_FENCE.pattern})\s*\n\s*)+", "", opening)
    named = re.search(r"\.(\w*json\w*|csv|tsv|txt)(\.\w+)?$", name.lower())  # a compression's suffix may follow
    suffix = named[1] if named else ""
    if re.match(r'\{\s*"|\[\s*[\[{\]]', opening) or "json" in suffix:
        yield from _json_records(name, text, opening, settings)
    else:
        yield from _table_records(name, text, settings, may_be_prose=suffix == "txt")


def _bounded_lines(text: IO[str]) -> Iterator[str | Unusable]:
    """Yield each line with its line end. One that is too long for a record is skipped without being held in memory."""
    while line := text.readline(MAX_RECORD_CHARACTERS + 1):
        if len(line) <= MAX_RECORD_CHARACTERS or line.endswith("\n"):
            yield line.lstrip("\ufeff")  # concatenated files keep each part's byte order mark
            continue
        while line and not line.endswith("\n"):
            line = text.readline(1 << 20)
        yield Unusable(*TOO_LONG)


def _known_columns(settings: DataSettings) -> set[str]:
    """Return every column name that means something, folded: the aliases, and those that the flags name."""
    known = {name for aliases in COLUMN_ALIASES.values() for name in aliases}
    for path in filter(None, [*(settings.columns or {}).values(), settings.source_column]):
        known |= {folded(path), folded(path.partition(".")[0])}
    return known


def _json_records(name: str, text: IO[str], opening: str, settings: DataSettings) -> Iterator[Record]:
    """Read JSONL, an array, or pretty-printed records. `opening`, the text after space and comments, shows which.

    In JSONL, a syntax error costs only its own line. Elsewhere it is fatal, since the next record's start is unknown.
    """
    first_line, _, rest = opening.partition("\n")
    try:
        first_value = json.loads(first_line)
    except (ValueError, RecursionError):
        first_value = None

    columns = _known_columns(settings)
    wrapper = _WRAPPER.match(opening)
    # An object that is complete on the first line is itself a record if others follow, or if it has a known column.
    is_record = isinstance(first_value, dict) and (rest.strip() or columns.intersection(map(folded, first_value)))
    is_wrapped = wrapper is not None and wrapper["key"] not in columns and not is_record
    is_array_per_line = first_value is not None and rest.lstrip().startswith("[")
    is_indented = first_line.strip() == "{" or (rest.startswith((" ", "\t")) and rest.lstrip().startswith('"'))
    if is_wrapped or is_indented or (opening.startswith("[") and not is_array_per_line):
        yield from _streamed_records(name, text, settings, is_wrapped=is_wrapped)
        return

    for number, line in enumerate(_bounded_lines(text), 1):
        if isinstance(line, Unusable):
            yield Record(name, number, line)
            continue
        content = line.strip("\0\x1a \t\n").removesuffix(",")  # \x1a ends a file from DOS
        if content and not _COMMENT_OR_FENCE.fullmatch(content):
            yield Record(name, number, Unusable(*BAD_BYTES) if has_bad_bytes(content) else content)


def _streamed_records(name: str, text: IO[str], settings: DataSettings, *, is_wrapped: bool) -> Iterator[Record]:
    """Parse one value after another from a buffer that moves through the text, skipping brackets and commas.

    The standard library's `raw_decode` parses a record the same as in JSONL. ijson's C parser would silently turn half
    a surrogate pair into "?", and refuse a file for one NaN, big integer or stray byte.
    """
    buffer = text.read(_BLOCK_CHARACTERS)
    position = buffer.index("[") if is_wrapped else 0
    lines_before_buffer = open_arrays = number = 0
    while True:
        gap = _BETWEEN_RECORDS.match(buffer, position)
        assert gap  # the pattern also matches nothing
        punctuation = _COMMENT_OR_FENCE.sub("", gap[0])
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
            is_too_long = len(rest) > MAX_RECORD_CHARACTERS
            if isinstance(error, json.JSONDecodeError) and not is_too_long:
                # The buffer may just end inside the record: in a string, or in a literal or escape that was cut in two.
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16
                # By doubling the buffer, a long record is parsed only a few times.
                if may_be_cut and (more := text.read(max(_BLOCK_CHARACTERS, len(rest)))):
                    buffer, position = rest + more, 0
                    continue
            if not rest and not open_arrays:
                return

            fix = "correct it, or check --encoding"  # in Shift JIS and GBK, a second byte can be a backslash
            fault = Unusable("not valid JSON", fix, getattr(error, "msg", "") if rest else "the array is never closed")
            if isinstance(error, RecursionError) or is_too_long:
                fault = Unusable(*(TOO_DEEP if isinstance(error, RecursionError) else TOO_LONG))
            line = lines_before_buffer + buffer.count("\n", start, getattr(error, "pos", start)) + 1
            raise DFlashError(f"{name} line {line}: {fault.explained}") from None

        number += 1
        if has_bad_bytes(buffer[start:position]):
            value = Unusable(*BAD_BYTES)
        elif not isinstance(value, dict):
            value = Unusable(*NOT_AN_OBJECT)
        yield Record(name, number, value, "row")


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
            f"or add --ignore-columns {shlex.quote(','.join(unread[:100]))}"
        )


class _Header(NamedTuple):
    """A line of a table, read as if it were the header."""

    lines_above: int
    separator: str
    known_columns: int
    columns: int  # without the empty cells with which a spreadsheet pads a title
    has_only_known: bool


def _table_records(name: str, text: IO[str], settings: DataSettings, *, may_be_prose: bool) -> Iterator[Record]:
    """Yield a table's records. With `may_be_prose`, a file with no header gives each line as a record of plain text."""
    csv.field_size_limit(MAX_RECORD_CHARACTERS)

    def checked_lines() -> Iterator[str]:
        for number, line in enumerate(_bounded_lines(text), 1):
            if isinstance(line, Unusable):  # fatal here, since it may have opened a quote that later lines continue
                raise DFlashError(f"{name} line {number}: {line.explained}")
            yield line

    lines = checked_lines()
    first_lines = list(islice(lines, 30))  # the header is among these
    filled_lines = [line.strip() for line in first_lines if line.strip()]
    header = _find_header(first_lines, _known_columns(settings), may_be_prose)

    if header:
        if header.lines_above:
            fix = "if yours is above it, name its columns with --columns"
            note(f"warning: {name} line {header.lines_above + 1} is taken as the header; {fix}")
        yield from _records_below(name, header, chain(first_lines[header.lines_above :], lines))
    elif may_be_prose or not filled_lines:
        for number, line in enumerate(chain(first_lines, lines), 1):
            if line.strip():
                yield Record(name, number, Unusable(*BAD_BYTES) if has_bad_bytes(line) else {"text": line.rstrip("\n")})
    else:
        fix = "add one such as prompt,completion, map yours with --columns prompt=NAME, or check --encoding"
        raise DFlashError(f"{name} has no header with a known column (it begins {filled_lines[0][:80]!r}); {fix}")


def _find_header(lines: list[str], known: set[str], may_be_prose: bool) -> _Header | None:
    """Return the first line that names a known column, unless that is a title just above a line that names several.

    The right separator gives the most known names. `csv.Sniffer` goes by the counts of characters instead, which the
    commas in prose mislead.
    """
    first: _Header | None = None
    # Both count from `first` on. If that is the header, the lines below it are data, whatever words they hold.
    filled_lines = quotes = 0
    for index, line in enumerate(lines):
        splits = []
        for separator in _SEPARATORS:
            cells = next(csv.reader([line.rstrip("\n")], delimiter=separator, skipinitialspace=True))
            names = [folded(cell) for cell in cells]
            columns = max((number for number, name in enumerate(names, 1) if name), default=0)
            count = len(known.intersection(names))
            splits.append(_Header(index, separator, count, columns, has_only_known=count == len(names)))
        best = max(splits, key=lambda split: split.known_columns)

        if may_be_prose and line.strip():  # only the first line can be the header, if no sentence could look like it
            return best if best.known_columns > 1 and (best.separator == "\t" or best.has_only_known) else None
        is_inside_a_cell = quotes % 2 == 1
        if best.known_columns > 1 and not is_inside_a_cell and filled_lines <= 2:
            # A line that has a cell above each of this one's is no title: this one is its first record.
            is_data = first and first.separator == best.separator and first.columns >= best.columns
            return first if is_data else best
        if first is None and best.known_columns:
            first = best
        if first is not None and line.strip(_SEPARATORS + " \n"):
            filled_lines += 1
            quotes += line.count('"')
    return first


def _records_below(name: str, header: _Header, lines: Iterator[str]) -> Iterator[Record]:
    """Yield the records of `lines`, of which the first is the header. A quoted cell may span lines."""
    line = next(lines)
    # Space after a separator is part of the text, unless the header has it too.
    is_padded = f"{header.separator} " in line
    lines = chain([line], lines)
    remembered = (line := each for each in lines)  # so `line` is the latest that the reader took
    reader = csv.reader(remembered, delimiter=header.separator, skipinitialspace=is_padded, strict=True)
    columns: list[str] = []
    while True:
        number = header.lines_above + reader.line_num + 1  # of the record's first line
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if header.separator != "\t" or header.lines_above + reader.line_num > number:
                raise DFlashError(f"{name} line {number}: a quote is out of place ({error}); correct it") from None
            cells = line.rstrip("\n").split("\t")  # TSV is often written with no quoting at all
        cells = [cell.strip(" ") for cell in cells] if is_padded else cells

        content = "".join(cells).strip()
        if not columns:
            folded_header = [folded(cell) for cell in cells]
            named = [folded(cell) for cell in cells if cell.strip()]
            if len(set(named)) < len(named):
                raise DFlashError(f"{name} line {number}: the header names a column twice; rename one")
            # A column without a name goes by its place, so that it can be mapped, and is reported if it is not.
            columns = [cell if cell.strip() else f"column_{place}" for place, cell in enumerate(cells, 1)]
        elif has_bad_bytes(content):
            yield Record(name, number, Unusable(*BAD_BYTES))
        elif "".join(cells[len(columns) :]).strip():
            fault = Unusable("more cells than the header has", "quote text that holds the separator")
            yield Record(name, number, fault)
        elif content not in ("", "```") and list(map(folded, cells)) != folded_header:  # joined files repeat a header
            yield Record(name, number, {column: cell for column, cell in zip(columns, cells, strict=False) if cell})
