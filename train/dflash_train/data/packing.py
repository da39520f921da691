"""Which documents share which row. A row is as many documents as fit in `--token-budget`.

Each epoch shuffles the documents and packs them first-fit. The result depends only on the seed and the epoch, so
every rank, and every resume, works out the same rows for itself.
"""

import math
import threading
from bisect import bisect_right
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from dflash_train.data.selection import Selection, SourceShare
from dflash_train.data.streams import Stream, numpy_generator
from dflash_train.settings import ResolvedSettings

_OPEN_ROWS = 16  # more would fill rows a little better, and mix the shuffle a little less


def pack(documents: list[int], lengths: list[int], token_budget: int, max_documents: int) -> list[list[int]]:
    """Put each document in the first open row that has room for it, or else in a new row."""
    rows: list[list[int]] = []
    room: dict[int, int] = {}  # tokens left in each row that is still open
    for document, length in zip(documents, lengths, strict=True):
        row = _first_with_room(room, length)
        if row is None:
            if len(room) == _OPEN_ROWS:
                fullest = min(room, key=room.__getitem__)
                del room[fullest]
            row = len(rows)
            rows.append([])
            room[row] = token_budget
        rows[row].append(document)
        room[row] -= length
        if len(rows[row]) == max_documents:
            del room[row]
    return rows


def _first_with_room(room: dict[int, int], length: int) -> int | None:
    for row, tokens_left in room.items():
        if length <= tokens_left:
            return row
    return None


class Progress(NamedTuple):
    """How much of the data a run has seen."""

    epochs: float
    tokens: int


class _Epoch(NamedTuple):
    rows: list[list[int]]  # each row's documents
    tokens_through_row: np.ndarray


class RowOrder:
    """The endless sequence of rows, epoch after epoch. Threads may share it."""

    def __init__(self, selection: Selection, settings: ResolvedSettings) -> None:
        self._selection = selection
        self._lengths = selection.index["length"].astype(np.int64)
        self._settings = settings
        self._epoch = lru_cache(maxsize=2)(self._pack_epoch)  # the loader is ahead of the training loop
        self._lock = threading.Lock()
        # The rows and the tokens before each epoch, as far as epochs have been packed.
        self._rows_before = [0]
        self._tokens_before = [0]
        self._count_next_epoch()
        self.tokens_per_epoch = self._tokens_before[1]  # with `--mix`, the others have a few more or fewer

    def rows_before(self, step: int) -> int:
        """How many rows the steps before this one have taken from the present data."""
        return (step - 1 - self._settings.continuation.rows_after_step) * self._settings.rows_per_step

    def rows_in(self, epochs: int) -> int:
        """How many rows the first `epochs` epochs have. Each shuffle packs into a slightly different number."""
        with self._lock:
            while len(self._rows_before) <= epochs:
                self._count_next_epoch()
        return self._rows_before[epochs]

    def row(self, number: int) -> list[int]:
        """The indices of the documents in a row. Rows count from 0 through all epochs."""
        epoch, place = self._locate(number)
        return self._epoch(epoch).rows[place]

    def progress(self, rows: int) -> Progress:
        """The progress after that many rows, which must be one or more. A part of an epoch counts by its tokens."""
        epoch, place = self._locate(rows - 1)
        tokens_through_row = self._epoch(epoch).tokens_through_row
        in_epoch = int(tokens_through_row[place])
        return Progress(epoch + in_epoch / int(tokens_through_row[-1]), self._tokens_before[epoch] + in_epoch)

    def _locate(self, number: int) -> tuple[int, int]:
        """Return a row's epoch, and its place in that."""
        with self._lock:
            while number >= self._rows_before[-1]:
                self._count_next_epoch()
        epoch = bisect_right(self._rows_before, number) - 1
        return epoch, number - self._rows_before[epoch]

    def _count_next_epoch(self) -> None:
        rows, tokens_through_row = self._epoch(len(self._rows_before) - 1)
        self._rows_before.append(self._rows_before[-1] + len(rows))
        self._tokens_before.append(self._tokens_before[-1] + int(tokens_through_row[-1]))

    def _pack_epoch(self, epoch: int) -> _Epoch:
        settings = self._settings
        shuffled = numpy_generator(settings.seed, Stream.ORDER, epoch).permutation(self._documents_of(epoch))
        rows = pack(shuffled.tolist(), self._lengths[shuffled].tolist(), settings.token_budget, settings.max_batch_size)
        last_of_each_row = np.cumsum([len(row) for row in rows]) - 1
        return _Epoch(rows, self._lengths[list(chain.from_iterable(rows))].cumsum()[last_of_each_row])

    def _documents_of(self, epoch: int) -> np.ndarray:
        if not self._selection.is_mixed:
            return self._selection.chosen
        pieces = []
        for number, source in enumerate(self._selection.sources):
            pieces += self._passes_over(source, number, begin=epoch * source.passes, end=(epoch + 1) * source.passes)
        return np.concatenate(pieces)

    def _passes_over(self, source: SourceShare, number: int, begin: float, end: float) -> list[np.ndarray]:
        """A source is gone through again and again, each time shuffled. Return its documents between two points."""
        pieces = []
        for whole_passes in range(math.floor(begin), math.ceil(end)):
            shuffled = numpy_generator(self._settings.seed, Stream.MIX, number, whole_passes).permutation(
                source.documents
            )
            supervised = self._selection.index["supervised"][shuffled]
            points = whole_passes + (supervised.cumsum() - supervised) / source.supervised_tokens
            pieces.append(shuffled[(begin <= points) & (points < end)])
        return pieces
