"""Gives tool calls and their results the ids and names that a template needs.

Most templates need none. Mistral's refuse a call unless its id has nine letters or digits. Kimi's write the id and
no name, since the target puts the name into the id: `functions.weather:0` is the first call of its conversation.
"""

import re
from dataclasses import replace

from dflash_extract.chat.messages import Message
from dflash_extract.chat.template import Abilities
from dflash_extract.chat.tools import Call

_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


def has_unfit_ids(messages: list[Message], can: Abilities) -> bool:
    """Say whether the template would refuse a call for its id, or would lose the function's name."""
    answers = [*messages, *(message.regenerated for message in messages if message.regenerated)]
    return not all(_is_fit(call, can) for answer in answers for call in answer.calls)


def relabelled(messages: list[Message], can: Abilities) -> list[Message]:
    """Replace the ids that the template cannot use. Every call must have an id, and every result that of its call."""
    labelled = []
    calls_by_old_id: dict[str | None, Call] = {}
    count = 0
    for message in messages:
        if message.regenerated:
            regenerated = replace(message.regenerated, calls=_fit_calls(message.regenerated.calls, count, can))
            message = replace(message, regenerated=regenerated)
        if message.calls:
            calls = _fit_calls(message.calls, count, can)
            calls_by_old_id |= {old.id: new for old, new in zip(message.calls, calls, strict=True)}
            count += len(calls)
            message = replace(message, calls=calls)
        elif message.call_id in calls_by_old_id:
            call = calls_by_old_id[message.call_id]
            name = message.name if can.unlabelled_calls else message.name or call.name
            message = replace(message, call_id=call.id, name=name)
        labelled.append(message)
    return labelled


def _fit_calls(calls: tuple[Call, ...], earlier_calls: int, can: Abilities) -> tuple[Call, ...]:
    fit = []
    for number, call in enumerate(calls, earlier_calls):
        new_id = f"call{number:05}" if can.call_names else f"functions.{call.name}:{number}"
        fit.append(call if _is_fit(call, can) else replace(call, id=new_id))
    return tuple(fit)


def _is_fit(call: Call, can: Abilities) -> bool:
    if not call.id:
        return can.unlabelled_calls and can.call_names
    if not can.call_names:
        return re.search(rf"\b{re.escape(call.name)}\b", call.id) is not None
    return can.any_call_id or _SHORT_ID.fullmatch(call.id) is not None
