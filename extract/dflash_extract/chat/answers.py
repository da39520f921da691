"""A conversation as texts with their answers marked, each answer in the context in which it would be served.

Answers share a text while each one's prompt and completion begin the next one's prompt. Where the
template rewrites earlier turns, by dropping their reasoning say, a new text starts.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dflash_extract.chat.adapt import Remark
from dflash_extract.chat.completions import Completions
from dflash_extract.chat.messages import Message
from dflash_extract.inputs.rows import Unusable

CharSpan = tuple[int, int]  # of characters


@dataclass(frozen=True)
class Marked:
    text: str
    spans: list[CharSpan]


def marked_texts(
    messages: Sequence[Message], turns: Sequence[int], tools: Any, completions: Completions, remark: Remark
) -> list[Marked]:
    """turns: which messages are the answers to mark."""
    texts: list[Marked] = []  # from the last, as are their spans
    pending, searching, refusal = list(turns), True, None
    trusted: set[tuple[str, bool]] = set()  # kinds of answer whose completion proved not to depend on the history

    @functools.cache
    def alone(turn: int) -> str:
        return completions.alone(messages[turn - 1].role, messages[turn], remark)

    while pending:
        turn = pending.pop()
        history, after = messages[:turn], messages[turn - 1].role
        kind = after, bool(messages[turn].calls)
        try:
            prompt = completions.template.render(history, tools, prompt=True)
            is_known = kind in trusted and prompt.endswith(completions.lead(after))
            served = None if is_known else completions.after(prompt, history, messages[turn], tools, remark)
            completion = alone(turn) if served is None else served
        except Unusable as error:
            refusal = error
            continue
        if not texts or not texts[-1].text.startswith(prompt + completion):
            texts.append(Marked(prompt + completion, []))
        texts[-1].spans.append((len(prompt), len(prompt) + len(completion)))
        with suppress(Unusable):
            if pending and completion == alone(turn):
                trusted.add(kind)
        if searching and pending:
            spans = _earlier_spans(texts[-1], messages, pending, tools, completions, alone)
            searching = spans is not None
            texts[-1].spans.extend(spans or ())
            del pending[len(pending) - len(spans or ()) :]
    if refusal and not texts:
        raise refusal
    if refusal:
        remark(f"some answers left out, since {refusal.cause}" + (f" ({refusal.detail})" if refusal.detail else ""))
    return [Marked(each.text, each.spans[::-1]) for each in reversed(texts)]


def _earlier_spans(
    marked: Marked,
    messages: Sequence[Message],
    turns: list[int],
    tools: Any,
    completions: Completions,
    alone: Callable[[int], str],
) -> list[CharSpan] | None:
    """Where the last of `turns` stand in the text, latest first. None if a search cannot tell.

    Rendering each answer's prompt would take quadratic time. So completions are searched for, and only
    the earliest is checked against its prompt: whatever rewrites a later turn rewrites that one too.
    """
    text, limit = marked.text, marked.spans[-1][0]
    found: list[tuple[int, str, int]] = []  # where a generation prompt starts, it and the completion, and its length
    try:
        for turn in reversed(turns):
            lead = completions.lead(messages[turn - 1].role)
            piece = lead + alone(turn)
            start = text.rfind(piece, 0, limit)
            if start < 0:
                break
            found.append((start, piece, len(lead)))
            limit = start + len(lead)
        if not found:
            return []
        prompt = completions.template.render(messages[: turns[-len(found)]], tools, prompt=True)
    except Unusable:
        return None
    if prompt != text[:limit]:
        return None
    # A search from the front must agree, or else some message quotes an answer with its header.
    position = found[-1][0]
    for start, piece, _ in reversed(found):
        if text.find(piece, position) != start:
            return None
        position = start + len(piece)
    return [(start + lead, start + len(piece)) for start, piece, lead in found]
