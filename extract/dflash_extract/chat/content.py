"""Reads a message's content, which may be text, a list of typed parts, or a tool's result in JSON.

A part holds text, reasoning, a call or a result. Its kind is its `type`, as OpenAI and Anthropic write it, or else its
key, as Gemini and Bedrock do:

    {"type": "tool_use", "name": "tide", "input": {...}}
    {"functionCall": {"name": "tide", "args": {...}}}

LLaMA-Factory keeps the payload of every kind of part under `value`, and writes a call there as JSON text.
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from dflash_extract.chat.reading import Reading
from dflash_extract.chat.switches import read_truth
from dflash_extract.chat.tools import CALL_ID_KEYS, CALL_TYPES, Call, read_call, read_calls
from dflash_extract.inputs.fields import Field, holds_something
from dflash_extract.inputs.rows import Unusable, folded, structured

TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
REASONING_TYPES = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")
RESULT_TYPES = ("tool_result", "function_call_output", "function_response", "functionResponse", "toolResult")
_HOLDERS = ("value", "content", "text")  # of a part whose payload is a call, or a list of calls
_MEDIA_TYPE = re.compile(r"(input_)?(image|audio|video|file)(_url|_embeds)?")


@dataclass(frozen=True)
class Result:
    """What a tool gave back."""

    text: str
    call_id: Any
    name: Any


@dataclass(frozen=True)
class Content:
    """The parts of a message, sorted by kind."""

    texts: list[str]
    reasoning: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "\n".join(self.texts)  # as vLLM joins parts for a template that takes only text

    @property
    def parts(self) -> tuple[str, ...]:
        """The texts if there are several. A single one is given to a template as a plain string."""
        if len(self.texts) > 1:
            return tuple(self.texts)
        return ()


def read_content(value: Any, reading: Reading, *, may_be_data: bool = False) -> Content:
    """Read content in any form. With `may_be_data`, a list or object that is not typed parts becomes JSON text."""
    if value is None:
        return Content([""])
    if isinstance(value, str):
        return Content([value])
    parts = value if isinstance(value, list) else [value]
    if isinstance(value, int | float) or (may_be_data and not are_typed_parts(parts)):
        return Content([json.dumps(value, ensure_ascii=False, default=str)])

    content = Content([])
    for part in parts:
        if isinstance(part, str):
            content.texts.append(part)
        else:
            _add_part(content, part, reading)
    return content


def read_text(value: Any, reading: Reading, *, may_be_data: bool = False) -> str:
    """Read content where there is a place for nothing but text."""
    content = read_content(value, reading, may_be_data=may_be_data)
    if content.reasoning or content.calls or content.results:
        raise not_text("reasoning, a call or a result where only text can be")
    return content.text


def are_typed_parts(parts: list[Any]) -> bool:
    """Tell parts from data. This is stricter than `_type_of`, since data may have a key named "type" or "text"."""
    for part in parts:
        if not isinstance(part, dict):
            return False
        part_type = str(part.get("type"))
        if set(part) in ({"text"}, {"functionResponse"}):
            continue
        if part_type not in TEXT_TYPES + RESULT_TYPES and not _MEDIA_TYPE.fullmatch(part_type):
            return False
    return bool(parts)


def not_text(detail: str) -> Unusable:
    return Unusable("content that is not text", "give a string or text parts", detail)


def _add_part(content: Content, part: Any, reading: Reading) -> None:
    part_type = _type_of(part)
    if _MEDIA_TYPE.fullmatch(part_type):
        raise Unusable("images, audio or video", "only text can be used")
    if part_type == "function":  # an entry of OpenAI's `tool_calls`
        content.calls.append(read_call(part, reading))
    elif part_type in CALL_TYPES and (keys := Field(part)).find(*_HOLDERS) and not keys.find("name", "function"):
        content.calls.extend(read_calls(_opened(part, reading).take(*_HOLDERS), reading))
    elif part_type in CALL_TYPES:
        content.calls.append(read_call(_unwrapped(part, part_type, reading), reading))
    elif part_type in RESULT_TYPES:
        content.results.append(_read_result(_unwrapped(part, part_type, reading), reading))
    elif part_type in REASONING_TYPES:
        content.reasoning.extend(_reasoning_texts(_opened(part, reading), reading))
    elif part_type in TEXT_TYPES:
        keys = _opened(part, reading)
        texts = content.reasoning if read_truth(keys.find("thought")) else content.texts  # Gemini's mark
        texts.append(_text_of(keys, part_type))
    else:
        raise not_text(f"a part of type {part_type!r:.40}")


def _type_of(part: Any) -> str:
    if not isinstance(part, dict):
        return "None"
    if part.get("type") is not None:
        return str(part["type"])
    if part.get("text") is not None:
        return "text"
    keys = [str(key) for key, value in part.items() if holds_something(value)]
    return keys[0] if keys else "None"  # as in {"image_url": ...}


def _opened(part: dict[str, Any], reading: Reading) -> Field:
    keys = reading.open(part, "part")
    keys.accept("type", *TEXT_TYPES, *REASONING_TYPES, *CALL_TYPES, *RESULT_TYPES)
    keys.accept("status", "completed", "success")
    return keys


def _unwrapped(part: dict[str, Any], part_type: str, reading: Reading) -> dict[str, Any]:
    """Return the call or result of a part that holds it under its type, or else the part itself."""
    held = structured(part.get(part_type))
    if not isinstance(held, dict):
        return part
    _opened(part, reading).take(folded(part_type))
    return held


def _text_of(part: Field, part_type: str) -> str:
    text = part.take("text", part_type, "value", "content")
    if text is None and "" in part.value.values():
        return ""
    if not isinstance(text, str):
        raise not_text(f"a part of type {part_type!r} without text")
    return text


def _reasoning_texts(part: Field, reading: Reading) -> list[str]:
    """A summary or an encrypted form is not what the model wrote, so it stays unread."""
    value = part.take("text", "thinking", "reasoning", "value", "content")
    if value is None:
        return []
    inner = read_content(value, reading)  # Mistral and OpenAI's Responses put further parts in it
    if inner.calls or inner.results:
        raise not_text("a call or a result within reasoning")
    return inner.texts + inner.reasoning


def _read_result(part: dict[str, Any], reading: Reading) -> Result:
    keys = _opened(part, reading)
    keys.accept("is_error", False)  # no template can say that a call failed, so that is named
    value = keys.take("content", "output", "response", "result", "text", "value")
    return Result(read_text(value, reading, may_be_data=True), keys.take(*CALL_ID_KEYS), keys.take("name"))
