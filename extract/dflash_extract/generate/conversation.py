"""Has a served target write every assistant turn of one conversation anew, each after the new answers before it."""

import json
from dataclasses import dataclass, replace
from typing import Any

import xxhash

from dflash_extract.chat.adapt import results_after
from dflash_extract.chat.messages import Message, read_messages
from dflash_extract.chat.shapes import Conversation
from dflash_extract.generate.server import Server, wire_message
from dflash_extract.inputs.naming import SAVED_NAME
from dflash_extract.inputs.rows import InputRow
from dflash_extract.settings import GenerateSettings

_OPEN_ANSWER = Message("assistant", "")  # stands for an answer that the data does not have


@dataclass(frozen=True)
class Prompt:
    """A conversation that awaits its last answer, and where in the data it came from."""

    index: int  # among all rows of the data
    row: InputRow
    conversation: Conversation
    source: str = ""  # its name

    @property
    def origin(self) -> dict[str, Any]:
        """The origin is saved with the answers, so that a rerun can tell that the data still has this prompt."""
        return {"index": self.index, "hash": prompt_hash(self.conversation)}


def prompt_hash(conversation: Conversation) -> str:
    messages = [wire_message(message) for message in _before_last_answer(conversation)]
    content = json.dumps([messages, conversation.tools, conversation.options], default=str)
    return xxhash.xxh3_64_hexdigest(content.encode())


def answered_row(prompt: Prompt, server: Server, settings: GenerateSettings) -> dict[str, Any]:
    """Go through the conversation turn by turn, and return its row for the answer file."""
    conversation = prompt.conversation
    recorded = [*_before_last_answer(conversation), _OPEN_ANSWER]
    history: list[Message] = []  # what the server is shown
    written: list[dict[str, Any]] = []  # the same turns, as the file gets them
    new_call_ids: dict[str | None, str | None] = {}  # by the recorded id, which the recorded results still carry

    for turn, message in enumerate(recorded):
        wants_answer = _wants_answer(message, history)
        # A server would take an assistant turn at the end of the history for the start of its own answer.
        if wants_answer and history[-1].role == "assistant":
            if not message.calls:
                continue
            wants_answer = False  # the turn stays as context, since results may refer to its calls

        if not wants_answer:
            kept = replace(message, call_id=new_call_ids.get(message.call_id, message.call_id))
            history.append(kept)
            written.append(as_context(kept))
            continue

        seed = _turn_seed(settings.seed, prompt.index, turn)
        reply = server.answer(history, conversation.tools, conversation.options, seed)
        (answer,) = read_messages([reply], settings)
        if results_after(recorded, turn) and not _make_same_calls(answer, message):
            # The recorded results answer the recorded calls, so the conversation goes on from those.
            history.append(message)
            written.append(as_context(message) | {"regenerated": reply})
            new_call_ids = {}
        else:
            history.append(answer)
            written.append(reply)
            new_call_ids = {old.id: new.id for old, new in zip(message.calls, answer.calls, strict=False)}

    return {SAVED_NAME: prompt.source} | conversation_row(prompt.origin, written, conversation)


def conversation_row(
    origin: dict[str, Any], messages: list[dict[str, Any]], conversation: Conversation
) -> dict[str, Any]:
    """Return a row of the answer file: these messages, with all else that the conversation gives its template."""
    row: dict[str, Any] = {"origin": origin, "messages": messages}
    if conversation.tools:
        row["tools"] = conversation.tools
    if conversation.options:
        row["chat_template_kwargs"] = conversation.options
    return row


def _before_last_answer(conversation: Conversation) -> list[Message]:
    messages = list(conversation.messages)
    for follow_up in conversation.follow_ups:
        messages += [_OPEN_ANSWER, Message("user", follow_up)]
    return messages


def _wants_answer(message: Message, history: list[Message]) -> bool:
    """An example with weight 0 stays as it is, and so does a greeting that comes before anyone has asked."""
    if message.role != "assistant" or not message.supervised:
        return False
    return any(earlier.role in ("user", "tool") for earlier in history)


def as_context(message: Message) -> dict[str, Any]:
    """Return a recorded turn for the file. Weight 0 keeps an answer that is not the target's from being learned."""
    fields = wire_message(message)
    if message.role == "assistant":
        return fields | {"weight": 0}
    return fields


def _make_same_calls(first: Message, second: Message) -> bool:
    first_calls = [(call.name, call.arguments) for call in first.calls]
    second_calls = [(call.name, call.arguments) for call in second.calls]
    return first_calls == second_calls


def _turn_seed(seed: int, prompt_index: int, turn: int) -> int:
    """Each turn has a seed of its own, whatever the order of the requests. It fits a signed 32-bit integer."""
    return xxhash.xxh32_intdigest(f"{seed} {prompt_index} {turn}".encode()) >> 1
