"""Keeps the rule that everything in a row is read, or named.

The row, and each message, part and call in it, is opened as a `Field`. Whatever nobody has read by the end becomes a
remark, with the flag that would read it. So no reader needs to guess at a column that it does not know.
"""

import shlex
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, Literal

from dflash_extract.inputs.fields import Field
from dflash_extract.inputs.rows import COLUMNS, folded, structured
from dflash_extract.settings import DataSettings

Place = Literal["row", "message", "part"]  # a part is any object within a message, such as a call

_MEANING_BY_NAME = {name: meaning for meaning, names in COLUMNS.items() for name in names}
_UNMAPPABLE = ("finish_reason", "enable_thinking", "chat_template_kwargs", "labels", "attention_mask")
_SIDE_COLUMNS = ("tools", "history", "input", "reasoning", "loss_mask")  # unlike a prompt, they displace nothing
_MAX_NAME_CHARACTERS = 80
_LEVELS_SEARCHED = 3  # for messages within an unread object


class Unread(str):
    """The remark that a column or key was not read. `pattern` is what silences it in `--ignore-columns`."""

    pattern: str


class Reading:
    """The reading of one row."""

    def __init__(self, settings: DataSettings, remark: Callable[[str], None] | None = None) -> None:
        self.settings = settings
        self.mapping: dict[Any, str] = settings.columns or {}  # the user's name or path for each meaning
        self.remark = remark or (lambda _text: None)
        self.tool_schemas: dict[str, Any] = {}  # the parameters of each of the row's tools, by its name
        self._opened: list[tuple[Field, Place]] = []

    def open(self, values: dict[str, Any], place: Place) -> Field:
        """Return an object as a field whose unread members will be named."""
        field = Field(values)
        self._opened.append((field, place))
        return field

    def name_unread(self) -> None:
        """Remark on each column and key that holds something and was not read, unless the user ignores it."""
        ignored = [folded(pattern) for pattern in self.settings.ignore_columns or ()]
        for opened, place in self._opened:
            for field in opened.unread():
                if not _is_ignored(field.path, ignored):
                    self.remark(_unread_remark(field, place))


def columns_flag(field: Field) -> str | None:
    """Return the `--columns` that would read a column, if its name or a name within it says what it means."""
    meaning = _MEANING_BY_NAME.get(folded(field.path.rpartition(".")[2]))
    value = structured(field.value)
    if isinstance(value, dict):
        inner = _messages_within(field, _LEVELS_SEARCHED)
        if inner:
            return _flag("messages", inner.path)
        if meaning != "tools":
            return None
    return _flag(meaning, field.path) if meaning else None


def _messages_within(field: Field, levels: int) -> Field | None:
    if not levels or not isinstance(structured(field.value), dict):
        return None
    for name, member in field.members().items():
        found = member if folded(name) in COLUMNS["messages"] else _messages_within(member, levels - 1)
        if found:
            return found
    return None


def _is_ignored(path: str, patterns: list[str]) -> bool:
    """A pattern also covers all that lies within the field that it names."""
    name = folded(path)
    return any(
        name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns
    )


def _unread_remark(field: Field, place: Place) -> Unread:
    name = _shown(field.path)
    noun = "column" if place == "row" else "message key"
    text = f'{noun} "{name}" not read'
    if _is_beyond_flags(field, place):
        text += ", since it has no place here or its value is not understood"
    elif place == "row":
        text += f"; {columns_flag(field) or _any_column_flag(field)} would read it"
    else:
        text += f"; {_message_key_flag(field)} would read it"
    remark = Unread(text)
    remark.pattern = name.replace(",", "?")  # the flag is split at commas
    return remark


def _is_beyond_flags(field: Field, place: Place) -> bool:
    """Say whether mapping the field would change nothing, as when its name was recognised already."""
    name = folded(field.path)
    if place == "part" or name in _UNMAPPABLE:
        return True
    if place == "row":
        return name in _SIDE_COLUMNS
    return name == "weight" or (isinstance(field.value, int | float) and field.value not in (0, 1))


def _any_column_flag(field: Field) -> str:
    if isinstance(field.value, dict):
        return _flag("KIND", f"{field.path}.KEY")
    return _flag("KIND", field.path)


def _message_key_flag(field: Field) -> str:
    if isinstance(field.value, int | float):
        return _flag("weight", field.path)
    if folded(field.path) in COLUMNS["reasoning"]:
        return _flag("reasoning", field.path)
    return _any_column_flag(field)


def _flag(meaning: str, path: str) -> str:
    return "--columns " + shlex.quote(f"{meaning}={_shown(path)}")


def _shown(path: str) -> str:
    """Shorten a name, and drop any stray byte, which the store's manifest could not hold."""
    name = path.encode(errors="ignore").decode()
    if len(name) > _MAX_NAME_CHARACTERS:
        return name[:_MAX_NAME_CHARACTERS] + "*"
    return name
