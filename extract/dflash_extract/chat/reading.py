"""Keeps the rule that everything in a row is read, or named.

The row, and each message, part and call in it, is opened as a `Field`. Whatever nobody has read by the end becomes a
remark, with the flag that would read it. So no reader needs to guess at a column that it does not know.
"""

import shlex
from collections.abc import Callable
from typing import Any, Literal

from dflash_extract.inputs.fields import Field
from dflash_extract.inputs.rows import COLUMNS, folded, is_ignored, structured
from dflash_extract.settings import DataSettings

Place = Literal["row", "message", "part"]  # a part is any object within a message, such as a call

_MEANING_BY_NAME = {name: meaning for meaning, names in COLUMNS.items() for name in names}
_UNMAPPABLE = ("enable_thinking", "chat_template_kwargs", "labels", "attention_mask")
_EMPTY_CELLS = ("", "[]", "{}")  # as a table spells what holds nothing
_SIDE_COLUMNS = ("tools", "history", "input", "reasoning", "loss_mask")  # unlike a prompt, they displace nothing
_MAX_NAME_CHARACTERS = 80
_LEVELS_SEARCHED = 3  # for messages within an unread object


class Unread(str):
    """The remark that a column or key was not read. `pattern` is what silences it in `--ignore-columns`."""

    pattern: str
    displaced_by = ""  # the KIND=NAME of `--columns` that is read in its place, if the row lacks that column


class Reading:
    """The reading of one row."""

    def __init__(self, settings: DataSettings, remark: Callable[[str], None] | None = None) -> None:
        self.settings = settings
        self.mapping: dict[Any, str] = settings.columns or {}  # the user's name or path for each meaning
        self.remark = remark or (lambda _text: None)
        self.tool_schemas: dict[str, Any] = {}  # the parameters of each of the row's tools, by its name
        self.plain_text: Field | None = None  # the column, if the row is read as plain text
        self._opened: list[tuple[Field, Place]] = []

    def open(self, values: dict[str, Any], place: Place) -> Field:
        """Return an object as a field whose unread members will be named."""
        field = Field(values)
        self._opened.append((field, place))
        return field

    def name_unread(self) -> None:
        """Remark on each column and key that holds something and was not read, unless the user ignores it."""
        for opened, place in self._opened:
            for field in opened.unread():
                is_empty = isinstance(field.value, str) and field.value.strip() in _EMPTY_CELLS
                if not is_empty and not is_ignored(field.path, self.settings):
                    remark = _unread_remark(field, place, self)
                    meaning = _MEANING_BY_NAME.get(folded(field.path))
                    if place == "row" and meaning in self.mapping and not opened.at(self.mapping[meaning]):
                        remark.displaced_by = f"{meaning}={self.mapping[meaning]}"
                    self.remark(remark)


def unread(path: str, text: str) -> Unread:
    """Make the remark `text` about the column or key at `path`."""
    remark = Unread(text)
    remark.pattern = _shown(path).replace(",", "?")  # the flag is split at commas
    return remark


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


def _unread_remark(field: Field, place: Place, reading: Reading) -> Unread:
    noun = "column" if place == "row" else "message key"
    text = f'{noun} "{_shown(field.path)}" not read'
    if place == "row" and reading.plain_text and folded(field.path) in COLUMNS["completion"]:
        text += f"; {_flag('prompt', reading.plain_text.path)} would read it"
    elif _is_beyond_flags(field, place, reading):
        text += ", since it has no place here or its value is not understood"
    elif place == "row":
        text += f"; {columns_flag(field) or _any_column_flag(field)} would read it"
    elif isinstance(field.value, int | float):
        text += f"; {_flag('weight', field.path)} would read it, with 0 or false for a message that is not learned"
    elif folded(field.path) in COLUMNS["reasoning"]:
        text += f"; {_flag('reasoning', field.path)} would read it"
    else:
        text += f"; {_any_column_flag(field)} would read it"
    return unread(field.path, text)


def _is_beyond_flags(field: Field, place: Place, reading: Reading) -> bool:
    """Say whether mapping the field would change nothing, as when its name was recognised or mapped already."""
    name = folded(field.path)
    if place == "part" or name in ("finish_reason", "weight") or name.rpartition(".")[2] in _UNMAPPABLE:
        return True
    if name in map(folded, reading.mapping.values()):
        return not isinstance(field.value, dict)  # a path into it may still help
    if place == "row":
        return name in _SIDE_COLUMNS
    return isinstance(field.value, int | float) and field.value not in (0, 1)


def _any_column_flag(field: Field) -> str:
    if isinstance(field.value, dict):
        return _flag("KIND", f"{field.path}.KEY")
    return _flag("KIND", field.path)


def _flag(meaning: str, path: str) -> str:
    return "--columns " + shlex.quote(f"{meaning}={_shown(path)}")


def _shown(path: str) -> str:
    """Shorten a name, and drop any stray byte, which the store's manifest could not hold."""
    name = path.encode(errors="ignore").decode()
    if len(name) > _MAX_NAME_CHARACTERS:
        return name[:_MAX_NAME_CHARACTERS] + "*"
    return name
