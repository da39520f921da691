"""Puts the images of a record's column into its messages, where `<image>` marks their places."""

import re
from dataclasses import replace

from dflash_extract.conversations.fields import Context
from dflash_extract.conversations.types import Conversation, Message, images_of, inline_image
from dflash_extract.inputs.records import Unusable

_MARK = "<image>"


def with_images(conversation: Conversation, context: Context, has_column: bool) -> Conversation:
    """Without marks or image parts, the images open the user's first message. Without a column, a mark is text."""
    count = len(conversation.messages)
    turns = [*conversation.messages, *(Message("user", text) for text in conversation.follow_ups)]
    marked = [n for n, turn in enumerate(turns) if has_column and turn.role != "assistant" and _MARK in turn.content]
    if context.images and not marked and not images_of(turns):
        marked = [next((n for n, turn in enumerate(turns) if turn.role == "user"), 0)]
        first, marks = turns[marked[0]], _MARK * len(context.images)
        turns[marked[0]] = replace(first, content=marks + first.content, parts=first.parts and (marks, *first.parts))
    for number in marked:
        turn = turns[number]
        parts = [re.sub(_MARK, lambda _: inline_image(context.image()), text) for text in turn.parts or [turn.content]]
        turns[number] = replace(turn, content="\n".join(parts), parts=turn.parts and tuple(parts))

    answers = [turn.regenerated or turn for turn in turns if turn.role == "assistant"]
    if images_of(answers + [Message("assistant", answer.reasoning) for answer in answers if answer.reasoning]):
        raise Unusable("an image in an answer", "give images only in the other turns")
    if not images_of(turns):
        return conversation
    follow_ups = tuple(turn.content for turn in turns[count:])
    return replace(conversation, messages=turns[:count], follow_ups=follow_ups, is_pair=False)  # it needs the template
