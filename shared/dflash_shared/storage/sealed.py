"""JSON files that carry their own checksum, so that a changed digit cannot pass for a true value.

The checksum is of the values, so the file may be indented in any way. Earlier releases wrote none, and such files pass.
"""

import json
from collections.abc import Mapping
from typing import Any

import xxhash

from dflash_shared.storage.json_text import from_json, to_json

_KEY = "checksum"
_PREFIX = "xxh3:"  # by which a checksum is still known if it is its key that was damaged


def sealed(values: Mapping[str, Any], indent: int | None = None) -> str:
    """Return the values as JSON text, with their checksum as one more entry."""
    as_read_back = from_json(to_json(dict(values)))  # keys become text, for example
    return to_json(as_read_back | {_KEY: _checksum(as_read_back)}, indent=indent)


def unsealed(content: bytes) -> dict[str, Any]:
    """Return the values that `sealed` was given. Raise ValueError if the text is damaged."""
    values = from_json(content)
    if not isinstance(values, dict):
        raise ValueError("it is not a JSON object")
    if not _has_checksum(values):
        return values
    if values.pop(_KEY, None) != _checksum(values):
        raise ValueError("its checksum does not match")
    return values


def is_sealed(content: bytes) -> bool:
    """Say whether an undamaged file has a checksum, which tells it from one of an earlier release."""
    return _has_checksum(from_json(content))


def _has_checksum(values: dict[str, Any]) -> bool:
    return _KEY in values or any(isinstance(value, str) and value.startswith(_PREFIX) for value in values.values())


def _checksum(values: dict[str, Any]) -> str:
    return _PREFIX + xxhash.xxh3_64_hexdigest(json.dumps(values, sort_keys=True).encode())
