"""Keyed tokens: token ids in which each image's placeholders spell the hash of that image.

Every image of one size has the same tokens, and other states. But shared prefixes, duplicates, the split and a store's
id all rest on equal tokens having equal states. So extraction works on keyed tokens, for which that holds:

    ids      Describe  <image>  <image>  <image>  .
    keyed    Describe  -first   -rest    -rest    .      `first` and `rest` each hold 30 bits of the hash

A store holds the plain ids, and a table of `layout.IMAGE`s from which they are keyed again.
"""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from dflash_shared.store import lookup
from dflash_shared.store.part import Part

_HALF = 1 << 30  # only an image's first placeholder is below -_HALF


def image_hash(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8]) >> 4


def keyed(ids: np.ndarray, images: Iterable[tuple[int, int, int]]) -> np.ndarray:
    """images: each one's first placeholder, the position after its last, and its hash."""
    tokens = ids.copy()
    for begin, end, value in images:
        span = tokens[begin:end]  # a processor may put other tokens between the placeholders, as between tiles
        span[span == ids[begin]] = -1 - value % _HALF
        span[0] = -1 - _HALF - value // _HALF % _HALF
    return tokens


def images_in(tokens: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """Yield the `images` that `keyed` was given."""
    for begin, following in pairwise([*np.flatnonzero(tokens < -_HALF).tolist(), len(tokens)]):
        last = begin + int(np.flatnonzero(tokens[begin:following] < 0)[-1])
        yield begin, last + 1, (-1 - _HALF - int(tokens[begin])) * _HALF - 1 - int(tokens[last])


def splits_a_key(tokens: np.ndarray, length: int) -> bool:
    """Say whether a prefix ends in the first half of a hash, which two images may have in common."""
    return length > 0 and bool(tokens[length - 1] < -_HALF)


def plain(tokens: np.ndarray, placeholder: int) -> np.ndarray:
    return np.where(tokens < 0, placeholder, tokens)


def stored_tokens(part: Part, split: str, index: int, ids: np.ndarray | None = None) -> np.ndarray:
    """Return a stored document's keyed tokens. `ids` are its plain ones, if they have been read already."""
    images = lookup.answers_of(part.images(split), index)[["begin", "end", "hash"]]
    return keyed(part.tokens(split, index) if ids is None else ids, images.tolist())
