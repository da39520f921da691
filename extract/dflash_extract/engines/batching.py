"""From a shard's documents to the batches that the target runs.

Documents that share a prefix form a *tree*, which is cut into chunks at each fork. A runner with a prefix cache
computes every token once. Any other gets complete documents, and the states that an earlier one has given are dropped.
A tree that has images is run as complete documents too.
The longest documents come first, so that a lack of memory shows at once.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dflash_extract.engines.prefix_cache import Chunk, PrefixCache, offsets_through
from dflash_extract.engines.runner import Runner, States
from dflash_extract.images.files import decode
from dflash_extract.images.keys import images_in, splits_a_key

# A shorter prefix is stored again. Sharing it would save a few tokens, and cost every reader another Zarr chunk of 64.
MIN_SHARED_TOKENS = 16
MIN_BATCH_TOKENS = 64  # a tree is not cut into smaller batches than this
_MAX_PADDING_SHARE = 0.1

Tree = list[Chunk]  # each chunk is followed by all its descendants


@dataclass(frozen=True)
class OwnTokens:
    """The offsets of the tokens that one document stores itself, after any prefix that it shares."""

    start: int
    end: int
    position: int  # of the first of them in the document
    after: int | None  # the offset of the token before them

    @classmethod
    def from_offsets(cls, offsets: np.ndarray, shared: int) -> "OwnTokens":
        after = int(offsets[shared - 1]) if shared else None
        return cls(int(offsets[shared]), int(offsets[-1]) + 1, shared, after)


@dataclass(frozen=True)
class Batch:
    """One forward pass."""

    offsets: list[np.ndarray]  # of each document's or chunk's tokens
    cache: PrefixCache | None = None
    wanted: np.ndarray | None = None  # the indices, among all its tokens, of those that are stored; None is all
    images: Any = None  # see `with_images`

    @property
    def stored_offsets(self) -> Tensor:
        offsets = np.concatenate(self.offsets)
        return torch.from_numpy(offsets if self.wanted is None else offsets[self.wanted])

    def with_images(self, target: Runner, tokens: Tensor, read: Callable[[int], bytes], multiple: int = 1) -> "Batch":
        """Return the batch with its images, if it has any, decoded and processed. `read` finds one by its hash."""
        documents = [tokens[offsets] for offsets in self.offsets]
        images = [decode(read(value)) for document in documents for _, _, value in images_in(document.numpy())]
        return replace(self, images=target.prepare_images(documents, multiple, images)) if images else self

    def run(self, target: Runner, tokens: Tensor, multiple: int = 1) -> States:
        """Return the states at `stored_offsets`. tokens: the shard's keyed tokens, by offset."""
        states = target.forward([tokens[offsets] for offsets in self.offsets], multiple, self.cache, self.images)
        if self.wanted is None:
            return states
        wanted = torch.from_numpy(self.wanted)
        return States(*(each[wanted.to(each.device, non_blocking=True)] for each in (states.hidden, states.final)))


def shared_length(one: np.ndarray, other: np.ndarray) -> int:
    """The length of two documents' common prefix."""
    both = min(len(one), len(other))
    differences = np.flatnonzero(np.not_equal(one[:both], other[:both]))
    length = int(differences[0]) if len(differences) else both
    return length - splits_a_key(one, length)


def make_trees(documents: Sequence[OwnTokens]) -> list[Tree]:
    """Cut each document's tokens wherever another continues from them. Parents must come before their children."""
    forks = np.unique([document.after + 1 for document in documents if document.after is not None])
    by_last_offset: dict[int | None, Chunk] = {}
    children: dict[Chunk | None, list[Chunk]] = defaultdict(list)
    for document in documents:
        parent = by_last_offset.get(document.after)
        inner_forks = forks[(forks > document.start) & (forks < document.end)].tolist()
        for start, end in pairwise([document.start, *inner_forks, document.end]):
            chunk = Chunk(start, end - start, document.position + start - document.start, parent)
            children[parent].append(chunk)
            by_last_offset[end - 1] = parent = chunk

    # Go depth first. A parent stays cached until its last child has run, so the largest branch is taken last.
    branch_tokens: dict[Chunk, int] = {}
    for chunk in reversed(by_last_offset.values()):
        branch_tokens[chunk] = chunk.length + sum(branch_tokens[child] for child in children[chunk])
    trees = []
    for root in children[None]:
        tree = []
        stack = [root]
        while stack:
            tree.append(stack.pop())
            stack += sorted(children[tree[-1]], key=branch_tokens.__getitem__, reverse=True)
        trees.append(tree)
    return trees


def make_batches(
    trees: Sequence[Tree], target: Runner, batch_tokens: int, tokens: Tensor | None = None
) -> Iterator[Batch]:
    """Yield the batches, which must be run in this order. tokens: by offset, if they may be keyed."""
    batch_tokens = min(batch_tokens, target.max_batch_tokens or batch_tokens)
    if not target.has_prefix_cache:
        yield from _batches_of_documents(trees, target, batch_tokens)
        return

    # A chunk may begin within an image, and mRoPE's positions depend on all the images before it.
    if tokens is not None and (is_keyed := tokens.numpy() < 0).any():
        has_images = [any(is_keyed[chunk.offsets].any() for chunk in tree) for tree in trees]
        yield from _batches_of_documents(list(compress(trees, has_images)), target, batch_tokens)
        trees = list(compress(trees, np.logical_not(has_images)))

    # A tree that fits a batch stays in one. Larger ones are spread over successive batches.
    limit = max(batch_tokens, MIN_BATCH_TOKENS)
    large = [chunk for tree in trees if _size(tree) > limit for chunk in tree]
    small = [tree for tree in trees if _size(tree) <= limit]
    groups = _chunked_prefill(large, limit)
    for numbers in packed_batches([_size(tree) for tree in small], batch_tokens):
        groups.append([chunk for number in numbers for chunk in small[number]])

    last_needed = {chunk.parent: number for number, chunks in enumerate(groups) for chunk in chunks}
    cache = PrefixCache([])
    for number, chunks in enumerate(groups):
        retained = [chunk for chunk in (*cache.retained, *chunks) if last_needed.get(chunk, number) > number]
        cache = PrefixCache(chunks, retained, previous=cache if cache.retained else None)
        needs_cache = retained or any(chunk.parent for chunk in chunks)
        yield Batch([chunk.offsets for chunk in chunks], cache if needs_cache else None)


def _size(tree: Tree) -> int:
    return sum(chunk.length for chunk in tree)


def _chunked_prefill(chunks: list[Chunk], batch_tokens: int) -> list[list[Chunk]]:
    """Fill batches to the brim, in order. A chunk that does not fit becomes a chain of shorter ones."""
    batches: list[list[Chunk]] = []
    room = 0
    last_cut: dict[Chunk | None, Chunk] = {}  # by the chunk that it was cut from
    for chunk in chunks:
        parent = last_cut.get(chunk.parent)
        done = 0
        while done < chunk.length:
            if not room:
                batches.append([])
                room = batch_tokens
            length = min(room, chunk.length - done)
            parent = Chunk(chunk.start + done, length, chunk.position + done, parent)
            batches[-1].append(parent)
            last_cut[chunk] = parent
            done += length
            room -= length
    return batches


def _batches_of_documents(trees: Sequence[Tree], target: Runner, batch_tokens: int) -> Iterator[Batch]:
    """Run each path from a root to a leaf. A document that another begins with needs no pass of its own."""
    chunks = list(chain.from_iterable(trees))
    parents = {chunk.parent for chunk in chunks}
    leaves = [chunk for chunk in chunks if chunk not in parents]
    lengths = [leaf.position + leaf.length for leaf in leaves]
    if target.is_packed:
        groups = packed_batches(lengths, batch_tokens)
    else:
        groups = padded_batches(lengths, batch_tokens, target.rope_switch)

    is_done = np.full(max((chunk.start + chunk.length for chunk in chunks), default=0), False)
    for numbers in groups:
        documents = [offsets_through(leaves[number]) for number in numbers]
        all_offsets = np.concatenate(documents)
        offsets, first_indices = np.unique(all_offsets, return_index=True)
        wanted = np.sort(first_indices[~is_done[offsets]])
        is_done[offsets] = True
        yield Batch(documents, wanted=None if len(wanted) == len(all_offsets) else wanted)


def packed_batches(lengths: Sequence[int], batch_tokens: int) -> list[list[int]]:
    """First-fit-decreasing bin packing, which returns indices into `lengths`. All but the last end up nearly full."""
    batches: list[list[int]] = []
    room: list[int] = []
    for index in _longest_first(lengths):
        for number, batch in enumerate(batches):
            if lengths[index] <= room[number]:
                batch.append(index)
                room[number] -= lengths[index]
                break
        else:
            batches.append([index])
            room.append(batch_tokens - lengths[index])
    return batches


def padded_batches(lengths: Sequence[int], batch_tokens: int, boundary: int | None = None) -> list[list[int]]:
    """Group the indices of similar lengths, for batches that are padded to their longest document.

    A document that is no longer than `boundary` is never padded beyond it.
    """
    batches: list[list[int]] = []
    real_tokens = 0  # in the last batch
    for index in _longest_first(lengths):
        length = lengths[index]
        if batches:
            longest = lengths[batches[-1][0]]
            padded_tokens = (len(batches[-1]) + 1) * longest
            crosses_boundary = boundary is not None and length <= boundary < longest
            is_wasteful = real_tokens + length < (1 - _MAX_PADDING_SHARE) * padded_tokens
            if padded_tokens <= batch_tokens and not crosses_boundary and not is_wasteful:
                batches[-1].append(index)
                real_tokens += length
                continue
        batches.append([index])
        real_tokens = length
    return batches


def _longest_first(lengths: Sequence[int]) -> list[int]:
    return sorted(range(len(lengths)), key=lambda index: -lengths[index])
