"""A chat template, and what it can express. That is found by rendering trial conversations, never by its name."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from dflash_extract.chat.messages import Call, Message
from dflash_extract.inputs.rows import Unusable
from dflash_shared.errors import reason

ASKED, SAID, OTHER = "Qzq1Qzq", "Qzq2Qzq", "Qzq3Qzq"  # text that no template has, and none would alter
USER, ANSWER = Message("user", ASKED), Message("assistant", SAID)
CALLING = Message("assistant", "", calls=(Call(SAID, {"key": "value"}, "call00001"),))
RESULT = Message("tool", OTHER, name=SAID, call_id="call00001")

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TOOL = {"name": "tool", "description": "A tool.", "parameters": {"type": "object", "properties": {}}}


@dataclass(frozen=True)
class Abilities:
    system: bool
    later_system: bool
    developer: bool
    repeated_roles: bool
    calls: bool
    parallel_calls: bool
    raw_arguments: bool  # arguments that are not JSON are written as they are
    text_beside_reasoned_calls: bool
    tools: bool
    results: bool
    reasoning_is_off: bool  # the generation prompt leaves no room for it


class Template:
    """One text with one set of options. Its clock stands at `today`, so that a resumed run renders the same."""

    def __init__(self, text: str, variables: dict[str, Any], today: date) -> None:
        self._text = _stopped_clock(text, today) + text
        self._variables = variables
        self._tried: dict[str, str] = {}

    def render(self, messages: Sequence[Message], tools: Any = None, *, prompt: bool = False) -> str:
        key, (takes_parts, needs_parts) = self.reasoning_key, self._parts
        as_parts = [needs_parts or (takes_parts and bool(each.parts)) for each in messages]
        given = [each.as_openai(key, as_parts=parts) for each, parts in zip(messages, as_parts, strict=True)]
        try:
            return self._render(given, tools, prompt)
        except Unusable:  # the API lets a tool go without a description, and some templates do not
            functions = [each.get("function") for each in tools or ()]
            if all(not isinstance(each, dict) or "description" in each for each in functions):
                raise
            described = [
                {"type": "function", "function": {"description": ""} | each}
                for each in functions
                if isinstance(each, dict)
            ]
            return self._render(given, described, prompt)

    def failure(self) -> str | None:
        """Why it cannot render even one message, if it cannot."""
        try:
            self.trial(USER, prompt=True) or self.render([USER], prompt=True)
        except Unusable as error:
            return error.detail
        return None

    def trial(self, *messages: Message, prompt: bool = False) -> str:
        """Empty if the template refuses."""
        return self._trial([each.as_openai(self.reasoning_key, as_parts=self._parts[1]) for each in messages], prompt)

    @cached_property
    def reasoning_key(self) -> str | None:
        """The key that it reads reasoning from, if any."""
        asked, *answers = (each.as_openai(as_parts=self._parts[1]) for each in (USER, ANSWER, CALLING))
        trials = (
            (key, [asked, each | {key: OTHER}]) for key in _REASONING_KEYS if key in self._text for each in answers
        )
        return next((key for key, messages in trials if OTHER in self._trial(messages, False)), None)

    @cached_property
    def can(self) -> Abilities:
        def shows(*messages: Message, text: str = OTHER) -> bool:
            return text in self.trial(*messages)

        system, second = Message("system", OTHER), Call(OTHER, {"key": "value"}, "call00002")
        raw = Call(SAID, '{"cut', "call00001")
        prompt, reasoned = self.trial(USER, prompt=True), self.trial(USER, replace(ANSWER, reasoning=OTHER))
        return Abilities(
            system=shows(system, USER, ANSWER) or OTHER in self.trial(system, USER, prompt=True),
            later_system=shows(USER, ANSWER, system, USER, ANSWER),
            developer=any(f"{quote}developer{quote}" in self._text for quote in "'\""),
            repeated_roles=shows(USER, Message("user", OTHER), ANSWER) and shows(USER, ANSWER, ANSWER, text=SAID),
            calls=shows(USER, CALLING, text=SAID),
            parallel_calls=shows(USER, Message("assistant", "", calls=(*CALLING.calls, second))),
            raw_arguments=shows(USER, Message("assistant", "", calls=(raw,)), text='{"cut'),
            text_beside_reasoned_calls=bool(self.trial(USER, replace(CALLING, content=OTHER, reasoning=OTHER))),
            tools="tools" in self._text,
            results=shows(USER, CALLING, RESULT, ANSWER),
            reasoning_is_off=bool(self.reasoning_key) and not (reasoned.startswith(prompt) or opens_reasoning(prompt)),
        )

    @cached_property
    def _parts(self) -> tuple[bool, bool]:
        """Whether it takes content as a list of parts, and whether it takes nothing else."""
        plain, listed = (self._trial([USER.as_openai(as_parts=each)], True) for each in (False, True))
        takes = ASKED in listed and not any(f"{quote}text{quote}" in listed for quote in "'\"")
        return takes, takes and ASKED not in plain

    def _trial(self, messages: list[dict[str, Any]], prompt: bool) -> str:
        key = json.dumps([messages, prompt])
        if key not in self._tried:
            self._tried[key] = ""
            for tools in (None, [{"type": "function", "function": _TOOL}]):  # a template for tools may need some
                try:
                    self._tried[key] = self._render(messages, tools, prompt)
                    break
                except Unusable:
                    continue
        return self._tried[key]

    def _render(self, messages: list[dict[str, Any]], tools: Any, prompt: bool) -> str:
        try:
            return render_jinja_template(
                [messages], tools=tools, chat_template=self._text, add_generation_prompt=prompt, **self._variables
            )[0][0]
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RuntimeError) as error:
            raise Unusable("the chat template refuses it", "correct the row or the template", reason(error)) from None


def opens_reasoning(prompt: str) -> bool:
    return prompt[-32:].rstrip().endswith("<think>")


def _stopped_clock(text: str, today: date) -> str:
    """A macro that hides transformers' `strftime_now`, since a template can be given data but no function."""
    if "strftime_now" not in text:
        return ""
    directives = sorted(set(re.findall(r"%-?[a-zA-Z]", text)))
    filters = "".join(f"|replace({json.dumps(each)}, {json.dumps(today.strftime(each))})" for each in directives)
    return "{% macro strftime_now(form) %}{{ form" + filters + " }}{% endmacro %}{{ '' }}"
