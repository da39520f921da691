"""A step's rows, read from the store: a pure function of the settings and the step."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dflash_shared.store.layout import FINAL_HIDDEN, TEACHER
from dflash_shared.store.reader import Document, Store
from dflash_train.blocks import Blocks, make_blocks, sample_anchors
from dflash_train.group import ALONE, Group
from dflash_train.packing import RowOrder
from dflash_train.settings import ResolvedSettings
from dflash_train.streams import Stream, numpy_generator

_UNSEEN_COUNT = 0.1


@dataclass(frozen=True)
class Row:
    documents: list[Document]
    blocks: Blocks
    teacher: dict[str, Tensor]  # the stored arrays that the loss needs, one row for each labelled slot
    slots: Tensor  # the labelled ones, counted through all blocks
    labels: Tensor  # of those
    vocabulary: Tensor | None = None  # some of the head's tokens; the labels and the teacher then count within them
    counts: bool = True  # if not, it only keeps a process in step with those that have a row

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Row":
        documents = [replace(each, encoded=list(map(change, each.encoded))) for each in self.documents]
        teacher = {name: change(rows) for name, rows in self.teacher.items()}
        vocabulary = None if self.vocabulary is None else change(self.vocabulary)
        slots, labels = change(self.slots), change(self.labels)
        return Row(documents, self.blocks.mapped(change), teacher, slots, labels, vocabulary, self.counts)

    def to(self, device: torch.device) -> "Row":
        return self.mapped(lambda each: each.to(device))


def teacher_arrays(settings: ResolvedSettings) -> tuple[str, ...]:
    if settings.loss == "ce":
        return ()
    return FINAL_HIDDEN if settings.teacher == "exact" else TEACHER


def make_row(documents: list[Document], anchors: list[Tensor], settings: ResolvedSettings) -> Row:
    blocks = make_blocks(documents, anchors, settings.block_size, settings.sample_from_anchor)
    teacher = {
        name: torch.cat([getattr(document, name) for document in documents])[blocks.teacher_rows]
        for name in teacher_arrays(settings)
    }
    return Row(documents, blocks, teacher, blocks.labelled.flatten().nonzero()[:, 0], blocks.tokens[blocks.labelled])


def narrowed(row: Row, priority: Tensor, size: int) -> Row:
    """To the tokens that the row's loss names, and those of the highest `priority` up to `size` in all."""
    ids = {name: each.long() for name, each in row.teacher.items() if name == "teacher_ids"}
    named = torch.cat([row.labels, *(each.flatten() for each in ids.values())]).unique()
    size = min(-(-len(named) // size) * size, len(priority))  # whole multiples, so that few shapes are compiled
    vocabulary = priority.index_fill(0, named, torch.inf).topk(size, sorted=False).indices.sort().values
    teacher = row.teacher | {name: torch.searchsorted(vocabulary, each) for name, each in ids.items()}
    return replace(row, teacher=teacher, labels=torch.searchsorted(vocabulary, row.labels), vocabulary=vocabulary)


class Batches:
    """This process's share of each step's rows."""

    def __init__(
        self, store: Store, settings: ResolvedSettings, group: Group = ALONE, device: torch.device | None = None
    ) -> None:
        self._store = store
        self._settings = settings
        self._group = group
        self._order = RowOrder(store.index("train"), settings)
        self._counts = store.token_counts() if settings.train_vocab else torch.empty(0)
        self._stream = torch.cuda.Stream(device) if device and device.type == "cuda" else None

    def __call__(self, step: int) -> list[Row]:
        settings, count, group = self._settings, self._settings.rows_per_step, self._group
        rows = []
        for place in range(group.rank, -(-count // group.size) * group.size, group.size):
            members = self._order.row((step - 1) * count + min(place, count - 1))
            documents = self._store.read_many("train", members, settings.layers, teacher_arrays(settings))
            anchors = sample_anchors(documents, settings.max_anchors, settings.seed, step)
            row = make_row(documents, anchors, settings)
            if settings.train_vocab:
                # Every token gets its turn, since all of them compete when the drafter is served.
                draws = numpy_generator(settings.seed, Stream.VOCABULARY, step, place).exponential(
                    size=len(self._counts)
                )
                row = narrowed(row, (self._counts + _UNSEEN_COUNT) / torch.from_numpy(draws), settings.train_vocab)
            rows.append(replace(row, counts=place < count))
        return _on_gpu(rows, self._stream) if self._stream else rows


def _on_gpu(rows: list[Row], stream: torch.cuda.Stream) -> list[Row]:
    """From pinned memory on a stream of their own, so that the copies overlap the step before."""

    def copy(tensor: Tensor) -> Tensor:
        moved = tensor.pin_memory().to(stream.device, non_blocking=True)
        moved.record_stream(torch.cuda.default_stream(stream.device))  # its memory is not free until that is done
        return moved

    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        rows = [row.mapped(copy) for row in rows]
    stream.synchronize()
    return rows
