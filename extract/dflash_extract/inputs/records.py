"""A record of a data file (a JSON object, or a row of a table), the limits on it, and the aliases of its columns.

A fault that costs only one record is an `Unusable`. A reader yields it in the record's place and continues, so that the
command can count such faults and stop only above `--max-unusable`.
"""

import ast
import functools
import json
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from dflash_extract.settings import DataSettings
from dflash_shared.store.layout import TargetInfo

MAX_RECORD_CHARACTERS = 1 << 26  # 64 Mi: a dozen times the longest context that any target has
MAX_NESTING = 100  # later code recurses over a record, and must not run out of stack

# For each kind of column that `--columns KIND=NAME` can map, the names that are recognised without it.
COLUMN_ALIASES = {
    "input_ids": ("input_ids",),
    "loss_mask": ("loss_mask", "assistant_masks", "completion_mask"),
    "messages": ("messages", "conversations", "conversation"),
    "tools": ("tools", "functions"),
    "system": ("system", "system_prompt", "instructions"),
    "history": ("history",),
    "prompt": ("prompt", "instruction", "question", "problem"),
    "input": ("input", "context"),
    "completion": ("completion", "output", "response", "answer"),
    "reasoning": ("reasoning", "reasoning_content", "thinking"),
    "finish_reason": ("finish_reason", "stop_reason", "done_reason", "status"),
    "tool_calls": (),  # a column of that name is as often a count, or the calls that a test expects
    "text": ("text",),
    "turns": ("turns",),
    "images": ("images", "image"),
}

# Faults that several readers find, as the cause and the fix of an `Unusable`.
NOT_AN_OBJECT = ("not a JSON object", "write each record as one JSON object")
TOO_LONG = (f"longer than {MAX_RECORD_CHARACTERS:,} characters", "split it into several records")
TOO_DEEP = (f"nested more than {MAX_NESTING} levels deep", "flatten it")
BAD_BYTES = (
    "not valid Unicode",
    "if the file is not UTF-8, save it as that, or give --encoding (Excel writes cp1252) if all the files share one",
)


class Unusable(Exception):
    """A fault that costs one record. Records are counted by `cause`, so that must not quote one; `detail` may."""

    def __init__(self, cause: str, fix: str, detail: str = "") -> None:
        super().__init__(cause, fix, detail)
        self.cause = cause
        self.detail = detail
        self.explained = f"{cause} ({detail}); {fix}" if detail else f"{cause}; {fix}"


class Stored(NamedTuple):
    """What a store knows of a document besides its tokens and its mask."""

    split: str
    opening: int
    sampling: dict[str, Any] | None
    target: TargetInfo


@dataclass(frozen=True)
class Record:
    """One record as a reader found it, with its place in the file for messages."""

    file: str
    number: int  # from 1
    content: str | dict[str, Any] | Unusable  # JSON text is parsed by whichever process tokenises the record
    unit: str = "line"  # or "row", in a file without lines
    source: str = ""  # the name of its `--data`
    is_source_named: bool = False  # by the user
    stored: Stored | None = None  # if `--data` is a store
    folder: Path | None = None  # of its file, if that is on this machine

    @property
    def place(self) -> str:
        return f"{self.file} {self.unit} {self.number}"

    def fields(self) -> dict[str, Any]:
        """Return the record's values by column, or raise `Unusable`."""
        if isinstance(self.content, Unusable):
            raise self.content
        try:
            fields = json.loads(self.content) if isinstance(self.content, str) else self.content
        except RecursionError:
            raise Unusable(*TOO_DEEP) from None
        except ValueError as error:
            detail = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
            raise Unusable("not valid JSON", "write one JSON object per line", detail) from None
        if not isinstance(fields, dict):
            raise Unusable(*NOT_AN_OBJECT)
        _check_nesting(fields)
        return fields


@functools.lru_cache(1024)
def _folded(name: str) -> str:
    name = name.encode(errors="ignore").decode()  # a stray byte in a header must not hide its column from every record
    name = unicodedata.normalize("NFKC", name).strip("\ufeff \t\r\n.:").casefold()
    return re.sub(r"[\s_-]+", "_", name)


def folded(name: object) -> str:
    """Return a column's or role's name in the form in which names are compared, whatever its case and spacing."""
    return _folded(str(name)[:200])  # a cell of any length may be tested as a name, and the names are cached


def is_ignored(path: str, settings: DataSettings) -> bool:
    """Say whether `--ignore-columns` covers this name. A pattern also covers all within the field that it names."""
    name = folded(path)
    patterns = map(folded, settings.ignore_columns or ())
    return any(name == each or fnmatchcase(name, each) or fnmatchcase(name, f"{each}.*") for each in patterns)


def has_bad_bytes(text: str) -> bool:
    """Look for a lone surrogate, which JSON can spell and which `surrogateescape` makes of an undecodable byte."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False


def is_empty(value: Any) -> bool:
    if value:
        return value != value  # pandas writes a missing value as NaN
    return value in (None, "", [], {})


def structured(value: Any) -> Any:
    """Parse a list or object that a table holds as text, in JSON or as pandas prints it. Return all else unchanged."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    for parse in (json.loads, _python_literal):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            parsed = parse(value.strip())
            _check_nesting(parsed)
            return parsed
    return value


def _python_literal(text: str) -> Any:
    """pandas prints a list as numpy does, with a line break between objects and an inner one as `array([...])`."""
    text = re.sub(r"\}\r?\n +\{", "}, {", text)  # never within a printed string, where the break would be escaped
    return ast.literal_eval(_ArraysAsLists().visit(ast.parse(text, mode="eval")))


class _ArraysAsLists(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> Any:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array" and node.args
        return self.visit(node.args[0]) if is_array else node


def _check_nesting(value: Any, levels_left: int = MAX_NESTING) -> None:
    if not levels_left:
        raise Unusable(*TOO_DEEP)
    if isinstance(value, list) and value and type(value[0]) is int:
        return  # token ids, which are checked as such
    for member in value.values() if isinstance(value, dict) else value:
        if isinstance(member, dict | list):
            _check_nesting(member, levels_left - 1)
