"""KV and recurrent-state cache for shared prefixes and chunked prefill.

A packed sequence holds *chunks* of documents, each of which continues its *parent*. A prefix that documents share is
one chunk, and each of their continuations is another. A long document is a chain of chunks in successive batches.
Only the layers that mix tokens need to know: attention reads the keys and values before a chunk, a convolution its
last few inputs, and a recurrent layer its parent's final state.

Those layers are custom operators, which take only tensors, so they get the batch's `PrefixCache` from `current`.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import accumulate, count
from typing import Any

import numpy as np
import torch
from torch import Tensor

_FLA_BLOCK = 64  # tokens that flash-linear-attention's delta rule takes at a time

current: ContextVar["PrefixCache | None"] = ContextVar("prefix_cache", default=None)  # None for complete documents


@dataclass(frozen=True, eq=False)
class Chunk:
    """Consecutive tokens. A token is identified by its offset in the shard."""

    start: int
    length: int
    position: int = 0  # of its first token, within any document that has it
    parent: "Chunk | None" = None

    @property
    def offsets(self) -> np.ndarray:
        return np.arange(self.start, self.start + self.length)


def offsets_through(chunk: Chunk | None, window: int | None = None) -> np.ndarray:
    """Return the offsets from a document's start to this chunk's end, or only the last `window` of them."""
    extents = [np.empty(0, np.int64)]
    found = 0
    while chunk and (window is None or found < window):
        extents.append(chunk.offsets)
        found += chunk.length
        chunk = chunk.parent
    offsets = np.concatenate(extents[::-1])
    return offsets if window is None else offsets[max(0, found - window) :]


def sequence_bounds(lengths: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return `cu_seqlens`, where each sequence begins and the last ends: on the host, and on the device."""
    # flash-linear-attention synchronises with the device when it indexes the bounds. It caches that index for the
    # later layers, but not if the bounds are inference tensors.
    with torch.inference_mode(False):
        bounds = torch.tensor([0, *accumulate(lengths)])
        return bounds, bounds.to(device, non_blocking=True, copy=True)


class Level:
    """The chunks at one depth of a batch's trees. A recurrent layer can run them in one call."""

    def __init__(self, chunks: list[Chunk], ends: dict[Chunk, int], device: torch.device) -> None:
        self.chunks = chunks
        tokens = torch.cat([torch.arange(ends[chunk] - chunk.length, ends[chunk]) for chunk in chunks])
        self.tokens = tokens.to(device, non_blocking=True)  # their indices in the packed sequence
        self.bounds = sequence_bounds([chunk.length for chunk in chunks], device)
        # flash-linear-attention would work these out again in every layer, and synchronise each time.
        blocks = []
        for number, chunk in enumerate(chunks):
            blocks += [(number, block) for block in range(math.ceil(chunk.length / _FLA_BLOCK))]
        self.blocks = torch.tensor(blocks).to(device, non_blocking=True)


class PrefixCache:
    """What the layers know, during one batch, of the tokens before its chunks.

    chunks: in the order of the packed sequence, parents first.
    retained: the chunks, of this batch or an earlier one, that have a child in a later one.
    previous: the cache of the batch that runs just before this one.
    """

    def __init__(
        self, chunks: list[Chunk], retained: Sequence[Chunk] = (), previous: "PrefixCache | None" = None
    ) -> None:
        self.chunks = chunks
        self.retained = retained
        self._inherited: Sequence[Chunk] = previous.retained if previous else ()
        # What the layers keep from batch to batch. They ask in the same order each time, so a count is the key.
        self._entries: dict[int, Any] = previous._entries if previous else {}
        self._keys = count()
        # Indices that are computed once for all layers.
        self._indices: dict[tuple[int | None, torch.device], tuple[Tensor, Sequence[Tensor], Tensor]] = {}
        self._levels: dict[torch.device, list[Level]] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        """Be `current` for one forward pass."""
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)
            self._indices.clear()
            self._levels.clear()

    def update(self, values: Tensor, window: int | None) -> tuple[Tensor, Sequence[Tensor]]:
        """Cache what later batches need of a layer's values `[length, ...]`, and return `past, before`.

        `past[before[n]]` are the last `window` values before chunk n, or all of them. `past[0]` is zeros, for padding.
        """
        if (window, values.device) not in self._indices:
            self._indices[window, values.device] = self._gather_indices(window, values.device)
        from_batch, before, kept = self._indices[window, values.device]
        key = next(self._keys)
        zeros = values.new_zeros(1, *values.shape[1:])
        past = torch.cat([zeros, self._entries.get(key, values[:0]), values[from_batch]])
        self._entries[key] = past[kept]
        return past, before

    @contextmanager
    def recurrent_states(self) -> Iterator[dict[Chunk, Tensor]]:
        """Yield a recurrent layer's state after each earlier chunk. The layer adds those after this batch's."""
        key = next(self._keys)
        states = self._entries.get(key, {})
        yield states
        self._entries[key] = {chunk: states[chunk].clone() for chunk in self.retained}  # a view would keep its level

    def levels(self, device: torch.device) -> list[Level]:
        """Group the chunks by how many ancestors they have in this batch, roots first."""
        if device not in self._levels:
            depths: dict[Chunk | None, int] = {}
            by_depth = defaultdict(list)
            for chunk in self.chunks:
                depths[chunk] = depths.get(chunk.parent, -1) + 1
                by_depth[depths[chunk]].append(chunk)
            ends = dict(zip(self.chunks, accumulate(chunk.length for chunk in self.chunks), strict=True))
            self._levels[device] = [Level(chunks, ends, device) for chunks in by_depth.values()]
        return self._levels[device]

    def _gather_indices(self, window: int | None, device: torch.device) -> tuple[Tensor, Sequence[Tensor], Tensor]:
        """For `update`: which of the batch's tokens go into `past`, and which of those each chunk reads or are kept."""

        def needed_after(parents: Sequence[Chunk]) -> np.ndarray:
            return np.unique(np.concatenate([offsets_through(chunk, window) for chunk in (None, *parents)]))

        def on_device(indices: np.ndarray) -> Tensor:
            return torch.from_numpy(indices).to(device, non_blocking=True)

        before = [offsets_through(chunk.parent, window) for chunk in self.chunks]
        kept = needed_after(self.retained)
        in_batch = np.concatenate([chunk.offsets for chunk in self.chunks])
        from_batch = np.flatnonzero(np.isin(in_batch, np.concatenate([*before, kept]), kind="table"))

        in_past = np.concatenate([needed_after(self._inherited), in_batch[from_batch]])  # after the zeros
        index_of = np.zeros(in_past.max(initial=0) + 1, np.int64)  # by offset
        index_of[in_past] = 1 + np.arange(len(in_past))
        all_before = on_device(index_of[np.concatenate(before)])
        return on_device(from_batch), all_before.split(list(map(len, before))), on_device(index_of[kept])
