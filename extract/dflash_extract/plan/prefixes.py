"""Finds the prefixes that documents share, so that each is computed and stored once, as in a prefix cache.

Sorted by their tokens, each document shares more with the one before it than with any earlier one. So one number for
each document describes all the sharing.
"""

from collections import defaultdict

import numpy as np

from dflash_extract.engines.batching import MIN_SHARED_TOKENS, shared_length
from dflash_extract.plan.corpus import Corpus
from dflash_extract.write.placement import shared_among

_TOKENS_IN_MEMORY = 1 << 26  # while documents are sorted


class Prefixes:
    """A corpus in the order of its tokens."""

    def __init__(self, corpus: Corpus) -> None:
        self._order = _sorted_by_tokens(corpus)
        self._lengths = corpus.index["length"][self._order]
        self._shared = np.zeros(len(self._order), np.int64)  # with the one before
        previous = np.empty(0, np.int32)
        for position, document in enumerate(corpus.index[self._order]):
            tokens = corpus.spool.tokens(document)
            self._shared[position] = shared_length(tokens, previous)
            previous = tokens

    def continuations(self) -> np.ndarray:
        """For each document, return one that begins with all its tokens and that none continues. It may be itself."""
        last_places = np.flatnonzero(np.append(self._shared[1:], 0) < self._lengths)
        return self._order[last_places[np.searchsorted(last_places, self._order.argsort())]]

    def parents(self) -> np.ndarray:
        """For each document, return the longest one that it continues, or else itself. A copy continues nothing."""
        parents = np.arange(len(self._order))
        path: list[tuple[int, int]] = []  # the documents that the current one begins with, and their lengths
        for document, length, shared in zip(self._order, self._lengths.tolist(), self._shared.tolist(), strict=True):
            while path and path[-1][1] > min(shared, length - 1):
                path.pop()
            if path:
                parents[document] = path[-1][0]
            path.append((document, length))
        return parents

    def sharing_order(self, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return an order of `members`, and the tokens that each shares with the one before.

        members: indices in the corpus, rising. A *tree* is a run of documents that share a prefix. Trees stay in the
        order of the files.
        """
        places = np.flatnonzero(np.isin(self._order, members))
        order = np.searchsorted(members, self._order[places])
        shared = shared_among(self._shared, places)
        shared[shared < MIN_SHARED_TOKENS] = 0
        tree_of_each = np.cumsum(shared == 0) - 1
        first_in_files = np.minimum.reduceat(order, np.flatnonzero(shared == 0))  # for each tree
        by_tree = first_in_files[tree_of_each].argsort(kind="stable")
        return order[by_tree], shared[by_tree]


def _sorted_by_tokens(corpus: Corpus) -> np.ndarray:
    """Sort by a few tokens at a time, since all would not fit in memory. Only those that tie need the next few."""
    documents = corpus.index
    order: list[int] = []
    to_sort = [(list(range(len(documents))), 0)]  # a stack of groups, each with the tokens that it has in common
    while to_sort:
        group, begin = to_sort.pop()
        if len(group) == 1 or documents["length"][group].max() <= begin:
            order += group
            continue
        end = begin + max(MIN_SHARED_TOKENS, min(2 * begin, _TOKENS_IN_MEMORY // len(group)))
        by_tokens: dict[bytes, list[int]] = defaultdict(list)
        for member in group:
            by_tokens[corpus.spool.tokens(documents[member], begin, end).tobytes()].append(member)
        to_sort += [(by_tokens[tokens], end) for tokens in sorted(by_tokens, reverse=True)]
    return np.array(order)
