"""Chooses which turns of a conversation are supervised, before any is rendered. A *turn* is the index of a message."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from dflash_extract.conversations.types import Message
from dflash_extract.masks.adapt import adapt_message
from dflash_extract.masks.template import Template

UNANSWERED_END = "messages after the last answer left out"

_MANY_MESSAGES = 32  # up to this many, all turns are rendered and no words are counted


@dataclass
class ChosenAnswers:
    """The answers to learn, grouped by how each becomes tokens."""

    in_place: list[int] = field(default_factory=list)  # the usual case: turns that are learned as they stand
    # The conversation continued from a recorded answer, so the target's own one gets a document to itself.
    regenerated: dict[int, Message] = field(default_factory=dict)


def take_served_answers(messages: list[Message], max_length: int) -> tuple[dict[int, Message], list[Message]]:
    """Return, by turn, the answers that have a server's token ids, and the messages with those as mere context.

    This comes before any adapting, so that nothing which the template cannot express costs such an answer.
    """
    served = {}
    rest = list(messages)
    for turn, message in enumerate(messages[: _last_turn_in_reach(messages, max_length) + 1]):
        answer = message.regenerated or message
        has_prompt = turn > 0 or answer.served.prompt_token_ids
        if is_to_learn(message) and answer.served.token_ids and has_prompt:
            served[turn] = answer
            rest[turn] = replace(message, supervised=False, regenerated=None)
    return served, rest


def is_to_learn(message: Message) -> bool:
    answer = message.regenerated or message
    return answer.role == "assistant" and answer.supervised


def warn_of_unanswered_end(messages: list[Message], warn: Callable[[str], None]) -> None:
    """A document ends with an answer that is learned, so whatever follows the last one is in none."""
    for message in reversed(messages):
        if is_to_learn(message) and (_has_content(message.regenerated or message) or message.served.token_ids):
            return
        if _has_content(message):
            warn(UNANSWERED_END)
            return


def _has_content(message: Message) -> bool:
    return bool(message.content.strip() or message.reasoning or message.calls)


def choose_answers(
    messages: list[Message], template: Template, max_length: int, warn: Callable[[str], None]
) -> ChosenAnswers:
    """Choose the assistant turns that have a prompt, are supervised and are not empty."""
    chosen = ChosenAnswers()
    last_turn = _last_turn_in_reach(messages, max_length)
    for turn, message in enumerate(messages):
        answer = message
        if message.regenerated:
            answer = adapt_message(message.regenerated, template, warn)
        if turn > last_turn:
            break
        if turn == 0 or answer.role != "assistant" or not answer.supervised or not _has_content(answer):
            continue
        if message.regenerated:
            chosen.regenerated[turn] = answer
        else:
            chosen.in_place.append(turn)
    return chosen


def _last_turn_in_reach(messages: list[Message], max_length: int) -> int:
    """Return the first answer that lies far beyond `max_length`, or else the last turn. No later one is rendered."""
    if len(messages) > _MANY_MESSAGES:
        words = 0  # a word is at least one token, and so is a message's header
        for turn, message in enumerate(messages):
            learned = message.regenerated or message
            if words > 2 * max_length and learned.role == "assistant":
                return turn
            # Reasoning is not counted, since a template may drop it from earlier turns.
            words += 1 + len(message.split_inline_reasoning().content.split())
    return len(messages) - 1
