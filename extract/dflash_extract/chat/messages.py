"""Messages in one form, whichever of OpenAI's and ShareGPT's spellings a row uses."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from dflash_extract.inputs.rows import Unusable, folded, is_null, structured
from dflash_extract.settings import DataSettings

MAX_MESSAGES = 10_000
_CUT = ("length", "content_filter", "abort")
_CALL = "function_call"  # ShareGPT's role for an assistant turn whose text is a call
ROLES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "bing", "bard"),
    "tool": ("tool", "function", "observation", "ipython", "function_response", "tool_response"),
    _CALL: (_CALL, "tool_call"),
}
_ROLE_OF = {name: role for role, names in ROLES.items() for name in names}
_TEXT_PARTS, _REASONING_PARTS = ("text", "input_text", "output_text", "refusal"), ("thinking", "reasoning")
_MEDIA_PART = re.compile(r"(input_)?(image|audio|video|file)(_url|_embeds)?")
# The opening tag may have been part of the prompt, and the closing one may have been cut off.
_INLINE = re.compile(r"\s*<think>(.*?)(?:</think>|\Z)(.*)|(.*?\n)</think>(.*)", re.S)


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any] | str  # text only if it is not a JSON object
    id: str | None = None


@dataclass(frozen=True)
class Served:
    """What the server that wrote an answer said of it."""

    token_ids: Any = None
    prompt_token_ids: Any = None
    cut: bool = False  # by the limit on new tokens, so that it has no end of turn


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    parts: tuple[str, ...] = ()  # if the content came in several
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    name: str | None = None
    call_id: str | None = None  # of the call that a tool's result answers
    supervised: bool = True
    served: Served = Served()
    regenerated: "Message | None" = None  # the target's own answer, where the conversation went on from this one

    def split_inline(self) -> "Message":
        """With reasoning that stands in `<think>` tags moved to its own field."""
        found = None if self.reasoning or "think>" not in self.content else _INLINE.match(self.content)
        if not found or "<think>" in (found[3] or ""):
            return self
        reasoning, content = (each for each in found.groups() if each is not None)
        return replace(self, content=content.lstrip("\n"), parts=(), reasoning=reasoning.strip("\n"))

    def as_openai(self, reasoning_key: str | None = "reasoning_content", *, as_parts: bool = False) -> dict[str, Any]:
        """With only the keys that have a value, since templates test for a key's presence."""
        parts = [{"type": "text", "text": text} for text in self.parts or [self.content]] if as_parts else None
        message: dict[str, Any] = {"role": self.role, "content": parts or self.content}
        if self.reasoning and reasoning_key:
            message[reasoning_key] = self.reasoning
        if self.calls:
            message["tool_calls"] = [
                ({"id": call.id} if call.id else {})
                | {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.calls
            ]
        if self.name:
            message["name"] = self.name
        if self.call_id:
            message["tool_call_id"] = self.call_id
        return message


def read_messages(value: Any, settings: DataSettings) -> list[Message]:
    listed = structured(value)
    entries = [structured(each) for each in listed] if isinstance(listed, list) else []
    if not entries or not all(isinstance(each, dict) for each in entries):
        raise Unusable("messages is not a list of objects", 'write [{"role": ..., "content": ...}]')
    if len(entries) > MAX_MESSAGES:
        raise Unusable(f"more than {MAX_MESSAGES:,} messages", "split the conversation")
    roles = _ROLE_OF | {folded(name): role for name, role in (settings.roles or {}).items()}
    messages: list[Message] = []
    for entry in entries:
        message = _message(entry, roles, settings.columns or {})
        if message.role == _CALL:
            message = _from_call_text(message)
            if message.calls and messages and messages[-1].role == "assistant":  # one turn, written as two
                before = messages.pop()
                message = replace(before, calls=before.calls + message.calls)
        messages.append(message)
    return messages


def _message(entry: dict[str, Any], roles: Mapping[str, str], mapped: Mapping[Any, str]) -> Message:
    fields = {folded(key): value for key, value in entry.items() if not is_null(value)}

    def first(meaning: str, *names: str) -> Any:
        keys = (folded(mapped[meaning]), *names) if meaning in mapped else names
        return next((fields[key] for key in keys if key in fields), None)

    said = first("role", "role", "from")
    if said is None:
        raise Unusable("a message has no role", "name its key with --columns role=KEY", f"{list(entry)!r:.80}")
    role = roles.get(folded(said))
    if role is None:
        raise Unusable("an unknown role", "map it with --roles NAME=user or NAME=assistant", f"{said!r:.40}")
    calls, content = _calls(fields), first("content", "content", "value", "text", "refusal")
    reasoning = first("reasoning", "reasoning_content", "reasoning", "thinking")
    if content is None and not (calls or reasoning or role in ("system", "tool")):
        raise Unusable("a message has no content", "give it text, or name its key with --columns content=KEY")
    texts, thoughts = _texts(content, role)
    own = fields.get("regenerated")
    return Message(
        role=role,
        content="\n".join(texts),  # as vLLM joins parts for a template that takes only text
        parts=tuple(texts) if len(texts) > 1 else (),
        reasoning=reasoning if reasoning and isinstance(reasoning, str) else "\n".join(thoughts),
        calls=calls,
        name=_label(fields.get("name")),
        call_id=_label(fields.get("tool_call_id")),
        supervised=fields.get("weight", 1) != 0,
        served=Served(fields.get("token_ids"), fields.get("prompt_token_ids"), fields.get("finish_reason") in _CUT),
        regenerated=_message(own, roles, mapped) if isinstance(own, dict) else None,
    )


def _label(value: Any) -> str | None:
    return None if value is None else str(value)


def _texts(content: Any, role: str) -> tuple[list[str], list[str]]:
    """The parts that are said, and those that are reasoning."""
    if content is None or isinstance(content, str):
        return [content or ""], []
    parts = content if isinstance(content, list) else [content]
    kinds = [
        str(each.get("type", "text" if set(each) == {"text"} else "")) if isinstance(each, dict) else ""
        for each in parts
    ]
    is_typed = bool(parts) and all(kind in _TEXT_PARTS or _MEDIA_PART.fullmatch(kind) for kind in kinds)
    if isinstance(content, int | float) or (role in ("tool", _CALL) and not is_typed):
        return [json.dumps(content, ensure_ascii=False, default=str)], []
    texts: list[str] = []
    thoughts: list[str] = []
    for part in ({"text": each} if isinstance(each, str) else each for each in parts):
        kind = (
            part.get("type", "text" if "text" in part else next(iter(part), None)) if isinstance(part, dict) else None
        )
        keys = ("text", kind, "value", "content") if kind in _TEXT_PARTS + _REASONING_PARTS else ()
        text = next((part[key] for key in keys if part.get(key) is not None), None)
        if _MEDIA_PART.fullmatch(str(kind)):
            raise Unusable("images, audio or video", "only text can be used")
        if not isinstance(text, str):
            raise Unusable("content that is not text", "give a string or text parts", f"a part of type {kind!r:.40}")
        (texts if kind in _TEXT_PARTS else thoughts).append(text)
    return texts, thoughts


def _calls(fields: dict[str, Any]) -> tuple[Call, ...]:
    listed = structured(fields.get("tool_calls") or fields.get("function_call") or [])
    return tuple(map(_call, listed if isinstance(listed, list) else [listed]))


def _call(entry: Any) -> Call:
    entry = structured(entry)
    function = structured(entry.get("function") or entry) if isinstance(entry, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Unusable("a tool call has no name", 'write {"function": {"name": ..., "arguments": ...}}')
    arguments: Any = next(filter(None, map(function.get, ("arguments", "parameters", "args", "input"))), {})
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = parsed if isinstance(parsed := json.loads(arguments), dict) else arguments
    text_or_object = arguments if isinstance(arguments, dict | str) else json.dumps(arguments, default=str)
    return Call(function["name"], text_or_object, _label(entry.get("id")))


def _from_call_text(message: Message) -> Message:
    message = replace(message.split_inline(), role="assistant")
    try:
        return replace(message, content="", calls=_calls({"tool_calls": message.content}))
    except Unusable:
        return replace(message, supervised=False)  # nobody knows how the target would have written it


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    """As OpenAI's API has them, since that is what a served template is given."""
    listed = structured(value) or []
    tools = [structured(each) for each in (listed if isinstance(listed, list) else [listed])]
    if not all(isinstance(each, dict) for each in tools):
        raise Unusable("tools is not a list of objects", "give each tool's JSON schema")
    return [{"type": "function", "function": each} if "name" in each else each for each in tools] or None
