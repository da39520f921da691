"""A step's rows, read from the store: a pure function of the settings and the step."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dflash_shared.store.layout import FINAL_HIDDEN, TEACHER
from dflash_shared.store.reader import Document, Store
from dflash_train.blocks import Blocks, make_blocks, sample_anchors
from dflash_train.packing import RowOrder
from dflash_train.settings import ResolvedSettings


@dataclass(frozen=True)
class Row:
    documents: list[Document]
    blocks: Blocks
    teacher: dict[str, Tensor]  # the stored arrays that the loss needs, one row for each labelled slot


def teacher_arrays(settings: ResolvedSettings) -> tuple[str, ...]:
    if settings.loss == "ce":
        return ()
    return FINAL_HIDDEN if settings.teacher == "exact" else TEACHER


def make_row(documents: list[Document], anchors: list[Tensor], settings: ResolvedSettings) -> Row:
    blocks = make_blocks(documents, anchors, settings.block_size)
    teacher = {
        name: torch.cat([getattr(document, name) for document in documents])[blocks.teacher_rows]
        for name in teacher_arrays(settings)
    }
    return Row(documents, blocks, teacher)


class Batches:
    def __init__(self, store: Store, settings: ResolvedSettings) -> None:
        self._store = store
        self._settings = settings
        self._order = RowOrder(store.index("train"), settings)

    def __call__(self, step: int) -> list[Row]:
        settings = self._settings
        rows = []
        for number in range((step - 1) * settings.rows_per_step, step * settings.rows_per_step):
            documents = self._store.read_many(
                "train", self._order.row(number), settings.layers, teacher_arrays(settings)
            )
            anchors = sample_anchors(documents, settings.max_anchors, settings.seed, step)
            rows.append(make_row(documents, anchors, settings))
        return rows
