"""A chat template, with what probing it shows: the format of messages that it reads, and its traits.

Nothing here goes by a model's name. To see whether a template writes system messages, for instance, a probe with one
is rendered, and that message's text is searched for in the output. That takes about 40 renders, once for each template.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jinja2

from dflash_extract.conversations.types import Call, Message, Tools, images_of
from dflash_extract.inputs.records import Unusable
from dflash_extract.masks import probes, rendering
from dflash_extract.masks.probes import ANSWER, ANSWER_TEXT, CALL, OTHER_TEXT, REASONING_TEXT, RESULT, USER, USER_TEXT
from dflash_shared.errors import reason

# What a template raises when it meets something that it was not written for.
_REFUSALS = (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RuntimeError, AttributeError)
_as_json = partial(json.dumps, ensure_ascii=False, default=str)
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "tool_plan")
_REASONING_PARTS = ("thinking", "reasoning", "think")  # the types of a content part that holds reasoning


class Template:
    """One Jinja text with one set of variables. `stops` holds the text of each of the target's stop tokens."""

    def __init__(self, text: str, variables: dict[str, Any], stops: Sequence[str]) -> None:
        self.text = text
        self.stops = tuple(stops)
        self._variables = {"documents": None} | variables
        self._probes: dict[str, str] = {}
        self.expand_images: Callable[[str, list[str]], str] = lambda rendered, _urls: rendered
        self.format = _find_format(self)
        self.traits = Traits(self)

    def render(self, messages: Sequence[Message], tools: Tools = None, *, prompt: bool = False) -> str:
        """Render the messages, followed by the generation prompt if `prompt`. Raise `Unusable` on a refusal."""
        dicts = self.format.to_dicts(messages, tools)
        try:
            rendered = self.render_dicts(dicts, tools, prompt)
        except Unusable:
            # A template that is meant for tools may need a list, even an empty one. Some also need each tool's
            # description, which OpenAI's API lets it go without.
            functions = [tool["function"] for tool in tools or () if isinstance(tool.get("function"), dict)]
            if tools and all("description" in function for function in functions):
                raise
            described = [{"type": "function", "function": {"description": ""} | function} for function in functions]
            rendered = self.render_dicts(dicts, described, prompt)
        return self.expand_images(rendered, urls) if (urls := images_of(messages)) else rendered

    def probe(self, *messages: Message, prompt: bool = False, format: "MessageFormat | None" = None) -> str:
        """Render a probe, or return "" if the template refuses it. The result is cached."""
        dicts = (format or self.format).to_dicts(messages)
        key = json.dumps([dicts, prompt])
        if key not in self._probes:
            for tools in (None, [], [probes.TOOL]):  # a template that is meant for tools may need some
                with suppress(Unusable):
                    self._probes[key] = self.render_dicts(dicts, tools, prompt)
                    break
        return self._probes.setdefault(key, "")

    def render_dicts(self, messages: list[dict[str, Any]], tools: Tools, prompt: bool, **options: Any) -> str:
        conversation = {"messages": messages, "tools": tools, "add_generation_prompt": prompt}
        try:
            return rendering.render(self.text, self._variables | options | conversation)
        except _REFUSALS as error:
            fix = "correct the record or the template"
            raise Unusable("the chat template refuses it", fix, reason(error)) from None


class Traits:
    """What a template writes, as opposed to refusing it or silently dropping it. `adapt` makes up for the rest."""

    def __init__(self, template: Template) -> None:
        probe = template.probe

        def takes_id(call_id: str | None, result_name: str | None) -> bool:
            call = replace(CALL, calls=(replace(CALL.calls[0], id=call_id),))
            return bool(probe(USER, call, replace(RESULT, call_id=call_id, name=result_name), ANSWER))

        # Roles, and their order.
        system = Message("system", OTHER_TEXT)
        self.system = OTHER_TEXT in probe(system, USER, ANSWER) or OTHER_TEXT in probe(system, USER, prompt=True)
        self.later_system = OTHER_TEXT in probe(USER, ANSWER, system, USER, ANSWER)
        self.developer = _has_quoted(template.text, "developer")  # many print any role, so a probe would not tell
        self.tool_results = OTHER_TEXT in probe(USER, CALL, RESULT, ANSWER)
        two_questions = OTHER_TEXT in probe(USER, probes.OTHER_USER, ANSWER)
        self.repeated_roles = two_questions and ANSWER_TEXT in probe(USER, ANSWER, ANSWER)
        self.opening_answer = self.repeated_roles or bool(probe(ANSWER, USER, ANSWER))
        self.empty_answers = bool(probe(USER, Message("assistant", ""), USER, prompt=True))

        # Tool calls. A template may write a call by its id alone.
        self.tools = "tools" in template.text or template.format.calls_as_code
        self.call_names = ANSWER_TEXT in probe(USER, CALL)
        sign_of_call = ANSWER_TEXT if self.call_names else probes.CALL_ID
        self.calls = sign_of_call in probe(USER, CALL)
        self.calls_beside_text = sign_of_call in probe(USER, probes.CALL_WITH_TEXT)
        self.text_beside_reasoned_calls = bool(probe(USER, replace(probes.CALL_WITH_TEXT, reasoning=OTHER_TEXT)))
        second_call = Call(OTHER_TEXT, {"key": OTHER_TEXT}, f"{OTHER_TEXT}00")
        self.parallel_calls = OTHER_TEXT in probe(USER, replace(CALL, calls=(*CALL.calls, second_call)))
        self.arguments = probes.ARGUMENT_TEXT in probe(USER, CALL)
        broken_call = Call(ANSWER_TEXT, '{"cut', probes.CALL_ID)
        self.non_json_arguments = '{"cut' in probe(USER, replace(CALL, calls=(broken_call,)))
        takes_usual_id = takes_id(probes.CALL_ID, ANSWER_TEXT)
        self.calls_without_ids = takes_id(None, None) or not takes_usual_id
        self.long_call_ids = takes_id(f"call_{probes.CALL_ID}", ANSWER_TEXT) or not takes_usual_id
        self.any_call_ids = not self.calls or (self.calls_without_ids and self.long_call_ids and self.call_names)

        # Reasoning. The markup is None if the template knows of none, or if its generation prompt leaves no room.
        self.thinking_is_switched_off = False  # it has one of the usual options for that, and the option is not on
        question = template.format.to_dicts([USER])
        with suppress(Unusable):
            switched_on = template.render_dicts(question, None, True, enable_thinking=True, thinking=True)
            self.thinking_is_switched_off = switched_on != template.render_dicts(question, None, True)
        markup = _find_reasoning_markup(template, self.thinking_is_switched_off)
        self.reasoning_is_off = markup is _OFF
        self.reasoning_markup = None if self.reasoning_is_off else markup


@dataclass(frozen=True)
class MessageFormat:
    """How a template wants its messages. The defaults are what most take.

    Templates agree on `role` and little else. One wants a call's arguments as an object and another as JSON text; one
    reads reasoning from a key and another from a part of the content. The wrong format is refused, or silently dropped.
    """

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

    def to_dicts(self, messages: Sequence[Message], tools: Tools = None) -> list[dict[str, Any]]:
        dicts = [self._to_dict(message) for message in messages]
        if tools and self.calls_as_code:
            for first in [each for each in dicts if each["role"] in ("system", "user")][:1]:
                first["functions"] = _as_json(tools)
        return dicts

    def _to_dict(self, message: Message) -> dict[str, Any]:
        has_reasoning_part = bool(message.reasoning and self.reasoning_part)
        as_parts = self.takes_parts if message.parts else self.needs_parts
        dumps = _as_json if self.arguments_as_text else None
        result = message.as_openai(self.reasoning_key, as_parts=as_parts or has_reasoning_part, dumps=dumps)
        if message.images:  # this is how transformers and vLLM show a template an image
            result["content"] = [part if "text" in part else {"type": "image"} for part in result["content"]]
        if self.calls_as_code and message.role == "tool":
            result["role"] = "environment"
        if message.role != "assistant":
            return result

        if has_reasoning_part:
            part = {"type": self.reasoning_part, self.reasoning_part: message.reasoning, "text": message.reasoning}
            result["content"] = [part, *(said for said in result["content"] if said.get("text"))]
        elif message.calls and not message.content and self.null_beside_calls:
            result["content"] = None
        if self.needs_reasoning_key and self.reasoning_key:
            result.setdefault(self.reasoning_key, "")
        if self.reasoning_block:
            blocks = {"thoughts": message.reasoning, "response": message.content}
            result["content"] = {"blocks": [{"type": kind, "text": said} for kind, said in blocks.items() if said]}
        if self.calls_as_code and message.calls:
            lines = []  # such as `tide(port="Hull", days=2)`
            for call in message.calls:
                arguments = call.arguments
                if isinstance(arguments, dict):
                    arguments = ", ".join(f"{name}={_as_json(value)}" for name, value in arguments.items())
                lines.append(f"{call.name}({arguments})")
            result["function_calls"] = "\n".join(lines)
        return result


def _find_format(template: Template) -> MessageFormat:
    """Try formats for content, then for calls, then for reasoning, which some templates write only beside a call."""
    found = MessageFormat()
    with_parts = template.probe(USER, prompt=True, format=MessageFormat(needs_parts=True))
    if USER_TEXT in with_parts and not _has_quoted(with_parts, "text"):  # one that just prints the list shows its keys
        needs_parts = USER_TEXT not in template.probe(USER, prompt=True, format=found)
        found = MessageFormat(takes_parts=True, needs_parts=needs_parts)

    def how_much_of_a_call(candidate: MessageFormat) -> tuple[bool, bool, bool]:
        rendered = template.probe(USER, CALL, format=candidate)
        has_arguments = probes.ARGUMENT_TEXT in rendered
        prints_a_dict = repr(CALL.calls[0].arguments) in rendered  # in Python's quotes, which no target writes
        return has_arguments, has_arguments and not prints_a_dict, ANSWER_TEXT in rendered

    candidates = [
        replace(found, null_beside_calls=is_null, arguments_as_text=is_text)
        for is_null in (False, True)
        for is_text in (False, True)
    ]
    found = max([*candidates, replace(found, calls_as_code=True)], key=how_much_of_a_call)

    candidates = [replace(found, reasoning_key=key) for key in _REASONING_KEYS if key in template.text]
    candidates += [replace(found, reasoning_part=part) for part in _REASONING_PARTS if _has_quoted(template.text, part)]
    if _has_quoted(template.text, "thoughts"):
        candidates.append(replace(found, reasoning_block=True))
    for candidate in candidates:
        for answer in (ANSWER, CALL):
            rendered = template.probe(USER, replace(answer, reasoning=REASONING_TEXT), format=candidate)
            if REASONING_TEXT not in rendered:
                continue
            if candidate.reasoning_key:
                return replace(candidate, needs_reasoning_key=not template.probe(USER, ANSWER, format=candidate))
            # A template may print the list of parts, or the text of every part whatever its type.
            as_text = replace(answer, parts=(REASONING_TEXT, answer.content))
            is_told_apart = rendered != template.probe(USER, as_text, format=replace(found, takes_parts=True))
            if is_told_apart and not _has_quoted(rendered, REASONING_TEXT):
                return candidate
    return found


def _has_quoted(text: str, word: str) -> bool:
    return f"'{word}'" in text or f'"{word}"' in text


@dataclass(frozen=True)
class ReasoningMarkup:
    """What the target writes around its reasoning, after a user's message."""

    opening: str  # "" if the generation prompt writes it
    closing: str
    opened_by: str  # a prompt that ends on this has opened the reasoning

    def is_open(self, prompt: str) -> bool:
        """Say whether the target starts in the middle of its reasoning after this prompt."""
        return prompt[-128:].rstrip().endswith(self.opened_by)  # enough for a tag and the white space after it


_OFF = ReasoningMarkup("", "", "")  # the generation prompt has closed the reasoning already
THINK = ReasoningMarkup("<think>\n", "\n</think>\n\n", opened_by="<think>")
# A template that names one of these closing tags, if only to strip reasoning, is for a target that writes it.
_CONVENTIONS = (
    THINK,
    ReasoningMarkup("[THINK]", "[/THINK]", opened_by="[THINK]"),
    ReasoningMarkup("<|channel>thought\n", "\n<channel|>", opened_by="<|channel>thought"),
)


def _find_reasoning_markup(template: Template, thinking_is_switched_off: bool) -> ReasoningMarkup | None:
    """Find how the target writes its reasoning, also where its template does not show that for every answer.

    Kimi's template, for one, writes reasoning beside a call, but an empty block before a final answer:

        a call            <assistant><think>Look it up.</think><call>weather</call>
        a final answer    <assistant><think></think>It is cold.

    The target did reason before that answer: the template only drops it. So the markup is taken from whichever answer
    shows it, or else from a convention that the template mentions.
    """
    if template.format.reasoning_block and thinking_is_switched_off:
        return _OFF  # Apertus says so at the prompt's start, and its end does not show it
    asked = probes.after(template.probe(USER, prompt=True), USER_TEXT)
    last_tag = max((tag.start() for tag in probes.TAG.finditer(asked)), default=0)
    prompt_end = asked[last_tag:].strip()

    for answer in (ANSWER, CALL):
        reasoned = template.probe(USER, replace(answer, reasoning=REASONING_TEXT))
        if REASONING_TEXT not in reasoned:
            continue
        lead = probes.between(reasoned, USER_TEXT, REASONING_TEXT)
        closing = re.findall(rf"\s*(?:{probes.TAG.pattern})?\s*", probes.after(reasoned, REASONING_TEXT))[0]
        if lead.startswith(asked):
            opening = lead.removeprefix(asked)
            return ReasoningMarkup(opening, closing, opened_by=opening.strip() or prompt_end)
        # The prompt differs from the written answer. It has opened the reasoning, or else closed it.
        only_asked = asked.removeprefix(probes.shared_start(asked, lead))
        goes_further = asked.startswith(lead) and closing.strip() not in only_asked
        return ReasoningMarkup("", closing, prompt_end) if goes_further or THINK.is_open(asked) else _OFF

    for markup in _CONVENTIONS:
        closing_tag = markup.closing.strip()
        if asked.rstrip().endswith(closing_tag):
            return _OFF
        if closing_tag + ANSWER_TEXT in template.probe(USER, ANSWER):  # no line breaks around the tags
            markup = replace(markup, opening=markup.opened_by, closing=closing_tag)
        if markup.is_open(asked):
            return replace(markup, opening="")
        if closing_tag in template.text:
            return markup
    return None
