"""Reads arrays from one part of a store, and names the file at fault if one is missing or damaged.

tensorstore does the reads. It is safe in threads, fetches a document's arrays in parallel, and checks each chunk's
CRC. It can also treat a missing chunk as an error, where Zarr's default is to return zeros.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorstore
from torch import Tensor

from dflash_shared.errors import DFlashError
from dflash_shared.storage.location import Location, is_unreachable
from dflash_shared.store import codecs, layout, records
from dflash_shared.store.records import Damage


class Part:
    """A store's first extraction, or one that was appended. Its plan must be committed, but its shards need not be.

    Only the first part holds the codec's tables, the statistics, the embedding and the head. So a later part is opened
    with that one as `first`.
    """

    def __init__(self, location: Location, first: "Part | None" = None) -> None:
        self.location = location
        self.first = first or self
        self.manifest, plan_stamps = layout.read_manifest(location)
        if plan_stamps is None:
            raise Damage(location, records.record_key(records.PLAN))
        self.plan_stamps = plan_stamps
        self.tables_id: str = records.tables_id(self.first.plan_stamps)
        if first:
            self._require_same_tables()
        self._arrays: dict[str, Any] = {}
        self._indexes: dict[str, np.ndarray] = {}
        self._codecs: dict[tuple[str, tuple[int, ...]], codecs.Codec] = {}

    def index(self, split: str) -> np.ndarray:
        """Return the split's documents, as a structured array of `layout.DOCUMENT`."""
        if split not in self._indexes:
            table = self.tensor(f"{split}/documents").numpy()  # [documents, fields]
            self._indexes[split] = table.view(layout.DOCUMENT)[:, 0]
        return self._indexes[split]

    def shard_index(self, split: str, shard: int) -> np.ndarray:
        """Return the entries of `index` that lie in one shard."""
        index = self.index(split)
        return index[layout.shard_members(index["start"], shard, self.manifest.shard_rows)]

    def rows(self, split: str, names: Sequence[str], start: int, count: int) -> dict[str, Tensor]:
        """Read the same rows from several of a split's arrays. The rows must all lie in one shard."""
        # Start every read before waiting for any.
        reads = {name: self._array(f"{split}/{name}")[start : start + count].read() for name in names}
        tensors = {}
        for name, read in reads.items():
            try:
                tensors[name] = layout.from_stored(read.result())
            except ValueError as error:
                array = f"{split}/{name}"
                self._raise_if_unreachable(array, error)
                shard = start // self.manifest.shard_rows
                raise Damage(self.location, layout.shard_key(array, shard, self._array(array).rank)) from None
        return tensors

    def tensor(self, name: str) -> Tensor:
        """Read the whole of one of the plan's tables."""
        read = self._array(name).read()
        try:
            return layout.from_stored(read.result())
        except ValueError as error:
            self._raise_if_unreachable(name, error)
        # Find out which of the table's files is at fault: `file` raises for the first that is.
        for key in self.plan_stamps:
            if key.startswith(f"{name}/"):
                self.file(key)
        raise Damage(self.location, name)

    def by_layer(self, name: str, layers: Sequence[int]) -> Tensor:
        """Read a table that has one row for each stored layer, and keep the rows of `layers`, in that order."""
        table = self.first.tensor(name)
        rows = [self.manifest.layers.index(layer) for layer in layers]
        return table[rows]

    def codec(self, split: str, layers: Sequence[int]) -> codecs.Codec:
        """Return the split's codec, set up to encode and decode just these layers."""
        key = (split, tuple(layers))
        if key not in self._codecs:
            self._codecs[key] = self._read_codec(split, layers)
        return self._codecs[key]

    def file(self, key: str, stamps: records.Stamps | None = None) -> bytes:
        """Read a whole file and check it against `stamps`, which by default are those of the plan's record."""
        expected = (stamps or self.plan_stamps).get(key)
        content = self.location.read(key)
        if content is None or records.stamp(content) != expected:
            raise Damage(self.location, key)
        return content

    def _require_same_tables(self) -> None:
        """Refuse an appended part if the first part has been extracted again since, with other tables.

        Tables that are fitted on another device can differ enough to decode this part's states to noise.
        """
        plan = records.read_record(self.location, records.PLAN) or {}
        if "tables" in plan and plan["tables"] != self.tables_id:
            raise DFlashError(
                f"{self.location} was encoded with other tables than the store has now; delete and append it again"
            )

    def _read_codec(self, split: str, layers: Sequence[int]) -> codecs.Codec:
        codec_id = self.manifest.splits[split].codec
        tables = {}
        for name in codecs.table_names(codec_id):
            if name in codecs.LAYER_TABLES:
                tables[name] = self.by_layer(f"codec/{name}", layers)
            else:
                tables[name] = self.first.tensor(f"codec/{name}")
        return codecs.make_codec(codec_id, tables)

    def _raise_if_unreachable(self, array: str, error: ValueError) -> None:
        """Report an outage or a refusal as such, so that the user is not told to repair a store that is whole."""
        if is_unreachable(error):
            with self.location.failures("read", array):
                raise error

    def _array(self, name: str) -> Any:
        if name not in self._arrays:
            # The array's description is read here and handed over, because tensorstore could not check it.
            metadata = json.loads(self.file(f"{name}/{layout.NODE}"))
            spec = {"driver": "zarr3", "metadata": metadata, "fill_missing_data_reads": False}
            files = self.location.files / f"{name}/"
            opening = tensorstore.open(spec, kvstore=files, open=True, read=True, assume_metadata=True)
            self._arrays[name] = opening.result()
        return self._arrays[name]


def open_part(store: Location, number: int) -> Part:
    """Open one part of a store that may be unfinished. The first part is number 0."""
    first = Part(store)
    if number == 0:
        return first
    return Part(layout.part_location(store, number), first)
