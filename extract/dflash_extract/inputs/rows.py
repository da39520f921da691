"""A row of a user's file, and the ways in which one can be of no use."""

import ast
import functools
import json
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dflash_extract.settings import DataSettings

MAX_ROW_CHARACTERS = 1 << 26  # 64 Mi: a dozen times the longest context that any target has
MAX_NESTING = 100
ASIDE = re.compile(r"```\w*|(?://|#)[^\n]*")  # a code fence or a comment, around JSON that was pasted or typed

# For each column that `--columns` can map, the names that are recognised without it.
COLUMNS = {
    "input_ids": ("input_ids",),
    "loss_mask": ("loss_mask", "assistant_masks", "completion_mask"),
    "messages": ("messages", "conversations", "conversation"),
    "tools": ("tools", "functions"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "prompt": ("prompt", "instruction", "question"),
    "input": ("input", "context"),
    "completion": ("completion", "output", "response", "answer"),
    "reasoning": ("reasoning", "reasoning_content", "thinking"),
    "text": ("text",),
}


class Unusable(Exception):
    """A fault of one row. Rows are counted by `cause`, so that must not quote the row; `detail` may."""

    def __init__(self, cause: str, cure: str, detail: str = "") -> None:
        super().__init__(cause, cure, detail)
        self.cause, self.cure, self.detail = cause, cure, detail

    @property
    def explained(self) -> str:
        return f"{self.cause}{f' ({self.detail})' if self.detail else ''}; {self.cure}"


@dataclass(frozen=True)
class InputRow:
    file: str
    number: int  # from 1
    content: str | dict[str, Any] | Unusable  # JSON text is parsed by whichever process tokenises the row
    unit: str = "line"  # or "row", in a file without lines

    @property
    def place(self) -> str:
        return f"{self.file} {self.unit} {self.number}"

    def fields(self) -> dict[str, Any]:
        if isinstance(self.content, Unusable):
            raise self.content
        try:
            fields = json.loads(self.content) if isinstance(self.content, str) else self.content
        except RecursionError:
            raise too_deep() from None
        except ValueError as error:
            detail = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
            raise Unusable("not valid JSON", "write one JSON object per line", detail) from None
        if not isinstance(fields, dict):
            raise Unusable("not a JSON object", "write each row as one JSON object")
        _check_nesting(fields, MAX_NESTING)
        return fields


def too_long() -> Unusable:
    return Unusable(f"longer than {MAX_ROW_CHARACTERS:,} characters", "split it into several rows")


def too_deep() -> Unusable:
    return Unusable(f"nested more than {MAX_NESTING} levels deep", "flatten it")


@functools.lru_cache(1024)
def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip("\ufeff \t\r\n.:").casefold())


def folded(name: object) -> str:
    """A column's or role's name, whatever its letter case and spacing."""
    return _folded(str(name)[:200])


def is_null(value: Any) -> bool:
    return value is None or value != value  # pandas writes a missing value as NaN


def structured(value: Any) -> Any:
    """A list or object that a table holds as text, in JSON or as pandas prints it. Anything else as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                parsed = parse(value.strip())
                _check_nesting(parsed, MAX_NESTING)
                return parsed
    return value


def _check_nesting(value: Any, levels: int) -> None:
    if not levels:
        raise too_deep()
    if isinstance(value, list) and value and type(value[0]) is int:
        return  # token ids, which are checked as such
    for member in value.values() if isinstance(value, dict) else value:
        if isinstance(member, dict | list):
            _check_nesting(member, levels - 1)


def known_columns(settings: DataSettings) -> set[str]:
    return {name for names in COLUMNS.values() for name in names} | set(map(folded, (settings.columns or {}).values()))
