"""Marked text to token ids and a loss mask."""

from bisect import bisect_left
from itertools import pairwise
from typing import Any

import numpy as np

from dflash_extract.data.answers import Marked
from dflash_extract.data.rows import Unusable
from dflash_extract.data.shapes import Tokens

_CHARACTERS_PER_TOKEN = 128  # more than any text averages, so what lies beyond need not be tokenised


def tokenise(marked: Marked, tokenizer: Any, max_length: int) -> Tokens:
    """As one text, like an engine's prompt, and with no BOS but the text's own.

    A token that lies across the start of an answer is supervised if it holds more of it than white space.
    """
    text = marked.text[: max_length * _CHARACTERS_PER_TOKEN]
    try:
        text.encode()
    except UnicodeError:
        raise Unusable("not valid Unicode", "correct the text, or name its encoding with --encoding") from None
    if not tokenizer.is_fast:
        return _piece_by_piece(Marked(text, marked.spans), tokenizer)
    encoding = tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)
    mask = np.zeros(len(encoding), bool)

    def begin(token: int) -> float:
        start, end = encoding.token_to_chars(token)
        return start - 0.5 * (start == end)  # a tokenizer that trims offsets gives white space no width, at its end

    for start, end in marked.spans:
        first, stop = (bisect_left(range(len(mask)), float(edge), key=begin) for edge in (start, end))
        if first and text[start : min(end, encoding.token_to_chars(first - 1)[1])].strip():
            first -= 1
        mask[first:stop] = True
    return Tokens(np.array(encoding.ids, np.int64), mask)


def _piece_by_piece(marked: Marked, tokenizer: Any) -> Tokens:
    """For a tokenizer that gives no offsets."""
    edges = [0, *(edge for span in marked.spans for edge in span), len(marked.text)]
    pieces = [tokenizer.encode(marked.text[start:end], add_special_tokens=False) for start, end in pairwise(edges)]
    mask = np.repeat(np.arange(len(pieces)) % 2 == 1, list(map(len, pieces)))
    return Tokens(np.array([token for piece in pieces for token in piece], np.int64), mask)
