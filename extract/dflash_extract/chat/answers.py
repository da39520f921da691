"""Renders a conversation as text and marks its answers, each in the context in which it would be served.

Answers share a text as long as each one's prompt and completion are the start of the next one's prompt. With the
marked spans in brackets:

    <user>2+2?<end><assistant>[4<end>]<user>3+3?<end><assistant>[6<end>]

Some templates rewrite earlier turns, for instance by dropping their reasoning. The first answer then differs from
how it was generated, so it needs a text of its own:

    <user>2+2?<end><assistant>[<think>Add.</think>4<end>]
    <user>2+2?<end><assistant>4<end><user>3+3?<end><assistant>[<think>Again.</think>6<end>]

The plain way is to render every answer's prompt and completion, which takes time quadratic in the turns. So the work
starts at the last answer, and searches its text for the earlier ones. Whenever that is in doubt, it falls back on
the plain way.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dflash_extract.chat.adapt import Remark
from dflash_extract.chat.completions import Completions
from dflash_extract.chat.messages import Message
from dflash_extract.chat.tools import Tools
from dflash_extract.inputs.rows import Unusable


class CharSpan(NamedTuple):
    """The characters `text[start:end]`."""

    start: int
    end: int


@dataclass(frozen=True)
class MarkedText:
    """A rendered text and the spans of it that are supervised."""

    text: str
    spans: list[CharSpan]


def mark_answers(
    messages: Sequence[Message], turns: Sequence[int], tools: Tools, completions: Completions, remark: Remark
) -> list[MarkedText]:
    """Mark the answers at `turns`. One that the template refuses is left out, unless it refuses them all."""
    finder = _AnswerFinder(messages, tools, completions, remark)
    texts: list[MarkedText] = []  # the latest comes first, and so it is with the spans of each
    refusal: Unusable | None = None
    pending = list(turns)
    while pending:
        turn = pending.pop()
        try:
            prompt, completion = finder.render(turn)
        except Unusable as error:
            refusal = error
            continue

        answered = prompt + completion
        if not texts or not texts[-1].text.startswith(answered):
            texts.append(MarkedText(answered, []))
        current = texts[-1]
        current.spans.append(CharSpan(len(prompt), len(answered)))

        if pending:
            finder.compare_with_stand_in(turn, completion)
            for span in finder.search(current.text, pending, before=len(prompt)):
                current.spans.append(span)
                pending.pop()

    if refusal:
        if not texts:
            raise refusal
        detail = f" ({refusal.detail})" if refusal.detail else ""
        remark(f"some answers left out, since {refusal.cause}{detail}")
    return [MarkedText(marked.text, marked.spans[::-1]) for marked in reversed(texts)]


class _AnswerKind(NamedTuple):
    """What a template may go by when it chooses how to write an answer."""

    previous_role: str
    has_calls: bool


@dataclass(frozen=True)
class _Match:
    """A place in a text where a generation prompt is followed by an answer's completion."""

    turn: int
    start: int  # of the generation prompt
    completion: CharSpan


class _AnswerFinder:
    """Locates the answers of one conversation, and remembers which short cuts are safe in it."""

    def __init__(self, messages: Sequence[Message], tools: Tools, completions: Completions, remark: Remark) -> None:
        self._messages = messages
        self._tools = tools
        self._completions = completions
        self._remark = remark
        self._stand_in_completions: dict[int, str] = {}
        self._history_free_kinds: set[_AnswerKind] = set()  # their completion proved not to depend on the history
        self._can_search = True

    def render(self, turn: int) -> tuple[str, str]:
        """Return the answer's prompt and its completion."""
        prompt = self._prompt(turn)
        if self._kind(turn) in self._history_free_kinds and prompt.endswith(self._generation_prompt(turn)):
            return prompt, self._stand_in_completion(turn)
        history = self._messages[:turn]
        completion = self._completions.after_history(prompt, history, self._messages[turn], self._tools, self._remark)
        if completion is None:
            completion = self._stand_in_completion(turn)
        return prompt, completion

    def compare_with_stand_in(self, turn: int, completion: str) -> None:
        """If a short stand-in history gives the same completion, let `render` use it for answers of this kind."""
        try:
            is_same = completion == self._stand_in_completion(turn)
        except Unusable:
            return
        if is_same:
            self._history_free_kinds.add(self._kind(turn))

    def search(self, text: str, turns: Sequence[int], before: int) -> list[CharSpan]:
        """Find as many of the last `turns` as stand unchanged in `text[:before]`, and return them latest first.

        Once a search cannot be confirmed, it and all later searches find nothing.
        """
        if not self._can_search:
            return []
        try:
            matches = self._match_backwards(text, turns, before)
            if not matches:
                return []
            if self._follows_its_prompt(text, matches[-1]) and _is_unambiguous(text, matches):
                return [match.completion for match in matches]
        except Unusable:
            pass  # the plain way leaves out only the answers that the template refuses
        self._can_search = False
        return []

    def _match_backwards(self, text: str, turns: Sequence[int], before: int) -> list[_Match]:
        matches = []
        for turn in reversed(turns):
            generation_prompt = self._generation_prompt(turn)
            wanted = generation_prompt + self._stand_in_completion(turn)
            start = text.rfind(wanted, 0, before)
            if start < 0:
                break
            completion = CharSpan(start + len(generation_prompt), start + len(wanted))
            matches.append(_Match(turn, start, completion))
            before = completion.start
        return matches

    def _follows_its_prompt(self, text: str, earliest: _Match) -> bool:
        """Checking the earliest match is enough, since whatever rewrites a later turn rewrites that one too."""
        return self._prompt(earliest.turn) == text[: earliest.completion.start]

    def _prompt(self, turn: int) -> str:
        return self._completions.template.render(self._messages[:turn], self._tools, prompt=True)

    def _generation_prompt(self, turn: int) -> str:
        return self._completions.generation_prompt(self._messages[turn - 1].role)

    def _stand_in_completion(self, turn: int) -> str:
        if turn not in self._stand_in_completions:
            previous_role = self._messages[turn - 1].role
            completion = self._completions.after_stand_in(previous_role, self._messages[turn], self._remark)
            self._stand_in_completions[turn] = completion
        return self._stand_in_completions[turn]

    def _kind(self, turn: int) -> _AnswerKind:
        return _AnswerKind(self._messages[turn - 1].role, bool(self._messages[turn].calls))


def _is_unambiguous(text: str, matches: list[_Match]) -> bool:
    """A search from the front must find the same places, or else some message quotes an answer with its header."""
    position = matches[-1].start
    for match in reversed(matches):
        wanted = text[match.start : match.completion.end]
        if text.find(wanted, position) != match.start:
            return False
        position = match.completion.end
    return True
