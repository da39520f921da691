"""Recognises what a row is, by the names of its columns: a conversation, plain text, or tokens.

    {"messages": [...]}                          a Conversation, in OpenAI's or ShareGPT's spelling
    {"instruction": "Hi", "output": "Hello."}    a Conversation of two messages
    {"text": "Once upon a time"}                 a str
    {"input_ids": [5, 6], "loss_mask": [0, 1]}   Tokens

A column's *meaning* is a key of `rows.COLUMNS`. Both "instruction" and "question" mean "prompt", for instance.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from dflash_extract.chat.messages import Message, read_messages
from dflash_extract.chat.tokens import Tokens, read_token_row
from dflash_extract.chat.tools import Tools, read_tools
from dflash_extract.inputs.rows import COLUMNS, Unusable, folded, is_null, structured
from dflash_extract.settings import DataSettings

_TEXT_KINDS = {"messages", "prompt", "text"}
_KINDS = {"input_ids", *_TEXT_KINDS}  # the meanings that decide what kind of row it is
_MEDIA_COLUMNS = ("image", "images", "audio", "audios", "video", "videos")
_SWITCH_VALUES = ("on", "off", "true", "false")


@dataclass(frozen=True)
class Conversation:
    """A row's messages, with all else that the chat template is given."""

    messages: list[Message]
    tools: Tools = None
    options: dict[str, Any] = field(default_factory=dict)  # such as enable_thinking
    is_pair: bool = False  # just a prompt and a completion, which can do without a template

    def unanswered(self) -> "Conversation":
        """Return the conversation without its closing answers, ready for the target to give its own."""
        messages = list(self.messages)
        while messages and messages[-1].role == "assistant":
            messages.pop()
        if all(message.role == "system" for message in messages):
            raise Unusable("no message to answer", "add a user message")
        return replace(self, messages=messages)


Shape = Conversation | Tokens | str


def recognise(row: Mapping[str, Any], settings: DataSettings) -> Shape:
    """Read a row as the first kind that fits: tokens, messages, a prompt and its completion, or plain text."""
    fields = {folded(name): value for name, value in row.items() if _has_value(value)}
    columns = _columns_by_meaning(fields, settings.columns or {})
    if _is_token_row(columns, fields):
        return read_token_row(
            columns["input_ids"], columns.get("loss_mask"), fields.get("labels"), fields.get("attention_mask")
        )
    if any(structured(fields.get(name)) for name in _MEDIA_COLUMNS):
        raise Unusable("images, audio or video", "only text can be used")

    if "messages" in columns:
        messages = read_messages(columns["messages"], settings)
        if "completion" in (settings.columns or {}):  # beside messages, it counts only if the user named it
            messages += _completion_messages(columns, settings)
    elif "prompt" in columns and ("completion" in columns or "text" not in columns):
        messages = _prompt_messages(columns, settings) + _completion_messages(columns, settings)
    elif "text" in columns:
        return _as_text(columns["text"], "text")
    else:
        names = ", ".join(repr(name) for name in row) or "none"
        cure = "give it messages, a prompt and a completion, text, or input_ids, or map them with --columns"
        raise Unusable("no known columns", cure, f"the row has {names:.100}")

    if "system" in columns and messages[0].role not in ("system", "developer"):
        messages.insert(0, Message("system", _as_text(columns["system"], "system")))
    has_system = any(message.role == "system" for message in messages)
    return Conversation(
        messages,
        tools=read_tools(columns.get("tools")),
        options=_template_options(fields, settings),
        is_pair="messages" not in columns and not has_system and len(messages) <= 2,
    )


def _has_value(value: Any) -> bool:
    return not is_null(value) and value not in ("", [])


def _columns_by_meaning(fields: dict[str, Any], mapping: Mapping[Any, str]) -> dict[str, Any]:
    """Key the row's values by meaning. A name that `--columns` maps replaces the usual names for that meaning."""
    mapped_names = {meaning: folded(name) for meaning, name in mapping.items() if meaning in COLUMNS}
    columns = {meaning: fields[name] for meaning, name in mapped_names.items() if name in fields}
    # A mapped column says what kind of row this is, whatever else the row has.
    kind_is_mapped = not _KINDS.isdisjoint(columns)

    for meaning, usual_names in COLUMNS.items():
        if meaning in mapped_names or (kind_is_mapped and meaning in _KINDS):
            continue
        for name in usual_names:
            if name in fields and name not in mapped_names.values():
                columns[meaning] = fields[name]
                break

    # Alpaca's "input" adds to the prompt. In a row that has only an input and an output, it is the prompt.
    lacks_prompt = "prompt" not in columns and "prompt" not in mapped_names and not kind_is_mapped
    if lacks_prompt and "input" in columns and "completion" in columns:
        columns["prompt"] = columns.pop("input")
    return columns


def _is_token_row(columns: dict[str, Any], fields: dict[str, Any]) -> bool:
    """Ids that come without a mask give way to any text in the row."""
    if "input_ids" not in columns:
        return False
    return "loss_mask" in columns or "labels" in fields or _TEXT_KINDS.isdisjoint(columns)


def _prompt_messages(columns: dict[str, Any], settings: DataSettings) -> list[Message]:
    messages = _as_messages(columns["prompt"], settings)
    if messages:
        # Where the row has a completion, the answers within its prompt are only context.
        return [replace(message, supervised="completion" not in columns) for message in messages]
    history = _history_messages(columns.get("history", []))
    texts = [_as_text(columns[meaning], meaning) for meaning in ("prompt", "input") if meaning in columns]
    return [*history, Message("user", "\n\n".join(texts))]


def _history_messages(value: Any) -> list[Message]:
    pairs = structured(value)
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise Unusable("history is not a list of pairs", "write [[prompt, answer], ...]")
    messages = []
    for prompt, answer in pairs:
        messages.append(Message("user", _as_text(prompt, "history")))
        messages.append(Message("assistant", _as_text(answer, "history")))
    return messages


def _completion_messages(columns: dict[str, Any], settings: DataSettings) -> list[Message]:
    if "completion" not in columns:
        return []
    messages = _as_messages(columns["completion"], settings)
    if messages:
        return messages
    text = _as_text(columns["completion"], "completion")
    reasoning = columns.get("reasoning")
    # In some data sets the column says only whether the answer reasons, or the answer holds its reasoning itself.
    if folded(reasoning) in _SWITCH_VALUES or "</think>" in text:
        reasoning = None
    return read_messages([{"role": "assistant", "reasoning_content": reasoning, "content": text}], settings)


def _as_messages(value: Any, settings: DataSettings) -> list[Message] | None:
    """Read a prompt or completion that is itself a list of messages, or return None if it is ordinary text."""
    if isinstance(value, list):
        return read_messages(value, settings)
    # Text that holds a JSON list is taken for messages only if every entry has a role.
    parsed = structured(value)
    if not isinstance(parsed, list) or not parsed:
        return None
    if not all(isinstance(entry, dict) and "role" in entry for entry in parsed):
        return None
    return read_messages(parsed, settings)


def _as_text(value: Any, column: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int | float):
        return json.dumps(value)
    raise Unusable(f"{column} is not text", "give it a string")


def _template_options(fields: dict[str, Any], settings: DataSettings) -> dict[str, Any]:
    """Merge the options of the flag, the row's `enable_thinking` and its `chat_template_kwargs`. The later wins."""
    row_options = structured(fields.get("chat_template_kwargs", {}))
    if not isinstance(row_options, dict):
        raise Unusable("chat_template_kwargs is not an object", 'write {"name": value}')
    options = dict(settings.chat_template_kwargs or {})
    thinking = str(fields.get("enable_thinking")).lower()  # a CSV file holds it as text
    if thinking in ("true", "false"):
        options["enable_thinking"] = thinking == "true"
    return options | row_options
