"""Which documents share which row. An epoch is a shuffle, packed first-fit into a few open rows."""

from itertools import chain
from typing import NamedTuple

import numpy as np

from dflash_train.data.streams import Stream, numpy_generator
from dflash_train.settings import ResolvedSettings

_OPEN_ROWS = 16  # more would fill rows a little better, and mix the shuffle a little less


def pack(documents: list[int], lengths: list[int], token_budget: int, max_documents: int) -> list[list[int]]:
    rows: list[list[int]] = []
    room: dict[int, int] = {}  # tokens left in each open row
    for document, length in zip(documents, lengths, strict=True):
        row = next((row for row, left in room.items() if length <= left), len(rows))
        if row == len(rows):
            if len(room) == _OPEN_ROWS:
                del room[min(room, key=room.__getitem__)]
            rows.append([])
            room[row] = token_budget
        rows[row].append(document)
        room[row] -= length
        if len(rows[row]) == max_documents:
            del room[row]
    return rows


class Progress(NamedTuple):
    epochs: float
    tokens: int


class RowOrder:
    """The endless sequence of rows, epoch after epoch. Holds one epoch at a time."""

    def __init__(self, index: np.ndarray, settings: ResolvedSettings) -> None:
        self._lengths = index["length"].astype(np.int64)
        self._usable = np.flatnonzero(index["anchors"])
        self._settings = settings
        self.tokens_per_epoch = int(self._lengths[self._usable].sum())
        self._hold(epoch=0, first=0)

    def rows_in(self, epochs: int) -> int:
        return sum(len(self._packed(epoch)) for epoch in range(epochs))

    def row(self, number: int) -> list[int]:
        place = self._place_of(number)
        return self._rows[place]

    def progress(self, rows: int) -> Progress:
        """After that many rows, which must be one or more. A part of an epoch counts by its tokens."""
        place = self._place_of(rows - 1)
        tokens = self._epoch * self.tokens_per_epoch + int(self._tokens_through[place])
        return Progress(tokens / self.tokens_per_epoch, tokens)

    def _place_of(self, number: int) -> int:
        """Move to the epoch that has this row, and give its place there."""
        if number < self._first:
            self._hold(epoch=0, first=0)
        while number >= self._first + len(self._rows):
            self._hold(self._epoch + 1, self._first + len(self._rows))
        return number - self._first

    def _hold(self, epoch: int, first: int) -> None:
        self._epoch = epoch
        self._first = first
        self._rows = self._packed(epoch)
        documents = list(chain.from_iterable(self._rows))
        last_documents = np.cumsum([len(row) for row in self._rows]) - 1
        self._tokens_through = self._lengths[documents].cumsum()[last_documents]

    def _packed(self, epoch: int) -> list[list[int]]:
        settings = self._settings
        order = numpy_generator(settings.seed, Stream.ORDER, epoch).permutation(self._usable)
        return pack(order.tolist(), self._lengths[order].tolist(), settings.token_budget, settings.max_batch_size)
