"""The text that the target would generate for one answer: from the generation prompt through the end of turn."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from dflash_extract.chat.adapt import Remark
from dflash_extract.chat.messages import Message
from dflash_extract.chat.template import ANSWER, CALLING, OTHER, RESULT, SAID, USER, Template, opens_reasoning
from dflash_extract.inputs.rows import Unusable

# A short history that stands in for the real one, by the role of the message before the answer.
_STAND_INS = {"tool": (USER, CALLING, RESULT), "assistant": (USER, Message("assistant", OTHER))}


class Completions:
    def __init__(self, template: Template, stops: Sequence[str]) -> None:
        self.template = template
        self._stops = stops
        self._contexts: dict[str, tuple[tuple[Message, ...], str, str]] = {}
        self._dropped: dict[tuple[str, bool, str], bool] = {}

    def after(self, prompt: str, history: Sequence[Message], answer: Message, tools: Any, remark: Remark) -> str | None:
        """The completion after the real history, unless the template rewrites `prompt` once it is answered."""
        role = history[-1].role
        if prompt.endswith(self.lead(role)) and all(self._drops_lead(role, answer, each) for each in ("", OTHER)):
            return None
        text = _continuation(prompt, self.template.render([*history, answer], tools))
        return None if text is None else self._ended(text, answer, remark)

    def lead(self, after: str) -> str:
        """The generation prompt."""
        return self._context(after)[2]

    def alone(self, after: str, answer: Message, remark: Remark) -> str:
        """The completion after a stand-in history: cheap, and safe from a template that rewrites the real one."""
        history, prompt, _ = self._context(after)
        written = self.template.render([*history, answer])
        text = _continuation(prompt, written)
        if text is None and after == "assistant":
            return self.alone("user", answer, remark)
        may_reason = self.template.reasoning_key and not self._drops_lead(after, answer, OTHER)
        if text is None and may_reason and not answer.reasoning:
            # The prompt may open the reasoning, which the template closes only if there is some.
            reasoned = self.template.render([*history, replace(answer, reasoning=OTHER)])
            text = (_continuation(prompt, reasoned) or "").replace(OTHER, "", 1) or None
        if text is None:
            given, answer = answer, answer.split_inline()
            if (plain := replace(answer, reasoning="")) != given:
                written = self.template.render([*history, plain])
            if opens_reasoning(prompt):  # and the template cannot write what follows
                text = f"{answer.reasoning}\n</think>\n\n{self._after_header(history, written)}"
            else:
                text = _continuation(prompt, written) or self._after_header(history, written)
        return self._ended(text, answer, remark)

    def _drops_lead(self, after: str, like: Message, reasoning: str) -> bool:
        """Whether such an answer is written without the generation prompt. Knowing it saves a render."""
        key = after, bool(like.calls), reasoning
        if key not in self._dropped:
            history, prompt, _ = self._context(after)
            text = self.template.trial(*history, replace(CALLING if like.calls else ANSWER, reasoning=reasoning))
            self._dropped[key] = bool(text) and not text.startswith(prompt)
        return self._dropped[key]

    def _after_header(self, history: Sequence[Message], text: str) -> str:
        """For a generation prompt that differs from the header of a written answer."""
        header, found, _ = self.template.trial(*history, ANSWER).rpartition(SAID)
        if not found or not text.startswith(header):
            raise Unusable(
                "the chat template writes an answer without its generation prompt",
                "make token rows with `dflash-extract generate` or pass --chat-template",
            )
        return text[len(header) :]

    def _ended(self, text: str, answer: Message, remark: Remark) -> str:
        if answer.reasoning.strip()[:20] not in text:
            remark("reasoning left out, since the template does not write it")
        if answer.calls and answer.content.strip()[:20] not in text:
            remark("text beside a tool call left out, since the template does not write it")
        surplus, missing = self._endings[bool(answer.calls)]
        if answer.served.cut:
            tail = self.template.trial(USER, ANSWER).rpartition(SAID)[2]
            text = text.removesuffix(tail)
            text = text if answer.content else text.rpartition("</think>")[0] or text
            last = (answer.content or answer.reasoning).strip()
            return text[: text.rfind(last) + len(last)] if last and last in text else ""
        return text.removesuffix(surplus) + missing

    @cached_property
    def _endings(self) -> list[tuple[str, str]]:
        """For a plain answer and for a call: what follows its end-of-turn token, and that token if it is missing."""
        endings = []
        for answer, following in ((ANSWER, USER), (CALLING, RESULT)):
            closing = self.template.trial(USER, answer).rpartition(SAID)[2]
            ends = [closing.index(stop) + len(stop) for stop in self._stops if stop in closing]
            if ends:
                endings.append((closing[min(ends) :], ""))
                continue
            # Some targets end a turn by writing the next one's header.
            onward = self.template.trial(USER, answer, following, prompt=True)
            after = onward[onward.find(SAID) + len(SAID) :].removeprefix(closing)
            stop = next((stop for stop in self._stops if after.startswith(stop)), "")
            is_marked = closing.rstrip()[-1:] in (">", "]")  # by a token that the checkpoint does not list as a stop
            endings.append((closing[len(closing.rstrip()) :] if is_marked and not stop else "", stop))
        return endings

    def _context(self, after: str) -> tuple[tuple[Message, ...], str, str]:
        if after not in self._contexts:
            history = _STAND_INS.get(after, (USER,))
            history = history if self.template.trial(*history, prompt=True) else (USER,)
            prompt = self.template.trial(*history, prompt=True)
            pairs = enumerate(zip(prompt, self.template.trial(*history) + "\0", strict=False))
            shared = next((at for at, (one, other) in pairs if one != other), len(prompt))
            self._contexts[after] = history, prompt, prompt[shared:]
        return self._contexts[after]


def _continuation(prompt: str, answered: str) -> str | None:
    rest = answered[len(prompt) :] if answered.startswith(prompt) else None
    return None if rest is None or (opens_reasoning(prompt) and "</think>" not in rest) else rest
