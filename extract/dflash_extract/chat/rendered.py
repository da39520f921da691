"""Finds the answers in a `text` that is a chat already, rendered with the target's template.

An answer starts after the assistant's header, and runs through the token that ends its turn:

    <user>2+2?<end><assistant>[4<end>]<user>3+3?<end><assistant>[6<end>]

The text is not parsed and rendered again, so its tokens stay as they were given.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import dropwhile
from os.path import commonprefix

from dflash_extract.chat.answers import CharSpan
from dflash_extract.chat.markup import TAG, after, between, loosely, words_of
from dflash_extract.chat.template import Template
from dflash_extract.chat.trials import ANSWER, ANSWER_TEXT, ARGUMENT_TEXT, CALL, OTHER_TEXT, RESULT, USER, USER_TEXT

# How a turn starts in the commonest templates. It only tells a chat in another model's markup from prose.
_ANY_HEADER = re.compile(
    r"<\|(im_start|start_header_id|header_start|im_user|user|start)\|>|<start_of_turn>|<\|turn>|\[INST\]|<\uff5cUser"
)
_START_CHARACTERS = 6  # a text that shares so many with the template's own start begins as a chat
_MATCHES_NOTHING = "(?!)"
_SECOND_USER = replace(USER, content=OTHER_TEXT)


class RenderedChats:
    """Knows what divides a chat into turns under one template. `stops` holds the text of each stop token."""

    def __init__(self, template: Template, stops: Sequence[str]) -> None:
        self._trial = template.trial
        self._stops = stops
        self._has_results = template.can.calls and template.can.results
        self._two_questions = template.trial(USER, ANSWER, _SECOND_USER, prompt=True)
        self._closing = words_of(after(template.trial(USER, ANSWER), ANSWER_TEXT))  # of the last answer
        self._to_next_question = words_of(between(self._two_questions, ANSWER_TEXT, OTHER_TEXT))

    def find_answers(self, text: str) -> list[CharSpan] | None:
        """Return the spans of the answers, or None if the text is not a chat in this template's markup."""
        question = self._question_start.search(text)
        if not question or not self._begins_or_ends_as_a_chat(text):
            return None
        spans = []
        position = question.end()
        while header := self._answer_start.search(text, position):
            end = self._answer_end.search(text, header.end())
            position = end.end() if end else len(text)  # the last answer may have been cut off
            if position > header.end():  # a closing generation prompt has no answer yet
                spans.append(CharSpan(header.end(), position))
        return spans

    def goes_on_after(self, text: str, spans: list[CharSpan]) -> bool:
        """Say whether the user speaks again after the last of these answers."""
        return bool(spans and self._question_start.search(text, spans[-1].start))

    def misses_answers(self, text: str, spans: list[CharSpan]) -> bool:
        """Say whether a tool's result follows one of the answers, and runs into the next with no markup between."""
        return any(self._unbounded_result.match(text, span.end) for span in spans)

    def occurs_in(self, text: str) -> bool:
        """Say whether the text has a question and an answer's header, as prose that quotes a chat does."""
        return bool(self._question_start.search(text) and self._answer_start.search(text))

    @property
    def answer_header(self) -> str:
        """The text that follows a question, both in a generation prompt and before a written answer."""
        asked = after(self._trial(USER, prompt=True), USER_TEXT)
        return commonprefix([asked, between(self._two_questions, USER_TEXT, ANSWER_TEXT)]).strip()  # noqa: RUF071

    def _begins_or_ends_as_a_chat(self, text: str) -> bool:
        """One of the two is enough: a system prompt may have no markup, and an answer may have been cut off."""
        text = text.strip()
        if TAG.match(text) or text.startswith(self._two_questions.lstrip()[:_START_CHARACTERS]):
            return True
        return text.endswith((*self._stops, *self._closing[-1:]))

    @cached_property
    def _question_start(self) -> re.Pattern[str]:
        """A user's header is what the first question and a later one both follow."""
        later = _without_shared(self._to_next_question, self._closing)
        first = words_of(self._two_questions.partition(USER_TEXT)[0])
        header = _shared(later[::-1], first[::-1])[::-1]
        return _any_of([loosely(header)])

    @cached_property
    def _answer_start(self) -> re.Pattern[str]:
        """A written answer may follow the whole generation prompt, or only its start, which is the header."""
        asked = after(self._trial(USER, prompt=True), USER_TEXT)
        written = between(self._two_questions, USER_TEXT, ANSWER_TEXT)
        question_end = words_of(after(self._trial(USER), USER_TEXT))
        header = _shared(words_of(asked), words_of(written))
        if not _without_shared(header, question_end):
            question_end = []  # the end of the user's turn is all that asks for an answer
        generation_prompt = loosely(_without_shared(words_of(asked), question_end))
        white_space = re.escape(asked.removeprefix(asked.rstrip()))
        starts = [f"{generation_prompt}(?:{white_space})?"] if generation_prompt else []
        headers = [_without_shared(header, question_end)]

        if self._has_results:  # an answer may follow a tool's result with no header of its own
            asked_after_result = words_of(after(self._trial(USER, CALL, RESULT, prompt=True), OTHER_TEXT))
            written_after_result = words_of(between(self._trial(USER, CALL, RESULT, ANSWER), OTHER_TEXT, ANSWER_TEXT))
            result_end = _from_first_tag(_shared(asked_after_result, written_after_result))
            if not re.search(loosely(headers[0]), " ".join(result_end)):
                headers.append(result_end)
        return _any_of(starts + [loosely(words) + r"\n*" for words in headers if words])

    @cached_property
    def _unbounded_result(self) -> re.Pattern[str]:
        """Matches where neither a question nor the end comes next, if no tag or header follows a tool's result."""
        to_answer = between(self._trial(USER, CALL, RESULT, ANSWER), OTHER_TEXT, ANSWER_TEXT)
        if not self._has_results or TAG.search(to_answer) or self._answer_start.search(to_answer):
            return _any_of([])
        return re.compile(rf"(?!\s*(?:\Z|{self._question_start.pattern}))")

    @cached_property
    def _answer_end(self) -> re.Pattern[str]:
        """An answer ends with a stop token or its last closing tag, or else where another turn begins."""
        stops = list(self._stops)
        closing_tags = [word for word in self._closing if TAG.fullmatch(word)]
        if closing_tags and not set(closing_tags) & set(self._stops):
            stops.append(closing_tags[-1])
        # GigaChat ends an answer's text, even an empty one, and then makes its call under another header.
        to_call = words_of(between(self._trial(USER, replace(CALL, content=OTHER_TEXT)), OTHER_TEXT, ANSWER_TEXT))
        goes_on = _MATCHES_NOTHING
        if len(to_call) > 1 and to_call[0] in stops:
            goes_on = r"\s*" + loosely(to_call[1:])
        ends = [rf"{re.escape(stop)}(?!{goes_on})" for stop in stops]

        next_headers = [self._question_start.pattern]
        call_end = words_of(after(self._trial(USER, CALL), ARGUMENT_TEXT))
        if self._has_results and not set(call_end) & set(stops):
            to_result = words_of(between(self._trial(USER, CALL, RESULT), ARGUMENT_TEXT, OTHER_TEXT))
            next_headers.append(loosely(_from_first_tag(_without_shared(to_result, call_end))))
        return _any_of(ends + [rf"(?={header})" for header in next_headers if header])


def looks_like_a_chat(text: str) -> bool:
    """Say whether the text has the turns of some well-known template."""
    return _ANY_HEADER.search(text) is not None


def _shared(words: list[str], others: list[str]) -> list[str]:
    """Return the words that both lists start with."""
    shared = []
    for word, other in zip(words, others, strict=False):
        if word != other:
            break
        shared.append(word)
    return shared


def _without_shared(words: list[str], others: list[str]) -> list[str]:
    return words[len(_shared(words, others)) :]


def _from_first_tag(words: list[str]) -> list[str]:
    return list(dropwhile(lambda word: not TAG.fullmatch(word), words))


def _any_of(patterns: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(pattern for pattern in patterns if pattern) or _MATCHES_NOTHING)
