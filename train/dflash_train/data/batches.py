"""A step's rows, read from the store: a pure function of the settings and the step."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dflash_shared.store.layout import FINAL_HIDDEN, TEACHER
from dflash_shared.store.reader import Document, Store
from dflash_train.data.blocks import Blocks, make_blocks, sample_anchors
from dflash_train.data.packing import RowOrder
from dflash_train.data.streams import Stream, numpy_generator
from dflash_train.data.vocabulary import draw_sample, sample_size, uncorrected_sample
from dflash_train.runtime.ranks import ALONE, Ranks
from dflash_train.settings import ResolvedSettings


@dataclass(frozen=True)
class PackedRow:
    documents: list[Document]
    blocks: Blocks
    teacher: dict[str, Tensor]  # the stored arrays that the loss needs, one row for each labelled slot
    slots: Tensor  # the labelled ones, counted through all blocks
    labels: Tensor  # of those
    vocabulary: Tensor | None = None  # some of the head's tokens; the labels and the teacher then count within them
    multiplicity: Tensor | None = None  # how many of the head's tokens each of those stands for
    is_real: bool = True  # if not, it only keeps a process in step with those that have a row
    flops: float = 0.0  # that its forward and backward passes need

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "PackedRow":
        return replace(
            self,
            documents=[replace(each, encoded=list(map(change, each.encoded))) for each in self.documents],
            blocks=self.blocks.mapped(change),
            teacher={name: change(rows) for name, rows in self.teacher.items()},
            slots=change(self.slots),
            labels=change(self.labels),
            vocabulary=None if self.vocabulary is None else change(self.vocabulary),
            multiplicity=None if self.multiplicity is None else change(self.multiplicity),
        )

    def to(self, device: torch.device) -> "PackedRow":
        return self.mapped(lambda each: each.to(device))


def teacher_arrays(settings: ResolvedSettings) -> tuple[str, ...]:
    if settings.loss == "ce":
        return ()
    return FINAL_HIDDEN if settings.teacher == "exact" else TEACHER


def make_row(documents: list[Document], anchors: list[Tensor], settings: ResolvedSettings) -> PackedRow:
    blocks = make_blocks(documents, anchors, settings.block_size, settings.sample_from_anchor)
    teacher = {
        name: torch.cat([getattr(document, name) for document in documents])[blocks.teacher_rows]
        for name in teacher_arrays(settings)
    }
    return PackedRow(
        documents, blocks, teacher, blocks.labelled.flatten().nonzero()[:, 0], blocks.tokens[blocks.labelled]
    )


class Batches:
    """This process's share of each step's rows."""

    def __init__(
        self,
        store: Store,
        settings: ResolvedSettings,
        ranks: Ranks = ALONE,
        device: torch.device | None = None,
        count_flops: Callable[[PackedRow], float] = lambda _: 0.0,
    ) -> None:
        """count_flops: gives each row its `flops` while it is still on the host, where that makes no GPU wait."""
        self._store = store
        self._settings = settings
        self._ranks = ranks
        self._order = RowOrder(store.index("train"), settings)
        self._count_flops = count_flops
        self._counts = store.token_counts() if settings.train_vocab else torch.empty(0)
        self._stream = torch.cuda.Stream(device) if device and device.type == "cuda" else None

    def __call__(self, step: int) -> list[PackedRow]:
        ranks = self._ranks
        rounds = math.ceil(self._settings.rows_per_step / ranks.world_size)
        rows = [self.row(step, place) for place in range(ranks.rank, rounds * ranks.world_size, ranks.world_size)]
        return _on_gpu(rows, self._stream) if self._stream else rows

    def row(self, step: int, place: int) -> PackedRow:
        """One of a step's rows, on the host. Beyond the last come copies of it, which do not count."""
        settings, count = self._settings, self._settings.rows_per_step
        members = self._order.row((step - 1) * count + min(place, count - 1))
        documents = self._store.read_many("train", members, settings.layers, teacher_arrays(settings))
        anchors = sample_anchors(documents, settings.max_anchors, settings.seed, step)
        row = self._narrowed(make_row(documents, anchors, settings), step, place)
        return replace(row, is_real=place < count, flops=self._count_flops(row))

    def _narrowed(self, row: PackedRow, step: int, place: int) -> PackedRow:
        """To a sample of the head, if `--train-vocab` asks for one."""
        settings = self._settings
        draw, size = draw_sample, sample_size(settings, self._store.manifest.target.vocab_size)
        if not settings.vocab_correction:
            draw, size = uncorrected_sample, settings.train_vocab
        if not size:
            return row
        generator = numpy_generator(settings.seed, Stream.VOCABULARY, step, place)
        sample = draw(row.labels, row.teacher, self._counts, size, generator)
        return replace(
            row,
            teacher=sample.teacher,
            labels=sample.labels,
            vocabulary=sample.tokens,
            multiplicity=sample.multiplicity,
        )


def _on_gpu(rows: list[PackedRow], stream: torch.cuda.Stream) -> list[PackedRow]:
    """From pinned memory on a stream of their own, so that the copies overlap the step before."""

    def copy(tensor: Tensor) -> Tensor:
        moved = tensor.pin_memory().to(stream.device, non_blocking=True)
        moved.record_stream(torch.cuda.default_stream(stream.device))  # its memory is not free until that is done
        return moved

    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        rows = [row.mapped(copy) for row in rows]
    stream.synchronize()
    return rows
