"""Which documents share which row. A row is as many documents as fit in `--token-budget`.

Each epoch shuffles the documents and packs them first-fit. The result depends only on the seed and the epoch, so
every rank, and every resume, works out the same rows for itself.
"""

import math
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


class RowOrder:
    """The endless sequence of rows, epoch after epoch. It holds one epoch at a time, so ask in rising order."""

    def __init__(self, selection: Selection, settings: ResolvedSettings) -> None:
        self._selection = selection
        self._lengths = selection.index["length"].astype(np.int64)
        self._settings = settings
        self._load_epoch(0, first_row=0, tokens_before=0)
        self.tokens_per_epoch = int(self._tokens_through_row[-1])  # with `--mix`, the others have a few more or fewer

    def rows_before(self, step: int) -> int:
        """How many rows the steps before this one have taken from the present data."""
        return (step - 1 - self._settings.continuation.rows_after_step) * self._settings.rows_per_step

    def rows_in(self, epochs: int) -> int:
        """How many rows the first `epochs` epochs have. Each shuffle packs into a slightly different number."""
        count = 0
        for epoch in range(epochs):
            rows = self._rows if epoch == self._epoch else self._pack_epoch(epoch)
            count += len(rows)
        return count

    def row(self, number: int) -> list[int]:
        """The indices of the documents in a row. Rows count from 0 through all epochs."""
        place = self._seek(number)
        return self._rows[place]

    def progress(self, rows: int) -> Progress:
        """The progress after that many rows, which must be one or more. A part of an epoch counts by its tokens."""
        place = self._seek(rows - 1)
        in_epoch = int(self._tokens_through_row[place])
        return Progress(self._epoch + in_epoch / int(self._tokens_through_row[-1]), self._tokens_before + in_epoch)

    def _seek(self, number: int) -> int:
        """Load the epoch that has this row, and return the row's place in it."""
        if number < self._first_row:
            self._load_epoch(0, first_row=0, tokens_before=0)
        while number >= self._first_row + len(self._rows):
            tokens = self._tokens_before + int(self._tokens_through_row[-1])
            self._load_epoch(self._epoch + 1, self._first_row + len(self._rows), tokens)
        return number - self._first_row

    def _load_epoch(self, epoch: int, first_row: int, tokens_before: int) -> None:
        self._epoch = epoch
        self._first_row = first_row
        self._tokens_before = tokens_before
        self._rows = self._pack_epoch(epoch)
        documents = list(chain.from_iterable(self._rows))
        last_of_each_row = np.cumsum([len(row) for row in self._rows]) - 1
        self._tokens_through_row = self._lengths[documents].cumsum()[last_of_each_row]

    def _pack_epoch(self, epoch: int) -> list[list[int]]:
        settings = self._settings
        shuffled = numpy_generator(settings.seed, Stream.ORDER, epoch).permutation(self._documents_of(epoch))
        lengths = self._lengths[shuffled]
        return pack(shuffled.tolist(), lengths.tolist(), settings.token_budget, settings.max_batch_size)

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
