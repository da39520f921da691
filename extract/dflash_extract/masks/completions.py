"""Works out an answer's *completion*: the text that the target would generate for it, through its stop token.

The plain rule renders the history twice, first as a prompt and then with the answer. The completion is what the second
text adds, up to the token at which an engine stops:

    as a prompt       <user>Hi<end> <assistant>
    with the answer   <user>Hi<end> <assistant>Hello.<end> <footer>
    the completion                             Hello.<end>

Here `<assistant>` is the *generation prompt*. The rule fails if the second text does not start with the first, or
lacks the answer's reasoning. The fallbacks, in the order in which they are tried:

1. The template rewrites earlier turns once they are answered (Qwen3). The answer is rendered after a *stub*: a probe
   history that ends on the same role, and has nothing to rewrite.
2. The prompt opens the reasoning, and the template closes it only if there is some (Gemma 4 after a tool's result).
   The answer is rendered with a placeholder for its reasoning.
3. The template drops the reasoning, or writes an answer under another header than its prompt (DeepSeek R1, Kimi).
   The completion is assembled from the reasoning in the target's markup, and the rest as the template writes it.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

from dflash_extract.conversations.types import Message, Tools, Warn
from dflash_extract.inputs.records import Unusable
from dflash_extract.masks import probes
from dflash_extract.masks.adapt import REASONING_IS_OFF
from dflash_extract.masks.probes import ANSWER, CALL, REASONING_TEXT, RESULT, USER, USER_TEXT, after, shared_start
from dflash_extract.masks.template import THINK, Template

# By the role of the message before the answer. One user message stands in for any other role.
_STUBS = {"tool": (USER, CALL, RESULT), "assistant": (USER, Message("assistant", probes.OTHER_TEXT))}


class Completions:
    """Finds completions for one kind of answer: templates go by the role before it, and by whether it has calls."""

    def __init__(self, template: Template, previous_role: str, has_calls: bool) -> None:
        self._template = template
        self._previous_role = previous_role
        self._has_calls = has_calls
        self._markup = markup = template.traits.reasoning_markup
        self._stub = _STUBS.get(previous_role, (USER,))
        if not template.probe(*self._stub, prompt=True):  # the template refuses it
            self._stub = (USER,)
        self._stub_prompt = _from_question(template.probe(*self._stub, prompt=True))
        history = shared_start(self._stub_prompt, _from_question(template.probe(*self._stub)))
        self.generation_prompt = self._stub_prompt.removeprefix(history)

        similar = CALL if has_calls else ANSWER
        self._suffix_to_strip, self._suffix_to_append = _find_ending(template, similar)
        self._closing = _closing(template, similar)

        opens_it_itself = markup and markup.opening.strip() and not template.traits.thinking_is_switched_off
        self._can_reason = bool(markup and (opens_it_itself or markup.is_open(self._stub_prompt)))
        reasoned = template.probe(*self._stub, replace(similar, reasoning=REASONING_TEXT))
        self._drops_reasoning = self._can_reason and REASONING_TEXT not in reasoned
        inline = replace(similar, content=f"<think>{REASONING_TEXT}</think>{similar.content}")
        self._drops_inline_reasoning = self._can_reason and REASONING_TEXT not in template.probe(*self._stub, inline)

    def after_history(self, prompt: str, messages: Sequence[Message], tools: Tools, warn: Warn) -> str:
        """Return the completion of the last message, whose prompt is `prompt`: by the plain rule or a fallback."""
        answer = messages[-1]
        text = None if self._loses_reasoning(answer) else _continuation(prompt, self._template.render(messages, tools))
        return self.after_stub(answer, warn) if text is None else self._finish(text, answer, warn)

    def after_stub(self, answer: Message, warn: Warn) -> str:
        """Apply the fallbacks."""
        if self._loses_reasoning(answer):
            return self._finish(self._assemble(answer), answer, warn)
        text = _continuation(self._stub_prompt, self._render_after_stub(answer))
        if text is None and self._previous_role == "assistant":
            return completions_for(self._template, "user", self._has_calls).after_stub(answer, warn)
        if text is None and not answer.reasoning and self._template.format.has_reasoning:  # fallback 2
            text = _continuation(self._stub_prompt, self._render_after_stub(replace(answer, reasoning=REASONING_TEXT)))
            text = (text or "").replace(REASONING_TEXT, "", 1) or None
        return self._finish(self._assemble(answer) if text is None else text, answer, warn)

    def _loses_reasoning(self, answer: Message) -> bool:
        """Say whether the answer has reasoning that the target would write, and that the template drops."""
        if answer.reasoning:
            return self._drops_reasoning
        return self._drops_inline_reasoning and bool(answer.split_inline_reasoning().reasoning)

    def _render_after_stub(self, answer: Message) -> str:
        return _from_question(self._template.render([*self._stub, answer]))

    def _assemble(self, answer: Message) -> str:
        """Fallback 3: render the answer without its reasoning, and put that back if the prompt has room for it."""
        answer = answer.split_inline_reasoning()
        body = replace(answer, reasoning="")
        text = ""
        if body.content or body.calls or not body.is_truncated:
            # The body follows the prompt in a written answer, or else the header that stands in its place.
            answered = self._render_after_stub(body)
            text = answered.removeprefix(self._stub_prompt)
            if not answered.startswith(self._stub_prompt) or not text:
                _, found, text = self._template.render([USER, body]).partition(USER_TEXT + self._header)
                if not found:
                    fix = "make records of token ids with `dflash-extract generate` or pass --chat-template"
                    raise Unusable("the chat template writes an answer without its generation prompt", fix)

        markup = self._markup
        if not markup or not self._can_reason:
            return text
        is_open = markup.is_open(self._stub_prompt)
        if not answer.reasoning and not is_open:
            return text
        # Remove the empty block that a template may write in place of reasoning.
        rest = text.lstrip().removeprefix(markup.opening.strip() or markup.opened_by).lstrip()
        if markup.closing.strip() and rest.startswith(markup.closing.strip()):
            text = rest.removeprefix(markup.closing.strip()).lstrip("\n")
        opening = "" if is_open else markup.opening
        return opening + answer.reasoning + markup.closing + text

    @functools.cached_property
    def _header(self) -> str:
        """What stands between a user's text and a written answer, less any marker that the target writes itself.

        With the prompt `<assistant><plan></plan>` and the answer `<assistant><reply>Hi`, the marker is `<reply>`.
        """
        probe = self._template.probe
        asked = after(probe(USER, prompt=True), USER_TEXT)
        header = probes.between(probe(USER, ANSWER), USER_TEXT, probes.ANSWER_TEXT)
        shared = shared_start(header, asked)
        only_asked = asked.removeprefix(shared)
        # If prompt and answer have no header in common, none of the answer's is a marker.
        if only_asked.strip() != completions_for(self._template, "user", False).generation_prompt.strip():
            for tag in reversed(list(probes.TAG.finditer(header, len(shared)))):
                if tag.group() in only_asked or tag.group() == "</think>":
                    break
                header = header[: tag.start()]
        if not self._has_calls:
            return header

        written = after(probe(USER, CALL), USER_TEXT)
        through_empty_reasoning, found, _ = written.partition("</think>")
        if found and not written.startswith(header):
            return through_empty_reasoning + found
        return shared_start(written, header)

    def _finish(self, text: str, answer: Message, warn: Warn) -> str:
        """End a completion where the target would have stopped, and warn of any part of the answer that it lacks."""
        split = answer.split_inline_reasoning()  # a text counts as written if its start is in the completion
        if split.reasoning.strip()[:20] not in text:
            is_off = self._template.traits.thinking_is_switched_off
            warn(REASONING_IS_OFF if is_off else "reasoning left out, since the template does not write it")
        if split.content.strip()[:20] not in text:
            what = "text beside a tool call" if answer.calls else "some of an answer's text"
            warn(f"{what} left out, since the template does not write it")

        if answer.is_truncated:
            return self._without_ending(text, answer)
        return text.removesuffix(self._suffix_to_strip).removesuffix(self._suffix_to_append) + self._suffix_to_append

    def _without_ending(self, text: str, answer: Message) -> str:
        """End a truncated answer at its own last words, since the target never closed it."""
        if answer.calls:  # it stopped within its last call's arguments, or else just after its calls
            text = text.removesuffix(self._suffix_to_strip)
            arguments = answer.calls[-1].arguments
            if isinstance(arguments, str) and arguments in text:
                return _through(text, arguments)
            for stop in self._template.stops:
                text = text.removesuffix(stop)
            return text

        text = text.removesuffix(self._closing)
        if not answer.content and self._markup and self._markup.closing.strip():  # it stopped while reasoning
            text = text.rpartition(self._markup.closing.strip())[0] or text
        last_words = (answer.content or answer.reasoning).strip()
        if last_words not in text:
            split = answer.split_inline_reasoning()
            last_words = (split.content or split.reasoning).strip()
        return _through(text, last_words)


completions_for = functools.lru_cache(1024)(Completions)


def _find_ending(template: Template, answer: Message) -> tuple[str, str]:
    """Compare the end of a rendered probe answer with that of a generated one.

    Return what the template writes after the target has stopped, such as a line break, and what the target writes
    through its stop token that the template does not.
    """
    stops = template.stops
    closing = _closing(template, answer)
    stop_ends = [closing.index(stop) + len(stop) for stop in stops if stop in closing]
    if stop_ends:
        return closing[min(stop_ends) :], ""

    # The first template of DeepSeek V3 closes a list of calls only if it has several.
    closing_of_two = _closing(template, replace(answer, calls=answer.calls * 2))
    if closing_of_two.startswith(closing) and closing_of_two.endswith(stops):
        return "", closing_of_two.removeprefix(closing)

    # GLM ends a turn by writing the header of the next one.
    continued = template.probe(USER, answer, RESULT if answer.calls else USER, prompt=True)
    next_turn = continued.partition(_last_text(template, answer))[2].removeprefix(closing)
    for stop in stops:
        if next_turn.startswith(stop):
            return "", stop

    # A closing tag is taken for the end of the turn, although the checkpoint does not list it as a stop.
    trimmed = closing.rstrip()
    return closing.removeprefix(trimmed) if trimmed.endswith((">", "]")) else "", ""


def _closing(template: Template, answer: Message) -> str:
    """Return what the template writes after the text of a probe answer."""
    return after(template.probe(USER, answer), _last_text(template, answer))


def _last_text(template: Template, answer: Message) -> str:
    """Return the last text of a probe answer that the template writes. Of a call, that may be any of three."""
    return max((probes.ANSWER_TEXT, probes.ARGUMENT_TEXT, probes.CALL_ID), key=template.probe(USER, answer).rfind)


def _continuation(prompt: str, answered: str) -> str | None:
    """Return what `answered` adds to `prompt`, or None if the target could not have continued in that way."""
    if not answered.startswith(prompt):
        return None
    added = answered[len(prompt) :]
    return None if THINK.is_open(prompt) and "</think>" not in added else added


def _from_question(rendered: str) -> str:
    """Drop what precedes a stub's question, such as a system prompt that only a prompt has."""
    return rendered[max(rendered.find(USER_TEXT), 0) :]


def _through(text: str, last_words: str) -> str:
    """Return the text up to the end of `last_words`, or "" if it lacks them."""
    if not last_words or last_words not in text:
        return ""
    return text[: text.rfind(last_words) + len(last_words)]
