"""Ends a rendered answer where the target would have stopped.

A template may write more than the target does, such as a line break after the stop token. It may also write less:
GLM ends a turn with the header of the next one. An answer that was cut off has no ending at all.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from dflash_extract.chat import trials
from dflash_extract.chat.markup import after
from dflash_extract.chat.messages import Message
from dflash_extract.chat.template import Template


@dataclass(frozen=True)
class _Ending:
    """How the end of a rendered answer differs from the end of a generated one."""

    surplus: str = ""  # what the template writes after the target has stopped, such as a line break
    missing: str = ""  # what the target writes through its stop token, and the template does not


class Endings:
    """Ends answers under one template. `stops` holds the text of each of the target's stop tokens."""

    def __init__(self, template: Template, stops: Sequence[str]) -> None:
        self._template = template
        self._stops = stops

    def as_generated(self, text: str, answer: Message) -> str:
        """Return `text`, which is how the template writes `answer`, with the target's own ending."""
        ending = self._call_ending if answer.calls else self._answer_ending
        if not answer.served.cut:
            return text.removesuffix(ending.surplus).removesuffix(ending.missing) + ending.missing
        if answer.calls:
            return self._without_stop(text.removesuffix(ending.surplus), answer)
        return self._without_closing(text, answer)

    def _without_closing(self, text: str, answer: Message) -> str:
        """End an answer that was cut off at its own last words, since the target never closed it."""
        text = text.removesuffix(self._closing(trials.ANSWER))
        markup = self._template.reasoning.markup
        if not answer.content and markup and markup.closing.strip():  # it was cut off while reasoning
            reasoning, _, _ = text.rpartition(markup.closing.strip())
            text = reasoning or text
        last_words = (answer.content or answer.reasoning).strip()
        if last_words not in text:
            split = answer.split_inline_reasoning()
            last_words = (split.content or split.reasoning).strip()
        return _through(text, last_words)

    def _without_stop(self, text: str, answer: Message) -> str:
        """End an answer that was cut off within its last call's arguments, or else just after its calls."""
        arguments = answer.calls[-1].arguments
        if isinstance(arguments, str) and arguments in text:
            return _through(text, arguments)
        for stop in self._stops:
            text = text.removesuffix(stop)
        return text

    @cached_property
    def _answer_ending(self) -> _Ending:
        return self._find_ending(trials.ANSWER, following=trials.USER)

    @cached_property
    def _call_ending(self) -> _Ending:
        return self._find_ending(trials.CALL, following=trials.RESULT)

    def _find_ending(self, answer: Message, following: Message) -> _Ending:
        """Find where the target would stop after a trial answer."""
        closing = self._closing(answer)
        stop_ends = [closing.index(stop) + len(stop) for stop in self._stops if stop in closing]
        if stop_ends:
            return _Ending(surplus=closing[min(stop_ends) :])

        # The first template of DeepSeek V3 closes a list of calls only if it has several.
        closing_of_two = self._closing(replace(answer, calls=answer.calls * 2))
        if closing_of_two.startswith(closing) and closing_of_two.endswith(tuple(self._stops)):
            return _Ending(missing=closing_of_two.removeprefix(closing))

        # Some targets, such as GLM, end a turn by writing the header of the next one.
        continued = self._template.trial(trials.USER, answer, following, prompt=True)
        _, _, next_turn = continued.partition(self._last_text(answer))
        next_turn = next_turn.removeprefix(closing)
        for stop in self._stops:
            if next_turn.startswith(stop):
                return _Ending(missing=stop)

        # A closing tag is taken for the end of the turn, although the checkpoint does not list it as a stop.
        trimmed = closing.rstrip()
        if trimmed.endswith((">", "]")):
            return _Ending(surplus=closing[len(trimmed) :])
        return _Ending()

    def _closing(self, answer: Message) -> str:
        """Return what the template writes after the text of a trial answer."""
        return after(self._template.trial(trials.USER, answer), self._last_text(answer))

    def _last_text(self, answer: Message) -> str:
        """Return the last text of a trial answer that the template writes. Of a call, that may be any of three."""
        answered = self._template.trial(trials.USER, answer)
        return max((trials.ANSWER_TEXT, trials.ARGUMENT_TEXT, trials.CALL_ID), key=answered.rfind)


def _through(text: str, last_words: str) -> str:
    """Return the text up to the end of `last_words`, or "" if it lacks them."""
    if not last_words or last_words not in text:
        return ""
    return text[: text.rfind(last_words) + len(last_words)]
