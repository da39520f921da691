"""Defines a row of a user's file, the faults that make one unusable, and the column names that are recognised."""

import ast
import functools
import json
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from dflash_extract.settings import DataSettings

MAX_ROW_CHARACTERS = 1 << 26  # 64 Mi: a dozen times the longest context that any target has
MAX_NESTING = 100
COMMENT_OR_FENCE = re.compile(r"```\w*|(?://|#)[^\n]*")  # these surround JSON that was typed, or pasted from Markdown
_BREAK_BETWEEN_OBJECTS = re.compile(r"\}\r?\n +\{")  # never within a printed string, where it would be escaped
_MAX_NAME_CHARACTERS = 200  # a cell of any length may be tested as a name, and the names are cached

# For each column that `--columns` can map, the names that are recognised without it.
COLUMNS = {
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
}


class Unusable(Exception):
    """A fault that costs one row. Rows are counted by `cause`, so that must not quote the row; `detail` may."""

    def __init__(self, cause: str, cure: str, detail: str = "") -> None:
        super().__init__(cause, cure, detail)
        self.cause = cause
        self.cure = cure
        self.detail = detail

    @property
    def explained(self) -> str:
        if self.detail:
            return f"{self.cause} ({self.detail}); {self.cure}"
        return f"{self.cause}; {self.cure}"


@dataclass(frozen=True)
class InputRow:
    """One row as a reader found it, with its place in the file for messages."""

    file: str
    number: int  # from 1
    content: str | dict[str, Any] | Unusable  # JSON text is parsed by whichever process tokenises the row
    unit: str = "line"  # or "row", in a file without lines
    source: str = ""  # the name of its `--data`
    is_source_named: bool = False  # by the user

    @property
    def place(self) -> str:
        return f"{self.file} {self.unit} {self.number}"

    def fields(self) -> dict[str, Any]:
        """Return the row's values by column, or raise `Unusable`."""
        if isinstance(self.content, Unusable):
            raise self.content
        fields = _parsed_line(self.content) if isinstance(self.content, str) else self.content
        if not isinstance(fields, dict):
            raise not_an_object()
        _check_nesting(fields, MAX_NESTING)
        return fields


def _parsed_line(line: str) -> Any:
    try:
        return json.loads(line)
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        detail = ""
        if isinstance(error, json.JSONDecodeError):
            detail = f"{error.msg}, column {error.colno}"
        raise Unusable("not valid JSON", "write one JSON object per line", detail) from None


def not_an_object() -> Unusable:
    return Unusable("not a JSON object", "write each row as one JSON object")


def too_long() -> Unusable:
    return Unusable(f"longer than {MAX_ROW_CHARACTERS:,} characters", "split it into several rows")


def too_deep() -> Unusable:
    return Unusable(f"nested more than {MAX_NESTING} levels deep", "flatten it")


def known_columns(settings: DataSettings) -> set[str]:
    """Return every column name that means something, in folded form: ours, and those that `--columns` maps."""
    known: set[str] = set()
    for names in COLUMNS.values():
        known.update(names)
    for path in filter(None, [*(settings.columns or {}).values(), settings.source_column]):
        known.add(folded(path))
        known.add(folded(path.partition(".")[0]))
    return known


def is_ignored(path: str, settings: DataSettings) -> bool:
    """Say whether `--ignore-columns` covers this name. A pattern also covers all within the field that it names."""
    name = folded(path)
    for pattern in map(folded, settings.ignore_columns or ()):
        if name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*"):
            return True
    return False


def folded(name: object) -> str:
    """Return a column's or role's name in the form in which names are compared, whatever its case and spacing."""
    return _folded_text(str(name)[:_MAX_NAME_CHARACTERS])


@functools.lru_cache(1024)
def _folded_text(name: str) -> str:
    name = name.encode(errors="ignore").decode()  # a stray byte in a header must not hide its column from every row
    name = unicodedata.normalize("NFKC", name)
    name = name.strip("\ufeff \t\r\n.:").casefold()
    return re.sub(r"[\s_-]+", "_", name)


def is_null(value: Any) -> bool:
    return value is None or value != value  # pandas writes a missing value as NaN, which alone differs from itself


def structured(value: Any) -> Any:
    """Parse a list or object that a table holds as text, in JSON or as pandas prints it. Return all else unchanged."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    for parse in (json.loads, _python_literal):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            parsed = parse(value.strip())
            _check_nesting(parsed, MAX_NESTING)
            return parsed
    return value


def _python_literal(text: str) -> Any:
    """pandas prints a list as numpy does, with a line break between objects and an inner one as `array([...])`."""
    tree = ast.parse(_BREAK_BETWEEN_OBJECTS.sub("}, {", text), mode="eval")
    return ast.literal_eval(_ArraysAsLists().visit(tree))


class _ArraysAsLists(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> Any:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array" and node.args
        return self.visit(node.args[0]) if is_array else node


def _check_nesting(value: Any, levels_left: int) -> None:
    """Refuse a value so deep that later code, which recurses over it, could run out of stack."""
    if not levels_left:
        raise too_deep()
    if isinstance(value, list) and value and type(value[0]) is int:
        return  # token ids, which are checked as such
    members = value.values() if isinstance(value, dict) else value
    for member in members:
        if isinstance(member, dict | list):
            _check_nesting(member, levels_left - 1)
