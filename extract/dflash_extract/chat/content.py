"""Reads a message's content, which may be text, a list of typed parts, or a tool's result in JSON."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from dflash_extract.inputs.rows import Unusable

_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_REASONING_TYPES = ("thinking", "reasoning")
_MEDIA_TYPE = re.compile(r"(input_)?(image|audio|video|file)(_url|_embeds)?")


@dataclass(frozen=True)
class Content:
    """The parts of a message, sorted into what is said and what is reasoning."""

    texts: list[str]
    reasoning: list[str] = field(default_factory=list)

    @property
    def parts(self) -> tuple[str, ...]:
        """The texts if there are several. A single one is given to a template as a plain string."""
        if len(self.texts) > 1:
            return tuple(self.texts)
        return ()


def read_content(content: Any, *, may_be_data: bool) -> Content:
    """Read content in any form. With `may_be_data`, a list or object that is not typed parts becomes JSON text."""
    if content is None:
        return Content([""])
    if isinstance(content, str):
        return Content([content])
    parts = content if isinstance(content, list) else [content]
    if isinstance(content, int | float) or (may_be_data and not _are_typed_parts(parts)):
        return Content([json.dumps(content, ensure_ascii=False, default=str)])

    result = Content([])
    for part in parts:
        if isinstance(part, str):
            part = {"text": part}
        part_type = _type_of(part)
        text = _text_of(part, part_type)
        if part_type in _TEXT_TYPES:
            result.texts.append(text)
        else:
            result.reasoning.append(text)
    return result


def _are_typed_parts(parts: list[Any]) -> bool:
    """Tell parts from data. This is stricter than `_type_of`, since data may have a key named "type" or "text"."""
    for part in parts:
        if not isinstance(part, dict):
            return False
        part_type = "text" if set(part) == {"text"} else str(part.get("type"))
        if part_type not in _TEXT_TYPES and not _MEDIA_TYPE.fullmatch(part_type):
            return False
    return bool(parts)


def _type_of(part: Any) -> Any:
    if not isinstance(part, dict) or not part:
        return None
    if "type" in part:
        return part["type"]
    if "text" in part:
        return "text"
    return next(iter(part))  # its first key, as in {"image_url": ...}


def _text_of(part: Any, part_type: Any) -> str:
    if _MEDIA_TYPE.fullmatch(str(part_type)):
        raise Unusable("images, audio or video", "only text can be used")
    if part_type in _TEXT_TYPES or part_type in _REASONING_TYPES:
        values = [part[key] for key in ("text", part_type, "value", "content") if part.get(key) is not None]
        if values and isinstance(values[0], str):
            return values[0]
    raise Unusable("content that is not text", "give a string or text parts", f"a part of type {part_type!r:.40}")
