"""Opens a store before its states are extracted, for commands that need only its tokens and its sizes.

`dflash-extract run --plan-only` writes the tokens, masks and indexes, and lists their checksums in `planned.json`.
Here the arrays that are still missing read as zeros of the right shape, which is enough to cost a run.
"""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dflash_shared.errors import DFlashError
from dflash_shared.storage.location import Location
from dflash_shared.store import codecs, layout, records
from dflash_shared.store.part import Part
from dflash_shared.store.reader import Store, open_store
from dflash_shared.store.row_formats import split_arrays

PLANNED_FILE = "planned.json"


def read_planned(part: Location) -> dict[str, Any] | None:
    """Return the body of the part's `planned.json`, or None if it has none or a damaged one."""
    return records.unseal(part.read(PLANNED_FILE) or b"")


def open_planned(path: str | os.PathLike[str]) -> Store:
    """Open a store that may be only planned or partly extracted. Never train or evaluate on the result.

    An unfinished append is left out, as a run would leave it out.
    """
    location = Location(path)
    if records.read_record(location, records.COMPLETE):
        return open_store(path)
    return Store([_PlannedPart(location, None, _stored_plan(location))])


def _stored_plan(part: Location) -> layout.StoredManifest:
    stored = layout.read_manifest(part)
    if stored.plan_stamps is not None:
        return stored
    body = read_planned(part)
    if body is None or f"train/tokens/{layout.NODE}" not in body["files"]:
        raise DFlashError(f"the plan of {part} cannot be read yet; finish its extraction, or plan a new --store")
    manifest = layout.parse_manifest(body["manifest"].encode(), part)
    return layout.StoredManifest(manifest.identified(), body["files"])


class _PlannedPart(Part):
    def document(self, split: str, names: Sequence[str], index: int) -> dict[str, Tensor]:
        arrays = super().document(split, layout.PLANNED, index)
        formats = split_arrays(self.manifest, split)
        for name in set(names) - set(arrays):
            shape, dtype = formats[name]
            arrays[name] = layout.from_stored(np.zeros((len(arrays["tokens"]), *shape), dtype))
        return arrays

    def by_layer(self, name: str, layers: Sequence[int]) -> Tensor:
        return torch.ones(len(layers), self.manifest.target.width)

    def codec(self, split: str, layers: Sequence[int]) -> codecs.Codec:
        return _UnfittedCodec((len(layers), self.manifest.target.width))


class _UnfittedCodec(codecs.Exact):
    def __init__(self, state_shape: tuple[int, int]) -> None:
        super().__init__()
        self.state_shape = state_shape

    def decode(self, stored: Sequence[Tensor]) -> Tensor:
        return torch.zeros(len(stored[0]), *self.state_shape)
