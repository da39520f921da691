"""From documents' rows to the batches that the target runs.

Documents that share a prefix form a *tree*, which is cut into pieces at each fork. A target that takes pieces computes
every row once. Any other gets whole documents, and the rows that an earlier one has given are dropped.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise

import numpy as np
import torch
from torch import Tensor

from dflash_extract.target.batching import packed_batches, padded_batches
from dflash_extract.target.lineage import Lineage, Piece, rows_through
from dflash_extract.target.runner import Runner

# A shorter prefix is stored again. Borrowing it would save a few rows, and cost every reader another chunk of 64.
SHORTEST_SHARED = 16
SHORTEST_CUT = 64  # a tree is not cut into smaller batches than this

Tree = list[Piece]  # each piece is followed by all its descendants


@dataclass(frozen=True)
class Batch:
    """One forward pass."""

    rows: list[np.ndarray]  # of each document or piece
    lineage: Lineage | None = None
    wanted: np.ndarray | None = None  # the places among all its tokens whose states are stored; None is all

    @property
    def stored_rows(self) -> Tensor:
        rows = np.concatenate(self.rows)
        return torch.from_numpy(rows if self.wanted is None else rows[self.wanted])


def shared_length(one: np.ndarray, other: np.ndarray) -> int:
    """Count the tokens that two documents begin with in common."""
    both = min(len(one), len(other))
    differences = np.flatnonzero(np.not_equal(one[:both], other[:both]))
    return int(differences[0]) if len(differences) else both


def make_batches(trees: Sequence[Tree], target: Runner, batch_tokens: int) -> Iterator[Batch]:
    """The batches must be run in this order."""
    batch_tokens = min(batch_tokens, target.most_batch_tokens or batch_tokens)
    if not target.takes_pieces:
        yield from _batches_of_documents(trees, target, batch_tokens)
        return
    cut_tokens = max(batch_tokens, SHORTEST_CUT)
    large = [tree for tree in trees if _size(tree) > cut_tokens]
    small = [tree for tree in trees if _size(tree) <= cut_tokens]
    groups = _cut_into_batches(list(chain.from_iterable(large)), cut_tokens)
    for numbers in packed_batches([_size(tree) for tree in small], batch_tokens):
        groups.append([piece for number in numbers for piece in small[number]])
    yield from _batches_of_pieces(groups)


@dataclass(frozen=True)
class OwnRows:
    """The rows that one document owns."""

    start: int
    end: int
    position: int  # of the first of them in the document
    after_row: int | None  # that of the token before them

    @classmethod
    def from_rows(cls, rows: np.ndarray, borrowed: int) -> "OwnRows":
        after_row = int(rows[borrowed - 1]) if borrowed else None
        return cls(int(rows[borrowed]), int(rows[-1]) + 1, borrowed, after_row)


def make_trees(documents: Sequence[OwnRows]) -> list[Tree]:
    """Cut each document's rows wherever another goes on from them. Lenders come before their borrowers."""
    forks = np.unique([document.after_row + 1 for document in documents if document.after_row is not None])
    by_last_row: dict[int | None, Piece] = {}
    for document in documents:
        parent = by_last_row.get(document.after_row)
        inner_forks = forks[(forks > document.start) & (forks < document.end)].tolist()
        for start, end in pairwise([document.start, *inner_forks, document.end]):
            parent = Piece(start, end - start, document.position + start - document.start, parent)
            by_last_row[end - 1] = parent
    return _depth_first(list(by_last_row.values()))


def _depth_first(pieces: list[Piece]) -> list[Tree]:
    """A parent's state is kept until its last child has run. Taking the largest branch last keeps few at a time."""
    children: dict[Piece | None, list[Piece]] = defaultdict(list)
    for piece in pieces:
        children[piece.parent].append(piece)
    branch_tokens: dict[Piece, int] = {}
    for piece in reversed(pieces):
        branch_tokens[piece] = piece.length + sum(branch_tokens[child] for child in children[piece])

    trees = []
    for root in children[None]:
        tree = []
        stack = [root]
        while stack:
            tree.append(stack.pop())
            stack += sorted(children[tree[-1]], key=branch_tokens.__getitem__, reverse=True)
        trees.append(tree)
    return trees


def _size(tree: Tree) -> int:
    return sum(piece.length for piece in tree)


def _cut_into_batches(pieces: list[Piece], batch_tokens: int) -> list[list[Piece]]:
    """Fill batches to the brim, in order. A piece that does not fit becomes a chain of shorter ones."""
    batches: list[list[Piece]] = []
    room = 0
    last_cut: dict[Piece | None, Piece] = {}  # by the piece that it was cut from
    for piece in pieces:
        parent = last_cut.get(piece.parent)
        done = 0
        while done < piece.length:
            if not room:
                batches.append([])
                room = batch_tokens
            length = min(room, piece.length - done)
            parent = Piece(piece.first_row + done, length, piece.position + done, parent)
            batches[-1].append(parent)
            last_cut[piece] = parent
            done += length
            room -= length
    return batches


def _batches_of_pieces(groups: list[list[Piece]]) -> Iterator[Batch]:
    last_needed = {piece.parent: number for number, pieces in enumerate(groups) for piece in pieces}
    lineage = Lineage([])
    for number, pieces in enumerate(groups):
        later = [piece for piece in (*lineage.later, *pieces) if last_needed.get(piece, number) > number]
        lineage = Lineage(pieces, later, previous=lineage if lineage.later else None)
        are_whole_documents = not later and not any(piece.parent for piece in pieces)
        yield Batch([piece.rows for piece in pieces], None if are_whole_documents else lineage)


def _batches_of_documents(trees: Sequence[Tree], target: Runner, batch_tokens: int) -> Iterator[Batch]:
    """Run each path from a root to a leaf. A document that another begins with needs no pass of its own."""
    pieces = list(chain.from_iterable(trees))
    parents = {piece.parent for piece in pieces}
    leaves = [piece for piece in pieces if piece not in parents]
    lengths = [leaf.position + leaf.length for leaf in leaves]
    if target.is_packed:
        groups = packed_batches(lengths, batch_tokens)
    else:
        groups = padded_batches(lengths, batch_tokens, target.rope_switch)

    is_done = np.full(max((piece.first_row + piece.length for piece in pieces), default=0), False)
    for numbers in groups:
        batch = Batch([rows_through(leaves[number]) for number in numbers])
        all_rows = np.concatenate(batch.rows)
        rows, first_places = np.unique(all_rows, return_index=True)
        wanted = np.sort(first_places[~is_done[rows]])
        is_done[rows] = True
        yield batch if len(wanted) == len(all_rows) else replace(batch, wanted=wanted)
