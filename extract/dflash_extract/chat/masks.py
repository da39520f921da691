"""Tokenises marked text, and turns the marked spans of characters into a loss mask.

A text is tokenised whole, as an engine tokenises a prompt, and gets no BOS token but its own. The tokenizer's
character offsets then say which tokens lie in a span:

    text     <assistant>[Hello.<end>]<user>
    tokens   <assistant>  Hello  .  <end>  <user>
    mask          0         1    1    1      0

The texts of one conversation often start alike. No token reaches across a special token, so what a text shares with
the one before it, up to a special token, is not tokenised again.
"""

import functools
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import numpy as np

from dflash_extract.chat.answers import CharSpan, MarkedText
from dflash_extract.chat.tokens import Tokens
from dflash_extract.inputs.rows import Unusable

_CHARACTERS_PER_TOKEN = 128  # more than any text averages, so what lies beyond need not be tokenised


@dataclass(frozen=True)
class _Prefix:
    """The start of a text whose tokens are known already. None of it is supervised."""

    text: str = ""
    ids: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))


def tokenise(texts: Sequence[MarkedText], tokenizer: Any, max_length: int) -> list[Tokens]:
    """Make a document of each text. It may be longer than `max_length`, which only bounds the work."""
    documents = []
    prefix = _Prefix()
    for marked, following in zip_longest(texts, texts[1:]):
        rest = _after_prefix(marked, prefix, max_length)
        if not tokenizer.is_fast:
            documents.append(_tokenise_piece_by_piece(rest, tokenizer))
            continue
        encoding = tokenizer.backend_tokenizer.encode(rest.text, add_special_tokens=False)
        ids = np.concatenate([prefix.ids, np.array(encoding.ids, np.int64)])
        mask = np.concatenate([np.zeros(len(prefix.ids), bool), _mask(encoding, rest)])
        documents.append(Tokens(ids, mask))
        if following:
            prefix = _next_prefix(prefix, rest.text, encoding, following, _boundary_ids(tokenizer))
    return documents


def tokenise_unmarked(text: str, tokenizer: Any, max_length: int) -> np.ndarray:
    """Return the token ids of a text that needs no mask."""
    (document,) = tokenise([MarkedText(text, [])], tokenizer, max_length)
    return document.ids


def _after_prefix(marked: MarkedText, prefix: _Prefix, max_length: int) -> MarkedText:
    """Return the part of the text that must be tokenised, with its spans counted from that part's start."""
    offset = len(prefix.text)
    text = marked.text[offset : max_length * _CHARACTERS_PER_TOKEN]
    try:
        text.encode()  # JSON can hold half of a surrogate pair, which a tokenizer refuses
    except UnicodeError:
        raise Unusable("not valid Unicode", "correct the text, or name its encoding with --encoding") from None
    return MarkedText(text, [CharSpan(span.start - offset, span.end - offset) for span in marked.spans])


def _mask(encoding: Any, marked: MarkedText) -> np.ndarray:
    """Supervise the tokens that start within a span. `encoding` is the `tokenizers.Encoding` of the text."""
    mask = np.zeros(len(encoding), bool)
    tokens = range(len(mask))

    def start_of(token: int) -> float:
        start, end = encoding.token_to_chars(token)
        if start == end:
            # A tokenizer that trims offsets gives white space no width, and places it where it ends.
            return start - 0.5
        return start

    for span in marked.spans:
        first = bisect_left(tokens, float(span.start), key=start_of)
        stop = bisect_left(tokens, float(span.end), key=start_of)
        if first > 0:
            # The token before may reach into the answer. It counts if it holds more of it than white space.
            _, previous_end = encoding.token_to_chars(first - 1)
            if marked.text[span.start : min(span.end, previous_end)].strip():
                first -= 1
        mask[first:stop] = True
    return mask


def _next_prefix(
    prefix: _Prefix, text: str, encoding: Any, following: MarkedText, boundary_ids: frozenset[int]
) -> _Prefix:
    """Extend `prefix` into `text`, up to the last special token that `following` shares before its first answer."""
    first_answer = following.spans[0].start
    if not following.text.startswith(prefix.text) or first_answer < len(prefix.text):
        return _Prefix()
    unsupervised = following.text[len(prefix.text) : first_answer]
    ids = encoding.ids
    for token in reversed(range(len(ids))):
        if ids[token] not in boundary_ids:
            continue
        start, end = encoding.token_to_chars(token)
        if start > 0 and unsupervised.startswith(text[:end]):
            shared_ids = np.array(ids[:token], np.int64)
            return _Prefix(prefix.text + text[:start], np.concatenate([prefix.ids, shared_ids]))
    return _Prefix()


@functools.lru_cache(4)
def _boundary_ids(tokenizer: Any) -> frozenset[int]:
    """Return the special tokens that are matched wherever they stand, and take no white space from before them."""
    ids = set()
    for token_id, token in tokenizer.added_tokens_decoder.items():
        if token.special and not (token.lstrip or token.normalized or token.single_word):
            ids.add(token_id)
    return frozenset(ids)


def _tokenise_piece_by_piece(marked: MarkedText, tokenizer: Any) -> Tokens:
    """Tokenise each span and each gap between spans on its own, for a tokenizer that gives no offsets."""
    ids: list[int] = []
    mask: list[bool] = []

    def add(piece: str, supervised: bool) -> None:
        piece_ids = tokenizer.encode(piece, add_special_tokens=False)
        ids.extend(piece_ids)
        mask.extend([supervised] * len(piece_ids))

    position = 0
    for span in marked.spans:
        add(marked.text[position : span.start], supervised=False)
        add(marked.text[span.start : span.end], supervised=True)
        position = span.end
    add(marked.text[position:], supervised=False)
    return Tokens(np.array(ids, np.int64), np.array(mask, bool))
