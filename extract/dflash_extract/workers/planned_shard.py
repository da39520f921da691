"""Reading a shard's tokens and trees from the plan in the store."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dflash_extract.target.trees import OwnRows, Tree, make_trees
from dflash_shared.store import layout, lookup
from dflash_shared.store.part import Part


@dataclass(frozen=True)
class PlannedShard:
    """A shard as the plan has it in the store. Rows count from the shard's first."""

    tokens: Tensor  # [rows]
    is_taught: Tensor  # [rows], whether some document supervises the next token
    trees: list[Tree]
    starts: np.ndarray  # each document's first row of its own, in rising order
    names: list[str]  # each document's file and line

    def name_of(self, row: int) -> str:
        return self.names[int(np.searchsorted(self.starts, row, side="right")) - 1]


def read_planned_shard(part: Part, split: str, shard: int) -> PlannedShard:
    first_row = shard * part.manifest.shard_rows
    index = part.index(split)
    members = part.shard_members(split, shard)
    entries = index[members]
    arrays = part.rows(split, layout.PLANNED, first_row, part.shard_length(split, shard))

    is_taught = torch.zeros_like(arrays["loss_mask"])
    owned = []
    for member, entry in zip(members, entries, strict=True):
        rows = lookup.document_rows(index, member) - first_row
        loss_mask = arrays["loss_mask"][rows]
        if entry["borrowed"]:
            loss_mask = lookup.mask_of(part.answers_of(split, member), len(rows))
        is_taught[rows[:-1][loss_mask[1:].numpy()]] = True
        owned.append(OwnRows.from_rows(rows, int(entry["borrowed"])))
    names = [part.manifest.name_of(entry) for entry in entries]
    return PlannedShard(arrays["tokens"], is_taught, make_trees(owned), entries["start"] - first_row, names)
