"""Rows of a user's JSONL file, checked, each with its line number.

`datasets` streams the lines and each is parsed on its own. Its JSON loader would give all rows one
schema, which invents nulls, and it cannot say which line is bad.
"""

import glob
import json
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets

from dflash_shared.errors import DFlashError, reason

ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True)
class Row:
    file: Path
    line: int
    fields: dict[str, Any]

    def error(self, text: str) -> DFlashError:
        return DFlashError(f"{self.file} line {self.line}: {text}")

    @property
    def is_tokenised(self) -> bool:
        return self.fields.get("input_ids") is not None

    def tokens_and_mask(self, vocab_size: int) -> tuple[list[int], list[bool]]:
        tokens, mask = self.fields["input_ids"], self.fields.get("loss_mask")
        if not isinstance(tokens, list) or not isinstance(mask, list):
            raise self.error("input_ids and loss_mask must both be lists; give one 0 or 1 for each token id")
        if len(tokens) != len(mask):
            raise self.error(f"{len(tokens)} input_ids but {len(mask)} loss_mask values; give one for each token")
        for token in tokens:
            if type(token) not in (int, float) or not 0 <= token < vocab_size or token % 1:
                raise self.error(
                    f"{token!r:.40} is not a token id from 0 to {vocab_size - 1}; use the target's own tokenizer"
                )
        for value in mask:
            if value not in (0, 1):
                raise self.error(f"loss_mask holds {value!r:.40}; use 1 for supervised tokens and 0 for the rest")
        return [int(token) for token in tokens], [bool(value) for value in mask]

    def messages(self) -> list[dict[str, Any]]:
        messages = self.fields.get("messages")
        if messages is None:
            found = ", ".join(map(repr, self.fields)) or "no fields"
            raise self.error(f"the row has {found:.100}; give it messages, or input_ids and loss_mask")
        if not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
            raise self.error('messages is not a list of objects; write [{"role": ..., "content": ...}]')
        for message in messages:
            if message.get("role") not in ROLES:
                raise self.error(f"role {message.get('role')!r:.40} is unknown; use one of {', '.join(ROLES)}")
            content = message.get("content")
            if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
                raise self.error(f"a {message['role']} message has no text as its content; give it a string")
            if isinstance(message.get("tool_calls"), list):
                for call in message["tool_calls"]:
                    _decode_arguments(call)
        # Files that went through Arrow carry nulls for absent keys, and templates test for the key.
        return [{"content": ""} | {k: v for k, v in each.items() if v is not None} for each in messages]


def _decode_arguments(call: Any) -> None:
    """OpenAI's API holds a call's arguments as JSON text, and templates expect the object."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        if isinstance(arguments := json.loads(call["function"]["arguments"]), dict):
            call["function"]["arguments"] = arguments


def require_file(file: Path) -> None:
    if not file.is_file():
        raise DFlashError(f"--data {file} is not a file; give the path of a JSONL file")


def read_rows(file: Path) -> Iterator[Row]:
    require_file(file)
    empty = True
    for line, text in enumerate(_lines(file), start=1):
        if not text.strip():
            continue
        try:
            fields = json.loads(text.lstrip("\ufeff"))  # joined files keep each part's byte order mark
        except (ValueError, RecursionError) as error:
            detail = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else reason(error)
            raise Row(file, line, {}).error(f"not valid JSON ({detail}); write one JSON object per line") from None
        if not isinstance(fields, dict):
            raise Row(file, line, {}).error("not a JSON object; write one JSON object per line")
        empty = False
        yield Row(file, line, fields)
    if empty:
        raise DFlashError(f"{file} is empty; give a JSONL file with one conversation per line")


def _lines(file: Path) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as cache:
        try:
            path = glob.escape(str(file.absolute()))
            for batch in datasets.IterableDataset.from_text(path, cache_dir=cache).iter(batch_size=256):
                yield from batch["text"]
        except UnicodeError:
            raise DFlashError(f"{file}{_undecodable_line(file)} is not UTF-8 text; save it as JSONL in UTF-8") from None
        except (OSError, EOFError, ValueError) as error:
            raise DFlashError(f"{file} cannot be read ({reason(error)}); give a whole JSONL file") from None


def _undecodable_line(file: Path) -> str:
    """Empty if it is the first, as it is in a compressed file or one wholly in another encoding."""
    with file.open("rb") as lines:
        bad = (n for n, line in enumerate(lines, 1) if line.decode(errors="ignore").encode() != line)
        number = next(bad, 1)
    return f" line {number}" if number > 1 else ""
