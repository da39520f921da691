"""The data loader: pack documents into sequences, read a step's from the store, and build their blocks.

Each epoch shuffles the documents and packs them first-fit into sequences of at most `--token-budget` tokens.
`--rows-per-step` of them make a batch. That depends only on the settings and the step, so every rank, and every resume,
works out the same batches for itself. The states stay encoded here, and `states.py` decodes them on the device.

Background threads prefetch the next steps. Threads suffice, because reading, decompressing and pinning release the
GIL, and a forked reader could deadlock.
"""

import math
import threading
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from dflash_shared.store.layout import FINAL_HIDDEN, TEACHER
from dflash_shared.store.reader import Document, Store
from dflash_train.data.blocks import Blocks, make_blocks, sample_anchors
from dflash_train.data.selection import Selection
from dflash_train.data.streams import Stream, numpy_generator
from dflash_train.data.vocabulary import draw_sample, sample_size
from dflash_train.runtime.ranks import ALONE, Ranks
from dflash_train.settings import ResolvedSettings

_OPEN_SEQUENCES = 16  # more would pack a little tighter, and mix the shuffle a little less
T = TypeVar("T")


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
        while len(self._sequences_before) <= epochs:
            self._locate(self._sequences_before[-1])  # the first of the next epoch
        return self._sequences_before[epochs]

    def documents(self, number: int) -> list[int]:
        """The indices of the documents in a sequence. Sequences count from 0 through all epochs."""
        epoch, position = self._locate(number)
        sequences, _ = self._epoch(epoch)
        return sequences[position]

    def progress(self, sequences: int) -> tuple[float, int]:
        """The epochs and the tokens in that many sequences, at least one. A part of an epoch counts by its tokens."""
        epoch, position = self._locate(sequences - 1)
        _, cumulative_tokens = self._epoch(epoch)
        in_epoch = int(cumulative_tokens[position])
        return epoch + in_epoch / int(cumulative_tokens[-1]), self._tokens_before[epoch] + in_epoch

    def _locate(self, number: int) -> tuple[int, int]:
        """Return a sequence's epoch, and its position in that. Pack the epochs up to it."""
        with self._lock:
            while number >= self._sequences_before[-1]:
                sequences, cumulative_tokens = self._epoch(len(self._sequences_before) - 1)
                self._sequences_before.append(self._sequences_before[-1] + len(sequences))
                self._tokens_before.append(self._tokens_before[-1] + int(cumulative_tokens[-1]))
        epoch = bisect_right(self._sequences_before, number) - 1
        return epoch, number - self._sequences_before[epoch]

    def _pack_epoch(self, epoch: int) -> tuple[list[list[int]], np.ndarray]:
        """Return each sequence's documents, and the epoch's tokens up to the end of each."""
        settings = self._settings
        documents = self._mixture(epoch) if self.selection.is_mixed else self.selection.chosen
        shuffled = numpy_generator(settings.seed, Stream.ORDER, epoch).permutation(documents)
        lengths = self._lengths[shuffled].tolist()
        sequences = pack(shuffled.tolist(), lengths, settings.token_budget, settings.max_batch_size)
        last_of_each = np.cumsum([len(sequence) for sequence in sequences]) - 1
        return sequences, self._lengths[list(chain.from_iterable(sequences))].cumsum()[last_of_each]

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


@dataclass(frozen=True)
class PackedSequence:
    """Several documents end to end with their blocks: the input of one forward pass."""

    documents: list[Document]
    blocks: Blocks
    teacher: dict[str, Tensor]  # the stored arrays that the loss needs, each `[labels, ...]`
    label_indices: Tensor  # [labels]: where each label stands in the flattened `blocks.tokens`
    labels: Tensor  # [labels]
    # With `--train-vocab`: the sampled token ids. The labels and the teacher's ids are then indices into it.
    vocabulary: Tensor | None = None
    multiplicity: Tensor | None = None  # each sampled token's importance weight
    is_real: bool = True  # false for a dummy, which adds no gradient and only takes part in the collectives

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "PackedSequence":
        """A copy with `change` applied to every tensor that the device needs."""
        tensors: dict[str, Any] = {name: change(each) for name, each in vars(self).items() if isinstance(each, Tensor)}
        return replace(
            self,
            documents=[replace(document, encoded=list(map(change, document.encoded))) for document in self.documents],
            blocks=self.blocks.mapped(change),
            teacher={name: change(array) for name, array in self.teacher.items()},
            **tensors,
        )


def teacher_arrays(settings: ResolvedSettings) -> tuple[str, ...]:
    """The names of the store's arrays that the loss needs beside the states."""
    if settings.loss == "ce":
        return ()
    return FINAL_HIDDEN if settings.teacher == "exact" else TEACHER


def make_sequence(documents: list[Document], anchors: list[Tensor], settings: ResolvedSettings) -> PackedSequence:
    """Build the blocks at these anchors, and pick out each label with its teacher."""
    blocks = make_blocks(documents, anchors, settings.block_size, settings.sample_from_anchor)
    teacher = {}
    for name in teacher_arrays(settings):
        by_token = torch.cat([getattr(document, name) for document in documents])
        teacher[name] = by_token[blocks.teacher_indices]
    label_indices = blocks.labelled.flatten().nonzero()[:, 0]
    return PackedSequence(documents, blocks, teacher, label_indices, labels=blocks.tokens[blocks.labelled])


class Batches:
    """Call it with a step to get this rank's packed sequences for that step. `order` defaults to the store's own."""

    def __init__(
        self,
        store: Store,
        settings: ResolvedSettings,
        ranks: Ranks = ALONE,
        device: torch.device | None = None,
        order: SequenceOrder | None = None,
    ) -> None:
        self.order = order or SequenceOrder(Selection([store], settings), settings)
        self._settings = settings
        self._ranks = ranks
        self._sample_size = sample_size(settings, store.manifest.target.vocab_size)
        self._token_counts = self.order.selection.token_counts() if self._sample_size else torch.empty(0)
        self._copy_stream = torch.cuda.Stream(device) if device and device.type == "cuda" else None

    def __call__(self, step: int) -> list[PackedSequence]:
        # Sequences are dealt out round-robin. Every rank gets as many, since each one takes part in collectives.
        world_size = self._ranks.world_size
        per_rank = math.ceil(self._settings.rows_per_step / world_size)
        sequences = [
            self.sequence(step, position) for position in range(self._ranks.rank, per_rank * world_size, world_size)
        ]
        stream = self._copy_stream
        if stream is None:
            return sequences

        # Copy from pinned memory on a separate CUDA stream, so that the copies overlap the step before.
        def copy(tensor: Tensor) -> Tensor:
            on_gpu = tensor.pin_memory().to(stream.device, non_blocking=True)
            # The step runs on the default stream. The allocator must not reuse this memory until that is done with it.
            on_gpu.record_stream(torch.cuda.default_stream(stream.device))
            return on_gpu

        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            sequences = [sequence.mapped(copy) for sequence in sequences]
        stream.synchronize()
        return sequences

    def sequence(self, step: int, position: int) -> PackedSequence:
        """One of a step's sequences, on the host. A position beyond `--rows-per-step` gives the last one as a dummy."""
        settings = self._settings
        last_position = settings.rows_per_step - 1
        indices = self.order.documents(sequences_before(step, settings) + min(position, last_position))
        documents = self.order.selection.read_many(indices, settings.layers, teacher_arrays(settings))
        anchors = sample_anchors(documents, settings.max_anchors, settings.seed, step)
        sequence = make_sequence(documents, anchors, settings)

        if self._sample_size:
            generator = numpy_generator(settings.seed, Stream.VOCABULARY, step, position)
            sample = draw_sample(sequence.labels, sequence.teacher, self._token_counts, self._sample_size, generator)
            sequence = replace(sequence, **sample._asdict())
        return replace(sequence, is_real=position <= last_position)


@dataclass(frozen=True)
class Fetched(Generic[T]):
    """What was loaded for a step, and whether loading kept up with training."""

    step: int
    value: T
    waited: float  # seconds that training stood still for it
    ready: int  # steps that were loaded already when it was asked for, this one included


def prefetch(load: Callable[[int], T], steps: range, depth: int) -> Generator[Fetched[T]]:
    """Yield `load(step)` in order, with at most `depth` more loaded or loading. An error is raised at its own step."""
    queue: deque[Future[T]] = deque()
    loader = ThreadPoolExecutor(min(max(1, depth), 4), thread_name_prefix="prefetch")
    try:
        for number, step in enumerate(steps):
            ready = sum(future.done() for future in queue)
            for upcoming in steps[number + len(queue) : number + 1 + depth]:
                queue.append(loader.submit(load, upcoming))
            began = time.perf_counter()
            value = queue.popleft().result()
            yield Fetched(step, value, waited=time.perf_counter() - began, ready=ready)
    finally:
        # Reads that are under way are not waited for, since an outage may hold them up. They end with the program.
        loader.shutdown(wait=False, cancel_futures=True)
