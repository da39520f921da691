"""The target's special tokens as they appear in text, and where a generated answer must stop.

An answer stops at a token that the checkpoint lists as EOS, or at the template's end of turn. A base model that was
tuned on chats often lists only its old EOS. It would write on past `<|im_end|>` and invent the user's next turn.
"""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile

from dflash_extract.checkpoint.pretrained import PretrainedTarget
from dflash_extract.conversations.types import Message
from dflash_extract.masks import probes
from dflash_extract.masks.probes import ANSWER, ANSWER_TEXT, ARGUMENT_TEXT, CALL, REASONING_TEXT, USER, after, between
from dflash_extract.masks.template import Template


class SpecialTokens:
    """Reads the tokenizer only on first use, since records of token ids work with a target that has none."""

    def __init__(self, pretrained: PretrainedTarget) -> None:
        self._pretrained = pretrained

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """Matches any special token."""
        added = self._pretrained.tokenizer.added_tokens_decoder.values()
        alternatives = [re.escape(token.content) for token in added if token.special]
        return re.compile("|".join(alternatives) or probes.MATCHES_NOTHING)

    @cached_property
    def stops(self) -> tuple[str, ...]:
        """The text of each token at which an engine stops generating."""
        texts = [self._pretrained.tokenizer.decode([token]) for token in self._pretrained.stop_ids]
        return tuple(text for text in texts if text)

    @cached_property
    def _bos(self) -> str:
        tokenizer = self._pretrained.tokenizer
        return tokenizer.bos_token if tokenizer.encode("a")[0] == tokenizer.bos_token_id else ""

    def with_bos(self, text: str) -> str:
        """Begin the text with one BOS token, if the tokenizer begins plain text with one."""
        return text if text.startswith(self._bos) else self._bos + text

    def unlisted_end_tags(self, template: Template) -> list[str]:
        """Return the tags that end an answer or a call under this template, where none of the `stops` does."""
        probe = template.probe

        def tags_in(text: str) -> list[str]:
            return [tag for tag in re.findall(f"{probes.TAG.pattern}|{self.pattern.pattern}", text) if tag.strip()]

        # A tag between two parts of one turn cannot end it, as gpt-oss's `<|end|>` after its reasoning shows.
        reasoned = probe(USER, Message("assistant", ANSWER_TEXT, reasoning=REASONING_TEXT))
        two_calls = probe(USER, Message("assistant", "", calls=CALL.calls * 2))
        inner = tags_in(between(reasoned, REASONING_TEXT, ANSWER_TEXT))
        inner += tags_in(between(two_calls, ARGUMENT_TEXT, ARGUMENT_TEXT))
        # Some templates write the next turn's header unasked. It begins as the conversation does.
        opening = list(takewhile(tags_in, probes.words_of(probe(USER))))

        ends: list[str] = []
        cases = [(ANSWER, ANSWER_TEXT, probes.OTHER_USER), (CALL, ARGUMENT_TEXT, probes.RESULT)]
        for turn, last_text, following in cases:
            at_end = list(takewhile(lambda tag: tag not in opening, tags_in(after(probe(USER, turn), last_text))))
            before_next = tags_in(between(probe(USER, turn, following, prompt=True), last_text, probes.OTHER_TEXT))
            # What only the last turn has, such as Phi's EOS after `<|end|>`, ends the conversation and not the turn.
            closing = [tag for tag in at_end if tag in before_next] or at_end
            if {*self.stops, *ends} & set(closing if turn is ANSWER else at_end + before_next):
                continue
            own = [tag for tag in closing if tag not in inner][-1:]
            # GLM has no closing tag, and ends a turn with the header of the next.
            found = own or [tag for tag in before_next if tag not in inner][:1]
            ends += [tag for tag in found if tag not in self.stops]
        return ends


class TurnEnds:
    """The ends of the target's answers. `tags` are those that it does not list, and each may be several tokens."""

    def __init__(self, pretrained: PretrainedTarget, tags: Sequence[str]) -> None:
        self._tokenizer = pretrained.optional_tokenizer
        self.tags = list(tags)
        encoded = {tag: self._tokenizer.encode(tag, add_special_tokens=False) for tag in tags}
        single = {tag: ids[0] for tag, ids in encoded.items() if self._tokenizer.decode(ids[:1]).strip() == tag}
        self._long_tags = [tag for tag in tags if tag not in single]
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
        return answer[end - 1] in self.tag_ids or any(
            tag in self._tokenizer.decode(answer[max(0, end - len(tag.encode())) : end]) for tag in self._long_tags
        )
