"""Sequence packing: which documents share a packed sequence of at most `--token-budget` tokens.

Each epoch shuffles the documents and packs them first-fit. The result depends only on the seed and the epoch, so
every rank, and every resume, works out the same sequences for itself. `--rows-per-step` of them make a batch.
"""

import math
import threading
from bisect import bisect_right
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from dflash_train.data.selection import Selection
from dflash_train.data.streams import Stream, numpy_generator
from dflash_train.settings import ResolvedSettings

_OPEN_SEQUENCES = 16  # more would pack a little tighter, and mix the shuffle a little less


def pack(documents: list[int], lengths: list[int], token_budget: int, max_documents: int) -> list[list[int]]:
    """Put each document in the first open sequence that has room for it, or else in a new one."""
    sequences: list[list[int]] = []
    room: dict[int, int] = {}  # tokens left in each sequence that is still open
    for document, length in zip(documents, lengths, strict=True):
        for number in room:
            if length <= room[number]:
                break
        else:
            if len(room) == _OPEN_SEQUENCES:
                fullest = min(room, key=room.__getitem__)
                del room[fullest]
            number = len(sequences)
            sequences.append([])
            room[number] = token_budget
        sequences[number].append(document)
        room[number] -= length
        if len(sequences[number]) == max_documents:
            del room[number]
    return sequences


def sequences_before(step: int, settings: ResolvedSettings) -> int:
    """How many sequences the steps before this one have taken from the present data."""
    return (step - 1 - settings.continuation.rows_after_step) * settings.rows_per_step


class Progress(NamedTuple):
    """How much of the data a run has seen."""

    epochs: float
    tokens: int


class _Epoch(NamedTuple):
    sequences: list[list[int]]  # each one's documents
    cumulative_tokens: np.ndarray  # up to the end of each


class SequenceOrder:
    """The endless series of packed sequences, epoch after epoch. An epoch is packed on first use. Thread-safe."""

    def __init__(self, selection: Selection, settings: ResolvedSettings) -> None:
        self.selection = selection
        self._lengths = selection.index["length"].astype(np.int64)
        self._settings = settings
        self._epoch = lru_cache(maxsize=2)(self._pack_epoch)  # the loader is ahead of the training loop
        self._lock = threading.Lock()
        # The sequences and the tokens before each epoch, as far as epochs have been packed.
        self._sequences_before = [0]
        self._tokens_before = [0]

    def sequences_in(self, epochs: int) -> int:
        """How many sequences the first `epochs` epochs have. Each shuffle packs into a slightly different number."""
        with self._lock:
            while len(self._sequences_before) <= epochs:
                self._count_next_epoch()
        return self._sequences_before[epochs]

    def documents(self, number: int) -> list[int]:
        """The indices of the documents in a sequence. Sequences count from 0 through all epochs."""
        epoch, place = self._locate(number)
        return self._epoch(epoch).sequences[place]

    def progress(self, sequences: int) -> Progress:
        """The progress after that many sequences, at least one. A part of an epoch counts by its tokens."""
        epoch, place = self._locate(sequences - 1)
        cumulative_tokens = self._epoch(epoch).cumulative_tokens
        in_epoch = int(cumulative_tokens[place])
        return Progress(epoch + in_epoch / int(cumulative_tokens[-1]), self._tokens_before[epoch] + in_epoch)

    def _locate(self, number: int) -> tuple[int, int]:
        """Return a sequence's epoch, and its place in that."""
        with self._lock:
            while number >= self._sequences_before[-1]:
                self._count_next_epoch()
        epoch = bisect_right(self._sequences_before, number) - 1
        return epoch, number - self._sequences_before[epoch]

    def _count_next_epoch(self) -> None:
        sequences, cumulative_tokens = self._epoch(len(self._sequences_before) - 1)
        self._sequences_before.append(self._sequences_before[-1] + len(sequences))
        self._tokens_before.append(self._tokens_before[-1] + int(cumulative_tokens[-1]))

    def _pack_epoch(self, epoch: int) -> _Epoch:
        settings = self._settings
        documents = self._mixture(epoch) if self.selection.is_mixed else self.selection.chosen
        shuffled = numpy_generator(settings.seed, Stream.ORDER, epoch).permutation(documents)
        lengths = self._lengths[shuffled].tolist()
        sequences = pack(shuffled.tolist(), lengths, settings.token_budget, settings.max_batch_size)
        last_of_each = np.cumsum([len(sequence) for sequence in sequences]) - 1
        return _Epoch(sequences, self._lengths[list(chain.from_iterable(sequences))].cumsum()[last_of_each])

    def _mixture(self, epoch: int) -> np.ndarray:
        """Under `--mix`, each source is an endless series of shuffled passes, and an epoch takes a stretch of that."""
        pieces = []
        for number, source in enumerate(self.selection.sources):
            begin, end = epoch * source.passes, (epoch + 1) * source.passes
            for passes_done in range(math.floor(begin), math.ceil(end)):
                generator = numpy_generator(self._settings.seed, Stream.MIX, number, passes_done)
                shuffled = generator.permutation(source.documents)
                supervised = self.selection.index["supervised"][shuffled]
                points = passes_done + (supervised.cumsum() - supervised) / source.supervised_tokens
                pieces.append(shuffled[(begin <= points) & (points < end)])
        return np.concatenate(pieces)
