"""Writes JSON that any parser accepts, and JSON files that are *sealed* with their own checksum.

A seal keeps a changed digit from passing for a true value. It is a checksum of the values, so the file may be indented
in any way. A file without one passes, because runs of format 1 have none.
"""

import json
from collections.abc import Mapping
from typing import Any

import xxhash

_KEY = "checksum"
_PREFIX = "xxh3:"  # identifies a seal even if its key is what was damaged


def to_json(value: Any, **options: Any) -> str:
    """Like `json.dumps`, but write null for NaN and Infinity, which jq and browsers refuse."""
    text = json.dumps(value, **options)
    if "NaN" not in text and "Infinity" not in text:
        return text
    return json.dumps(from_json(text), **options)


def from_json(text: str | bytes) -> Any:
    """Like `json.loads`, but read a bare NaN or Infinity as None."""
    return json.loads(text, parse_constant=lambda _name: None)


def checksum(content: bytes) -> str:
    # CRC32C would not do: each Zarr chunk ends in its own, so a shard's would depend only on its chunks' lengths.
    return xxhash.xxh3_64_hexdigest(content)


def sealed(values: Mapping[str, Any], indent: int | None = None) -> str:
    """Return the values as JSON text, with their checksum as one more entry."""
    as_read_back = from_json(to_json(dict(values)))  # keys become text, for example
    return to_json(as_read_back | {_KEY: _seal_of(as_read_back)}, indent=indent)


def unsealed(content: bytes) -> dict[str, Any]:
    """Return the values that `sealed` was given. Raise ValueError if the text is damaged."""
    values = from_json(content)
    if not isinstance(values, dict):
        raise ValueError("it is not a JSON object")
    if not has_seal(values):
        return values
    if values.pop(_KEY, None) != _seal_of(values):
        raise ValueError("its checksum does not match")
    return values


def has_seal(values: dict[str, Any]) -> bool:
    """Say whether a file has a checksum, which tells it from one of an earlier release."""
    return _KEY in values or any(isinstance(value, str) and value.startswith(_PREFIX) for value in values.values())


def _seal_of(values: dict[str, Any]) -> str:
    return _PREFIX + checksum(json.dumps(values, sort_keys=True).encode())
