"""Marked text to token ids and a loss mask."""

import functools
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise, zip_longest
from typing import Any

import numpy as np

from dflash_extract.chat.answers import CharSpan, Marked
from dflash_extract.chat.shapes import Tokens
from dflash_extract.inputs.rows import Unusable

_CHARACTERS_PER_TOKEN = 128  # more than any text averages, so what lies beyond need not be tokenised


def tokenise(texts: Sequence[Marked], tokenizer: Any, max_length: int) -> Iterator[Tokens]:
    """Each as one text, like an engine's prompt, and with no BOS but its own.

    No token reaches across a special one, so what a text shares with the one before, up to such a token,
    is not tokenised again.
    """
    known, known_ids = "", np.zeros(0, np.int64)
    for marked, following in zip_longest(texts, texts[1:]):
        text = _checked(marked.text[len(known) : max_length * _CHARACTERS_PER_TOKEN])
        spans = [(start - len(known), end - len(known)) for start, end in marked.spans]
        if not tokenizer.is_fast:
            yield _piece_by_piece(Marked(text, spans), tokenizer)
            continue
        encoding = tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)
        ids = np.concatenate([known_ids, np.array(encoding.ids, np.int64)])
        yield Tokens(ids, np.concatenate([np.zeros(len(known_ids), bool), _mask(encoding, text, spans)]))
        if following and following.text.startswith(known) and following.spans[0][0] >= len(known):
            unmarked = following.text[len(known) : following.spans[0][0]]
            characters, tokens = _shared(encoding, text, unmarked, _added_ids(tokenizer))
            known, known_ids = known + text[:characters], ids[: len(known_ids) + tokens]
            if characters:
                continue
        known, known_ids = "", ids[:0]


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise Unusable("not valid Unicode", "correct the text, or name its encoding with --encoding") from None
    return text


def _mask(encoding: Any, text: str, spans: list[CharSpan]) -> np.ndarray:
    """A token that lies across the start of an answer is supervised if it holds more of it than white space."""
    mask = np.zeros(len(encoding), bool)

    def begin(token: int) -> float:
        start, end = encoding.token_to_chars(token)
        return start - 0.5 * (start == end)  # a tokenizer that trims offsets gives white space no width, at its end

    for start, end in spans:
        first, stop = (bisect_left(range(len(mask)), float(edge), key=begin) for edge in (start, end))
        if first and text[start : min(end, encoding.token_to_chars(first - 1)[1])].strip():
            first -= 1
        mask[first:stop] = True
    return mask


def _shared(encoding: Any, text: str, other: str, special: frozenset[int]) -> tuple[int, int]:
    """Characters and tokens before the last special token that both texts reach alike."""
    ids = encoding.ids
    for token in reversed(range(len(ids))):
        if ids[token] in special:
            start, end = encoding.token_to_chars(token)
            if other.startswith(text[:end]):
                return start, token
    return 0, 0


@functools.lru_cache(4)
def _added_ids(tokenizer: Any) -> frozenset[int]:
    """The special tokens that are matched wherever they stand, and take no space with them."""
    added = tokenizer.added_tokens_decoder.items()
    return frozenset(
        n for n, each in added if each.special and not (each.lstrip or each.normalized or each.single_word)
    )


def _piece_by_piece(marked: Marked, tokenizer: Any) -> Tokens:
    """For a tokenizer that gives no offsets."""
    edges = [0, *(edge for span in marked.spans for edge in span), len(marked.text)]
    pieces = [tokenizer.encode(marked.text[start:end], add_special_tokens=False) for start, end in pairwise(edges)]
    mask = np.repeat(np.arange(len(pieces)) % 2 == 1, list(map(len, pieces)))
    return Tokens(np.array([token for piece in pieces for token in piece], np.int64), mask)
