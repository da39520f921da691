"""Renders a chat template, and finds out what it can express.

Nothing here goes by a model's name. To learn whether a template writes system messages, for instance, a trial
conversation with one is rendered, and that message's text is looked for in the output.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from dflash_extract.chat.messages import Message
from dflash_extract.chat.tools import Call, Tools
from dflash_extract.chat.trials import ANSWER, ANSWER_TEXT, CALL, OTHER_TEXT, RESULT, TOOL, USER, USER_TEXT
from dflash_extract.inputs.rows import Unusable
from dflash_shared.errors import reason

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_PROMPT_TAIL = 32  # characters: enough for `<think>` and the white space after it


@dataclass(frozen=True)
class Abilities:
    """What a template writes, as opposed to refusing it or dropping it in silence."""

    system: bool  # a system message at the start
    later_system: bool  # a system message after the start
    developer: bool  # the developer role
    repeated_roles: bool  # two messages of one role in a row
    calls: bool  # a tool call
    parallel_calls: bool  # several calls in one message
    raw_arguments: bool  # a call's arguments that are not JSON, as they are
    text_beside_reasoned_calls: bool  # text, reasoning and a call in one message
    tools: bool  # the list of tools
    results: bool  # a message with the tool role
    reasoning_is_off: bool  # it knows of reasoning, but its generation prompt leaves no room for any


class Template:
    """One Jinja text with one set of options. Its clock stands at `today`, so that a resumed run renders the same."""

    def __init__(self, text: str, variables: dict[str, Any], today: date) -> None:
        self._text = _stopped_clock(text, today) + text
        self._variables = variables
        self._trials: dict[str, str] = {}

    def render(self, messages: Sequence[Message], tools: Tools = None, *, prompt: bool = False) -> str:
        """Render the messages, followed by the generation prompt if `prompt`. Raise `Unusable` on a refusal."""
        given = [self._as_given(message) for message in messages]
        try:
            return self._render(given, tools, prompt)
        except Unusable:
            # OpenAI's API lets a tool go without a description, and some templates do not.
            functions = [tool["function"] for tool in tools or () if isinstance(tool.get("function"), dict)]
            if all("description" in function for function in functions):
                raise
            described = [{"type": "function", "function": {"description": ""} | function} for function in functions]
            return self._render(given, described, prompt)

    def trial(self, *messages: Message, prompt: bool = False) -> str:
        """Render a trial conversation, or return "" if the template refuses it. The result is cached."""
        return self._trial([self._as_given(message) for message in messages], prompt)

    def failure(self) -> str | None:
        """Return the reason why the template cannot render even one message, or None if it can."""
        if self.trial(USER, prompt=True):
            return None
        try:
            self.render([USER], prompt=True)
        except Unusable as error:
            return error.detail
        return None

    @cached_property
    def reasoning_key(self) -> str | None:
        """The key of a message that the template reads reasoning from, if there is one."""
        question = USER.as_openai(as_parts=self._needs_parts)
        for key in _REASONING_KEYS:
            if key not in self._text:
                continue
            for answer in (ANSWER, CALL):  # some templates write reasoning only beside a call
                reasoned = answer.as_openai(as_parts=self._needs_parts) | {key: OTHER_TEXT}
                if OTHER_TEXT in self._trial([question, reasoned], prompt=False):
                    return key
        return None

    @cached_property
    def can(self) -> Abilities:
        """The template's abilities, most of them found by one trial each."""

        def writes(text: str, *messages: Message, prompt: bool = False) -> bool:
            return text in self.trial(*messages, prompt=prompt)

        system = Message("system", OTHER_TEXT)
        second_user = Message("user", OTHER_TEXT)
        two_calls = replace(CALL, calls=(*CALL.calls, Call(OTHER_TEXT, {"key": "value"}, "call00002")))
        not_json = '{"cut'
        raw_call = replace(CALL, calls=(Call(ANSWER_TEXT, not_json, "call00001"),))
        call_with_text_and_reasoning = replace(CALL, content=OTHER_TEXT, reasoning=OTHER_TEXT)
        return Abilities(
            system=writes(OTHER_TEXT, system, USER, ANSWER) or writes(OTHER_TEXT, system, USER, prompt=True),
            later_system=writes(OTHER_TEXT, USER, ANSWER, system, USER, ANSWER),
            # Many templates print any role that they are given, so a trial would not tell.
            developer=_has_quoted(self._text, "developer"),
            repeated_roles=writes(OTHER_TEXT, USER, second_user, ANSWER) and writes(ANSWER_TEXT, USER, ANSWER, ANSWER),
            calls=writes(ANSWER_TEXT, USER, CALL),
            parallel_calls=writes(OTHER_TEXT, USER, two_calls),
            raw_arguments=writes(not_json, USER, raw_call),
            text_beside_reasoned_calls=bool(self.trial(USER, call_with_text_and_reasoning)),
            tools="tools" in self._text,
            results=writes(OTHER_TEXT, USER, CALL, RESULT, ANSWER),
            reasoning_is_off=self._turns_reasoning_off(),
        )

    def _turns_reasoning_off(self) -> bool:
        if not self.reasoning_key:
            return False
        prompt = self.trial(USER, prompt=True)
        reasoned = self.trial(USER, replace(ANSWER, reasoning=OTHER_TEXT))
        return not reasoned.startswith(prompt) and not opens_reasoning(prompt)

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether content may be a list of parts. A template that just prints the list shows its "text" keys."""
        rendered = self._trial([USER.as_openai(as_parts=True)], prompt=True)
        return USER_TEXT in rendered and not _has_quoted(rendered, "text")

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether content must be a list of parts."""
        return self._takes_parts and USER_TEXT not in self._trial([USER.as_openai()], prompt=True)

    def _as_given(self, message: Message) -> dict[str, Any]:
        """Spell a message in the way that this template reads it."""
        as_parts = self._takes_parts if message.parts else self._needs_parts
        return message.as_openai(self.reasoning_key, as_parts=as_parts)

    def _trial(self, messages: list[dict[str, Any]], prompt: bool) -> str:
        key = json.dumps([messages, prompt])
        if key not in self._trials:
            self._trials[key] = ""
            for tools in (None, [TOOL]):  # a template that is meant for tools may need some
                try:
                    self._trials[key] = self._render(messages, tools, prompt)
                    break
                except Unusable:
                    continue
        return self._trials[key]

    def _render(self, messages: list[dict[str, Any]], tools: Tools, prompt: bool) -> str:
        try:
            texts, _ = render_jinja_template(
                [messages], tools=tools, chat_template=self._text, add_generation_prompt=prompt, **self._variables
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RuntimeError) as error:
            raise Unusable("the chat template refuses it", "correct the row or the template", reason(error)) from None
        return texts[0]


def opens_reasoning(prompt: str) -> bool:
    """Say whether the prompt ends on `<think>`, so that the target starts in the middle of its reasoning."""
    return prompt[-_PROMPT_TAIL:].rstrip().endswith("<think>")


def _has_quoted(text: str, word: str) -> bool:
    return f"'{word}'" in text or f'"{word}"' in text


def _stopped_clock(text: str, today: date) -> str:
    """Return a Jinja macro that hides transformers' `strftime_now` and formats `today` instead.

    A template can be given data but no function. So the macro replaces each directive that occurs in the template,
    such as `%Y`, by its value.
    """
    if "strftime_now" not in text:
        return ""
    filters = ""
    for directive in sorted(set(re.findall(r"%-?[a-zA-Z]", text))):
        filters += f"|replace({json.dumps(directive)}, {json.dumps(today.strftime(directive))})"
    return "{% macro strftime_now(form) %}{{ form" + filters + " }}{% endmacro %}{{ '' }}"
