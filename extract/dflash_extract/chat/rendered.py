"""Finds the answers in a `text` that is a chat already, rendered with the target's template.

An answer starts after the assistant's header, and runs through the token that ends its turn:

    <user>2+2?<end><assistant>[4<end>]<user>3+3?<end><assistant>[6<end>]

The text is not parsed and rendered again, so its tokens stay as they were given.
"""

import functools
import re
from dataclasses import dataclass, replace

from dflash_extract.chat.answers import CharSpan
from dflash_extract.chat.completions import Completions
from dflash_extract.chat.markup import TAG, after, between, from_last_tag, shared_start
from dflash_extract.chat.trials import ANSWER, ANSWER_TEXT, CALL, OTHER_TEXT, RESULT, USER, USER_TEXT

# How a turn starts in the commonest templates. It only tells a chat in another model's markup from prose.
_ANY_HEADER = re.compile(
    r"<\|(im_start|start_header_id|header_start|im_user|user|start)\|>|<start_of_turn>|<\|turn>|\[INST\]|<\uff5cUser"
)


@dataclass(frozen=True)
class _Markers:
    """What divides a rendered chat into turns."""

    question: str  # stands before a user's text
    answer_start: re.Pattern[str]
    answer_end: re.Pattern[str]


def looks_like_a_chat(text: str) -> bool:
    """Say whether the text has the turns of some well-known template."""
    return _ANY_HEADER.search(text) is not None


def find_answers(text: str, completions: Completions) -> list[CharSpan] | None:
    """Return the spans of the answers, or None if the text is not a chat in this template's markup."""
    markers = _markers(completions)
    if not markers or markers.question not in text or not _begins_or_ends_as_a_chat(text, markers, completions):
        return None
    spans = []
    position = text.index(markers.question)
    while header := markers.answer_start.search(text, position):
        end = markers.answer_end.search(text, header.end())
        position = end.end() if end else len(text)  # the last answer may have been cut off
        spans.append(CharSpan(header.end(), position))
    return spans


def _begins_or_ends_as_a_chat(text: str, markers: _Markers, completions: Completions) -> bool:
    """Prose may quote a chat in its middle. A chat may begin with a system prompt that has no markup."""
    opening = TAG.search(completions.template.trial(USER, prompt=True))
    system_opening = TAG.search(completions.template.trial(replace(USER, role="system"), USER, prompt=True))
    tags = [tag.group() for tag in (opening, system_opening, TAG.search(markers.question)) if tag]
    return text.lstrip().startswith((markers.question, *tags)) or text.rstrip().endswith(tuple(completions.stops))


@functools.lru_cache(4)
def _markers(completions: Completions) -> _Markers | None:
    trial = completions.template.trial
    continued = trial(USER, ANSWER, replace(USER, content=OTHER_TEXT), prompt=True)
    to_next_question = between(continued, ANSWER_TEXT, OTHER_TEXT)
    closing = shared_start(after(trial(USER, ANSWER), ANSWER_TEXT), to_next_question)
    question = from_last_tag(to_next_question.removeprefix(closing)).strip()

    # A written answer may have all of the generation prompt, or only its start, which is the header.
    generation_prompt = completions.generation_prompt("user")
    asked = after(trial(USER, prompt=True), USER_TEXT)
    header = shared_start(asked, between(continued, USER_TEXT, ANSWER_TEXT))
    question_end = asked.removesuffix(generation_prompt)
    if header.removeprefix(question_end).strip():
        starts = [generation_prompt, header.removeprefix(question_end)]
    else:  # the end of the user's turn is all that asks for an answer
        starts = [asked, header]
    if completions.template.can.results:
        after_result = after(trial(USER, CALL, RESULT, prompt=True), OTHER_TEXT)
        starts.append(after_result)
    starts = [start for start in starts if start.strip()]
    if not question or not starts:
        return None

    ends = [re.escape(stop) for stop in completions.stops]
    if to_next_question.strip():
        # An earlier answer may end on something other than a stop token, or on nothing but the next question.
        tag = TAG.search(to_next_question)
        end = to_next_question[: tag.end()] if tag and closing.strip() else ""
        if not any(stop in to_next_question for stop in completions.stops):
            ends.append(f"{re.escape(end)}(?={re.escape(to_next_question.removeprefix(end).rstrip())})")
    longest_first = sorted(starts, key=len, reverse=True)
    return _Markers(question, re.compile("|".join(map(re.escape, longest_first))), re.compile("|".join(ends) or r"\Z"))
