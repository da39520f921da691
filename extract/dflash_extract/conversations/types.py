"""What a record becomes: a `Conversation` of messages, `Tokens` if it is tokenised already, or plain text."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dflash_extract.inputs.records import Unusable, structured

Tools = list[dict[str, Any]] | None  # each is {"type": "function", "function": {"name": ..., ...}}
Warn = Callable[[str], None]  # tells the user of a change to a record; records are counted by the warning's text

ReadImage = Callable[[Any], str]  # turns bytes, a path or a URL into a data URL

SYSTEM_ROLES = ("system", "developer")
# Within a message's text, an image is its data URL between two of these. So it moves wherever that text does.
_AROUND_IMAGE = "\ufdd0image\ufdd0"

# Reasoning within the content. The closing tag may have been cut off, or the opening one may have been in the prompt.
_OPENED_REASONING = re.compile(r"\s*<think>(?P<reasoning>.*?)(?:</think>|\Z)(?P<rest>.*)", re.S)
_UNOPENED_REASONING = re.compile(r"(?P<reasoning>.*?\n)</think>(?P<rest>.*)", re.S)


@dataclass(frozen=True)
class Call:
    """One call of a tool."""

    name: str
    arguments: dict[str, Any] | str  # text only if it is not a JSON object
    id: str | None = None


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
    is_truncated: bool = False  # the answer was cut off, so it has no stop token
    token_ids: Any = None  # as the server that wrote the answer reported them; checked only where they are used
    prompt_token_ids: Any = None
    regenerated: "Message | None" = None  # the target's own answer, where the conversation continued from this one

    @property
    def images(self) -> list[str]:
        return [f"data:{rest}" for rest in self.content.split(_AROUND_IMAGE)[1::2]]

    @property
    def text(self) -> str:
        """The content without its images."""
        return "".join(self.content.split(_AROUND_IMAGE)[::2])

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

    def as_openai(
        self, reasoning_key: str | None, *, as_parts: bool, dumps: Callable[[Any], str] | None = None
    ) -> dict[str, Any]:
        """Return the message as OpenAI's API has it. Empty keys are left out, since templates test for presence.

        With `dumps`, a call's arguments are JSON text and not an object.
        """
        message: dict[str, Any] = {"role": self.role, "content": self.content}
        if self.images:
            pieces = [pair for part in self.parts or (self.content,) for pair in enumerate(part.split(_AROUND_IMAGE))]
            message["content"] = [
                {"type": "image_url", "image_url": {"url": f"data:{text}"}} if n % 2 else {"type": "text", "text": text}
                for n, text in pieces
                if text
            ]
        elif as_parts:
            message["content"] = [{"type": "text", "text": text} for text in self.parts or (self.content,)]
        if self.reasoning and reasoning_key:
            message[reasoning_key] = self.reasoning
        for call in self.calls:
            arguments = dumps(call.arguments) if dumps and isinstance(call.arguments, dict) else call.arguments
            entry = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
            message.setdefault("tool_calls", []).append({"id": call.id, **entry} if call.id else entry)
        if self.name:
            message["name"] = self.name
        if self.call_id:
            message["tool_call_id"] = self.call_id
        return message


@dataclass(frozen=True)
class Conversation:
    """A record's messages, with all else that the chat template is given."""

    messages: list[Message]
    tools: Tools = None
    options: dict[str, Any] = field(default_factory=dict)  # chat_template_kwargs, such as enable_thinking
    is_pair: bool = False  # just a prompt and a completion, which can do without a template
    follow_ups: tuple[str, ...] = ()  # the user's later turns, each of which waits for an answer to the one before

    def unanswered(self) -> "Conversation":
        """Return the conversation without its closing answers, ready for the target to give its own."""
        messages = list(self.messages)
        while messages and messages[-1].role == "assistant":
            messages.pop()
        if all(message.role == "system" for message in messages):
            raise Unusable("no message to answer", "add a user message")
        return replace(self, messages=messages)


@dataclass(frozen=True)
class Tokens:
    """A document: its token ids, which the encoder keys by its images (`images.keys`), and its loss mask."""

    ids: np.ndarray  # [tokens]
    mask: np.ndarray  # [tokens] of bool
    images: Sequence[str] = ()  # as data URLs, in order


def inline_image(url: str) -> str:
    return _AROUND_IMAGE + url.removeprefix("data:") + _AROUND_IMAGE  # so no text can pass for another kind of URL


def images_of(messages: Sequence[Message]) -> list[str]:
    return [url for message in messages for url in message.images]


def as_integers(value: Any, name: str) -> np.ndarray:
    """Read the column `name` as a flat list of integers. Tables may write them as 1.0, "1" or True."""
    listed = structured(value)
    if isinstance(listed, list) and set(map(type, listed)) <= {int, float, bool, str}:
        with suppress(ValueError, OverflowError):
            numbers = np.array(listed, float)
            if ((numbers == numbers.round()) & (abs(numbers) < 2**31)).all():
                return numbers.astype(np.int64)
    raise Unusable(f"{name} is not a list of whole numbers", "give one for each token")
