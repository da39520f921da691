"""Works out an answer's *completion*: the text that the target would generate for it, through its stop token.

The history is rendered twice, first as a prompt and then with the answer. The completion is what the second text
adds, up to the token at which an engine stops:

    as a prompt       <user>Hi<end> <assistant>
    with the answer   <user>Hi<end> <assistant>Hello.<end> <footer>
    the completion                             Hello.<end>

Here `<assistant>` is the *generation prompt*: what a template appends to the history to ask for an answer.

This fails if the second text does not start with the first, as when a template rewrites earlier turns once they are
answered. The answer is then rendered after a short *stand-in* history. If even that differs from its prompt, the
completion is pieced together from trial renders.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from dflash_extract.chat import trials
from dflash_extract.chat.adapt import Remark
from dflash_extract.chat.messages import Message
from dflash_extract.chat.template import Template, opens_reasoning
from dflash_extract.chat.tools import Tools
from dflash_extract.inputs.rows import Unusable

# Stand-in histories by the role of the message before the answer. One user message stands in for any other role.
_STAND_IN_HISTORIES = {
    "tool": (trials.USER, trials.CALL, trials.RESULT),
    "assistant": (trials.USER, Message("assistant", trials.OTHER_TEXT)),
}
_SAMPLE_CHARACTERS = 20  # so much of a text's start must be in a completion for the text to count as written


@dataclass(frozen=True)
class _StandIn:
    """A short history that ends on the same role as the real one."""

    history: tuple[Message, ...]
    prompt: str  # the history, rendered with the generation prompt
    generation_prompt: str


@dataclass(frozen=True)
class _Ending:
    """How the end of a rendered answer differs from the end of a generated one."""

    surplus: str = ""  # what the template writes after the target has stopped, such as a line break
    missing: str = ""  # the stop token, if the template writes it only as the start of the next turn


class Completions:
    """Finds completions under one template. `stops` holds the text of each of the target's stop tokens."""

    def __init__(self, template: Template, stops: Sequence[str]) -> None:
        self.template = template
        self._stops = stops
        self._stand_ins: dict[str, _StandIn] = {}
        self._omissions: dict[tuple[str, bool, str], bool] = {}

    def generation_prompt(self, previous_role: str) -> str:
        return self._stand_in(previous_role).generation_prompt

    def after_history(
        self, prompt: str, history: Sequence[Message], answer: Message, tools: Tools, remark: Remark
    ) -> str | None:
        """Return the completion after the real history, or None if the answered text does not continue `prompt`."""
        previous_role = history[-1].role
        is_bound_to_fail = (
            prompt.endswith(self.generation_prompt(previous_role))
            and self._omits_generation_prompt(previous_role, answer, reasoning="")
            and self._omits_generation_prompt(previous_role, answer, reasoning=trials.OTHER_TEXT)
        )
        if is_bound_to_fail:  # knowing this saves a render of the whole history
            return None
        text = _continuation(prompt, self.template.render([*history, answer], tools))
        if text is None:
            return None
        return self._as_generated(text, answer, remark)

    def after_stand_in(self, previous_role: str, answer: Message, remark: Remark) -> str:
        """Return the completion after a stand-in history, which is cheap to render and has nothing to rewrite."""
        stand_in = self._stand_in(previous_role)
        answered = self.template.render([*stand_in.history, answer])
        text = _continuation(stand_in.prompt, answered)
        if text is None and previous_role == "assistant":
            return self.after_stand_in("user", answer, remark)
        if text is None:
            text = self._with_empty_reasoning(previous_role, answer)
        if text is None:
            text = self._pieced_together(stand_in, answer, answered)
            answer = answer.split_inline_reasoning()  # as it was written, so that dropped reasoning is remarked on
        return self._as_generated(text, answer, remark)

    def _with_empty_reasoning(self, previous_role: str, answer: Message) -> str | None:
        """Handle a prompt that opens the reasoning, where the template closes it only if there is some.

        The answer is rendered with a placeholder for its reasoning, and the placeholder is then removed.
        """
        if answer.reasoning or not self.template.reasoning_key:
            return None
        if self._omits_generation_prompt(previous_role, answer, reasoning=trials.OTHER_TEXT):
            return None
        stand_in = self._stand_in(previous_role)
        answered = self.template.render([*stand_in.history, replace(answer, reasoning=trials.OTHER_TEXT)])
        text = _continuation(stand_in.prompt, answered)
        if text is None:
            return None
        return text.replace(trials.OTHER_TEXT, "", 1) or None

    def _pieced_together(self, stand_in: _StandIn, answer: Message, answered: str) -> str:
        """As a last resort, render the answer without its reasoning, and put that back if the prompt asks for it."""
        split = answer.split_inline_reasoning()
        unreasoned = replace(split, reasoning="")
        if unreasoned != answer:
            answered = self.template.render([*stand_in.history, unreasoned])
        if opens_reasoning(stand_in.prompt):
            return f"{split.reasoning}\n</think>\n\n{self._after_header(stand_in, answered)}"
        text = _continuation(stand_in.prompt, answered)
        if text:
            return text
        return self._after_header(stand_in, answered)

    def _after_header(self, stand_in: _StandIn, answered: str) -> str:
        """Return what follows the header of a written answer, where that header is not the generation prompt."""
        trial = self.template.trial(*stand_in.history, trials.ANSWER)
        header, found, _ = trial.rpartition(trials.ANSWER_TEXT)
        if not found or not answered.startswith(header):
            raise Unusable(
                "the chat template writes an answer without its generation prompt",
                "make token rows with `dflash-extract generate` or pass --chat-template",
            )
        return answered[len(header) :]

    def _as_generated(self, text: str, answer: Message, remark: Remark) -> str:
        """End the text where the target stopped, and remark on any part of the answer that it lacks."""
        if answer.reasoning.strip()[:_SAMPLE_CHARACTERS] not in text:
            remark("reasoning left out, since the template does not write it")
        if answer.calls and answer.content.strip()[:_SAMPLE_CHARACTERS] not in text:
            remark("text beside a tool call left out, since the template does not write it")
        if answer.served.cut:
            return self._without_closing(text, answer)
        ending = self._call_ending if answer.calls else self._answer_ending
        return text.removesuffix(ending.surplus) + ending.missing

    def _without_closing(self, text: str, answer: Message) -> str:
        """End an answer that was cut off at its own last words, since the target never closed it."""
        text = text.removesuffix(self._closing(trials.ANSWER))
        if not answer.content:  # it was cut off while reasoning
            reasoning, _, _ = text.rpartition("</think>")
            text = reasoning or text
        last_words = (answer.content or answer.reasoning).strip()
        if not last_words or last_words not in text:
            return ""
        return text[: text.rfind(last_words) + len(last_words)]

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

        # Some targets, such as GLM, end a turn by writing the header of the next one.
        continued = self.template.trial(trials.USER, answer, following, prompt=True)
        answer_end = continued.find(trials.ANSWER_TEXT) + len(trials.ANSWER_TEXT)
        next_turn = continued[answer_end:].removeprefix(closing)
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
        _, _, closing = self.template.trial(trials.USER, answer).rpartition(trials.ANSWER_TEXT)
        return closing

    def _omits_generation_prompt(self, previous_role: str, answer: Message, reasoning: str) -> bool:
        """Say whether an answer of this kind, with this reasoning, is written without the generation prompt."""
        key = (previous_role, bool(answer.calls), reasoning)
        if key not in self._omissions:
            stand_in = self._stand_in(previous_role)
            similar = trials.CALL if answer.calls else trials.ANSWER
            answered = self.template.trial(*stand_in.history, replace(similar, reasoning=reasoning))
            self._omissions[key] = bool(answered) and not answered.startswith(stand_in.prompt)
        return self._omissions[key]

    def _stand_in(self, previous_role: str) -> _StandIn:
        if previous_role not in self._stand_ins:
            history = _STAND_IN_HISTORIES.get(previous_role, (trials.USER,))
            if not self.template.trial(*history, prompt=True):  # the template refuses it
                history = (trials.USER,)
            prompt = self.template.trial(*history, prompt=True)
            history_length = _common_prefix_length(prompt, self.template.trial(*history))
            self._stand_ins[previous_role] = _StandIn(history, prompt, generation_prompt=prompt[history_length:])
        return self._stand_ins[previous_role]


def _continuation(prompt: str, answered: str) -> str | None:
    """Return what `answered` adds to `prompt`, or None if the target could not have gone on in that way."""
    if not answered.startswith(prompt):
        return None
    added = answered[len(prompt) :]
    if opens_reasoning(prompt) and "</think>" not in added:
        return None
    return added


def _common_prefix_length(one: str, other: str) -> int:
    shorter = min(len(one), len(other))
    for position in range(shorter):
        if one[position] != other[position]:
            return position
    return shorter
