"""What a row is: a conversation in one of the usual shapes, plain text, or tokens."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dflash_extract.chat.messages import Message, read_messages, read_tools
from dflash_extract.inputs.rows import COLUMNS, Unusable, folded, is_null, structured
from dflash_extract.settings import DataSettings

_KINDS = ("input_ids", "messages", "prompt", "text")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    options: dict[str, Any] = field(default_factory=dict)  # for the template
    is_pair: bool = False  # a prompt and a completion, which need no template

    def unanswered(self) -> "Conversation":
        """Without its closing answer, ready for the target to give its own."""
        messages = list(self.messages)
        while messages and messages[-1].role == "assistant":
            messages.pop()
        if not any(message.role != "system" for message in messages):
            raise Unusable("no message to answer", "add a user message")
        return replace(self, messages=messages)


@dataclass(frozen=True)
class Tokens:
    ids: np.ndarray
    mask: np.ndarray


def recognise(row: Mapping[str, Any], settings: DataSettings) -> Conversation | Tokens | str:
    fields = {folded(name): value for name, value in row.items() if not is_null(value) and value not in ("", [])}
    got = _by_meaning(fields, settings.columns or {})
    if "input_ids" in got and ("loss_mask" in got or "labels" in fields or not got.keys() & set(_KINDS[1:])):
        return _tokens(got, fields)
    if any(structured(fields.get(name)) for name in _MEDIA):
        raise Unusable("images, audio or video", "only text can be used")
    if "messages" in got:
        messages = read_messages(got["messages"], settings)
        if "completion" in got and "completion" in (settings.columns or {}):
            messages += _completion(got, settings)
    elif "prompt" in got and ("completion" in got or "text" not in got):
        messages = _prompt(got, settings) + _completion(got, settings)
    elif "text" in got:
        return _text(got["text"], "text")
    else:
        cure = "give it messages, a prompt and a completion, text, or input_ids, or map them with --columns"
        raise Unusable("no known columns", cure, f"the row has {', '.join(map(repr, row)) or 'none':.100}")
    if "system" in got and messages[0].role not in ("system", "developer"):
        messages.insert(0, Message("system", _text(got["system"], "system")))
    is_pair = "messages" not in got and all(message.role != "system" for message in messages) and len(messages) <= 2
    return Conversation(messages, read_tools(got.get("tools")), _options(fields, settings), is_pair)


def _by_meaning(fields: dict[str, Any], mapped: Mapping[Any, str]) -> dict[str, Any]:
    taken = {meaning: folded(name) for meaning, name in mapped.items() if meaning in COLUMNS}
    got = {meaning: fields[name] for meaning, name in taken.items() if name in fields}
    # A mapped column says what kind of row this is, whatever else the row has.
    overruled = set(_KINDS) if got.keys() & set(_KINDS) else set()
    for meaning, names in COLUMNS.items():
        found = [name for name in names if name in fields and name not in taken.values()]
        if found and meaning not in taken and meaning not in overruled:
            got[meaning] = fields[found[0]]
    if "prompt" not in got | taken and "input" in got and "completion" in got and not overruled:
        got["prompt"] = got.pop("input")
    return got


def _text(value: Any, column: str) -> str:
    if not isinstance(value, str | int | float):
        raise Unusable(f"{column} is not text", "give it a string")
    return value if isinstance(value, str) else json.dumps(value)


def _as_messages(value: Any, settings: DataSettings) -> list[Message] | None:
    """A prompt or completion may itself be a list of messages, or text that only looks like one."""
    if isinstance(value, list):
        return read_messages(value, settings)
    parsed = structured(value)
    is_chat = isinstance(parsed, list) and parsed and all(isinstance(m, dict) and "role" in m for m in parsed)
    return read_messages(parsed, settings) if is_chat else None


def _prompt(got: dict[str, Any], settings: DataSettings) -> list[Message]:
    if given := _as_messages(got["prompt"], settings):
        return [replace(message, supervised="completion" not in got) for message in given]
    history = structured(got.get("history", []))
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise Unusable("history is not a list of pairs", "write [[prompt, answer], ...]")
    earlier = [
        Message(role, _text(pair[n], "history")) for pair in history for n, role in enumerate(("user", "assistant"))
    ]
    text = "\n\n".join(_text(got[name], name) for name in ("prompt", "input") if name in got)
    return [*earlier, Message("user", text)]


def _completion(got: dict[str, Any], settings: DataSettings) -> list[Message]:
    if "completion" not in got:
        return []
    # In some data sets the column says only whether the answer reasons.
    is_text = folded(got.get("reasoning")) not in ("on", "off", "true", "false") and "</think>" not in str(
        got["completion"]
    )
    answer = {"role": "assistant", "reasoning_content": got.get("reasoning") if is_text else None}
    given = _as_messages(got["completion"], settings)
    return given or read_messages([answer | {"content": _text(got["completion"], "completion")}], settings)


def _options(fields: dict[str, Any], settings: DataSettings) -> dict[str, Any]:
    own = structured(fields.get("chat_template_kwargs", {}))
    if not isinstance(own, dict):
        raise Unusable("chat_template_kwargs is not an object", 'write {"name": value}')
    thinking = {"true": True, "false": False}.get(str(fields.get("enable_thinking")).lower())
    return (settings.chat_template_kwargs or {}) | ({} if thinking is None else {"enable_thinking": thinking}) | own


def _tokens(got: dict[str, Any], fields: dict[str, Any]) -> Tokens:
    ids = whole_numbers(got["input_ids"], "input_ids")
    if "loss_mask" not in got and "labels" not in fields:
        raise Unusable("input_ids without a loss_mask or labels", "give one 0 or 1 for each token id")

    def aligned(value: Any, name: str) -> np.ndarray:
        values = whole_numbers(value, name)
        if len(values) != len(ids):
            detail = f"{len(ids)} input_ids but {len(values)} {name} values"
            raise Unusable(f"{name} and input_ids differ in length", "give one value for each token", detail)
        return values

    if "loss_mask" in got:
        mask = aligned(got["loss_mask"], "loss_mask")
        if wrong := mask[(mask != 0) & (mask != 1)].tolist():
            raise Unusable("loss_mask is not 0s and 1s", "use 1 for supervised tokens", f"it holds {wrong[0]}")
    else:
        labels = aligned(fields["labels"], "labels")
        mask = labels != -100
        if (labels != ids)[mask].any():
            raise Unusable("labels differ from input_ids", "give them unshifted, with -100 where there is no loss")
    # By the mask and never by the id, since padding is often the end-of-turn token.
    real = aligned(fields["attention_mask"], "attention_mask") != 0 if "attention_mask" in fields else slice(None)
    return Tokens(ids[real], mask[real].astype(bool))


def whole_numbers(value: Any, name: str) -> np.ndarray:
    value = structured(value)
    kinds = set(map(type, value)) if isinstance(value, list) else {dict}
    numbers = None
    if kinds <= {int, float, bool, str}:
        with suppress(ValueError, OverflowError):
            numbers = np.array(value, float)
    if numbers is None or not ((numbers == numbers.round()) & (abs(numbers) < 2**31)).all():
        raise Unusable(f"{name} is not a list of whole numbers", "give one for each token")
    return numbers.astype(np.int64)
