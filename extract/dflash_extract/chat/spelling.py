"""Spells a message in the way that one chat template reads it.

Templates agree on `role` and little else. One wants a call's arguments as an object and another as JSON text; one
reads reasoning from a key and another from a part of the content. The wrong spelling is refused, or dropped in
silence, so each is tried on a trial conversation.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dflash_extract.chat.messages import Message
from dflash_extract.chat.tools import Call, Tools
from dflash_extract.chat.trials import ANSWER, ANSWER_TEXT, ARGUMENT_TEXT, CALL, REASONING_TEXT, USER, USER_TEXT

Trial = Callable[[list[dict[str, Any]], bool], str]  # renders messages, as a prompt or not; "" is a refusal

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "tool_plan")
_REASONING_PARTS = ("thinking", "reasoning", "think")  # the types of a content part that holds reasoning


@dataclass(frozen=True)
class Spelling:
    """How a template wants its messages. The defaults are what most take."""

    takes_parts: bool = False  # content may be a list of parts
    needs_parts: bool = False  # content must be a list of parts
    reasoning_key: str | None = None
    reasoning_part: str | None = None
    reasoning_block: bool = False  # an answer's content is {"blocks": [...]}, as for Apertus
    needs_reasoning_key: bool = False  # every answer must have that key, even if it is empty
    arguments_as_text: bool = False
    null_beside_calls: bool = False  # a message with only calls has the content None, and not ""
    calls_as_code: bool = False  # calls are text under `function_calls`, and tools under `functions`, as for OLMo 3

    @property
    def has_reasoning(self) -> bool:
        return bool(self.reasoning_key or self.reasoning_part or self.reasoning_block)

    def spell_all(self, messages: Sequence[Message], tools: Tools) -> list[dict[str, Any]]:
        spelled = [self.spell(message) for message in messages]
        if tools and self.calls_as_code:
            askers = [message for message in spelled if message["role"] in ("system", "user")]
            for first in askers[:1]:
                first["functions"] = json.dumps(tools, ensure_ascii=False, default=str)
        return spelled

    def spell(self, message: Message) -> dict[str, Any]:
        has_reasoning_part = bool(message.reasoning and self.reasoning_part)
        as_parts = self.takes_parts if message.parts else self.needs_parts
        spelled = message.as_openai(self.reasoning_key, as_parts=as_parts or has_reasoning_part)
        if has_reasoning_part:
            part = {"type": self.reasoning_part, self.reasoning_part: message.reasoning, "text": message.reasoning}
            spelled["content"] = [part, *(said for said in spelled["content"] if said["text"])]
        elif message.calls and not message.content and self.null_beside_calls:
            spelled["content"] = None
        if self.needs_reasoning_key and self.reasoning_key and message.role == "assistant":
            spelled.setdefault(self.reasoning_key, "")
        if self.arguments_as_text:
            for call in spelled.get("tool_calls", ()):
                function = call["function"]
                if not isinstance(function["arguments"], str):
                    function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        if self.reasoning_block and message.role == "assistant":
            blocks = {"thoughts": message.reasoning, "response": message.content}
            spelled["content"] = {"blocks": [{"type": kind, "text": said} for kind, said in blocks.items() if said]}
        if self.calls_as_code and message.calls:
            spelled["function_calls"] = "\n".join(_as_code(call) for call in message.calls)
        if self.calls_as_code and message.role == "tool":
            spelled["role"] = "environment"
        return spelled


def _as_code(call: Call) -> str:
    """Write a call as in `tide(port="Hull", days=2)`."""
    if isinstance(call.arguments, str):
        return f"{call.name}({call.arguments})"
    pairs = [f"{name}={json.dumps(value, ensure_ascii=False, default=str)}" for name, value in call.arguments.items()]
    return f"{call.name}({', '.join(pairs)})"


def find_spelling(text: str, trial: Trial) -> Spelling:
    """Find the spelling of the template `text`. Calls come before reasoning, which may show only beside one."""
    spelling = _with_parts(trial)
    spelling = _with_calls(spelling, trial)
    return _with_reasoning(spelling, text, trial)


def has_quoted(text: str, word: str) -> bool:
    return f"'{word}'" in text or f'"{word}"' in text


def _with_parts(trial: Trial) -> Spelling:
    rendered = trial([USER.as_openai(as_parts=True)], True)
    if USER_TEXT not in rendered or has_quoted(rendered, "text"):  # one that just prints the list shows its keys
        return Spelling()
    return Spelling(takes_parts=True, needs_parts=USER_TEXT not in trial([USER.as_openai()], True))


def _with_calls(spelling: Spelling, trial: Trial) -> Spelling:
    """Choose the first spelling under which the most of a call is written."""

    def merit(candidate: Spelling) -> tuple[bool, bool, bool]:
        rendered = _answered(candidate, CALL, trial)
        prints_a_dict = repr(CALL.calls[0].arguments) in rendered  # in Python's quotes, which no target writes
        is_written = ARGUMENT_TEXT in rendered
        return is_written, is_written and not prints_a_dict, ANSWER_TEXT in rendered

    candidates = []
    for null_beside_calls in (False, True):
        for arguments_as_text in (False, True):
            candidates.append(
                replace(spelling, null_beside_calls=null_beside_calls, arguments_as_text=arguments_as_text)
            )
    candidates.append(replace(spelling, calls_as_code=True))
    return max(candidates, key=merit)


def _with_reasoning(spelling: Spelling, text: str, trial: Trial) -> Spelling:
    candidates = [replace(spelling, reasoning_key=key) for key in _REASONING_KEYS if key in text]
    candidates += [replace(spelling, reasoning_part=part) for part in _REASONING_PARTS if has_quoted(text, part)]
    if has_quoted(text, "thoughts"):
        candidates.append(replace(spelling, reasoning_block=True))
    for candidate in candidates:
        for answer in (ANSWER, CALL):  # some templates write reasoning only beside a call
            rendered = _answered(candidate, replace(answer, reasoning=REASONING_TEXT), trial)
            if REASONING_TEXT not in rendered:
                continue
            if candidate.reasoning_key:
                return replace(candidate, needs_reasoning_key=not _answered(candidate, ANSWER, trial))
            # A template may print the list of parts, or the text of every part whatever its type.
            as_text = replace(answer, parts=(REASONING_TEXT, answer.content))
            is_told_apart = rendered != _answered(replace(spelling, takes_parts=True), as_text, trial)
            if is_told_apart and not has_quoted(rendered, REASONING_TEXT):
                return candidate
    return spelling


def _answered(spelling: Spelling, answer: Message, trial: Trial) -> str:
    return trial([spelling.spell(USER), spelling.spell(answer)], False)
