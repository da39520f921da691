"""Rewrites what a chat template would refuse, or would drop in silence, into something that it can express.

For a template with no system role, for instance, the messages

    system: "Be brief."    user: "Hi"

become one user message that holds both texts, and the user is told how many rows were changed in that way.
"""

from collections.abc import Callable
from dataclasses import replace

from dflash_extract.chat import trials
from dflash_extract.chat.call_labels import has_unfit_ids, relabelled
from dflash_extract.chat.doubled import without_doubled_markup
from dflash_extract.chat.messages import Message, Served
from dflash_extract.chat.reasoning import REASONING_IS_OFF
from dflash_extract.chat.template import Abilities, Template
from dflash_extract.chat.tools import Call, Tools

Remark = Callable[[str], None]  # tells the user of a change to a row; rows are counted by the remark's text

_SYSTEM_ROLES = ("system", "developer")


def adapt_messages(messages: list[Message], template: Template, remark: Remark) -> list[Message]:
    """Adapt each message, then the roles and their order. Each step may leave work for the later ones."""
    can = template.can
    messages = [adapt_message(message, template, remark) for message in messages]
    if not can.developer:
        messages = [_developer_as_system(message) for message in messages]
    if not can.later_system and any(message.role in _SYSTEM_ROLES for message in messages[1:]):
        remark("system messages joined at the start, since the template has no place for later ones")
        messages = _system_messages_first(messages)
    if not can.system and messages[0].role == "system":
        remark("a system message put before the user's, since the template has no such role")
        messages = _system_as_user(messages)
    if can.calls and not (can.unlabelled_calls and can.any_call_id and can.call_names):
        if has_unfit_ids(messages, can):
            remark("tool calls given new ids, in the form that the template needs")
        messages = relabelled(with_call_ids(messages), can)
    if any(len(message.calls) > 1 for message in messages):
        messages = with_call_ids(messages)  # only ids say which result answers which call
        if can.calls and not can.parallel_calls:
            remark("parallel tool calls made one after another, since the template takes one at a time")
            messages = _one_call_at_a_time(messages)
    if not can.results and any(message.role == "tool" for message in messages):
        remark("tool results given as the user's, since the template has no such role")
        messages = [_result_as_user(message) for message in messages]
    if not can.empty_answers and any(_is_empty_answer(message) for message in messages[1:]):
        remark("assistant turns with nothing to write left out, since the template refuses them")
        messages = messages[:1] + [message for message in messages[1:] if not _is_empty_answer(message)]
    if not can.repeated_roles:
        messages = _alternating(messages, remark)
        messages = _without_refused_opening(messages, template, remark)
    return messages


def adapt_message(message: Message, template: Template, remark: Remark) -> Message:
    """Adapt one message: its reasoning, any markup that it has already, and its tool calls."""
    if message.role == "assistant" and (template.spelling.has_reasoning or template.reasoning.is_off):
        message = message.split_inline_reasoning()
    unwrapped = without_doubled_markup(message, template)
    if unwrapped is not message:
        remark("markup in a message removed, since the template writes it too")
        message = unwrapped
    if message.name and message.role != "tool" and not template.writes_name(message.role):
        remark("a speaker's name left out, since the template does not write it")
    if message.role != "assistant":
        return message

    if message.reasoning and template.reasoning.is_off:
        remark(REASONING_IS_OFF)
        message = replace(message, reasoning="")
    if message.calls:
        message = _adapt_calls(message, template.can, remark)
    return message


def _adapt_calls(message: Message, can: Abilities, remark: Remark) -> Message:
    if not can.calls:
        left = "unsupervised" if message.supervised else "out of the context"
        remark(f"tool calls left {left}, since the template does not write them")
        return replace(message, calls=(), supervised=False)

    if message.reasoning and message.content and not can.text_beside_reasoned_calls:
        remark("text beside a tool call joined to its reasoning, since the template takes only one of them")
        message = replace(message, content="", parts=(), reasoning=f"{message.reasoning}\n\n{message.content}")
    if message.content and not can.calls_beside_text:
        remark("text beside a tool call left out, since the template takes only one of them")
        message = replace(message.split_inline_reasoning(), content="", parts=())
    if not can.arguments:
        if any(call.arguments for call in message.calls):
            remark("a tool call's arguments left out, since the template does not write them")
    elif not can.raw_arguments and any(isinstance(call.arguments, str) for call in message.calls):
        left = "unsupervised and without arguments" if message.supervised else "without arguments in the context"
        remark(f"tool calls left {left}, since those are not a JSON object")
        calls = tuple(_without_raw_arguments(call) for call in message.calls)
        return replace(message, calls=calls, supervised=False)
    return message


def remark_on_tools(messages: list[Message], tools: Tools, template: Template, remark: Remark) -> None:
    """Tell the user if the list of tools will stand in the prompt not at all, or twice."""
    if not tools:
        return
    if not template.can.tools:
        remark("the list of tools left out, since the template does not write it")
    elif messages[0].role in _SYSTEM_ROLES and "<tools>" in messages[0].content:
        remark("tools listed twice, in the system message and by the template; remove one of the lists")


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Give an id to each call that has none. A result that names no waiting call answers the earliest one."""
    labelled = []
    waiting: list[str | None] = []
    for turn, message in enumerate(messages):
        if message.calls:
            calls = []
            for number, call in enumerate(message.calls):
                calls.append(replace(call, id=call.id or f"c{turn:05}{number:03}"))
            message = replace(message, calls=tuple(calls))
            waiting = [call.id for call in calls]
        elif message.role == "tool" and waiting:
            call_id = message.call_id if message.call_id in waiting else waiting[0]
            waiting.remove(call_id)
            message = replace(message, call_id=call_id)
        labelled.append(message)
    return labelled


def results_after(messages: list[Message], turn: int) -> list[Message]:
    """Return the tool results that directly follow the message at `turn`."""
    end = turn + 1
    while end < len(messages) and messages[end].role == "tool":
        end += 1
    return messages[turn + 1 : end]


def _is_empty_answer(message: Message) -> bool:
    has_something = (
        message.content or message.calls or message.regenerated or (message.reasoning and message.supervised)
    )
    return message.role == "assistant" and not has_something


def _developer_as_system(message: Message) -> Message:
    return replace(message, role="system") if message.role == "developer" else message


def _result_as_user(message: Message) -> Message:
    return Message("user", message.content) if message.role == "tool" else message


def _without_raw_arguments(call: Call) -> Call:
    """Replace arguments that are not a JSON object by an empty one, as vLLM does."""
    return replace(call, arguments={}) if isinstance(call.arguments, str) else call


def _system_messages_first(messages: list[Message]) -> list[Message]:
    systems = [message for message in messages if message.role in _SYSTEM_ROLES]
    others = [message for message in messages if message.role not in _SYSTEM_ROLES]
    return [_joined(systems), *others]


def _system_as_user(messages: list[Message]) -> list[Message]:
    """Give the opening system message to the user, joined with the user's own message if that comes next."""
    user_is_next = len(messages) > 1 and messages[1].role == "user"
    count = 2 if user_is_next else 1
    return [replace(_joined(messages[:count]), role="user"), *messages[count:]]


def _one_call_at_a_time(messages: list[Message]) -> list[Message]:
    sequence = []
    turn = 0
    while turn < len(messages):
        message = messages[turn]
        if len(message.calls) > 1:
            results = results_after(messages, turn)
            sequence += _calls_in_sequence(message, results)
            turn += 1 + len(results)
        else:
            sequence.append(message)
            turn += 1
    return sequence


def _calls_in_sequence(message: Message, results: list[Message]) -> list[Message]:
    """Give each call a message of its own, followed by its results. The first keeps the text and the reasoning."""
    blank = Message("assistant", "", supervised=message.supervised)
    sequence = []
    for number, call in enumerate(message.calls):
        caller = message if number == 0 else blank
        sequence.append(replace(caller, calls=(call,)))
        sequence += [result for result in results if result.call_id == call.id]
    call_ids = [call.id for call in message.calls]
    return sequence + [result for result in results if result.call_id not in call_ids]


def _alternating(messages: list[Message], remark: Remark) -> list[Message]:
    """Join neighbours of one role. Tool results stay apart, and nothing is joined onto a call."""
    alternating = messages[:1]
    for message in messages[1:]:
        previous = alternating[-1]
        if message.role == previous.role and message.role != "tool" and not previous.calls:
            remark("turns of one role in a row joined, since the template wants them to alternate")
            alternating[-1] = _joined([previous, message])
        else:
            alternating.append(message)
    return alternating


def _without_refused_opening(messages: list[Message], template: Template, remark: Remark) -> list[Message]:
    """Drop an assistant turn that opens the conversation, if the template refuses that and more turns follow."""
    first = 1 if messages[0].role == "system" else 0
    assistant_opens = len(messages) > first + 1 and messages[first].role == "assistant"
    if not assistant_opens or template.trial(trials.ANSWER, trials.USER, trials.ANSWER):
        return messages
    remark("an opening assistant turn left out, since the template must start with the user")
    return messages[:first] + messages[first + 1 :]


def _joined(messages: list[Message]) -> Message:
    return Message(
        messages[0].role,
        "\n\n".join(message.content for message in messages if message.content),
        reasoning="\n\n".join(message.reasoning for message in messages if message.reasoning),
        calls=messages[-1].calls,
        supervised=all(message.supervised for message in messages),
        served=Served(cut=messages[-1].served.cut),
    )
