"""Reads messages into one form, whichever API's or trainer's spelling a row uses.

Both of these become `Message("user", "Hi")`:

    {"role": "user", "content": [{"type": "text", "text": "Hi"}]}
    {"from": "human", "value": "Hi"}

An entry of the list is not always one message. Anthropic puts tools' results within a user's entry, and OpenAI's
Responses and ShareGPT spread one assistant turn over several entries.
"""

import re
from dataclasses import dataclass, replace
from typing import Any

from dflash_extract.chat.content import REASONING_TYPES, RESULT_TYPES, Content, not_text, read_content
from dflash_extract.chat.reading import Reading
from dflash_extract.chat.switches import is_cut, is_learned
from dflash_extract.chat.tools import CALL_TYPES, Call, read_calls
from dflash_extract.inputs.fields import Field
from dflash_extract.inputs.rows import COLUMNS, Unusable, folded, structured
from dflash_extract.settings import DataSettings

MAX_MESSAGES = 10_000
_CALL_ROLE = "function_call"  # ShareGPT's role for an assistant turn whose text is a call
_ITEM_TYPES = REASONING_TYPES + CALL_TYPES + RESULT_TYPES
_ITEM_KEYS = {"id", "call_id", "tool_use_id", "content", "summary", "thinking"}  # each such item has one of them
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
    "content": ("content", "value", "text", "parts", "refusal"),
    "reasoning": ("reasoning_content", "reasoning", "thinking"),
    "tool_calls": ("tool_calls", "function_call"),
    "finish_reason": COLUMNS["finish_reason"],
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
    """Read a list of messages by itself, such as a server's reply, with no remarks."""
    return messages_of(value, Reading(settings))


def messages_of(value: Any, reading: Reading) -> list[Message]:
    """Read a row's list of messages, which may be JSON text, under the user's `--roles` and `--columns`."""
    entries = as_entries(value)
    if not entries:
        raise Unusable("messages is not a list of objects", 'write [{"role": ..., "content": ...}]')
    if len(entries) > MAX_MESSAGES:
        raise Unusable(f"more than {MAX_MESSAGES:,} messages", "split the conversation")

    messages: list[Message] = []
    follows_reasoning = False
    for entry in entries:
        item_type = _item_type(entry, reading)
        if item_type:  # it is read as the only part of a message
            entry = {"role": _item_role(item_type), "content": [entry]}
        for message in _read_entry(entry, reading):
            continues_turn = follows_reasoning or item_type in CALL_TYPES
            if message.role == _CALL_ROLE:
                message = _text_as_calls(message, reading)
                continues_turn = bool(message.calls)
            if continues_turn and messages and messages[-1].role == message.role == "assistant":
                message = _one_turn(messages.pop(), message)
            messages.append(message)
        follows_reasoning = item_type in REASONING_TYPES
    return messages


def as_entries(value: Any) -> list[dict[str, Any]]:
    """Return the objects of a list that holds nothing else, or else an empty list."""
    listed = structured(value)
    if not isinstance(listed, list):
        return []
    entries = [structured(entry) for entry in listed]
    return entries if all(isinstance(entry, dict) for entry in entries) else []


def role_of(entry: dict[str, Any], reading: Reading) -> str | None:
    """Return the role of an object that is a message, or None for other data, even if that has a key named role."""
    item_type = _item_type(entry, reading)
    if item_type:
        return _item_role(item_type)
    role_name = _look_up("role", Field(entry), reading)
    if role_name is None or not says_something(entry, reading):
        return None
    return _known_role(role_name.value, reading)


def says_something(entry: dict[str, Any], reading: Reading) -> bool:
    """Say whether an object has a key for content, reasoning or calls, even an empty one."""
    names = {folded(key) for key in entry}
    keys = Field(entry)
    meanings = ("content", "reasoning", "tool_calls")
    return any(_look_up(meaning, keys, reading) or names.intersection(_KEYS[meaning]) for meaning in meanings)


def is_whole_message(entry: dict[str, Any], reading: Reading) -> bool:
    """Say whether an object that has a role also holds what a message would. Data may well have a `value` of 3."""
    keys = Field(entry)
    if _item_type(entry, reading):
        return not _ITEM_KEYS.isdisjoint(entry)
    content = _look_up("content", keys, reading)
    return content is None or folded(content.path) == "content" or not isinstance(content.value, int | float)


def _item_type(entry: dict[str, Any], reading: Reading) -> str | None:
    """Return the type of an item of OpenAI's Responses that has no role: reasoning, a call or a result."""
    if entry.get("type") not in _ITEM_TYPES or _look_up("role", Field(entry), reading):
        return None
    return entry["type"]


def _item_role(item_type: str) -> str:
    return "tool" if item_type in RESULT_TYPES else "assistant"


def _known_role(name: Any, reading: Reading) -> str | None:
    for own_name, role in (reading.settings.roles or {}).items():
        if folded(own_name) == folded(name):
            return role
    return _ROLE_BY_NAME.get(folded(name))


def _read_entry(entry: dict[str, Any], reading: Reading) -> list[Message]:
    """Read an entry as its message, after a message for each tool's result among its parts."""
    keys = reading.open(entry, "message")
    role = _read_role(keys, reading)
    keys.accept("type", "message")

    given = _look_up("content", keys, reading)
    value = given.read() if given else _empty_content(entry, reading)
    content = read_content(value, reading, may_be_data=role in ("tool", _CALL_ROLE))
    message = Message(
        role=role,
        content=content.text,
        parts=content.parts,
        name=_optional_text(keys.take("name")),
        supervised=is_learned(keys, reading.mapping.get("weight")),
    )
    if role in ("assistant", _CALL_ROLE):
        message = _as_answer(message, content, keys, reading)
    elif content.reasoning or content.calls:
        raise not_text(f"reasoning or a call in a {role} message")
    if role == "tool":
        message = replace(message, call_id=_optional_text(keys.take("tool_call_id", "call_id")))

    may_be_empty = message.calls or message.reasoning or role in ("system", "tool")
    if value is None and not may_be_empty:
        raise Unusable("a message has no content", "give it text, or name its key with --columns content=KEY")
    return _with_results(message, content)


def _read_role(keys: Field, reading: Reading) -> str:
    name = _look_up("role", keys, reading)
    if name is None:
        raise Unusable("a message has no role", "name its key with --columns role=KEY", f"{list(keys.value)!r:.80}")
    role = _known_role(name.read(), reading)
    if role is None:
        raise Unusable("an unknown role", "map it with --roles NAME=user or NAME=assistant", f"{name.value!r:.40}")
    return role


def _empty_content(entry: dict[str, Any], reading: Reading) -> Any:
    """Return content that is there but empty, such as the [] of a tool that found nothing, or else None."""
    names = (folded(reading.mapping.get("content")), *_KEYS["content"])
    for key, value in entry.items():
        if folded(key) in names and value in ("", [], {}):
            return value
    return None


def _as_answer(message: Message, content: Content, keys: Field, reading: Reading) -> Message:
    """Add what only an assistant's message can have."""
    reasoning = "\n".join(content.reasoning)
    given = _look_up("reasoning", keys, reading)
    if given and isinstance(given.value, str) and reasoning in ("", given.value):
        reasoning = given.read()

    listed = _look_up("tool_calls", keys, reading)
    calls = read_calls(listed.read(), reading) if listed else ()
    calls += tuple(call for call in content.calls if call not in calls)  # some logs hold a call in both places

    regenerated = None
    own_answer = keys.find("regenerated")
    if own_answer and isinstance(own_answer.value, dict):
        regenerated = _read_entry(own_answer.read(), reading)[-1]
    served = Served(
        token_ids=structured(keys.take("token_ids")),
        prompt_token_ids=structured(keys.take("prompt_token_ids")),
        cut=is_cut(_look_up("finish_reason", keys, reading), is_mapped="finish_reason" in reading.mapping),
    )
    return replace(message, reasoning=reasoning, calls=calls, served=served, regenerated=regenerated)


def _with_results(message: Message, content: Content) -> list[Message]:
    if not content.results:
        return [message]
    if message.role not in ("user", "tool"):
        raise not_text(f"a tool's result in a message of role {message.role}")
    results = []
    for result in content.results:
        name = _optional_text(result.name) or message.name
        call_id = _optional_text(result.call_id) or message.call_id
        results.append(Message("tool", result.text, name=name, call_id=call_id))
    return [*results, message] if message.content else results


def _look_up(meaning: str, keys: Field, reading: Reading) -> Field | None:
    """Find a key of a message by its meaning: the one that `--columns` names, or else a usual one."""
    if meaning in reading.mapping:
        own = keys.at(reading.mapping[meaning])
        if own:
            return own
    return keys.find(*_KEYS[meaning])


def _optional_text(value: Any) -> str | None:
    return None if value is None else str(value)


def _text_as_calls(message: Message, reading: Reading) -> Message:
    """Turn a ShareGPT `function_call` message into an assistant message with calls."""
    message = replace(message.split_inline_reasoning(), role="assistant")
    try:
        calls = read_calls(message.content, reading)
    except Unusable:  # nobody knows how the target would have written it
        reading.remark("a function_call message left unsupervised, since it is not a call in JSON")
        return replace(message, supervised=False)
    return replace(message, content="", parts=(), calls=message.calls + calls)


def _one_turn(first: Message, second: Message) -> Message:
    """Join two entries that are one assistant turn: reasoning and what follows it, or an answer and a call."""
    if second.reasoning:
        first = first.split_inline_reasoning()
    speaker = second if second.content else first
    return replace(
        speaker,
        reasoning="\n".join(filter(None, (first.reasoning, second.reasoning))),
        calls=first.calls + second.calls,
        supervised=first.supervised and second.supervised,
    )
