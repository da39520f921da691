"""Rows of JSON text: one on each line, or in an array, or printed one after another over many lines."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from dflash_extract.inputs.rows import (
    ASIDE,
    MAX_ROW_CHARACTERS,
    InputRow,
    Unusable,
    folded,
    known_columns,
    too_deep,
    too_long,
)
from dflash_extract.settings import DataSettings
from dflash_shared.errors import DFlashError

_BLOCK = 1 << 20
_BETWEEN_ROWS = re.compile(rf"(?:[\s,\[\]\ufeff]+|{ASIDE.pattern})*+")
_WRAPPER = re.compile(r'\{\s*"(?:data|rows|records|items|examples|instances|train)"\s*:\s*(?=\[\s*\{)')


def json_rows(name: str, text: IO[str], start: str, settings: DataSettings) -> Iterator[InputRow]:
    """start: how the text begins, without leading space."""
    first, _, rest = start.partition("\n")
    wrapper = _WRAPPER.match(start)
    whole = _parsed(first)
    is_row = isinstance(whole, dict) and (rest.strip() or known_columns(settings) & set(map(folded, whole)))
    if wrapper and not is_row and wrapper[0].split('"')[1] not in known_columns(settings):
        return _spread(name, text, wrapped=True)
    indented = first.strip() == "{" or (rest[:1] in (" ", "\t") and rest.lstrip()[:1] == '"')
    is_array = start.startswith("[") and not (rest.lstrip().startswith("[") and whole is not None)
    return _spread(name, text) if is_array or indented else _lines(name, text)


def _parsed(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def lines_of(text: IO[str]) -> Iterator[str | Unusable]:
    """Never holds more of a line than a row may have."""
    while line := text.readline(MAX_ROW_CHARACTERS + 1):
        whole = len(line) <= MAX_ROW_CHARACTERS or line.endswith("\n")
        while not whole and line and not line.endswith("\n"):
            line = text.readline(_BLOCK)
        yield line.lstrip("\ufeff") if whole else too_long()  # joined files keep each part's byte order mark


def _lines(name: str, text: IO[str]) -> Iterator[InputRow]:
    for number, line in enumerate(lines_of(text), 1):
        content = line if isinstance(line, Unusable) else line.strip("\0\x1a \t\n").removesuffix(",")
        if content and not (isinstance(content, str) and ASIDE.fullmatch(content)):
            yield InputRow(name, number, content)


def _spread(name: str, text: IO[str], wrapped: bool = False) -> Iterator[InputRow]:
    """Rows that do not keep to lines. After a syntax error nobody knows where the next begins, so that is fatal."""
    decode, buffer = json.JSONDecoder().raw_decode, text.read(_BLOCK)
    position = buffer.index("[") if wrapped else 0
    line, number, depth = 1 + buffer.count("\n", 0, position), 0, 0
    while True:
        gap = _BETWEEN_ROWS.match(buffer, position)[0]  # type: ignore[index]
        line, position, brackets = line + gap.count("\n"), position + len(gap), ASIDE.sub("", gap)
        depth += brackets.count("[") - brackets.count("]")
        if wrapped and not depth:
            if re.search(r"\[\s*\{", buffer[position:] + text.read(_BLOCK)):
                raise DFlashError(f"{name} has a second array of objects after line {line}; keep only the rows")
            return
        try:
            value, end = decode(buffer, position)
        except RecursionError:
            raise _fatal(name, line, too_deep()) from None
        except ValueError as error:
            rest = buffer[position:]
            cut_short = not isinstance(error, json.JSONDecodeError) or _may_go_on(error, buffer)
            more = text.read(max(_BLOCK, len(rest))) if cut_short and len(rest) <= MAX_ROW_CHARACTERS else ""
            if more:
                buffer, position = rest + more, 0
                continue
            if not rest and not depth:
                return
            line += buffer.count("\n", position, getattr(error, "pos", position))
            detail = getattr(error, "msg", "") if rest else "the array is never closed"
            fault = Unusable("not valid JSON", "correct it", detail)
            raise _fatal(name, line, too_long() if len(rest) > MAX_ROW_CHARACTERS else fault) from None
        number += 1
        yield InputRow(name, number, _as_row(value), "row")
        line, position = line + buffer.count("\n", position, end), end


def _may_go_on(error: json.JSONDecodeError, buffer: str) -> bool:
    return error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16


def _as_row(value: Any) -> dict[str, Any] | Unusable:
    return value if isinstance(value, dict) else Unusable("not a JSON object", "write each row as one JSON object")


def _fatal(name: str, line: int, fault: Unusable) -> DFlashError:
    return DFlashError(f"{name} line {line}: {fault.explained}")
