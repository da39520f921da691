"""Finds out how a target writes its reasoning, also where its template does not show that for every answer.

Kimi's template, for one, writes reasoning beside a call, but an empty block before a final answer:

    a call            <assistant><think>Look it up.</think><call>weather</call>
    a final answer    <assistant><think></think>It is cold.

The target did reason before that answer: the template only forgets it. So the markup is taken from whichever answer
shows it, or else from a convention such as `<think>` and `</think>`, if the template knows of one.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from dflash_extract.chat.markup import TAG, after, between, from_last_tag, shared_start
from dflash_extract.chat.trials import ANSWER, ANSWER_TEXT, CALL, REASONING_TEXT, USER, USER_TEXT

REASONING_IS_OFF = "reasoning left out, since the generation prompt turns it off; see --chat-template-kwargs"

_CLOSING = re.compile(rf"\s*(?:{TAG.pattern})?\s*")
_PROMPT_TAIL = 128  # characters: enough for an opening and the white space after it


@dataclass(frozen=True)
class ReasoningMarkup:
    """What the target writes around its reasoning, after a user's message."""

    opening: str  # "" if the generation prompt writes it
    closing: str
    opened_by: str  # a prompt that ends on this has opened the reasoning

    def is_open(self, prompt: str) -> bool:
        """Say whether the target starts in the middle of its reasoning after this prompt."""
        return prompt[-_PROMPT_TAIL:].rstrip().endswith(self.opened_by)

    def around(self, reasoning: str, prompt: str) -> str:
        opening = "" if self.is_open(prompt) else self.opening
        return opening + reasoning + self.closing

    def without_empty_block(self, text: str) -> str:
        """Remove what a template writes at the start of an answer in place of reasoning."""
        rest = text.lstrip().removeprefix(self.opening.strip() or self.opened_by).lstrip()
        if self.closing.strip() and rest.startswith(self.closing.strip()):
            return rest.removeprefix(self.closing.strip()).lstrip("\n")
        return text


THINK = ReasoningMarkup("<think>\n", "\n</think>\n\n", opened_by="<think>")
# A template that names one of these closing tags, if only to strip reasoning, is for a target that writes it.
_CONVENTIONS = (
    THINK,
    ReasoningMarkup("[THINK]", "[/THINK]", opened_by="[THINK]"),
    ReasoningMarkup("<|channel>thought\n", "\n<channel|>", opened_by="<|channel>thought"),
)


@dataclass(frozen=True)
class Reasoning:
    """What a template, under its options, makes of reasoning."""

    markup: ReasoningMarkup | None = None  # None if it knows of no reasoning, or if that is off
    is_off: bool = False  # the generation prompt leaves no room for any


def find_reasoning(text: str, trial: Callable[..., str]) -> Reasoning:
    """Examine the template `text`, whose `Template.trial` is `trial`."""
    asked = after(trial(USER, prompt=True), USER_TEXT)
    for answer in (ANSWER, CALL):
        reasoned = trial(USER, replace(answer, reasoning=REASONING_TEXT))
        if REASONING_TEXT in reasoned:
            return _as_written(reasoned, asked)
    return _by_convention(text, trial(USER, ANSWER), asked)


def _as_written(reasoned: str, asked: str) -> Reasoning:
    """Read the markup off a trial answer. `asked` is what follows the user's text in a prompt."""
    lead = between(reasoned, USER_TEXT, REASONING_TEXT)
    closing = _CLOSING.findall(after(reasoned, REASONING_TEXT))[0]
    if lead.startswith(asked):
        opening = lead.removeprefix(asked)
        opened_by = opening.strip() or from_last_tag(asked).strip()
        return Reasoning(ReasoningMarkup(opening, closing, opened_by))

    # The prompt goes another way than the written answer. It has opened the reasoning, or else closed it.
    only_asked = asked.removeprefix(shared_start(asked, lead))
    goes_further = asked.startswith(lead) and closing.strip() not in only_asked
    if goes_further or THINK.is_open(asked):
        return Reasoning(ReasoningMarkup("", closing, from_last_tag(asked).strip()))
    return Reasoning(is_off=True)


def _by_convention(text: str, answered: str, asked: str) -> Reasoning:
    for markup in _CONVENTIONS:
        closing_tag = markup.closing.strip()
        if asked.rstrip().endswith(closing_tag):
            return Reasoning(is_off=True)
        if closing_tag + ANSWER_TEXT in answered:  # this target puts no line breaks around the tags
            markup = replace(markup, opening=markup.opened_by, closing=closing_tag)
        if markup.is_open(asked):
            return Reasoning(replace(markup, opening=""))
        if closing_tag in text:
            return Reasoning(markup)
    return Reasoning()
