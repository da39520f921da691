"""JSON that any parser accepts. Python's own writes a bare NaN or Infinity, which jq and browsers refuse."""

import json
from typing import Any


def to_json(value: Any, **options: Any) -> str:
    """Return what `json.dumps` would with these options, but with null for each number that is not finite."""
    text = json.dumps(value, **options)
    if "NaN" not in text and "Infinity" not in text:
        return text
    return json.dumps(from_json(text), **options)


def from_json(text: str | bytes) -> Any:
    """Parse JSON. A bare NaN or Infinity, as earlier releases wrote them, becomes None."""
    return json.loads(text, parse_constant=lambda _name: None)
