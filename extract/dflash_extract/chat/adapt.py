"""Rewriting what a template would refuse, or would drop in silence, into something that it can express."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from dflash_extract.chat.messages import Message
from dflash_extract.chat.template import ANSWER, USER, Template

Remark = Callable[[str], None]  # tells the user of a change, which is counted by its text


def adapted(messages: list[Message], template: Template, remark: Remark) -> list[Message]:
    can = template.can
    messages = [adapted_message(each, template, remark) for each in messages]
    if not can.developer:
        messages = [replace(each, role="system") if each.role == "developer" else each for each in messages]
    if not can.later_system and any(each.role in ("system", "developer") for each in messages[1:]):
        remark("system messages joined at the start, since the template has no place for later ones")
        systems = [each for each in messages if each.role in ("system", "developer")]
        messages = [_joined(systems), *(each for each in messages if each.role not in ("system", "developer"))]
    if not can.system and messages[0].role == "system":
        remark("a system message put before the user's, since the template has no such role")
        count = 2 if len(messages) > 1 and messages[1].role == "user" else 1
        messages = [replace(_joined(messages[:count]), role="user"), *messages[count:]]
    if any(len(each.calls) > 1 for each in messages):
        messages = with_call_ids(messages)
        if can.calls and not can.parallel_calls:
            remark("parallel tool calls made one after another, since the template takes one at a time")
            messages = list(_one_call_at_a_time(messages))
    if not can.results and any(each.role == "tool" for each in messages):
        remark("tool results given as the user's, since the template has no such role")
        messages = [Message("user", each.content) if each.role == "tool" else each for each in messages]
    if can.repeated_roles:
        return messages
    messages = alternating(messages, remark)
    first = int(messages[0].role == "system")
    if len(messages) > first + 1 and messages[first].role == "assistant" and not template.trial(ANSWER, USER, ANSWER):
        remark("an opening assistant turn left out, since the template must start with the user")
        del messages[first]
    return messages


def adapted_message(message: Message, template: Template, remark: Remark) -> Message:
    if message.role != "assistant":
        return message
    if template.reasoning_key:
        message = message.split_inline()
    if message.reasoning and template.can.reasoning_is_off:
        remark("reasoning left out, since the generation prompt turns it off; see --chat-template-kwargs")
        message = replace(message, reasoning="")
    if message.calls and message.reasoning and message.content and not template.can.text_beside_reasoned_calls:
        remark("text beside a tool call joined to its reasoning, since the template takes only one of them")
        message = replace(message, content="", parts=(), reasoning=f"{message.reasoning}\n\n{message.content}")
    if message.calls and not template.can.calls:
        remark("tool calls left unsupervised, since the template does not write them")
        return replace(message, calls=(), supervised=False)
    if not template.can.raw_arguments and any(isinstance(call.arguments, str) for call in message.calls):
        remark("tool calls left unsupervised and without arguments, since those are not a JSON object")  # as in vLLM
        calls = (replace(call, arguments={}) if isinstance(call.arguments, str) else call for call in message.calls)
        return replace(message, calls=tuple(calls), supervised=False)
    return message


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Calls that have no id get one, and results that name none take them in order."""
    result: list[Message] = []
    waiting: list[str | None] = []
    for turn, message in enumerate(messages):
        if message.calls:
            calls = (replace(call, id=call.id or f"c{turn:05}{n:03}") for n, call in enumerate(message.calls))
            message = replace(message, calls=tuple(calls))
            waiting = [call.id for call in message.calls]
        elif message.role == "tool" and waiting:
            answered = waiting.pop(waiting.index(message.call_id) if message.call_id in waiting else 0)
            message = replace(message, call_id=answered)
        result.append(message)
    return result


def results_after(messages: list[Message], turn: int) -> list[Message]:
    end = next((n for n in range(turn + 1, len(messages)) if messages[n].role != "tool"), len(messages))
    return messages[turn + 1 : end]


def _one_call_at_a_time(messages: list[Message]) -> Iterator[Message]:
    turn = 0
    while turn < len(messages):
        message = messages[turn]
        results = results_after(messages, turn) if len(message.calls) > 1 else []
        turn += 1 + len(results)
        if len(message.calls) <= 1:
            yield message
            continue
        for number, call in enumerate(message.calls):
            silent = Message("assistant", "", supervised=message.supervised and not message.served.token_ids)
            yield replace(silent if number else message, calls=(call,))
            yield from (each for each in results if each.call_id == call.id)
        yield from (each for each in results if each.call_id not in [call.id for call in message.calls])


def alternating(messages: list[Message], remark: Remark) -> list[Message]:
    result: list[Message] = []
    for message in messages:
        if result and message.role == result[-1].role != "tool" and not result[-1].calls:
            remark("turns of one role in a row joined, since the template wants them to alternate")
            message = _joined([result.pop(), message])
        result.append(message)
    return result


def _joined(messages: list[Message]) -> Message:
    return Message(
        messages[0].role,
        "\n\n".join(each.content for each in messages if each.content),
        reasoning="\n\n".join(each.reasoning for each in messages if each.reasoning),
        calls=messages[-1].calls,
        supervised=all(each.supervised for each in messages),
    )
