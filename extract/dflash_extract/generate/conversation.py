"""Regenerates a conversation's assistant turns in order, each after the new answers before it.

Both back ends use this. A recorded tool result stays valid only if the target makes the recorded call again.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import xxhash

from dflash_extract.conversations.fields import Context
from dflash_extract.conversations.messages import convert_messages
from dflash_extract.conversations.types import Conversation, Message, Tokens
from dflash_extract.inputs.records import Record
from dflash_extract.settings import GenerateSettings
from dflash_shared.storage.sealed import to_json

Json = dict[str, Any]  # a JSON object

_OPEN_ANSWER = Message("assistant", "")  # stands for an answer that the data does not have


@dataclass(frozen=True, eq=False)
class Prompt:
    """A record of the data that awaits its answers."""

    index: int  # its place in the answer file's order, and the seed of its sampling
    identity: str  # a hash that the answer file gives too, by which a rerun knows that the data is the same
    record: Record
    source: str  # its name
    conversation: Conversation | None  # without its last answer; None if `ids` are all that is needed
    first: Tokens | None = None  # the first turn's prompt, unless a server renders that


class Dialogue:
    """One conversation while it is answered. Assistant turns before `first_turn` stay as they are."""

    def __init__(self, conversation: Conversation, settings: GenerateSettings, first_turn: int = 0) -> None:
        self._conversation = conversation
        self._settings = settings
        self._first_turn = first_turn
        self._turn = first_turn  # the one that awaits its answer
        self._recorded = [*before_last_answer(conversation), _OPEN_ANSWER]
        self._call_ids: dict[str | None, str | None] = {}  # the new id by the recorded one, which results still carry
        self.history: list[Message] = []  # what the target is shown
        self.written: list[Json] = []  # the same turns, as the file gets them

    def turns(self) -> Iterator[int]:
        """Yield each turn that wants an answer to `history`. Call `add` before taking the next."""
        for turn, message in enumerate(self._recorded):
            # An example with weight 0 stays, and so does a greeting that comes before anyone has asked.
            is_open = message.role == "assistant" and message.supervised and turn >= self._first_turn
            if is_open and any(earlier.role in ("user", "tool") for earlier in self.history):
                # A server would take an assistant turn at the end of the history for the start of its own answer.
                if self.history[-1].role != "assistant":
                    self._turn = turn
                    yield turn
                    continue
                if not message.calls:  # one with calls stays as context, since results may refer to them
                    continue
            self._keep(replace(message, call_id=self._call_ids.get(message.call_id, message.call_id)))

    def add(self, reply: Json) -> None:
        """Take the target's answer, as an OpenAI message."""
        recorded = self._recorded[self._turn]
        (answer,) = convert_messages([reply], Context(self._settings))
        old_calls, new_calls = ([(call.name, call.arguments) for call in each.calls] for each in (recorded, answer))
        has_results = self._turn + 1 < len(self._recorded) and self._recorded[self._turn + 1].role == "tool"
        if has_results and old_calls != new_calls:
            # The recorded results answer the recorded calls, so the conversation continues from those.
            self._keep(recorded)
            self.written[-1]["regenerated"] = reply
            self._call_ids = {}
        else:
            self.history.append(answer)
            self.written.append(reply)
            self._call_ids = {old.id: new.id for old, new in zip(recorded.calls, answer.calls, strict=False)}

    def record(self, origin: Json) -> Json:
        """Return the record for the answer file: the messages, with the tools and the template's options."""
        return {"origin": origin, "messages": self.written} | template_fields(self._conversation)

    def _keep(self, message: Message) -> None:
        """Weight 0 keeps an answer that is not the target's out of the loss."""
        self.history.append(message)
        self.written.append(openai_message(message) | ({"weight": 0} if message.role == "assistant" else {}))


def template_fields(conversation: Conversation) -> Json:
    fields = {"tools": conversation.tools, "chat_template_kwargs": conversation.options}
    return {name: value for name, value in fields.items() if value}


def openai_message(message: Message, *, for_ollama: bool = False) -> Json:
    """Return the message as OpenAI's API takes it, where a call's arguments are JSON text."""
    dumps = partial(to_json, ensure_ascii=False, default=str)
    if for_ollama:  # it has its own key for reasoning, and would make a message of each part
        return message.as_openai("reasoning", as_parts=False, dumps=dumps)
    return message.as_openai("reasoning_content", as_parts=bool(message.parts), dumps=dumps)


def prompt_hash(conversation: Conversation) -> str:
    messages = [openai_message(message) for message in before_last_answer(conversation)]
    return digest([messages, conversation.tools, conversation.options])


def digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, default=str).encode())


def before_last_answer(conversation: Conversation) -> list[Message]:
    messages = list(conversation.messages)
    for follow_up in conversation.follow_ups:
        messages += [_OPEN_ANSWER, Message("user", follow_up)]
    return messages
