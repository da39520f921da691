"""Finds the answers in a `text` record that is a chat already, rendered with the target's template.

An answer starts after the assistant's header, and runs through the token that ends its turn:

    <user>2+2?<end><assistant>[4<end>]<user>3+3?<end><assistant>[6<end>]

The text is not parsed and rendered again, so its tokens stay as they were given.
"""

import re
from itertools import dropwhile
from os.path import commonprefix

from dflash_extract.conversations.types import Warn
from dflash_extract.masks import probes
from dflash_extract.masks.answers import Span
from dflash_extract.masks.probes import ANSWER, ANSWER_TEXT, CALL, OTHER_TEXT, RESULT, USER, after, between, words_of
from dflash_extract.masks.template import Template

UNANSWERED_END = "messages after the last answer left out"
# How a turn starts in the commonest templates. It only tells text with a chat's markup from prose.
ANY_HEADER = re.compile(
    r"<\|(im_start|start_header_id|header_start|im_user|user|start)\|>|<start_of_turn>|<\|turn>|\[INST\]|<\uff5cUser"
)


class ChatMarkup:
    """The patterns that divide a chat into turns under one template."""

    def __init__(self, template: Template) -> None:
        self._probe = probe = template.probe
        self._has_results = template.traits.calls and template.traits.tool_results
        two_questions = probe(USER, ANSWER, probes.OTHER_USER, prompt=True)
        closing = words_of(after(probe(USER, ANSWER), ANSWER_TEXT))  # of the last answer
        self._chat_start = two_questions.lstrip()[:6]  # a text that starts with these characters begins as a chat
        self._chat_ends = (*template.stops, *closing[-1:])

        # A user's header is what the first question and a later one both follow.
        later = _without_shared(words_of(between(two_questions, ANSWER_TEXT, OTHER_TEXT)), closing)
        first = words_of(two_questions.partition(probes.USER_TEXT)[0])
        self._question_start = _any_of([probes.loose_pattern(_shared(later[::-1], first[::-1])[::-1])])

        asked = after(probe(USER, prompt=True), probes.USER_TEXT)
        written = between(two_questions, probes.USER_TEXT, ANSWER_TEXT)
        self.answer_header = commonprefix([asked, written]).strip()  # noqa: RUF071
        self._answer_start = self._find_answer_start(asked, written)
        self._answer_end = self._find_answer_end(list(template.stops), closing)

        # If no markup follows a tool's result, nothing shows where the next answer starts.
        to_answer = between(probe(USER, CALL, RESULT, ANSWER), OTHER_TEXT, ANSWER_TEXT)
        self._hides_answers = self._has_results and not (
            probes.TAG.search(to_answer) or self._answer_start.search(to_answer)
        )
        self._question_or_end = re.compile(rf"\s*(?:\Z|{self._question_start.pattern})")

    def find_answers(self, text: str, warn: Warn) -> list[Span] | None:
        """Return the spans of the answers, or None if the text is not a chat in this template's markup."""
        question = self._question_start.search(text)
        if not question:
            return None
        # Either end is enough: a system prompt may have no markup, and an answer may have been truncated.
        bare = text.strip()
        if not (probes.TAG.match(bare) or bare.startswith(self._chat_start) or bare.endswith(self._chat_ends)):
            return None

        spans = []
        position = question.end()
        while header := self._answer_start.search(text, position):
            end = self._answer_end.search(text, header.end())
            position = end.end() if end else len(text)
            if position > header.end():  # a closing generation prompt has no answer yet
                spans.append((header.end(), position))
        if spans and self._question_start.search(text, spans[-1][0]):
            warn(UNANSWERED_END)
        if self._hides_answers and not all(self._question_or_end.match(text, end) for _, end in spans):
            warn("answers to tool results left unsupervised, since no markup shows their start; give messages")
        return spans

    def _find_answer_start(self, asked: str, written: str) -> re.Pattern[str]:
        """A written answer may follow all of the generation prompt, or only its start, which is the header."""
        probe = self._probe
        question_end = words_of(after(probe(USER), probes.USER_TEXT))
        header = _shared(words_of(asked), words_of(written))
        if not _without_shared(header, question_end):
            question_end = []  # the end of the user's turn is all that asks for an answer
        generation_prompt = probes.loose_pattern(_without_shared(words_of(asked), question_end))
        white_space = re.escape(asked.removeprefix(asked.rstrip()))
        starts = [f"{generation_prompt}(?:{white_space})?"] if generation_prompt else []
        headers = [_without_shared(header, question_end)]

        if self._has_results:  # an answer may follow a tool's result with no header of its own
            asked_after_result = words_of(after(probe(USER, CALL, RESULT, prompt=True), OTHER_TEXT))
            written_after_result = words_of(between(probe(USER, CALL, RESULT, ANSWER), OTHER_TEXT, ANSWER_TEXT))
            result_end = _from_first_tag(_shared(asked_after_result, written_after_result))
            if not re.search(probes.loose_pattern(headers[0]), " ".join(result_end)):
                headers.append(result_end)
        return _any_of(starts + [probes.loose_pattern(words) + r"\n*" for words in headers if words])

    def _find_answer_end(self, stops: list[str], closing: list[str]) -> re.Pattern[str]:
        """An answer ends with a stop token or its last closing tag, or else where another turn begins."""
        probe = self._probe
        closing_tags = [word for word in closing if probes.TAG.fullmatch(word)]
        if closing_tags and not set(closing_tags) & set(stops):
            stops.append(closing_tags[-1])
        # GigaChat ends an answer's text, even an empty one, and then makes its call under another header.
        to_call = words_of(between(probe(USER, probes.CALL_WITH_TEXT), OTHER_TEXT, ANSWER_TEXT))
        call_header = probes.MATCHES_NOTHING
        if len(to_call) > 1 and to_call[0] in stops:
            call_header = r"\s*" + probes.loose_pattern(to_call[1:])
        ends = [rf"{re.escape(stop)}(?!{call_header})" for stop in stops]

        next_headers = [self._question_start.pattern]
        call_end = words_of(after(probe(USER, CALL), probes.ARGUMENT_TEXT))
        if self._has_results and not set(call_end) & set(stops):
            to_result = words_of(between(probe(USER, CALL, RESULT), probes.ARGUMENT_TEXT, OTHER_TEXT))
            next_headers.append(probes.loose_pattern(_from_first_tag(_without_shared(to_result, call_end))))
        return _any_of(ends + [rf"(?={header})" for header in next_headers if header])


def _shared(words: list[str], others: list[str]) -> list[str]:
    """Return the words that both lists start with."""
    return list(commonprefix([words, others]))  # noqa: RUF071


def _without_shared(words: list[str], others: list[str]) -> list[str]:
    return words[len(_shared(words, others)) :]


def _from_first_tag(words: list[str]) -> list[str]:
    return list(dropwhile(lambda word: not probes.TAG.fullmatch(word), words))


def _any_of(patterns: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(pattern for pattern in patterns if pattern) or probes.MATCHES_NOTHING)
