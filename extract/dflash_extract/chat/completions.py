"""Works out an answer's *completion*: the text that the target would generate for it, through its stop token.

The history is rendered twice, first as a prompt and then with the answer. The completion is what the second text
adds, up to the token at which an engine stops:

    as a prompt       <user>Hi<end> <assistant>
    with the answer   <user>Hi<end> <assistant>Hello.<end> <footer>
    the completion                             Hello.<end>

Here `<assistant>` is the *generation prompt*: what a template appends to the history to ask for an answer.

This fails if the second text does not start with the first, as when a template rewrites earlier turns once they are
answered. The answer is then rendered after a short *stand-in* history. If even that differs from its prompt, or lacks
the reasoning, the completion is pieced together: the reasoning in the target's markup, and then the rest.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from dflash_extract.chat import trials
from dflash_extract.chat.adapt import Remark
from dflash_extract.chat.endings import Endings
from dflash_extract.chat.markup import TAG, after, between, shared_start
from dflash_extract.chat.messages import Message
from dflash_extract.chat.reasoning import REASONING_IS_OFF, THINK
from dflash_extract.chat.template import Template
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
    prompt: str  # the history from its question on, rendered with the generation prompt
    generation_prompt: str


class Completions:
    """Finds completions under one template. `stops` holds the text of each of the target's stop tokens."""

    def __init__(self, template: Template, stops: Sequence[str]) -> None:
        self.template = template
        self._endings = Endings(template, stops)
        self._markup = template.reasoning.markup
        self._stand_ins: dict[str, _StandIn] = {}
        self._omissions: dict[tuple[str, bool, str], bool] = {}
        self._forgotten: dict[tuple[str, bool, bool], bool] = {}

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
            and self._omits_generation_prompt(previous_role, answer, reasoning=trials.REASONING_TEXT)
        )
        if is_bound_to_fail or self._must_restore_reasoning(previous_role, answer):
            return None  # knowing this saves a render of the whole history
        text = _continuation(prompt, self.template.render([*history, answer], tools))
        if text is None:
            return None
        return self._as_generated(text, previous_role, answer, remark)

    def after_stand_in(self, previous_role: str, answer: Message, remark: Remark) -> str:
        """Return the completion after a stand-in history, which is cheap to render and has nothing to rewrite."""
        stand_in = self._stand_in(previous_role)
        if self._must_restore_reasoning(previous_role, answer):
            return self._as_generated(self._pieced_together(stand_in, answer), previous_role, answer, remark)
        text = _continuation(stand_in.prompt, self._answered(stand_in, answer))
        if text is None and previous_role == "assistant":
            return self.after_stand_in("user", answer, remark)
        if text is None:
            text = self._with_empty_reasoning(previous_role, answer)
        if text is None:
            text = self._pieced_together(stand_in, answer)
        return self._as_generated(text, previous_role, answer, remark)

    def _answered(self, stand_in: _StandIn, answer: Message) -> str:
        return _from_question(self.template.render([*stand_in.history, answer]))

    def _must_restore_reasoning(self, previous_role: str, answer: Message) -> bool:
        """Say whether the answer has reasoning that the target would write, and that the template forgets."""
        if not answer.split_inline_reasoning().reasoning or not self._has_room_to_reason(self._stand_in(previous_role)):
            return False
        is_inline = not answer.reasoning
        key = (previous_role, bool(answer.calls), is_inline)
        if key not in self._forgotten:
            similar = trials.CALL if answer.calls else trials.ANSWER
            if is_inline:
                similar = replace(similar, content=f"<think>{trials.REASONING_TEXT}</think>{similar.content}")
            else:
                similar = replace(similar, reasoning=trials.REASONING_TEXT)
            answered = self.template.trial(*self._stand_in(previous_role).history, similar)
            self._forgotten[key] = trials.REASONING_TEXT not in answered
        return self._forgotten[key]

    def _has_room_to_reason(self, stand_in: _StandIn) -> bool:
        markup = self._markup
        if not markup:
            return False
        opens_it_itself = bool(markup.opening.strip()) and not self.template.thinking_is_switched_off
        return markup.is_open(stand_in.prompt) or opens_it_itself

    def _with_empty_reasoning(self, previous_role: str, answer: Message) -> str | None:
        """Handle a prompt that opens the reasoning, where the template closes it only if there is some.

        The answer is rendered with a placeholder for its reasoning, and the placeholder is then removed.
        """
        if answer.reasoning or not self.template.spelling.has_reasoning:
            return None
        if self._omits_generation_prompt(previous_role, answer, reasoning=trials.REASONING_TEXT):
            return None
        stand_in = self._stand_in(previous_role)
        answered = self._answered(stand_in, replace(answer, reasoning=trials.REASONING_TEXT))
        text = _continuation(stand_in.prompt, answered)
        if text is None:
            return None
        return text.replace(trials.REASONING_TEXT, "", 1) or None

    def _pieced_together(self, stand_in: _StandIn, answer: Message) -> str:
        """As a last resort, render the answer without its reasoning, and put that back if the prompt has room."""
        split = answer.split_inline_reasoning()
        text = self._without_reasoning(stand_in, replace(split, reasoning=""))
        markup = self._markup
        if not markup or not self._has_room_to_reason(stand_in):
            return text
        if not split.reasoning and not markup.is_open(stand_in.prompt):
            return text
        return markup.around(split.reasoning, stand_in.prompt) + markup.without_empty_block(text)

    def _without_reasoning(self, stand_in: _StandIn, answer: Message) -> str:
        """Return what follows the prompt in a written answer, or else what follows the header in its place."""
        if answer.served.cut and not answer.content and not answer.calls:
            return ""
        answered = self._answered(stand_in, answer)
        if answered.startswith(stand_in.prompt) and answered != stand_in.prompt:
            return answered.removeprefix(stand_in.prompt)

        header = self._call_header if answer.calls else self._answer_header
        _, found, text = self.template.render([trials.USER, answer]).partition(trials.USER_TEXT + header)
        if not found:
            raise Unusable(
                "the chat template writes an answer without its generation prompt",
                "make token rows with `dflash-extract generate` or pass --chat-template",
            )
        return text

    @cached_property
    def _answer_header(self) -> str:
        """What stands between a user's text and a written answer, less any marker that the target writes itself.

        With the prompt `<assistant><plan></plan>` and the answer `<assistant><reply>Hi`, the marker is `<reply>`.
        """
        stand_in = self._stand_in("user")
        asked = after(stand_in.prompt, trials.USER_TEXT)
        lead = between(self.template.trial(trials.USER, trials.ANSWER), trials.USER_TEXT, trials.ANSWER_TEXT)
        shared = shared_start(lead, asked)
        only_asked = asked.removeprefix(shared)
        if only_asked.strip() == stand_in.generation_prompt.strip():
            return lead  # the two have no header in common, so all of it is one

        marker_start = len(lead)
        for tag in reversed(list(TAG.finditer(lead, len(shared)))):
            if tag.group() in only_asked or tag.group() == "</think>":
                break
            marker_start = tag.start()
        return lead[:marker_start]

    @cached_property
    def _call_header(self) -> str:
        written = after(self.template.trial(trials.USER, trials.CALL), trials.USER_TEXT)
        through_empty_reasoning, found, _ = written.partition("</think>")
        if found and not written.startswith(self._answer_header):
            return through_empty_reasoning + found
        return shared_start(written, self._answer_header)

    def _as_generated(self, text: str, previous_role: str, answer: Message, remark: Remark) -> str:
        """End the text where the target stopped, and remark on any part of the answer that it lacks."""
        split = answer.split_inline_reasoning()
        if split.reasoning.strip()[:_SAMPLE_CHARACTERS] not in text:
            remark(self._why_no_reasoning(previous_role))
        if split.content.strip()[:_SAMPLE_CHARACTERS] not in text:
            what = "text beside a tool call" if answer.calls else "some of an answer's text"
            remark(f"{what} left out, since the template does not write it")
        return self._endings.as_generated(text, answer)

    def _why_no_reasoning(self, previous_role: str) -> str:
        if self.template.thinking_is_switched_off:
            return REASONING_IS_OFF
        if self._markup and not self._has_room_to_reason(self._stand_in(previous_role)):
            return f"reasoning left out, since the prompt does not open it after a {previous_role} message"
        return "reasoning left out, since the template does not write it"

    def _omits_generation_prompt(self, previous_role: str, answer: Message, reasoning: str) -> bool:
        """Say whether an answer of this kind, with this reasoning, is written without the generation prompt."""
        key = (previous_role, bool(answer.calls), reasoning)
        if key not in self._omissions:
            stand_in = self._stand_in(previous_role)
            similar = trials.CALL if answer.calls else trials.ANSWER
            answered = _from_question(self.template.trial(*stand_in.history, replace(similar, reasoning=reasoning)))
            self._omissions[key] = bool(answered) and not answered.startswith(stand_in.prompt)
        return self._omissions[key]

    def _stand_in(self, previous_role: str) -> _StandIn:
        if previous_role not in self._stand_ins:
            history = _STAND_IN_HISTORIES.get(previous_role, (trials.USER,))
            if not self.template.trial(*history, prompt=True):  # the template refuses it
                history = (trials.USER,)
            prompt = _from_question(self.template.trial(*history, prompt=True))
            history_length = len(shared_start(prompt, _from_question(self.template.trial(*history))))
            self._stand_ins[previous_role] = _StandIn(history, prompt, generation_prompt=prompt[history_length:])
        return self._stand_ins[previous_role]


def _continuation(prompt: str, answered: str) -> str | None:
    """Return what `answered` adds to `prompt`, or None if the target could not have gone on in that way."""
    if not answered.startswith(prompt):
        return None
    added = answered[len(prompt) :]
    if THINK.is_open(prompt) and "</think>" not in added:
        return None
    return added


def _from_question(rendered: str) -> str:
    """Drop what precedes a stand-in's question, such as a system prompt that only a prompt has."""
    return rendered[max(rendered.find(trials.USER_TEXT), 0) :]
