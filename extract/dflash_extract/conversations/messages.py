"""Converts a list of messages, as any API or trainer writes it, to OpenAI's format.

Most formats differ only in names, which the tables of aliases cover. Both of these become `Message("user", "Hi")`:

    {"role": "user", "content": [{"type": "text", "text": "Hi"}]}
    {"from": "human", "value": "Hi"}

Three differ in structure, and each has a converter:

    OpenAI's Responses    reasoning, a call and a result are items with no role, beside the messages
    ShareGPT              a call is the text of a `function_call` message
    Anthropic and others  reasoning, calls and results are parts of the content, and results lie in a user's message

A part's kind is its `type`, as OpenAI and Anthropic write it, or else its key, as Gemini and Bedrock do:

    {"type": "tool_use", "name": "tide", "input": {...}}
    {"functionCall": {"name": "tide", "args": {...}}}
"""

import json
import re
from dataclasses import dataclass, field, replace
from typing import Any

from dflash_extract.conversations.fields import Context, Field, Used, text_of, value_of
from dflash_extract.conversations.tools import CALL_ID_KEYS, CALL_TYPES, as_list, convert_call, convert_calls
from dflash_extract.conversations.types import Call, Message, inline_image
from dflash_extract.images.files import IMAGE_KEYS, reference_in
from dflash_extract.inputs.records import COLUMN_ALIASES, Unusable, folded, is_empty, structured

MAX_MESSAGES = 10_000
MEDIA_FIX = "only text and images can be used"

_ROLE_ALIASES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "bing", "bard"),
    "tool": ("tool", "function", "observation", "ipython", "function_response", "tool_response"),
    "function_call": ("function_call", "tool_call"),
}
_ROLE_BY_ALIAS = {alias: role for role, aliases in _ROLE_ALIASES.items() for alias in aliases}
_KEY_ALIASES = {  # in order of preference
    "role": ("role", "from"),
    "content": ("content", "value", "text", "parts", "refusal"),
    "reasoning": ("reasoning_content", "reasoning", "thinking"),
    "tool_calls": ("tool_calls", "function_call"),
    "finish_reason": COLUMN_ALIASES["finish_reason"],
}
_WEIGHT_KEYS = ("weight", "loss_weight", "loss", "loss_mask", "loss_scale", "step_loss_mask", "train", "training",
                "trainable", "learn")  # fmt: skip
_BOOLEANS = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)
_CUT_REASONS = ("length", "max_tokens", "max_output_tokens", "model_length", "content_filter", "abort", "incomplete")
_ENDED_REASONS = ("stop", "eos", "eos_token", "end_turn", "stop_sequence", "tool_calls", "tool_use", "function_call",
                  "completed")  # fmt: skip

_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_REASONING_TYPES = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")
_RESULT_TYPES = ("tool_result", "function_call_output", "function_response", "functionResponse", "toolResult")
_ITEM_TYPES = _REASONING_TYPES + CALL_TYPES + _RESULT_TYPES
_MEDIA_TYPE = re.compile(r"(input_)?(image|audio|video|file)(_url|_embeds)?")


@dataclass
class _Content:
    """The parts of a message, sorted by kind."""

    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)


def convert_messages(value: Any, context: Context) -> list[Message]:
    """Convert a record's list of messages, which may be JSON text, under the user's `--roles` and `--columns`."""
    entries = as_objects(value)
    if not entries:
        raise Unusable("messages is not a list of objects", 'write [{"role": ..., "content": ...}]')
    if len(entries) > MAX_MESSAGES:
        raise Unusable(f"more than {MAX_MESSAGES:,} messages", "split the conversation")

    messages: list[Message] = []
    follows_reasoning = False
    for entry in entries:
        item = _from_responses_item(entry, context)
        for message in _convert_message(item or entry, context):
            continues_turn = follows_reasoning or (item and entry["type"] in CALL_TYPES)
            if message.role == "function_call":  # ShareGPT's
                message = replace(message.split_inline_reasoning(), role="assistant")
                try:
                    calls = convert_calls(message.content, context)
                    message = replace(message, content="", parts=(), calls=message.calls + calls)
                except Unusable:  # nobody knows how the target would have written it
                    context.warn("a function_call message left unsupervised, since it is not a call in JSON")
                    message = replace(message, supervised=False)
                continues_turn = bool(message.calls)

            # Reasoning and what follows it, or an answer and a call, are one assistant turn.
            if continues_turn and messages and messages[-1].role == message.role == "assistant":
                first = messages.pop().split_inline_reasoning() if message.reasoning else messages.pop()
                message = replace(
                    message if message.content else first,
                    reasoning="\n".join(filter(None, (first.reasoning, message.reasoning))),
                    calls=first.calls + message.calls,
                    supervised=first.supervised and message.supervised,
                )
            messages.append(message)
        follows_reasoning = bool(item) and entry["type"] in _REASONING_TYPES
    return messages


def _from_responses_item(entry: dict[str, Any], context: Context) -> dict[str, Any] | None:
    """Return an item of OpenAI's Responses as the only part of a message, or None if the entry is no such item."""
    if entry.get("type") not in _ITEM_TYPES or _key("role", Field(entry), context):
        return None
    return {"role": "tool" if entry["type"] in _RESULT_TYPES else "assistant", "content": [entry]}


def _convert_message(entry: dict[str, Any], context: Context) -> list[Message]:
    """Return an entry's message, after a message for each tool result among its parts."""
    keys = Field(entry)
    role_key, content_key, name = _key("role", keys, context), _key("content", keys, context), keys.find("name")
    if not role_key:
        raise Unusable("a message has no role", "name its key with --columns role=KEY", f"{list(entry)!r:.80}")
    role = _known_role(role_key.value, context)
    if not role:
        raise Unusable("an unknown role", "map it with --roles NAME=user or NAME=assistant", f"{role_key.value!r:.40}")

    value = value_of(content_key)
    if not content_key:  # content may be there but empty, such as the [] of a tool that found nothing
        names = (folded(context.mapping.get("content")), *_KEY_ALIASES["content"])
        value = next((each for key, each in entry.items() if folded(key) in names and each in ("", [], {})), None)
    content = _convert_content(value, context, may_be_data=role in ("tool", "function_call"))
    call_id = keys.find("tool_call_id", "call_id") if role == "tool" else None

    # Any of several keys can turn a message's loss off. A value that is not understood stays unread.
    weights: Used = [member for key, member in keys.members().items() if folded(key) in _WEIGHT_KEYS]
    if "weight" in context.mapping:
        weights.append(keys.at(context.mapping["weight"]))
    masked = keys.find("masked")
    used: Used = [key for key in (*weights, masked) if key and as_boolean(key) is not None]
    message = Message(
        role=role,
        content="\n".join(content.texts),  # as vLLM joins parts for a template that takes only text
        parts=tuple(content.texts) if len(content.texts) > 1 else (),
        name=text_of(name),
        call_id=text_of(call_id),
        supervised=not used or (False not in map(as_boolean, weights) and not as_boolean(masked)),
    )
    if role in ("assistant", "function_call"):
        message = _with_answer_keys(message, content, keys, used, context)
    elif content.reasoning or content.calls:
        raise _not_text(f"reasoning or a call in a {role} message")
    if value is None and not (message.calls or message.reasoning or role in ("system", "tool")):
        raise Unusable("a message has no content", "give it text, or name its key with --columns content=KEY")
    context.warn_of_unread(keys, [*used, role_key, content_key, name, call_id, keys.matching("type", "message")])

    if content.results and role not in ("user", "tool"):
        raise _not_text(f"a tool's result in a message of role {role}")
    results = [
        replace(result, name=result.name or message.name, call_id=result.call_id or message.call_id)
        for result in content.results
    ]
    return [*results, message] if message.content or not results else results


def _with_answer_keys(message: Message, content: _Content, keys: Field, used: Used, context: Context) -> Message:
    """Add what only an assistant's message can have, and append its keys to `used`."""
    is_truncated = convert_finish_reason(_key("finish_reason", keys, context), used, context)
    reasoning = "\n".join(content.reasoning)
    reasoning_key = _key("reasoning", keys, context)
    if reasoning_key and isinstance(reasoning_key.value, str) and reasoning in ("", reasoning_key.value):
        reasoning = reasoning_key.value
        used.append(reasoning_key)

    calls_key = _key("tool_calls", keys, context)
    calls = convert_calls(value_of(calls_key), context)
    calls += tuple(call for call in content.calls if call not in calls)  # some logs hold a call in both places

    for name in ("token_ids", "prompt_token_ids"):
        if ids := keys.find(name):
            message = replace(message, **{name: structured(ids.value)})
            used.append(ids)
    if (own_answer := keys.find("regenerated")) and isinstance(own_answer.value, dict):
        message = replace(message, regenerated=_convert_message(own_answer.value, context)[-1])
        used.append(own_answer)
    used.append(calls_key)
    return replace(message, reasoning=reasoning, calls=calls, is_truncated=is_truncated)


def convert_finish_reason(key: Field | None, used: Used, context: Context) -> bool:
    """Say whether an answer was truncated, and append the key to `used` if its value is understood."""
    if key and isinstance(key.value, dict):
        key = key.find("type")  # as SGLang writes it
    reason = folded(value_of(key))
    # A mapped key may be true or false, as one named `truncated` is.
    is_flag = "finish_reason" in context.mapping and reason in ("true", "false") and as_boolean(key) is not None
    if is_flag or reason in _CUT_REASONS + _ENDED_REASONS:
        used.append(key)
    return reason == "true" if is_flag else reason in _CUT_REASONS


def as_boolean(key: Field | None) -> bool | None:
    """Read true or false, as JSON or a table writes it. Anything else is None."""
    return _BOOLEANS.get(str(key.value).strip().lower()) if key else None


def convert_text(value: Any, context: Context, *, may_be_data: bool = False) -> str:
    """Convert content where there is a place for nothing but text."""
    content = _convert_content(value, context, may_be_data=may_be_data)
    if content.reasoning or content.calls or content.results:
        raise _not_text("reasoning, a call or a result where only text can be")
    return "\n".join(content.texts)


def _convert_content(value: Any, context: Context, *, may_be_data: bool = False) -> _Content:
    """With `may_be_data`, as in a tool's result, a list or object that is not typed parts becomes JSON text."""
    if value is None or isinstance(value, str):
        return _Content([value or ""])
    if isinstance(value, int | float) or (may_be_data and not are_typed_parts(value)):
        return _Content([json.dumps(value, ensure_ascii=False, default=str)])
    content = _Content()
    for part in as_list(value):
        if isinstance(part, str):
            content.texts.append(part)
        elif not isinstance(part, dict):
            raise _not_text("a part of type 'None'")
        elif part.get("type") is not None:
            _add_part(content, part, str(part["type"]), context)
        else:  # its key gives its type, as in {"image_url": ...}
            first_key = next((str(key) for key, member in part.items() if not is_empty(member)), "None")
            _add_part(content, part, first_key if part.get("text") is None else "text", context)
    return content


def _add_part(content: _Content, part: Any, part_type: str, context: Context, *, is_unwrapped: bool = False) -> None:
    """Convert one typed part into `content`. `is_unwrapped` marks the object under a key such as `functionCall`."""
    keys = Field(part)
    used = [keys.matching("type", *_TEXT_TYPES, *_ITEM_TYPES), keys.matching("status", "completed", "success")]
    may_be_call_text = part_type in CALL_TYPES and not is_unwrapped and not keys.find("name", "function")
    if part_type in _TEXT_TYPES:
        payload, thought = keys.find("text", part_type, "value", "content"), keys.find("thought")  # Gemini's mark
        text = "" if not payload and "" in part.values() else value_of(payload)
        if not isinstance(text, str):
            raise _not_text(f"a part of type {part_type!r} without text")
        (content.reasoning if as_boolean(thought) else content.texts).append(text)
        used.append(None if as_boolean(thought) is None else thought)
    elif part_type in _REASONING_TYPES:
        # A summary or an encrypted form is not what the model wrote, so it stays unread.
        payload = keys.find("text", "thinking", "reasoning", "value", "content")
        inner = _convert_content(value_of(payload) if payload else [], context)  # Mistral and Responses nest parts
        if inner.calls or inner.results:
            raise _not_text("a call or a result within reasoning")
        content.reasoning += inner.texts + inner.reasoning
    elif may_be_call_text and (payload := keys.find("value", "content", "text")):  # JSON text, as in LLaMA-Factory
        content.calls += convert_calls(payload.value, context)
    elif part_type in _ITEM_TYPES and not is_unwrapped and isinstance(held := structured(part.get(part_type)), dict):
        payload = keys.find(folded(part_type))
        _add_part(content, held, part_type, context, is_unwrapped=True)
    elif part_type in _RESULT_TYPES:
        payload = keys.find("content", "output", "response", "result", "text", "value")
        name, call_id = keys.find("name"), keys.find(*CALL_ID_KEYS)
        text = convert_text(value_of(payload), context, may_be_data=True)
        content.results.append(Message("tool", text, name=text_of(name), call_id=text_of(call_id)))
        used += [name, call_id, keys.matching("is_error", False)]  # no template can say that a call failed
    elif part_type in (*CALL_TYPES, "function"):  # the latter is an entry of OpenAI's `tool_calls`
        content.calls.append(convert_call(part, context))
        return
    elif not (media := _MEDIA_TYPE.fullmatch(part_type)):
        raise _not_text(f"a part of type {part_type!r:.40}")
    elif media[2] == "image" and media[3] != "_embeds":
        payload = keys.find(*IMAGE_KEYS)
        content.texts.append(inline_image(context.image(reference_in(part), part.get("index"))))
        used += [keys.find("type"), keys.find("index"), keys.matching("detail", "auto")]
    else:
        raise Unusable(part_type.removeprefix("input_").removesuffix("_url") + " in a message", MEDIA_FIX)
    context.warn_of_unread(keys, [*used, payload])


def _key(kind: str, keys: Field, context: Context) -> Field | None:
    """Find a key of a message: the one that `--columns` names for this kind, or else an alias."""
    mapped = keys.at(context.mapping[kind]) if kind in context.mapping else None
    return mapped or keys.find(*_KEY_ALIASES[kind])


def _known_role(name: Any, context: Context) -> str | None:
    for own_name, role in (context.settings.roles or {}).items():
        if folded(own_name) == folded(name):
            return role
    return _ROLE_BY_ALIAS.get(folded(name))


def _not_text(detail: str) -> Unusable:
    return Unusable("content that is not text", "give a string or text parts", detail)


# Telling messages from other JSON, which a prompt or a completion may well be.


def message_entries(value: Any, context: Context) -> list[dict[str, Any]]:
    """Return the messages that a prompt or completion holds, or an empty list if it is text or other data.

    A table holds a list of messages as text too, so text is taken for messages only if it can be nothing else:

        [{"role": "assistant", "content": "Hello."}]    one message
        [{"role": "manager", "name": "Ann"}]            an answer that is written in JSON
    """
    entries = [value] if isinstance(value, dict) else as_objects(value)
    if not entries or are_typed_parts(entries):
        return []
    for entry in entries if isinstance(value, str) else ():
        if _from_responses_item(entry, context):
            if {"id", "call_id", "tool_use_id", "content", "summary", "thinking"}.isdisjoint(entry):
                return []  # a real item has one of these
            continue
        content = _key("content", Field(entry), context)
        if content and folded(content.path) != "content" and isinstance(content.value, int | float):
            return []  # data may well have a `value` of 3
    if all(role_of(entry, context) for entry in entries):
        return entries
    if isinstance(value, list) and any(_has_content_key(entry, context) for entry in entries):
        return entries  # a real list with content is meant as messages, and converting it says what is wrong with it
    if isinstance(value, str) and all("role" in entry and _has_content_key(entry, context) for entry in entries):
        context.warn("JSON like messages read as text, since a role is unknown; --roles would map it")
    return []


def as_objects(value: Any) -> list[dict[str, Any]]:
    """Return the objects of a list that holds nothing else, or else an empty list."""
    listed = structured(value)
    if not isinstance(listed, list):
        return []
    entries = [structured(entry) for entry in listed]
    return entries if all(isinstance(entry, dict) for entry in entries) else []


def are_typed_parts(value: Any) -> bool:
    """This is stricter than `_convert_content`, since data may have a key named "type" or "text"."""
    for part in as_list(value):
        if not isinstance(part, dict):
            return False
        part_type = str(part.get("type"))
        has_known_type = part_type in _TEXT_TYPES + _RESULT_TYPES or _MEDIA_TYPE.fullmatch(part_type)
        if not has_known_type and set(part) not in ({"text"}, {"functionResponse"}):
            return False
    return bool(value)


def role_of(entry: dict[str, Any], context: Context) -> str | None:
    """Return the role of an object that is a message, or None for other data, even if that has a key named role."""
    if item := _from_responses_item(entry, context):
        return item["role"]
    role = _key("role", Field(entry), context)
    return _known_role(role.value, context) if role and _has_content_key(entry, context) else None


def _has_content_key(entry: dict[str, Any], context: Context) -> bool:
    """Say whether an object has a key for content, reasoning or calls, even an empty one."""
    names, keys = set(map(folded, entry)), Field(entry)
    kinds = ("content", "reasoning", "tool_calls")
    return any(names.intersection(_KEY_ALIASES[kind]) or _key(kind, keys, context) for kind in kinds)
