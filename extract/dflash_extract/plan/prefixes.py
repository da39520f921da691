"""Finding the documents that begin with the same tokens, and an order that puts them side by side.

Sorted by their tokens, each document shares more with the one before it than with any earlier one. So one number for
each document describes all the sharing.
"""

from collections import defaultdict

import numpy as np

from dflash_extract.plan.documents import Corpus

# A shorter prefix is stored again. Borrowing it would save a few rows, and cost every reader another chunk of 64.
SHORTEST_SHARED = 16
_TOKENS_IN_MEMORY = 1 << 26  # while documents are sorted


def sharing_order(corpus: Corpus, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return an order of these entries of the corpus's index, and the tokens that each shares with the one before.

    A *tree* is a run of documents that share a prefix. Trees stay in the order of the files.
    """
    order = _sorted_by_tokens(corpus, documents)
    shared = _shared_with_previous(corpus, documents[order])
    shared[shared < SHORTEST_SHARED] = 0
    tree_of_each = np.cumsum(shared == 0) - 1
    first_in_files = np.minimum.reduceat(order, np.flatnonzero(shared == 0))  # for each tree
    by_tree = first_in_files[tree_of_each].argsort(kind="stable")
    return order[by_tree], shared[by_tree]


def _sorted_by_tokens(corpus: Corpus, documents: np.ndarray) -> np.ndarray:
    """Sort by a few tokens at a time, since all would not fit in memory. Only those that tie need the next few."""
    order: list[int] = []
    to_sort = [(list(range(len(documents))), 0)]  # a stack of groups, each with the tokens that it has in common
    while to_sort:
        group, begin = to_sort.pop()
        if len(group) == 1 or documents["length"][group].max() <= begin:
            order += group
            continue
        end = begin + max(SHORTEST_SHARED, min(2 * begin, _TOKENS_IN_MEMORY // len(group)))
        by_tokens: dict[bytes, list[int]] = defaultdict(list)
        for member in group:
            by_tokens[corpus.token_bytes(documents[member], begin, end)].append(member)
        to_sort += [(by_tokens[tokens], end) for tokens in sorted(by_tokens, reverse=True)]
    return np.array(order)


def _shared_with_previous(corpus: Corpus, documents: np.ndarray) -> np.ndarray:
    shared = np.zeros(len(documents), np.int64)
    previous = np.empty(0, np.int32)
    for place, document in enumerate(documents):
        tokens = corpus.tokens(document)
        shared[place] = shared_length(tokens, previous)
        previous = tokens
    return shared


def shared_length(one: np.ndarray | list[int], other: np.ndarray | list[int]) -> int:
    """Count the tokens that two documents begin with in common."""
    both = min(len(one), len(other))
    differences = np.flatnonzero(np.not_equal(one[:both], other[:both]))
    return int(differences[0]) if len(differences) else both
