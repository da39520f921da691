"""Looks up the values of a row by name or by dotted path, and remembers which of them were read.

row = Field({"id": 7, "body": {"model": "m", "messages": [...]}})
row.at("body.messages").read()
row.unread()    # the fields "id" and "body.model"
"""

from collections.abc import Iterator
from typing import Any

from dflash_extract.inputs.rows import folded, is_null, structured


def holds_something(value: Any) -> bool:
    return not is_null(value) and value not in ("", [], {})


class Field:
    """A row, or a value within one. Looking at `value` does not count as reading it; calling `read` does."""

    def __init__(self, value: Any, path: str = "") -> None:
        self.value = value
        self.path = path  # as `--columns` would name it
        self._is_read = False
        self._members: dict[str, Field] | None = None
        self._by_folded_name: dict[str, Field] = {}

    def read(self) -> Any:
        self._is_read = True
        return self.value

    def members(self) -> dict[str, "Field"]:
        """Return the fields within this one that hold something. A list's are named 0, 1 and so on."""
        if self._members is None:
            self._members = {}
            prefix = f"{self.path}." if self.path else ""
            for name, value in _named_values(structured(self.value)):
                if holds_something(value):
                    member = Field(value, prefix + name)
                    self._members[name] = member
                    self._by_folded_name[folded(name)] = member
        return self._members

    def find(self, *names: str) -> "Field | None":
        """Return the first member with one of these folded names. A later one with the same value counts as read."""
        if self._members is None:
            self.members()
        first = None
        for name in names:
            if name not in self._by_folded_name:
                continue
            member = self._by_folded_name[name]
            if first is None:
                first = member
            elif member is not first and member.value == first.value:
                member.read()
        return first

    def take(self, *names: str) -> Any:
        """Read the first member with one of these folded names, or return None."""
        member = self.find(*names)
        return member.read() if member else None

    def accept(self, name: str, *values: Any) -> None:
        """Count a member as read if it has one of the values that say nothing new."""
        member = self.find(name)
        if member and member.value in values:
            member.read()

    def at(self, path: str) -> "Field | None":
        """Return the field at a dotted path. A member whose own name has the dots in it comes first."""
        members = self.members()
        steps = path.split(".")
        for count in range(len(steps), 0, -1):
            name = ".".join(steps[:count])
            member = members.get(name) or self._by_folded_name.get(folded(name))
            if member and count < len(steps):
                member = member.at(".".join(steps[count:]))
            if member:
                return member
        return None

    def unread(self) -> Iterator["Field"]:
        """Yield the members that were not read. Of one that was read in part, yield the rest."""
        for member in self.members().values():
            if member._is_read:
                continue
            if member._is_touched():
                yield from member.unread()
            else:
                yield member

    def _is_touched(self) -> bool:
        return self._is_read or any(member._is_touched() for member in (self._members or {}).values())


def _named_values(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(str(name), member) for name, member in value.items()]
    if isinstance(value, list):
        return [(str(index), member) for index, member in enumerate(value)]
    return []
