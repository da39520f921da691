"""Looks up a record's values by alias or dotted path, and warns of those that no converter used.

record = Field({"id": 7, "body": {"model": "m", "messages": [...]}})
messages = record.at("body.messages")
record.without([messages])    # the fields "id" and "body.model"
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from dflash_extract.conversations.types import ReadImage, Warn
from dflash_extract.images.files import MAX_BYTES, read_image
from dflash_extract.inputs.records import COLUMN_ALIASES, Unusable, folded, is_empty, is_ignored, structured
from dflash_extract.settings import DataSettings

Keys = tuple[str, ...]  # those that lead to a field
Used = list["Field | None"]  # the fields that a converter used; None stands for one that was absent

_KIND_BY_ALIAS = {alias: kind for kind, aliases in COLUMN_ALIASES.items() for alias in aliases}


class Field:
    """A record, or a value within one."""

    def __init__(self, value: Any, keys: Keys = ()) -> None:
        self.value = value
        self.keys = keys
        self._members: dict[str, Field] | None = None
        self._by_folded_name: dict[str, Field] = {}

    @property
    def path(self) -> str:
        return ".".join(self.keys)  # as `--columns` would name it

    def members(self) -> dict[str, "Field"]:
        """Return the fields within this one that are not empty. A list's are named 0, 1 and so on."""
        if self._members is None:
            self._members = {}
            parsed = structured(self.value)
            if isinstance(parsed, list):
                parsed = dict(enumerate(parsed))
            for key, value in parsed.items() if isinstance(parsed, dict) else ():
                if not is_empty(value):
                    name = str(key)
                    self._members[name] = self._by_folded_name[folded(name)] = Field(value, (*self.keys, name))
        return self._members

    def find(self, *aliases: str) -> "Field | None":
        """Return the member under the first of these folded names that is present."""
        if self._members is None:
            self.members()
        for alias in aliases:
            if alias in self._by_folded_name:
                return self._by_folded_name[alias]
        return None

    def matching(self, name: str, *values: Any) -> "Field | None":
        """Return a member if it has one of the values that say nothing new, such as a status of "completed"."""
        member = self.find(name)
        return member if member and member.value in values else None

    def at(self, path: str) -> "Field | None":
        """Return the field at a dotted path. A member whose own name has the dots in it comes first."""
        steps = path.split(".")
        for count in range(len(steps), 0, -1):
            name = ".".join(steps[:count])
            member = self.members().get(name) or self.find(folded(name))
            if member and count < len(steps):
                member = member.at(".".join(steps[count:]))
            if member:
                return member
        return None

    def without(self, used: Used) -> Iterator["Field"]:
        """Yield the members that are not among `used`. Of one that is used in part, yield the rest.

        A copy counts as used too, since logs often give one text under two names. Equal numbers may mean other things.
        """
        used_keys = {each.keys for each in used if each}
        used_values = [each.value for each in used if each and not isinstance(each.value, int | float)]
        for member in self.members().values():
            if member.keys in used_keys or member.value in used_values:
                continue
            if any(keys[: len(member.keys)] == member.keys for keys in used_keys):
                yield from member.without(used)
            else:
                yield member


def value_of(found: Field | None) -> Any:
    return found.value if found else None


def text_of(found: Field | None) -> str | None:
    return str(found.value) if found else None


class Context:
    """What the converters of one record share."""

    def __init__(self, settings: DataSettings, warn: Warn = lambda _text: None) -> None:
        self.settings = settings
        self.warn = warn
        self.mapping: dict[Any, str] = settings.columns or {}  # the user's name or path for each kind
        self.tool_schemas: dict[str, Any] = {}  # the parameters of the record's tools, by name
        self.read_image: ReadImage = partial(read_image, settings, None)
        self.images: dict[int, Any] = {}  # those of the record's column that have no place yet, by their index
        self._image_characters = 0

    def image(self, reference: Any = None, index: Any = None) -> str:
        """Read an image as a data URL: this one, or else that of the column with this index, or else the next."""
        index = index if isinstance(index, int) else min(self.images, default=None)
        if not reference and index not in self.images:
            raise Unusable("the mark of an image without the image", "give one image for each <image> or image part")
        url = self.read_image(reference or self.images.pop(index))
        self._image_characters += len(url)
        if self._image_characters > 1.4 * MAX_BYTES:  # base64 adds a third
            raise Unusable(f"images of over {MAX_BYTES >> 20} MiB together", "scale them down")
        return url

    def warn_of_unread(self, parent: Field, used: Used, noun: str = "message key") -> None:
        """Warn of all that `parent` holds besides `used`, unless `--ignore-columns` covers it."""
        for unused in parent.without(used):
            is_blank = isinstance(unused.value, str) and unused.value.strip() in ("", "[]", "{}")  # empty cells
            if is_blank or is_ignored(unused.path, self.settings):
                continue
            warning = unread_warning(noun, unused.path)
            kind = _KIND_BY_ALIAS.get(folded(unused.path))
            if noun == "column" and kind in self.mapping and not parent.at(self.mapping[kind]):
                warning.displaced_by = f"{kind}={self.mapping[kind]}"
            self.warn(warning)


class Unread(str):
    """The warning that a column, a key or a template option was not read."""

    pattern: str  # what silences it in `--ignore-columns`
    displaced_by = ""  # the KIND=NAME of `--columns` that is read in its place, if the record lacks that column


def unread_warning(noun: str, path: str) -> Unread:
    name = path.encode(errors="ignore").decode()  # the store's manifest could not hold a stray byte
    name = name if len(name) <= 80 else name[:80] + "*"
    warning = Unread(f'{noun} "{name}" not read')
    warning.pattern = name.replace(",", "?")  # the flag is split at commas
    return warning
