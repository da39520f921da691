"""Rewrites messages that a chat template would refuse, or silently drop, into ones that it can express.

For a template with no system role, for instance, the messages

    system: "Be brief."    user: "Hi"

become one user message that holds both texts, and the user is told how many records were changed in that way.
"""

import functools
import re
from collections import deque
from dataclasses import replace

from dflash_extract.conversations.types import SYSTEM_ROLES, Call, Message, Tools, Warn
from dflash_extract.masks import probes
from dflash_extract.masks.probes import ANSWER, ANSWER_TEXT, OTHER_TEXT, TAG, USER, after, loose_pattern, words_of
from dflash_extract.masks.template import Template, Traits

REASONING_IS_OFF = "reasoning left out, since the generation prompt turns it off; see --chat-template-kwargs"

_LONGEST_MARKUP = 200  # characters on each side of a text


def adapt_messages(messages: list[Message], tools: Tools, template: Template, warn: Warn) -> list[Message]:
    """Adapt each message, and then the roles and their order. Each step may leave work for the later ones."""
    has = template.traits
    messages = [adapt_message(message, template, warn) for message in messages]

    def change(adapted: list[Message], warning: str) -> list[Message]:
        if adapted != messages:
            warn(warning)
        return adapted

    # System messages.
    if not has.developer:
        messages = [replace(each, role="system") if each.role == "developer" else each for each in messages]
    if not has.later_system and any(each.role in SYSTEM_ROLES for each in messages[1:]):
        warn("system messages joined at the start, since the template has no place for later ones")
        system = _join([each for each in messages if each.role in SYSTEM_ROLES])
        messages = [system, *(each for each in messages if each.role not in SYSTEM_ROLES)]
    if not has.system and messages[0].role == "system":
        warn("a system message put before the user's, since the template has no such role")
        count = 2 if len(messages) > 1 and messages[1].role == "user" else 1
        messages = [replace(_join(messages[:count]), role="user"), *messages[count:]]

    # Tool calls and their results.
    if not has.any_call_ids:
        answers = [*messages, *(each.regenerated for each in messages if each.regenerated)]
        if not all(_has_fit_id(call, has) for answer in answers for call in answer.calls):
            relabelled = _label_calls_and_results(messages, has)
            messages = change(relabelled, "tool calls given new ids, in the form that the template needs")
        messages = _label_calls_and_results(messages, has)
    if any(len(each.calls) > 1 for each in messages):
        messages = with_call_ids(messages)  # only ids say which result answers which call
        if not has.parallel_calls:
            warn("parallel tool calls made one after another, since the template takes one at a time")
            messages = _one_call_at_a_time(messages)
    if not has.tool_results and any(each.role == "tool" for each in messages):
        warn("tool results given as the user's, since the template has no such role")
        messages = [Message("user", each.content) if each.role == "tool" else each for each in messages]

    # The order of the turns.
    if not has.empty_answers:
        filled = messages[:1]
        for each in messages[1:]:
            said = each.content or each.calls or each.regenerated or (each.reasoning and each.supervised)
            if said or each.role != "assistant":
                filled.append(each)
        messages = change(filled, "assistant turns with nothing to write left out, since the template refuses them")
    if not has.repeated_roles:
        joined = messages[:1]
        for message in messages[1:]:  # tool results stay apart, and nothing is joined onto a call
            repeats = message.role == joined[-1].role and message.role != "tool" and not joined[-1].calls
            joined.append(_join([joined.pop(), message]) if repeats else message)
        messages = change(joined, "turns of one role in a row joined, since the template wants them to alternate")
    first = 1 if messages[0].role == "system" else 0
    if not has.opening_answer and len(messages) > first + 1 and messages[first].role == "assistant":
        warn("an opening assistant turn left out, since the template must start with the user")
        messages = messages[:first] + messages[first + 1 :]

    if tools and not has.tools:
        warn("the list of tools left out, since the template does not write it")
    return messages


def adapt_message(message: Message, template: Template, warn: Warn) -> Message:
    """Fit one message's reasoning and calls to what the template writes."""
    has = template.traits
    if message.role == "assistant" and (template.format.has_reasoning or has.reasoning_is_off):
        message = message.split_inline_reasoning()
    unwrapped = _without_duplicate_markup(message, template)
    if unwrapped is not message:
        warn("markup in a message removed, since the template writes it too")
        message = unwrapped

    if message.reasoning and has.reasoning_is_off:
        warn(REASONING_IS_OFF)
        message = replace(message, reasoning="")
    if message.calls and not has.calls:
        warn("tool calls left unsupervised and out of the context, since the template does not write them")
        message = replace(message, calls=(), supervised=False)
    if message.calls and message.content and message.reasoning and not has.text_beside_reasoned_calls:
        warn("text beside a tool call joined to its reasoning, since the template takes only one of them")
        message = replace(message, content="", parts=(), reasoning=f"{message.reasoning}\n\n{message.content}")
    if message.calls and message.content and not has.calls_beside_text:
        warn("text beside a tool call left out, since the template takes only one of them")
        message = replace(message.split_inline_reasoning(), content="", parts=())
    if has.arguments and not has.non_json_arguments and any(isinstance(call.arguments, str) for call in message.calls):
        warn("tool calls left unsupervised and without arguments, since those are not a JSON object")
        calls = [replace(call, arguments={}) if isinstance(call.arguments, str) else call for call in message.calls]
        message = replace(message, calls=tuple(calls), supervised=False)  # vLLM empties them too
    if not has.arguments and any(call.arguments for call in message.calls):
        warn("a tool call's arguments left out, since the template does not write them")

    if message.name and message.role != "tool":
        named = Message(message.role, ANSWER_TEXT, name=OTHER_TEXT)
        probe = {"user": [named], "assistant": [USER, named]}.get(message.role, [named, USER])
        if OTHER_TEXT not in template.probe(*probe):
            warn("a speaker's name left out, since the template does not write it")
    return message


def _without_duplicate_markup(message: Message, template: Template) -> Message:
    """Remove markup that the template writes anyway. Return the same object if the message has none.

    Data that was made for one model often keeps some of that model's markup. With a template that wraps a tool's result
    in `<tool_response>`, the results "900" and "<tool_response>900</tool_response>" are therefore the same.
    """
    # Reasoning that has its own key may also have `<think>` around it, or stand in the content too.
    reasoning = message.reasoning
    if reasoning.lstrip().startswith("<think>"):
        inner = Message("assistant", reasoning).split_inline_reasoning()
        if not inner.content.strip():
            message = replace(message, reasoning=inner.reasoning)
    if reasoning and message.content.lstrip().startswith("<think>"):
        inline = replace(message, reasoning="").split_inline_reasoning()
        more = "" if inline.reasoning.strip() in message.reasoning else f"\n\n{inline.reasoning}"
        message = replace(inline, reasoning=message.reasoning + more)

    # A server that parses calls may leave their text at the end of the content.
    if message.calls and message.content:
        opening = TAG.match(after(template.probe(USER, probes.CALL_WITH_TEXT), OTHER_TEXT).lstrip())
        if opening:
            text, _, written = message.content.partition(opening.group())
            if written.rstrip().endswith((">", "]", "}")) and all(call.name in written for call in message.calls):
                message = replace(message, content=text.rstrip(), parts=())

    content = message.content.strip()
    if not content.startswith(("<", "[")) and not content.endswith((">", "]")):
        return message
    openings, closings = _wrapping_patterns(template, message.role)
    opening = next(filter(None, (pattern.match(content) for pattern in openings)), None)
    start = opening.end() if opening else 0
    tail_start = max(start, len(content) - 2 * _LONGEST_MARKUP)
    closing = next(filter(None, (pattern.search(content, tail_start) for pattern in closings)), None)
    # Markup on one side only is left alone if it occurs again, since the message then quotes or discusses it.
    found = opening or closing
    if not found or (not (opening and closing) and content.count(found.group()) > 1):
        return message
    return replace(message, content=content[start : closing.start() if closing else None].strip(), parts=())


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


def _label_calls_and_results(messages: list[Message], traits: Traits) -> list[Message]:
    """Give each call an id that the template can use, and each result the id and the name of its call."""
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
    return traits.long_call_ids or re.fullmatch("[A-Za-z0-9]{9}", call.id) is not None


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


def _one_call_at_a_time(messages: list[Message]) -> list[Message]:
    """Give each call a message of its own, followed by its results. The first keeps the text and the reasoning."""
    sequence = []
    waiting = deque(messages)
    while waiting:
        message = waiting.popleft()
        if len(message.calls) <= 1:
            sequence.append(message)
            continue
        results = []
        while waiting and waiting[0].role == "tool":
            results.append(waiting.popleft())
        for number, call in enumerate(message.calls):
            caller = message if number == 0 else Message("assistant", "", supervised=message.supervised)
            sequence.append(replace(caller, calls=(call,)))
            sequence += [result for result in results if result.call_id == call.id]
        sequence += [result for result in results if all(result.call_id != call.id for call in message.calls)]
    return sequence


def _join(messages: list[Message]) -> Message:
    return Message(
        messages[0].role,
        "\n\n".join(message.content for message in messages if message.content),
        reasoning="\n\n".join(message.reasoning for message in messages if message.reasoning),
        calls=messages[-1].calls,
        supervised=all(message.supervised for message in messages),
        is_truncated=messages[-1].is_truncated,
    )
