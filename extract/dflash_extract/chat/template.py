"""Renders a chat template, and finds out what it can express.

Nothing here goes by a model's name. To learn whether a template writes system messages, for instance, a trial
conversation with one is rendered, and that message's text is looked for in the output.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import Any

import jinja2

from dflash_extract.chat import sandbox
from dflash_extract.chat.messages import Message
from dflash_extract.chat.reasoning import Reasoning, find_reasoning
from dflash_extract.chat.spelling import Spelling, find_spelling, has_quoted
from dflash_extract.chat.tools import Call, Tools
from dflash_extract.chat.trials import (
    ANSWER,
    ANSWER_TEXT,
    ARGUMENT_TEXT,
    CALL,
    CALL_ID,
    OTHER_TEXT,
    RESULT,
    TOOL,
    USER,
)
from dflash_extract.inputs.rows import Unusable
from dflash_shared.errors import reason

_THINKING_ON = {"enable_thinking": True, "thinking": True}
# What a template raises when it meets something that it was not written for.
_REFUSALS = (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RuntimeError, AttributeError)


@dataclass(frozen=True)
class Abilities:
    """What a template writes, as opposed to refusing it or dropping it in silence."""

    system: bool  # a system message at the start
    later_system: bool  # a system message after the start
    developer: bool  # the developer role
    repeated_roles: bool  # two messages of one role in a row
    empty_answers: bool  # an assistant message with nothing in it
    calls: bool  # a tool call, by its function's name or by its id
    call_names: bool  # the name of the function, and not just the call's id
    arguments: bool  # a call's arguments
    raw_arguments: bool  # a call's arguments that are not JSON, as they are
    unlabelled_calls: bool  # a call without an id, and a result without an id or a name
    any_call_id: bool  # an id of any length
    parallel_calls: bool  # several calls in one message
    calls_beside_text: bool  # the call of a message that has text too
    text_beside_reasoned_calls: bool  # text, reasoning and a call in one message
    tools: bool  # the list of tools
    results: bool  # a message with the tool role


class Template:
    """One Jinja text with one set of options. Its clock stands at `today`, so that a resumed run renders the same."""

    def __init__(self, text: str, variables: dict[str, Any], today: date) -> None:
        self._text = text
        self._variables = {"documents": None, "strftime_now": today.strftime} | variables
        self._trials: dict[str, str] = {}

    def render(self, messages: Sequence[Message], tools: Tools = None, *, prompt: bool = False) -> str:
        """Render the messages, followed by the generation prompt if `prompt`. Raise `Unusable` on a refusal."""
        given = self.spelling.spell_all(messages, tools)
        try:
            return self._render(given, tools, prompt)
        except Unusable:
            if not tools:  # a template that is meant for tools may need a list of them
                return self._render(given, [], prompt)
            # OpenAI's API lets a tool go without a description, and some templates do not.
            functions = [tool["function"] for tool in tools if isinstance(tool.get("function"), dict)]
            if all("description" in function for function in functions):
                raise
            described = [{"type": "function", "function": {"description": ""} | function} for function in functions]
            return self._render(given, described, prompt)

    def trial(self, *messages: Message, prompt: bool = False) -> str:
        """Render a trial conversation, or return "" if the template refuses it. The result is cached."""
        return self._trial([self.spelling.spell(message) for message in messages], prompt)

    def failure(self) -> str | None:
        """Return the reason why the template cannot render even one message, or None if it can."""
        if self.trial(USER, prompt=True):
            return None
        try:
            self.render([USER], prompt=True)
        except Unusable as error:
            return error.detail
        return None

    def reads(self, option: str) -> bool:
        return option in sandbox.variables_used(self._text)

    def writes_name(self, role: str) -> bool:
        """Say whether the `name` of a user, system or assistant message is written."""
        named = Message(role, ANSWER_TEXT, name=OTHER_TEXT)
        conversation = {"user": [named], "assistant": [USER, named]}.get(role, [named, USER])
        return OTHER_TEXT in self.trial(*conversation)

    @cached_property
    def spelling(self) -> Spelling:
        return find_spelling(self._text, self._trial)

    @cached_property
    def reasoning(self) -> Reasoning:
        if self.spelling.reasoning_block and self.thinking_is_switched_off:
            return Reasoning(is_off=True)  # the prompt's opening says so, and its end does not show it
        return find_reasoning(self._text, self.trial)

    @cached_property
    def thinking_is_switched_off(self) -> bool:
        """Whether the template has one of the usual options for reasoning, and that option is not on."""
        question = [self.spelling.spell(USER)]
        try:
            return self._render(question, None, True) != self._render(question, None, True, _THINKING_ON)
        except Unusable:
            return False

    @cached_property
    def can(self) -> Abilities:
        """The template's abilities, most of them found by one trial each."""

        def writes(text: str, *messages: Message, prompt: bool = False) -> bool:
            return text in self.trial(*messages, prompt=prompt)

        def takes_id(call_id: str | None, result_name: str | None) -> bool:
            call = replace(CALL, calls=(replace(CALL.calls[0], id=call_id),))
            return bool(self.trial(USER, call, replace(RESULT, call_id=call_id, name=result_name), ANSWER))

        system = Message("system", OTHER_TEXT)
        second_user = Message("user", OTHER_TEXT)
        two_calls = replace(CALL, calls=(*CALL.calls, Call(OTHER_TEXT, {"key": OTHER_TEXT}, f"{OTHER_TEXT}00")))
        not_json = '{"cut'
        raw_call = replace(CALL, calls=(Call(ANSWER_TEXT, not_json, CALL_ID),))
        call_names = writes(ANSWER_TEXT, USER, CALL)
        sign_of_call = ANSWER_TEXT if call_names else CALL_ID
        call_with_text = replace(CALL, content=OTHER_TEXT)
        takes_usual_id = takes_id(CALL_ID, ANSWER_TEXT)
        return Abilities(
            system=writes(OTHER_TEXT, system, USER, ANSWER) or writes(OTHER_TEXT, system, USER, prompt=True),
            later_system=writes(OTHER_TEXT, USER, ANSWER, system, USER, ANSWER),
            # Many templates print any role that they are given, so a trial would not tell.
            developer=has_quoted(self._text, "developer"),
            repeated_roles=writes(OTHER_TEXT, USER, second_user, ANSWER) and writes(ANSWER_TEXT, USER, ANSWER, ANSWER),
            empty_answers=bool(self.trial(USER, replace(ANSWER, content=""), USER, prompt=True)),
            calls=writes(sign_of_call, USER, CALL),
            call_names=call_names,
            arguments=writes(ARGUMENT_TEXT, USER, CALL),
            raw_arguments=writes(not_json, USER, raw_call),
            unlabelled_calls=takes_id(None, None) or not takes_usual_id,
            any_call_id=takes_id(f"call_{CALL_ID}", ANSWER_TEXT) or not takes_usual_id,
            parallel_calls=writes(OTHER_TEXT, USER, two_calls),
            calls_beside_text=writes(sign_of_call, USER, call_with_text),
            text_beside_reasoned_calls=bool(self.trial(USER, replace(call_with_text, reasoning=OTHER_TEXT))),
            tools="tools" in self._text or self.spelling.calls_as_code,
            results=writes(OTHER_TEXT, USER, CALL, RESULT, ANSWER),
        )

    def _trial(self, messages: list[dict[str, Any]], prompt: bool) -> str:
        key = json.dumps([messages, prompt])
        if key not in self._trials:
            self._trials[key] = self._with_any_tools(messages, prompt)
        return self._trials[key]

    def _with_any_tools(self, messages: list[dict[str, Any]], prompt: bool) -> str:
        choices: list[Tools] = [None, [], [TOOL]]  # a template that is meant for tools may need some
        for tools in choices:
            try:
                return self._render(messages, tools, prompt)
            except Unusable:
                continue
        return ""

    def _render(
        self, messages: list[dict[str, Any]], tools: Tools, prompt: bool, options: dict[str, Any] | None = None
    ) -> str:
        conversation = {"messages": messages, "tools": tools, "add_generation_prompt": prompt}
        try:
            return sandbox.render(self._text, self._variables | (options or {}) | conversation)
        except _REFUSALS as error:
            raise Unusable("the chat template refuses it", "correct the row or the template", reason(error)) from None
