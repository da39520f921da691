"""The data loader: read a step's packed sequences from the store, sample their anchors, and build their blocks.

A batch depends only on the settings and the step, and not on the number of ranks. The states stay encoded here, and
`states.py` decodes them on the device.

Background threads prefetch the next steps. Threads suffice, because reading, decompressing and pinning release the
GIL, and a forked reader could deadlock.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import torch
from torch import Tensor

from dflash_shared.store.layout import FINAL_HIDDEN, TEACHER
from dflash_shared.store.reader import Document, Store
from dflash_train.data.blocks import Blocks, make_blocks, sample_anchors
from dflash_train.data.packing import SequenceOrder, sequences_before
from dflash_train.data.selection import Selection
from dflash_train.data.streams import Stream, numpy_generator
from dflash_train.data.vocabulary import draw_sample, sample_size
from dflash_train.runtime.ranks import ALONE, Ranks
from dflash_train.settings import ResolvedSettings

T = TypeVar("T")
_MAX_PREFETCH_THREADS = 4


@dataclass(frozen=True)
class PackedSequence:
    """Several documents end to end with their blocks: the input of one forward pass."""

    documents: list[Document]
    blocks: Blocks
    teacher: dict[str, Tensor]  # the stored arrays that the loss needs, each `[labels, ...]`
    label_places: Tensor  # [labels]: where each label stands in the flattened `blocks.tokens`
    labels: Tensor  # [labels]
    # With `--train-vocab`: the sampled token ids. The labels and the teacher's ids are then indices into it.
    vocabulary: Tensor | None = None
    multiplicity: Tensor | None = None  # each sampled token's importance weight
    is_real: bool = True  # false for a filler, which adds no gradient and only takes part in the collectives
    flops: float = 0.0  # of its forward and backward passes

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "PackedSequence":
        """A copy with `change` applied to every tensor that the device needs."""
        return replace(
            self,
            documents=[replace(document, encoded=list(map(change, document.encoded))) for document in self.documents],
            blocks=self.blocks.mapped(change),
            teacher={name: change(array) for name, array in self.teacher.items()},
            label_places=change(self.label_places),
            labels=change(self.labels),
            vocabulary=None if self.vocabulary is None else change(self.vocabulary),
            multiplicity=None if self.multiplicity is None else change(self.multiplicity),
        )

    def to(self, device: torch.device) -> "PackedSequence":
        return self.mapped(lambda tensor: tensor.to(device))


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
    label_places = blocks.labelled.flatten().nonzero()[:, 0]
    return PackedSequence(documents, blocks, teacher, label_places, labels=blocks.tokens[blocks.labelled])


class Batches:
    """Call it with a step to get this rank's share of that step's packed sequences.

    count_flops: gives each sequence its `flops` while it is still on the host, where counting stalls no GPU.
    order: by default, that of the store alone.
    """

    def __init__(
        self,
        store: Store,
        settings: ResolvedSettings,
        ranks: Ranks = ALONE,
        device: torch.device | None = None,
        count_flops: Callable[[PackedSequence], float] = lambda _: 0.0,
        order: SequenceOrder | None = None,
    ) -> None:
        self.order = order or SequenceOrder(Selection([store], settings), settings)
        self._settings = settings
        self._ranks = ranks
        self._count_flops = count_flops
        self._sample_size = sample_size(settings, store.manifest.target.vocab_size)
        self._token_counts = self.order.selection.token_counts() if self._sample_size else torch.empty(0)
        self._copy_stream = torch.cuda.Stream(device) if device and device.type == "cuda" else None

    def __call__(self, step: int) -> list[PackedSequence]:
        # Sequences are dealt out round-robin. Every rank gets as many, since each one takes part in collectives.
        world_size = self._ranks.world_size
        per_rank = math.ceil(self._settings.rows_per_step / world_size)
        sequences = [self.row(step, place) for place in range(self._ranks.rank, per_rank * world_size, world_size)]
        return _copy_to_gpu(sequences, self._copy_stream) if self._copy_stream else sequences

    def row(self, step: int, place: int) -> PackedSequence:
        """One of a step's sequences, on the host. A place beyond `--rows-per-step` gives the last one as a filler."""
        settings = self._settings
        last_place = settings.rows_per_step - 1
        indices = self.order.documents(sequences_before(step, settings) + min(place, last_place))
        documents = self.order.selection.read_many(indices, settings.layers, teacher_arrays(settings))
        anchors = sample_anchors(documents, settings.max_anchors, settings.seed, step)
        sequence = make_sequence(documents, anchors, settings)

        if self._sample_size:
            generator = numpy_generator(settings.seed, Stream.VOCABULARY, step, place)
            sample = draw_sample(sequence.labels, sequence.teacher, self._token_counts, self._sample_size, generator)
            sequence = replace(sequence, **sample._asdict())
        return replace(sequence, is_real=place <= last_place, flops=self._count_flops(sequence))


def _copy_to_gpu(sequences: list[PackedSequence], stream: torch.cuda.Stream) -> list[PackedSequence]:
    """Copy from pinned memory on a separate CUDA stream, so that the copies overlap the step before."""

    def copy(tensor: Tensor) -> Tensor:
        on_gpu = tensor.pin_memory().to(stream.device, non_blocking=True)
        # The step runs on the default stream. The allocator must not reuse this memory until that has finished with it.
        on_gpu.record_stream(torch.cuda.default_stream(stream.device))
        return on_gpu

    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        sequences = [sequence.mapped(copy) for sequence in sequences]
    stream.synchronize()
    return sequences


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
    loader = ThreadPoolExecutor(min(max(1, depth), _MAX_PREFETCH_THREADS), thread_name_prefix="prefetch")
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
