"""Removes from a message the markup that its template writes anyway, so that it stands once.

Data that was made for one model often keeps some of that model's markup. With a template that wraps a tool's result
in `<tool_response>`, these two messages are therefore the same:

    tool: "900"        tool: "<tool_response>900</tool_response>"
"""

import functools
import re
from dataclasses import dataclass, replace

from dflash_extract.chat.markup import TAG, after, between, loosely, words_of
from dflash_extract.chat.messages import Message
from dflash_extract.chat.template import Template
from dflash_extract.chat.trials import ANSWER, ANSWER_TEXT, CALL, OTHER_TEXT, RESULT, USER, USER_TEXT

_LONGEST_MARKUP = 200  # characters on each side of a text


@dataclass(frozen=True)
class _Wrapping:
    """Patterns for the markup next to a message's text, from its innermost tag outwards, the longest first."""

    openings: list[re.Pattern[str]]
    closings: list[re.Pattern[str]]


def without_doubled_markup(message: Message, template: Template) -> Message:
    """Return the message without the markup that the template adds. It is the same object if it has none."""
    if message.reasoning:
        message = _with_reasoning_once(message)
    if message.calls and message.content:
        message = _with_calls_once(message, template)
    content = message.content.strip()
    if content.startswith(("<", "[")) or content.endswith((">", "]")):
        unwrapped = _unwrapped(content, _wrapping(template, message.role))
        if unwrapped != content:
            message = replace(message, content=unwrapped, parts=())
    return message


def _with_reasoning_once(message: Message) -> Message:
    """Reasoning that has its own key may also have `<think>` around it, or stand in the content too."""
    if message.reasoning.lstrip().startswith("<think>"):
        inner = Message("assistant", message.reasoning).split_inline_reasoning()
        if not inner.content.strip():
            message = replace(message, reasoning=inner.reasoning)
    if not message.content.lstrip().startswith("<think>"):
        return message
    inline = replace(message, reasoning="").split_inline_reasoning()
    if inline.reasoning.strip() in message.reasoning:
        return replace(inline, reasoning=message.reasoning)
    return replace(inline, reasoning=f"{message.reasoning}\n\n{inline.reasoning}")


def _with_calls_once(message: Message, template: Template) -> Message:
    """A server that parses calls may leave their text at the end of the content."""
    with_call = template.trial(USER, replace(CALL, content=OTHER_TEXT))
    opening = TAG.match(after(with_call, OTHER_TEXT).lstrip())
    if not opening:
        return message
    text, found, written_calls = message.content.partition(opening.group())
    are_the_calls = all(call.name in written_calls for call in message.calls)
    if not found or not are_the_calls or not written_calls.rstrip().endswith((">", "]", "}")):
        return message
    return replace(message, content=text.rstrip(), parts=())


def _unwrapped(content: str, wrapping: _Wrapping) -> str:
    opening = next(filter(None, (pattern.match(content) for pattern in wrapping.openings)), None)
    tail_start = max(opening.end() if opening else 0, len(content) - 2 * _LONGEST_MARKUP)
    closing = next(filter(None, (pattern.search(content, tail_start) for pattern in wrapping.closings)), None)
    if opening and closing:
        return content[opening.end() : closing.start()].strip()
    # Markup on one side only is left alone if it occurs again, since the message then quotes or discusses it.
    if opening and content.count(opening.group()) == 1:
        return content[opening.end() :].strip()
    if closing and content.count(closing.group()) == 1:
        return content[: closing.start()].strip()
    return content


@functools.lru_cache(64)
def _wrapping(template: Template, role: str) -> _Wrapping:
    before, following = _surroundings(template, role)
    before = before[-_LONGEST_MARKUP:]
    following = following[:_LONGEST_MARKUP]
    openings = [loosely(words_of(before[tag.start() :])) for tag in TAG.finditer(before)]
    words = words_of(following)  # a generation prompt may end on a word, such as the name of the role
    runs = [words[:count] for count in range(1, len(words) + 1)]
    closings = [loosely(run) + r"\Z" for run in runs if any(TAG.fullmatch(word) for word in run)]
    return _Wrapping([re.compile(each) for each in openings], [re.compile(each) for each in reversed(closings)])


def _surroundings(template: Template, role: str) -> tuple[str, str]:
    """Return what the template writes before the text of a message with this role, and what it writes after."""
    if role == "assistant":
        rendered = template.trial(USER, ANSWER)
        return between(rendered, USER_TEXT, ANSWER_TEXT), after(rendered, ANSWER_TEXT)
    if role == "tool":
        rendered = template.trial(USER, CALL, RESULT, prompt=True)
    elif role == "user":
        rendered = template.trial(Message(role, OTHER_TEXT), prompt=True)
    else:
        rendered = template.trial(Message(role, OTHER_TEXT), USER, prompt=True)
    before, found, following = rendered.partition(OTHER_TEXT)
    return (before, following) if found else ("", "")
