"""Which documents share which row. An epoch is a shuffle, packed first-fit into a few open rows."""

import numpy as np

from dflash_train.settings import ResolvedSettings
from dflash_train.streams import Stream, numpy_generator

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


class RowOrder:
    """The endless sequence of rows, epoch after epoch. Holds one epoch at a time."""

    def __init__(self, index: np.ndarray, settings: ResolvedSettings) -> None:
        self._lengths = index["length"]
        self._usable = np.flatnonzero(index["anchors"])
        self._settings = settings
        self._epoch, self._first, self._rows = 0, 0, self._packed(0)

    def rows_in(self, epochs: int) -> int:
        return sum(len(self._packed(epoch)) for epoch in range(epochs))

    def row(self, number: int) -> list[int]:
        if number < self._first:
            self._epoch, self._first, self._rows = 0, 0, self._packed(0)
        while number >= self._first + len(self._rows):
            self._epoch, self._first = self._epoch + 1, self._first + len(self._rows)
            self._rows = self._packed(self._epoch)
        return self._rows[number - self._first]

    def _packed(self, epoch: int) -> list[list[int]]:
        settings = self._settings
        order = numpy_generator(settings.seed, Stream.ORDER, epoch).permutation(self._usable)
        return pack(order.tolist(), self._lengths[order].tolist(), settings.token_budget, settings.max_batch_size)
