"""Reads messages into one form, whichever of OpenAI's and ShareGPT's spellings a row uses.

Both of these become `Message("user", "Hi")`:

    {"role": "user", "content": [{"type": "text", "text": "Hi"}]}
    {"from": "human", "value": "Hi"}
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from dflash_extract.chat.content import read_content
from dflash_extract.chat.tools import Call, read_calls
from dflash_extract.inputs.rows import Unusable, folded, is_null, structured
from dflash_extract.settings import DataSettings

MAX_MESSAGES = 10_000
_CUT_REASONS = ("length", "content_filter", "abort")  # values of `finish_reason` for an answer that did not end
_CALL_ROLE = "function_call"  # ShareGPT's role for an assistant turn whose text is a call
_ROLE_NAMES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "bing", "bard"),
    "tool": ("tool", "function", "observation", "ipython", "function_response", "tool_response"),
    _CALL_ROLE: (_CALL_ROLE, "tool_call"),
}
_ROLE_BY_NAME = {name: role for role, names in _ROLE_NAMES.items() for name in names}
# The keys of a message that can hold each thing, in order of preference.
_KEYS = {
    "role": ("role", "from"),
    "content": ("content", "value", "text", "refusal"),
    "reasoning": ("reasoning_content", "reasoning", "thinking"),
}

# Reasoning within the content. The closing tag may have been cut off, or the opening one may have been in the prompt.
_OPENED_REASONING = re.compile(r"\s*<think>(?P<reasoning>.*?)(?:</think>|\Z)(?P<rest>.*)", re.S)
_UNOPENED_REASONING = re.compile(r"(?P<reasoning>.*?\n)</think>(?P<rest>.*)", re.S)


@dataclass(frozen=True)
class Served:
    """What a server reported with an answer that it wrote. The ids are checked only where they are used."""

    token_ids: Any = None
    prompt_token_ids: Any = None
    cut: bool = False  # the answer was stopped early, so it has no stop token


@dataclass(frozen=True)
class Message:
    """One turn of a conversation."""

    role: str  # system, developer, user, assistant or tool
    content: str
    parts: tuple[str, ...] = ()  # the pieces of `content`, if it came in several
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    name: str | None = None
    call_id: str | None = None  # of the call that a tool's result answers
    supervised: bool = True  # False for an answer that is only context
    served: Served = Served()
    regenerated: "Message | None" = None  # the target's own answer, where the conversation went on from this one

    def split_inline_reasoning(self) -> "Message":
        """Return the message with any reasoning in `<think>` tags moved from the content to its own field."""
        if self.reasoning or "think>" not in self.content:
            return self
        found = _OPENED_REASONING.match(self.content)
        if not found:
            found = _UNOPENED_REASONING.match(self.content)
            if not found or "<think>" in found["reasoning"]:  # a pair of tags in the middle is part of the answer
                return self
        return replace(self, content=found["rest"].lstrip("\n"), parts=(), reasoning=found["reasoning"].strip("\n"))

    def as_openai(self, reasoning_key: str | None = "reasoning_content", *, as_parts: bool = False) -> dict[str, Any]:
        """Spell the message as OpenAI's API does. Empty keys are left out, since templates test for their presence."""
        message: dict[str, Any] = {"role": self.role, "content": self.content}
        if as_parts:
            texts = self.parts or (self.content,)
            message["content"] = [{"type": "text", "text": text} for text in texts]
        if self.reasoning and reasoning_key:
            message[reasoning_key] = self.reasoning
        if self.calls:
            message["tool_calls"] = [call.as_openai() for call in self.calls]
        if self.name:
            message["name"] = self.name
        if self.call_id:
            message["tool_call_id"] = self.call_id
        return message


def read_messages(value: Any, settings: DataSettings) -> list[Message]:
    """Read a list of messages, which may be JSON text, under the user's `--roles` and `--columns`."""
    entries = _message_objects(value)
    own_roles = {folded(name): role for name, role in (settings.roles or {}).items()}
    roles = _ROLE_BY_NAME | own_roles
    messages: list[Message] = []
    for entry in entries:
        message = _read_message(entry, roles, settings.columns or {})
        if message.role == _CALL_ROLE:
            message = _text_as_calls(message)
            if message.calls and messages and messages[-1].role == "assistant":  # one turn, written as two
                previous = messages.pop()
                message = replace(previous, calls=previous.calls + message.calls)
        messages.append(message)
    return messages


def _message_objects(value: Any) -> list[dict[str, Any]]:
    listed = structured(value)
    entries = []
    if isinstance(listed, list):
        entries = [structured(entry) for entry in listed]
    if not entries or not all(isinstance(entry, dict) for entry in entries):
        raise Unusable("messages is not a list of objects", 'write [{"role": ..., "content": ...}]')
    if len(entries) > MAX_MESSAGES:
        raise Unusable(f"more than {MAX_MESSAGES:,} messages", "split the conversation")
    return entries


def _read_message(entry: dict[str, Any], roles: Mapping[str, str], columns: Mapping[Any, str]) -> Message:
    fields = {folded(key): value for key, value in entry.items() if not is_null(value)}
    role_name = _look_up("role", fields, columns)
    if role_name is None:
        raise Unusable("a message has no role", "name its key with --columns role=KEY", f"{list(entry)!r:.80}")
    role = roles.get(folded(role_name))
    if role is None:
        raise Unusable("an unknown role", "map it with --roles NAME=user or NAME=assistant", f"{role_name!r:.40}")

    calls = read_calls(fields.get("tool_calls") or fields.get("function_call"))
    reasoning = _look_up("reasoning", fields, columns)
    given_content = _look_up("content", fields, columns)
    may_be_empty = calls or reasoning or role in ("system", "tool")
    if given_content is None and not may_be_empty:
        raise Unusable("a message has no content", "give it text, or name its key with --columns content=KEY")
    content = read_content(given_content, may_be_data=role in ("tool", _CALL_ROLE))
    if not reasoning or not isinstance(reasoning, str):
        reasoning = "\n".join(content.reasoning)

    regenerated = None
    if isinstance(fields.get("regenerated"), dict):
        regenerated = _read_message(fields["regenerated"], roles, columns)
    is_cut = fields.get("finish_reason") in _CUT_REASONS
    return Message(
        role=role,
        content="\n".join(content.texts),  # as vLLM joins parts for a template that takes only text
        parts=content.parts,
        reasoning=reasoning,
        calls=calls,
        name=_optional_text(fields.get("name")),
        call_id=_optional_text(fields.get("tool_call_id")),
        supervised=fields.get("weight", 1) != 0,
        served=Served(structured(fields.get("token_ids")), structured(fields.get("prompt_token_ids")), is_cut),
        regenerated=regenerated,
    )


def _look_up(meaning: str, fields: dict[str, Any], columns: Mapping[Any, str]) -> Any:
    """Return a message's role, content or reasoning, from the key that `--columns` names or else from a usual one."""
    keys = _KEYS[meaning]
    if meaning in columns:
        keys = (folded(columns[meaning]), *keys)
    for key in keys:
        if key in fields:
            return fields[key]
    return None


def _optional_text(value: Any) -> str | None:
    return None if value is None else str(value)


def _text_as_calls(message: Message) -> Message:
    """Turn a ShareGPT `function_call` message into an assistant message with calls."""
    message = replace(message.split_inline_reasoning(), role="assistant")
    try:
        return replace(message, content="", calls=read_calls(message.content))
    except Unusable:
        return replace(message, supervised=False)  # nobody knows how the target would have written it
