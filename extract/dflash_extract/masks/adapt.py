"""Rewrites messages that a chat template would refuse, or silently drop, into ones that it can express.

For a template with no system role, for instance, the messages

    system: "Be brief."    user: "Hi"

become one user message that holds both texts, and the user is told how many records were changed in that way.
The two lists at the end of this module hold all the adaptations, in the order in which they apply.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from dflash_extract.conversations.types import Call, Message, Served, Tools
from dflash_extract.masks import probes
from dflash_extract.masks.probes import ANSWER, ANSWER_TEXT, OTHER_TEXT, TAG, USER, after, loose_pattern, words_of
from dflash_extract.masks.template import Template, Traits

Warn = Callable[[str], None]  # tells the user of a change to a record; records are counted by the warning's text
T = TypeVar("T")
# (trait, fix, warning): a template without the trait needs the fix, and the warning is given if that changes anything.
Adaptation = tuple[Callable[[Traits], bool] | None, Callable[[T, Template], T], str | None]

REASONING_IS_OFF = "reasoning left out, since the generation prompt turns it off; see --chat-template-kwargs"

_SYSTEM_ROLES = ("system", "developer")
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")
_LONGEST_MARKUP = 200  # characters on each side of a text


def adapt_messages(messages: list[Message], tools: Tools, template: Template, warn: Warn) -> list[Message]:
    """Adapt each message, and then the roles and their order. Warn if the tools will be listed never, or twice."""
    messages = [adapt_message(message, template, warn) for message in messages]
    messages = _apply(_CONVERSATION_ADAPTATIONS, messages, template, warn)
    if tools and not template.traits.tools:
        warn("the list of tools left out, since the template does not write it")
    elif tools and messages[0].role in _SYSTEM_ROLES and "<tools>" in messages[0].content:
        warn("tools listed twice, in the system message and by the template; remove one of the lists")
    return messages


def adapt_message(message: Message, template: Template, warn: Warn) -> Message:
    if message.role == "assistant" and (template.format.has_reasoning or template.traits.reasoning_is_off):
        message = message.split_inline_reasoning()
    unwrapped = _without_duplicate_markup(message, template)
    if unwrapped is not message:
        warn("markup in a message removed, since the template writes it too")
        message = unwrapped
    if message.reasoning or message.calls:
        message = _apply(_ANSWER_ADAPTATIONS, message, template, warn)

    if message.name and message.role != "tool" and not _writes_name(template, message.role):
        warn("a speaker's name left out, since the template does not write it")
    if not template.traits.arguments and any(call.arguments for call in message.calls):
        warn("a tool call's arguments left out, since the template does not write them")
    return message


def _apply(adaptations: list[Adaptation[T]], value: T, template: Template, warn: Warn) -> T:
    for has_trait, fix, warning in adaptations:
        if has_trait and has_trait(template.traits):
            continue
        fixed = fix(value, template)
        if warning and fixed != value:
            warn(warning)
        value = fixed
    return value


def _writes_name(template: Template, role: str) -> bool:
    named = Message(role, ANSWER_TEXT, name=OTHER_TEXT)
    conversation = {"user": [named], "assistant": [USER, named]}.get(role, [named, USER])
    return OTHER_TEXT in template.probe(*conversation)


def _without_duplicate_markup(message: Message, template: Template) -> Message:
    """Remove markup that the template writes anyway. Return the same object if the message has none.

    Data that was made for one model often keeps some of that model's markup. With a template that wraps a tool's result
    in `<tool_response>`, the results "900" and "<tool_response>900</tool_response>" are therefore the same.
    """
    if message.reasoning:
        message = _with_reasoning_once(message)

    # A server that parses calls may leave their text at the end of the content.
    if message.calls and message.content:
        opening = TAG.match(after(template.probe(USER, probes.CALL_WITH_TEXT), OTHER_TEXT).lstrip())
        if opening:
            text, _, written = message.content.partition(opening.group())
            if written.rstrip().endswith((">", "]", "}")) and all(call.name in written for call in message.calls):
                message = replace(message, content=text.rstrip(), parts=())

    content = message.content.strip()
    if content.startswith(("<", "[")) or content.endswith((">", "]")):
        unwrapped = _unwrap(content, *_wrapping_patterns(template, message.role))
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


def _unwrap(content: str, openings: list[re.Pattern[str]], closings: list[re.Pattern[str]]) -> str:
    opening = next(filter(None, (pattern.match(content) for pattern in openings)), None)
    tail_start = max(opening.end() if opening else 0, len(content) - 2 * _LONGEST_MARKUP)
    closing = next(filter(None, (pattern.search(content, tail_start) for pattern in closings)), None)
    if opening and closing:
        return content[opening.end() : closing.start()].strip()
    # Markup on one side only is left alone if it occurs again, since the message then quotes or discusses it.
    if opening and content.count(opening.group()) == 1:
        return content[opening.end() :].strip()
    if closing and content.count(closing.group()) == 1:
        return content[: closing.start()].strip()
    return content


@functools.lru_cache(64)
def _wrapping_patterns(template: Template, role: str) -> tuple[list[re.Pattern[str]], list[re.Pattern[str]]]:
    """Return patterns for the markup before a message's text and for that after it, the longest first."""
    if role == "assistant":
        rendered = template.probe(USER, ANSWER)
        before, following = probes.between(rendered, probes.USER_TEXT, ANSWER_TEXT), after(rendered, ANSWER_TEXT)
    else:
        conversations = {"user": [probes.OTHER_USER], "tool": [USER, probes.CALL, probes.RESULT]}
        rendered = template.probe(*conversations.get(role, [Message(role, OTHER_TEXT), USER]), prompt=True)
        before, found, following = rendered.partition(OTHER_TEXT)
        if not found:
            return [], []
    before = before[-_LONGEST_MARKUP:]
    openings = [loose_pattern(words_of(before[tag.start() :])) for tag in TAG.finditer(before)]
    words = words_of(following[:_LONGEST_MARKUP])  # a generation prompt may end on a word, such as the role's name
    runs = [words[:count] for count in range(len(words), 0, -1)]
    closings = [loose_pattern(run) + r"\Z" for run in runs if any(TAG.fullmatch(word) for word in run)]
    return [re.compile(each) for each in openings], [re.compile(each) for each in closings]


def _drop_reasoning(answer: Message, _: Template) -> Message:
    return replace(answer, reasoning="")


def _drop_calls(answer: Message, _: Template) -> Message:
    return replace(answer, calls=(), supervised=False) if answer.calls else answer


def _move_text_to_reasoning(answer: Message, _: Template) -> Message:
    if not (answer.calls and answer.reasoning and answer.content):
        return answer
    return replace(answer, content="", parts=(), reasoning=f"{answer.reasoning}\n\n{answer.content}")


def _drop_text_beside_calls(answer: Message, _: Template) -> Message:
    if not (answer.calls and answer.content):
        return answer
    return replace(answer.split_inline_reasoning(), content="", parts=())


def _drop_non_json_arguments(answer: Message, _: Template) -> Message:
    """Replace arguments that are not a JSON object by an empty one, as vLLM does."""
    calls = tuple(replace(call, arguments={}) if isinstance(call.arguments, str) else call for call in answer.calls)
    return answer if calls == answer.calls else replace(answer, calls=calls, supervised=False)


def _developer_as_system(messages: list[Message], _: Template) -> list[Message]:
    return [replace(message, role="system") if message.role == "developer" else message for message in messages]


def _system_messages_first(messages: list[Message], _: Template) -> list[Message]:
    if not any(message.role in _SYSTEM_ROLES for message in messages[1:]):
        return messages
    systems = [message for message in messages if message.role in _SYSTEM_ROLES]
    return [_join(systems), *(message for message in messages if message.role not in _SYSTEM_ROLES)]


def _system_as_user(messages: list[Message], _: Template) -> list[Message]:
    """Give the opening system message to the user, joined with the user's own message if that comes next."""
    if messages[0].role != "system":
        return messages
    count = 2 if len(messages) > 1 and messages[1].role == "user" else 1
    return [replace(_join(messages[:count]), role="user"), *messages[count:]]


def _replace_unfit_ids(messages: list[Message], template: Template) -> list[Message]:
    answers = [*messages, *(message.regenerated for message in messages if message.regenerated)]
    if all(_has_fit_id(call, template.traits) for answer in answers for call in answer.calls):
        return messages
    return _label_calls_and_results(messages, template)


def _label_calls_and_results(messages: list[Message], template: Template) -> list[Message]:
    """Give each call an id that the template can use, and each result the id and the name of its call."""
    traits = template.traits
    labelled = []
    calls_by_old_id: dict[str | None, Call] = {}
    earlier_calls = 0

    def with_fit_ids(answer: Message) -> Message:
        calls = []
        for number, call in enumerate(answer.calls, earlier_calls):
            new_id = f"call{number:05}" if traits.call_names else f"functions.{call.name}:{number}"
            calls.append(call if _has_fit_id(call, traits) else replace(call, id=new_id))
        return replace(answer, calls=tuple(calls))

    for message in with_call_ids(messages):
        if message.regenerated:
            message = replace(message, regenerated=with_fit_ids(message.regenerated))
        if message.calls:
            old_ids = [call.id for call in message.calls]
            message = with_fit_ids(message)
            calls_by_old_id.update(zip(old_ids, message.calls, strict=True))
            earlier_calls += len(old_ids)
        elif call := calls_by_old_id.get(message.call_id):
            name = message.name if traits.calls_without_ids else message.name or call.name
            message = replace(message, call_id=call.id, name=name)
        labelled.append(message)
    return labelled


def _has_fit_id(call: Call, traits: Traits) -> bool:
    """Mistral's templates need nine letters or digits. Kimi's write no name, so the id must hold it."""
    if not call.id:
        return traits.calls_without_ids and traits.call_names
    if not traits.call_names:
        return re.search(rf"\b{re.escape(call.name)}\b", call.id) is not None
    return traits.long_call_ids or _SHORT_ID.fullmatch(call.id) is not None


def _label_parallel_calls(messages: list[Message], _: Template) -> list[Message]:
    """Only ids say which result answers which of several calls."""
    return with_call_ids(messages) if any(len(message.calls) > 1 for message in messages) else messages


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Give an id to each call that has none. A result that names no waiting call answers the earliest one."""
    labelled = []
    waiting: list[str | None] = []
    for turn, message in enumerate(messages):
        if message.calls:
            calls = [replace(call, id=call.id or f"c{turn:05}{n:03}") for n, call in enumerate(message.calls)]
            message = replace(message, calls=tuple(calls))
            waiting = [call.id for call in calls]
        elif message.role == "tool" and waiting:
            call_id = message.call_id if message.call_id in waiting else waiting[0]
            waiting.remove(call_id)
            message = replace(message, call_id=call_id)
        labelled.append(message)
    return labelled


def _one_call_at_a_time(messages: list[Message], _: Template) -> list[Message]:
    """Give each call a message of its own, followed by its results. The first keeps the text and the reasoning."""
    sequence = []
    turn = 0
    while turn < len(messages):
        message = messages[turn]
        turn += 1
        if len(message.calls) <= 1:
            sequence.append(message)
            continue
        results = []
        while turn < len(messages) and messages[turn].role == "tool":
            results.append(messages[turn])
            turn += 1
        for number, call in enumerate(message.calls):
            caller = message if number == 0 else Message("assistant", "", supervised=message.supervised)
            sequence.append(replace(caller, calls=(call,)))
            sequence += [result for result in results if result.call_id == call.id]
        call_ids = [call.id for call in message.calls]
        sequence += [result for result in results if result.call_id not in call_ids]
    return sequence


def _results_as_user(messages: list[Message], _: Template) -> list[Message]:
    return [Message("user", message.content) if message.role == "tool" else message for message in messages]


def _drop_empty_answers(messages: list[Message], _: Template) -> list[Message]:
    def has_something(answer: Message) -> bool:
        return bool(answer.content or answer.calls or answer.regenerated or (answer.reasoning and answer.supervised))

    return messages[:1] + [each for each in messages[1:] if each.role != "assistant" or has_something(each)]


def _join_repeated_roles(messages: list[Message], _: Template) -> list[Message]:
    """Tool results stay apart, and nothing is joined onto a call."""
    alternating = messages[:1]
    for message in messages[1:]:
        previous = alternating[-1]
        if message.role == previous.role and message.role != "tool" and not previous.calls:
            alternating[-1] = _join([previous, message])
        else:
            alternating.append(message)
    return alternating


def _drop_opening_answer(messages: list[Message], _: Template) -> list[Message]:
    first = 1 if messages[0].role == "system" else 0
    if len(messages) > first + 1 and messages[first].role == "assistant":
        return messages[:first] + messages[first + 1 :]
    return messages


def _join(messages: list[Message]) -> Message:
    return Message(
        messages[0].role,
        "\n\n".join(message.content for message in messages if message.content),
        reasoning="\n\n".join(message.reasoning for message in messages if message.reasoning),
        calls=messages[-1].calls,
        supervised=all(message.supervised for message in messages),
        served=Served(cut=messages[-1].served.cut),
    )


_ANSWER_ADAPTATIONS: list[Adaptation[Message]] = [
    (lambda has: not has.reasoning_is_off, _drop_reasoning, REASONING_IS_OFF),
    (lambda has: has.calls, _drop_calls,
     "tool calls left unsupervised and out of the context, since the template does not write them"),
    (lambda has: has.text_beside_reasoned_calls, _move_text_to_reasoning,
     "text beside a tool call joined to its reasoning, since the template takes only one of them"),
    (lambda has: has.calls_beside_text, _drop_text_beside_calls,
     "text beside a tool call left out, since the template takes only one of them"),
    (lambda has: has.non_json_arguments or not has.arguments, _drop_non_json_arguments,
     "tool calls left unsupervised and without arguments, since those are not a JSON object"),
]  # fmt: skip

# Each may leave work for the later ones.
_CONVERSATION_ADAPTATIONS: list[Adaptation[list[Message]]] = [
    (lambda has: has.developer, _developer_as_system, None),
    (lambda has: has.later_system, _system_messages_first,
     "system messages joined at the start, since the template has no place for later ones"),
    (lambda has: has.system, _system_as_user,
     "a system message put before the user's, since the template has no such role"),
    (lambda has: has.any_call_ids, _replace_unfit_ids,
     "tool calls given new ids, in the form that the template needs"),
    (lambda has: has.any_call_ids, _label_calls_and_results, None),
    (None, _label_parallel_calls, None),
    (lambda has: has.parallel_calls, _one_call_at_a_time,
     "parallel tool calls made one after another, since the template takes one at a time"),
    (lambda has: has.tool_results, _results_as_user,
     "tool results given as the user's, since the template has no such role"),
    (lambda has: has.empty_answers, _drop_empty_answers,
     "assistant turns with nothing to write left out, since the template refuses them"),
    (lambda has: has.repeated_roles, _join_repeated_roles,
     "turns of one role in a row joined, since the template wants them to alternate"),
    (lambda has: has.opening_answer, _drop_opening_answer,
     "an opening assistant turn left out, since the template must start with the user"),
]  # fmt: skip
