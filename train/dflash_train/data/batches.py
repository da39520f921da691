"""A step's rows, read from the store: choose the documents, read them, choose the anchors, and build the blocks.

The rows depend only on the settings and the step, and not on the number of ranks. The states stay encoded here:
`states` decodes them on the device.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dflash_shared.store.layout import FINAL_HIDDEN, TEACHER
from dflash_shared.store.reader import Document, Store
from dflash_train.data.anchors import sample_anchors
from dflash_train.data.blocks import Blocks, make_blocks
from dflash_train.data.packing import RowOrder
from dflash_train.data.selection import Selection
from dflash_train.data.streams import Stream, numpy_generator
from dflash_train.data.vocabulary import draw_sample, sample_size
from dflash_train.runtime.ranks import ALONE, Ranks
from dflash_train.settings import ResolvedSettings


@dataclass(frozen=True)
class PackedRow:
    """Several documents end to end with their blocks: the input of one forward pass."""

    documents: list[Document]
    blocks: Blocks
    teacher: dict[str, Tensor]  # the stored arrays that the loss needs, each `[labels, ...]`
    label_places: Tensor  # [labels]: where each label stands in the flattened `blocks.tokens`
    labels: Tensor  # [labels]
    # With `--train-vocab`: a sample of the head's tokens. The labels and the teacher's ids are then indices into it.
    vocabulary: Tensor | None = None
    multiplicity: Tensor | None = None  # how many of the head's tokens each sampled one stands for
    is_real: bool = True  # false for a filler, which adds no gradient and only keeps its rank in step with the others
    flops: float = 0.0  # of its forward and backward passes

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "PackedRow":
        """A copy with `change` applied to every tensor that the device needs."""

        def change_states(document: Document) -> Document:
            return replace(document, encoded=[change(array) for array in document.encoded])

        def change_optional(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else change(tensor)

        return replace(
            self,
            documents=[change_states(document) for document in self.documents],
            blocks=self.blocks.mapped(change),
            teacher={name: change(array) for name, array in self.teacher.items()},
            label_places=change(self.label_places),
            labels=change(self.labels),
            vocabulary=change_optional(self.vocabulary),
            multiplicity=change_optional(self.multiplicity),
        )

    def to(self, device: torch.device) -> "PackedRow":
        return self.mapped(lambda tensor: tensor.to(device))


def teacher_arrays(settings: ResolvedSettings) -> tuple[str, ...]:
    """The names of the store's arrays that the loss needs beside the states."""
    if settings.loss == "ce":
        return ()
    if settings.teacher == "exact":
        return FINAL_HIDDEN
    return TEACHER


def make_row(documents: list[Document], anchors: list[Tensor], settings: ResolvedSettings) -> PackedRow:
    """Build the blocks at these anchors, and pick out each label with its teacher."""
    blocks = make_blocks(documents, anchors, settings.block_size, settings.sample_from_anchor)
    teacher = {}
    for name in teacher_arrays(settings):
        by_token = torch.cat([getattr(document, name) for document in documents])
        teacher[name] = by_token[blocks.teacher_rows]
    label_places = blocks.labelled.flatten().nonzero()[:, 0]
    labels = blocks.tokens[blocks.labelled]
    return PackedRow(documents, blocks, teacher, label_places, labels)


class Batches:
    """Call it with a step to get this rank's share of that step's rows."""

    def __init__(
        self,
        store: Store,
        settings: ResolvedSettings,
        ranks: Ranks = ALONE,
        device: torch.device | None = None,
        count_flops: Callable[[PackedRow], float] = lambda _: 0.0,
        selection: Selection | None = None,
    ) -> None:
        """count_flops: gives each row its `flops` while it is still on the host, where counting stalls no GPU.

        selection: by default that of the store alone.
        """
        self._store = store
        self._settings = settings
        self._ranks = ranks
        self._count_flops = count_flops
        self.selection = selection or Selection([store], settings)
        self.order = RowOrder(self.selection, settings)
        self._token_counts = self.selection.token_counts() if settings.train_vocab else torch.empty(0)
        self._copy_stream = None
        if device and device.type == "cuda":
            self._copy_stream = torch.cuda.Stream(device)

    def __call__(self, step: int) -> list[PackedRow]:
        # Rows are dealt out like cards. Every rank gets as many, since each row takes part in collectives.
        world_size = self._ranks.world_size
        rows_per_rank = math.ceil(self._settings.rows_per_step / world_size)
        places = range(self._ranks.rank, rows_per_rank * world_size, world_size)
        rows = [self.row(step, place) for place in places]
        if self._copy_stream:
            return _copy_to_gpu(rows, self._copy_stream)
        return rows

    def row(self, step: int, place: int) -> PackedRow:
        """One of a step's rows, on the host. A place beyond `--rows-per-step` gives a filler made of the last row."""
        settings = self._settings
        last_place = settings.rows_per_step - 1
        row_number = self.order.rows_before(step) + min(place, last_place)

        indices = self.order.row(row_number)
        documents = self.selection.read_many(indices, settings.layers, teacher_arrays(settings))
        anchors = sample_anchors(documents, settings.max_anchors, settings.seed, step)
        row = make_row(documents, anchors, settings)
        row = self._with_sampled_vocabulary(row, step, place)
        return replace(row, is_real=place <= last_place, flops=self._count_flops(row))

    def _with_sampled_vocabulary(self, row: PackedRow, step: int, place: int) -> PackedRow:
        """Restrict the row to a sample of the head's tokens, if `--train-vocab` asks for one."""
        settings = self._settings
        size = sample_size(settings, self._store.manifest.target.vocab_size)
        if not size:
            return row

        generator = numpy_generator(settings.seed, Stream.VOCABULARY, step, place)
        sample = draw_sample(row.labels, row.teacher, self._token_counts, size, generator)
        return replace(
            row,
            teacher=sample.teacher,
            labels=sample.labels,
            vocabulary=sample.tokens,
            multiplicity=sample.multiplicity,
        )


def _copy_to_gpu(rows: list[PackedRow], stream: torch.cuda.Stream) -> list[PackedRow]:
    """Copy from pinned memory on a separate CUDA stream, so that the copies overlap the step before."""

    def copy(tensor: Tensor) -> Tensor:
        on_gpu = tensor.pin_memory().to(stream.device, non_blocking=True)
        # The step runs on the default stream. The allocator must not reuse this memory until that has finished with it.
        on_gpu.record_stream(torch.cuda.default_stream(stream.device))
        return on_gpu

    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        rows = [row.mapped(copy) for row in rows]
    stream.synchronize()
    return rows
