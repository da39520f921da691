"""Finds where a generated answer must stop: at a token that the checkpoint lists, or at the template's end of turn.

A base model that was tuned on chats often lists only its old EOS. It would write on past `<|im_end|>` and invent the
user's next turn. So trial conversations show which tag closes an answer, and which closes a tool call.
"""

from collections.abc import Callable, Sequence
from itertools import takewhile

from dflash_extract.chat.markup import after, between, words_of
from dflash_extract.chat.messages import Message
from dflash_extract.chat.template import Template
from dflash_extract.chat.trials import (
    ANSWER,
    ANSWER_TEXT,
    ARGUMENT_TEXT,
    CALL,
    OTHER_TEXT,
    REASONING_TEXT,
    RESULT,
    USER,
)
from dflash_extract.target.pretrained import PretrainedTarget


class TurnEnds:
    """The ends of the target's answers. `tags` are those that it does not list, and each may be several tokens."""

    def __init__(self, pretrained: PretrainedTarget, tags: Sequence[str]) -> None:
        self._tokenizer = pretrained.optional_tokenizer
        self.tags = list(tags)
        encoded = {tag: self._tokenizer.encode(tag, add_special_tokens=False) for tag in tags}
        single = {tag: ids[0] for tag, ids in encoded.items() if self._tokenizer.decode(ids[:1]).strip() == tag}
        self._spelt = [tag for tag in tags if tag not in single]
        self.tag_ids = list(single.values())
        self.stop_ids = [*pretrained.stop_ids, *self.tag_ids]

    def has_ended(self, answer: Sequence[int]) -> bool:
        """Say whether the last token ends the answer."""
        return answer[-1] in self.stop_ids or self._has_tag(answer, len(answer))

    def length_through_tag(self, answer: Sequence[int]) -> int | None:
        """Return how much of a server's answer reaches through the first of the `tags`, or None if it has none."""
        return next((end for end in range(1, len(answer) + 1) if self._has_tag(answer, end)), None)

    def text_of(self, answer: Sequence[int]) -> str:
        """Return the answer as a message's content, to which a template will add the end again."""
        body = answer[:-1] if answer[-1] in self.stop_ids else answer
        return self.before_tag(self._tokenizer.decode(body, skip_special_tokens=True))

    def before_tag(self, text: str) -> str:
        for tag in self.tags:
            text = text.partition(tag)[0]
        return text

    def _has_tag(self, answer: Sequence[int], end: int) -> bool:
        if answer[end - 1] in self.tag_ids:
            return True
        return any(tag in self._tokenizer.decode(answer[max(0, end - len(tag.encode())) : end]) for tag in self._spelt)


def unlisted_end_tags(template: Template, stops: Sequence[str], tags_in: Callable[[str], list[str]]) -> list[str]:
    """Return the tags that end an answer or a call under this template, where none of the listed `stops` does."""
    trial = template.trial
    # A tag between two parts of one turn cannot end it, as gpt-oss's `<|end|>` after its reasoning shows.
    reasoned = trial(USER, Message("assistant", ANSWER_TEXT, reasoning=REASONING_TEXT))
    inner = tags_in(between(reasoned, REASONING_TEXT, ANSWER_TEXT))
    inner += tags_in(between(trial(USER, Message("assistant", "", calls=CALL.calls * 2)), ARGUMENT_TEXT, ARGUMENT_TEXT))
    # Some templates write the next turn's header unasked. It begins as the conversation does.
    opening = list(takewhile(tags_in, words_of(trial(USER))))

    ends: list[str] = []
    for turn, last_text, following in (
        (ANSWER, ANSWER_TEXT, Message("user", OTHER_TEXT)),
        (CALL, ARGUMENT_TEXT, RESULT),
    ):
        at_end = list(takewhile(lambda tag: tag not in opening, tags_in(after(trial(USER, turn), last_text))))
        before_next = tags_in(between(trial(USER, turn, following, prompt=True), last_text, OTHER_TEXT))
        # What only the last turn has, such as Phi's EOS after `<|end|>`, ends the conversation and not the turn.
        closing = [tag for tag in at_end if tag in before_next] or at_end
        if {*stops, *ends} & set(closing if turn is ANSWER else at_end + before_next):
            continue
        own = [tag for tag in closing if tag not in inner][-1:]
        # GLM has no closing tag, and ends a turn with the header of the next.
        found = own or [tag for tag in before_next if tag not in inner][:1]
        ends += [tag for tag in found if tag not in stops]
    return ends
