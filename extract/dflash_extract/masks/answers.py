"""Makes the loss mask of a conversation: marks its answers in the rendered text, and then tokenises that.

The plain rule: an answer's context is the prompt that an engine would render for it, and its supervised tokens are its
*completion*, which is what the target would generate after that prompt (see `completions`). Answers share a text as
long as each one's prompt and completion are the start of the next one's prompt. With the completions in brackets:

    <user>2+2?<end><assistant>[4<end>]<user>3+3?<end><assistant>[6<end>]

Some templates rewrite earlier turns, as Qwen3's does by dropping their reasoning. The first answer then differs from
how it was generated, so it needs a text, and later a document, of its own:

    <user>2+2?<end><assistant>[<think>Add.</think>4<end>]
    <user>2+2?<end><assistant>4<end><user>3+3?<end><assistant>[<think>Again.</think>6<end>]

`mark_answers`, `tokenise` and `_loss_mask` are that rule. The rest of this module only saves time.
"""

import functools
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise, zip_longest
from typing import Any, NamedTuple

import numpy as np

from dflash_extract.conversations.types import Message, Tokens, Tools, Warn
from dflash_extract.inputs.records import Unusable, has_bad_bytes
from dflash_extract.masks.completions import Completions, completions_for
from dflash_extract.masks.template import Template

_NO_PREFIX = ("", np.zeros(0, np.int64))

Span = tuple[int, int]  # the characters text[start:end]


class MarkedText(NamedTuple):
    """A rendered text and the spans of it that are supervised."""

    text: str
    spans: list[Span]


def mark_answers(
    messages: Sequence[Message], turns: Sequence[int], tools: Tools, template: Template, warn: Warn
) -> list[MarkedText]:
    """Mark the answers at `turns`. One that the template refuses is left out, unless it refuses them all."""
    texts: list[MarkedText] = []  # the latest comes first, and so it is with the spans of each
    refusal: Unusable | None = None
    pending = list(turns)
    can_search = True
    while pending:
        turn = pending.pop()
        try:
            prompt = template.render(messages[:turn], tools, prompt=True)
            completion = _kind(messages, turn, template).after_history(prompt, messages[: turn + 1], tools, warn)
        except Unusable as error:
            refusal = error
            continue

        answered = prompt + completion
        if not texts or not texts[-1].text.startswith(answered):
            texts.append(MarkedText(answered, []))
        current = texts[-1]
        current.spans.append((len(prompt), len(answered)))

        if can_search:
            found = _search(current.text, len(prompt), messages, pending, tools, template, warn)
            can_search = found is not None
            for span in found or ():
                current.spans.append(span)
                pending.pop()

    if refusal:
        if not texts:
            raise refusal
        detail = f" ({refusal.detail})" if refusal.detail else ""
        warn(f"some answers left out, since {refusal.cause}{detail}")
    return [MarkedText(text, spans[::-1]) for text, spans in reversed(texts)]


def tokenise(texts: Sequence[MarkedText], tokenizer: Any, max_length: int) -> list[Tokens]:
    """Make a document of each text. It may be longer than `max_length`, which only bounds the work.

    A text is tokenised in one piece, as an engine tokenises a prompt, and gets no BOS token but its own.
    """
    documents = []
    prefix, prefix_ids = _NO_PREFIX  # the start of this text, where the text before it has the same tokens
    for marked, following in zip_longest(texts, texts[1:]):
        text = marked.text[len(prefix) : max_length * 128]  # no text averages so many characters to a token
        spans = [(start - len(prefix), end - len(prefix)) for start, end in marked.spans]
        if has_bad_bytes(text):  # a tokenizer refuses half of a surrogate pair
            raise Unusable("not valid Unicode", "correct the text, or name its encoding with --encoding")
        if not tokenizer.is_fast:  # it gives no offsets, so each span and each gap is tokenised on its own
            edges = [0, *(edge for span in spans for edge in span), len(text)]
            pieces = [tokenizer.encode(text[start:end], add_special_tokens=False) for start, end in pairwise(edges)]
            mask = np.repeat(np.arange(len(pieces)) % 2 == 1, [len(piece) for piece in pieces])
            documents.append(Tokens(np.array([token for piece in pieces for token in piece], np.int64), mask))
            continue
        encoding = tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)
        ids = np.concatenate([prefix_ids, np.array(encoding.ids, np.int64)])
        mask = np.concatenate([np.zeros(len(prefix_ids), bool), _loss_mask(encoding, text, spans)])
        documents.append(Tokens(ids, mask))
        if following:
            prefix, prefix_ids = _shared_prefix(prefix, text, ids, encoding, following, tokenizer)
    return documents


def _loss_mask(encoding: Any, text: str, spans: list[Span]) -> np.ndarray:
    """Supervise the tokens that start within a span, by the offsets in the text's `tokenizers.Encoding`."""
    mask = np.zeros(len(encoding), bool)
    tokens = range(len(mask))

    def start_of(token: int) -> float:
        start, end = encoding.token_to_chars(token)
        # A tokenizer that trims offsets gives white space no length, and places it where it ends.
        return start - 0.5 if start == end else start

    for start, end in spans:
        first = bisect_left(tokens, float(start), key=start_of)
        stop = bisect_left(tokens, float(end), key=start_of)
        if first > 0:
            # The token before may reach into the answer. It counts if it holds more of it than white space.
            _, previous_end = encoding.token_to_chars(first - 1)
            if text[start : min(end, previous_end)].strip():
                first -= 1
        mask[first:stop] = True
    return mask


def _shared_prefix(
    prefix: str, text: str, ids: np.ndarray, encoding: Any, following: MarkedText, tokenizer: Any
) -> tuple[str, np.ndarray]:
    """Return the text and the ids that `following` shares with `prefix + text` before its first answer.

    They end before a special token, since no token reaches across one. `ids` are those of both, `encoding` of `text`.
    """
    first_answer, _ = following.spans[0]
    if not following.text.startswith(prefix) or first_answer < len(prefix):
        return _NO_PREFIX
    unsupervised = following.text[len(prefix) : first_answer]
    boundary_ids = _boundary_ids(tokenizer)
    for token, token_id in reversed(list(enumerate(encoding.ids))):
        if token_id in boundary_ids:
            start, end = encoding.token_to_chars(token)
            if start > 0 and unsupervised.startswith(text[:end]):
                return prefix + text[:start], ids[: len(ids) - len(encoding) + token]
    return _NO_PREFIX


@functools.lru_cache(4)
def _boundary_ids(tokenizer: Any) -> frozenset[int]:
    """Return the special tokens that are matched wherever they stand, and take no white space from before them."""
    return frozenset(
        token_id
        for token_id, token in tokenizer.added_tokens_decoder.items()
        if token.special and not (token.lstrip or token.normalized or token.single_word)
    )


def _search(
    text: str, before: int, messages: Sequence[Message], turns: list[int], tools: Tools, template: Template, warn: Warn
) -> list[Span] | None:
    """Find as many of the last `turns` as stand unchanged in `text[:before]`, and return them latest first.

    Rendering every answer's prompt takes time quadratic in the turns. So each answer is rendered after a short dummy
    history (the *stub*), and a later answer's text is searched for it. Any doubt gives None, which ends this shortcut.
    """
    with suppress(Unusable):  # the plain rule leaves out only the answers that the template refuses
        matches = []  # where the generation prompt starts, and where the completion starts and ends
        for turn in reversed(turns):
            kind = _kind(messages, turn, template)
            wanted = kind.generation_prompt + kind.after_stub(messages[turn], warn)
            start = text.rfind(wanted, 0, before)
            if start < 0:
                break
            before = start + len(kind.generation_prompt)
            matches.append((start, before, start + len(wanted)))
        if not matches:
            return []
        # A search from the front must find the same places, or else some message quotes an answer with its header.
        positions = [end for _, _, end in matches[1:]] + [matches[-1][0]]
        pairs = zip(matches, positions, strict=True)
        is_unambiguous = all(text.find(text[start:end], position) == start for (start, _, end), position in pairs)
        # Checking the earliest prompt is enough, since whatever rewrites a later turn rewrites that one too.
        if is_unambiguous and template.render(messages[: turns[-len(matches)]], tools, prompt=True) == text[:before]:
            return [(start, end) for _, start, end in matches]
    return None


def _kind(messages: Sequence[Message], turn: int, template: Template) -> Completions:
    return completions_for(template, messages[turn - 1].role, bool(messages[turn].calls))
