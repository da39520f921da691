"""Letting a packed row hold *pieces* of documents, each of which goes on from where its *parent* ended.

A prefix that documents share is one piece, and each of their continuations is another. A long document is a chain of
pieces in successive batches. Only the layers that mix tokens need to know: attention recalls the keys and values
before a piece, a convolution its last few inputs, and a recurrent layer its parent's final state.

Those layers are operators that `torch.compile` does not look into. They get the batch's `Lineage` from `current`.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import accumulate, count
from typing import Any

import numpy as np
import torch
from torch import Tensor

_DELTA_CHUNK = 64  # tokens that flash-linear-attention's delta rule takes at a time

current: ContextVar["Lineage | None"] = ContextVar("lineage", default=None)  # None if every piece is a whole document


@dataclass(frozen=True, eq=False)
class Piece:
    """A run of tokens. Each token is known by its row in the shard."""

    first_row: int
    length: int
    position: int = 0  # of its first token, within any document that has it
    parent: "Piece | None" = None

    @property
    def rows(self) -> np.ndarray:
        return np.arange(self.first_row, self.first_row + self.length)


def rows_through(piece: Piece | None, reach: int | None = None) -> np.ndarray:
    """Return the rows from a document's start to this piece's end, or only the last `reach` of them."""
    extents = [np.empty(0, np.int64)]
    found = 0
    while piece and (reach is None or found < reach):
        extents.append(piece.rows)
        found += piece.length
        piece = piece.parent
    rows = np.concatenate(extents[::-1])
    return rows if reach is None else rows[max(0, found - reach) :]


@dataclass(frozen=True)
class Recalled:
    """Earlier tokens' values in one layer. `values[before[n]]` are those that piece n can reach, in order."""

    values: Tensor  # [rows, ...]; row 0 is all zeros, for padding
    before: Sequence[Tensor]


@dataclass(frozen=True)
class Wave:
    """Pieces that a recurrent layer can run in one call, since none is the ancestor of another."""

    pieces: list[Piece]
    places: Tensor  # of their tokens in the packed row
    host_bounds: Tensor  # [pieces + 1], where each begins among those
    device_bounds: Tensor
    chunks: Tensor  # [chunks, 2]: a piece's number, and that of a chunk within it


@dataclass(frozen=True)
class _Lookup:
    """The indices that every layer with the same reach uses to make its `Recalled`."""

    from_batch: Tensor  # the places in the packed row whose values are needed
    before: Sequence[Tensor]
    kept: Tensor  # what later batches will need


class Lineage:
    """How one batch's pieces descend from each other and from earlier batches.

    pieces: in the order of the packed row, parents first.
    later: the pieces, of this batch or an earlier one, that have a child in a later one.
    previous: the lineage of the batch that runs just before this one.
    """

    def __init__(self, pieces: list[Piece], later: Sequence[Piece] = (), previous: "Lineage | None" = None) -> None:
        self.pieces = pieces
        self.later = later
        self._earlier: Sequence[Piece] = previous.later if previous else ()
        # What the layers keep from batch to batch. They ask in the same order each time, so a count is the key.
        self._memory: dict[int, Any] = previous._memory if previous else {}
        self._turns = count()
        self._lookups: dict[tuple[int | None, torch.device], _Lookup] = {}
        self._waves: dict[torch.device, list[Wave]] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        """Be `current` for one forward pass."""
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)
            self._lookups.clear()
            self._waves.clear()

    def recall(self, values: Tensor, reach: int | None) -> Recalled:
        """Give each piece the last `reach` values before it, or all. values: [length, ...], of the packed row."""
        turn = next(self._turns)
        lookup = self._lookup(reach, values.device)
        carried = self._memory.get(turn, values[:0])
        zeros = values.new_zeros(1, *values.shape[1:])
        known = torch.cat([zeros, carried, values[lookup.from_batch]])
        self._memory[turn] = known[lookup.kept]
        return Recalled(known, lookup.before)

    @contextmanager
    def final_states(self) -> Iterator[dict[Piece, Tensor]]:
        """Yield a recurrent layer's state after each earlier piece. The layer adds those after this batch's."""
        turn = next(self._turns)
        states = self._memory.get(turn, {})
        yield states
        self._memory[turn] = {piece: states[piece].clone() for piece in self.later}  # a view would keep its whole wave

    def waves(self, device: torch.device) -> list[Wave]:
        """Group the pieces by how many ancestors they have in this batch."""
        if device not in self._waves:
            depths: dict[Piece | None, int] = {}
            for piece in self.pieces:
                depths[piece] = depths.get(piece.parent, -1) + 1
            by_depth: list[list[Piece]] = [[] for _ in range(max(depths.values()) + 1)]
            for piece in self.pieces:
                by_depth[depths[piece]].append(piece)
            ends = dict(zip(self.pieces, accumulate(piece.length for piece in self.pieces), strict=True))
            self._waves[device] = [_wave(pieces, ends, device) for pieces in by_depth]
        return self._waves[device]

    def _lookup(self, reach: int | None, device: torch.device) -> _Lookup:
        if (reach, device) not in self._lookups:
            self._lookups[reach, device] = self._new_lookup(reach, device)
        return self._lookups[reach, device]

    def _new_lookup(self, reach: int | None, device: torch.device) -> _Lookup:
        before = [rows_through(piece.parent, reach) for piece in self.pieces]
        carried = _rows_needed_after(self._earlier, reach)
        kept = _rows_needed_after(self.later, reach)
        in_batch = np.concatenate([piece.rows for piece in self.pieces])
        from_batch = np.flatnonzero(np.isin(in_batch, np.concatenate([*before, kept]), kind="table"))

        known = np.concatenate([carried, in_batch[from_batch]])  # as `recall` joins their values, after its zeros
        place_of_row = np.zeros(known.max(initial=0) + 1, np.int64)
        place_of_row[known] = 1 + np.arange(len(known))

        def on_device(indices: np.ndarray) -> Tensor:
            return torch.from_numpy(indices).to(device, non_blocking=True)

        all_before = on_device(place_of_row[np.concatenate(before)])
        return _Lookup(on_device(from_batch), all_before.split(list(map(len, before))), on_device(place_of_row[kept]))


def _rows_needed_after(parents: Sequence[Piece], reach: int | None) -> np.ndarray:
    return np.unique(np.concatenate([rows_through(piece, reach) for piece in (None, *parents)]))


def _wave(pieces: list[Piece], ends: dict[Piece, int], device: torch.device) -> Wave:
    places = torch.cat([torch.arange(ends[piece] - piece.length, ends[piece]) for piece in pieces])
    with torch.inference_mode(False):  # see `PackedInputs.model_inputs`
        bounds = torch.tensor([0, *accumulate(piece.length for piece in pieces)])
        device_bounds = bounds.to(device, non_blocking=True, copy=True)
    # flash-linear-attention would work these out again in every layer, and wait for the device each time.
    chunks = []
    for number, piece in enumerate(pieces):
        chunks += [(number, chunk) for chunk in range(math.ceil(piece.length / _DELTA_CHUNK))]
    device_chunks = torch.tensor(chunks).to(device, non_blocking=True)
    return Wave(pieces, places.to(device, non_blocking=True), bounds, device_bounds, device_chunks)
