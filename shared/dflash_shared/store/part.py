"""Checked reads from one part of a store: its first extraction, or one that was appended.

tensorstore does the reads: it is safe in threads, fetches a document's arrays in parallel, checks each
chunk's CRC, and can treat a missing chunk as an error, where Zarr's default is to return zeros.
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
    """Its plan is committed; its shards need not be. The first part holds the tables that all share."""

    def __init__(self, location: Location, first: "Part | None" = None) -> None:
        self.location = location
        self.first = first or self
        self.manifest, stamps = layout.read_manifest(location)
        if stamps is None:
            raise Damage(location, records.record_key(records.PLAN))
        self.plan_stamps = stamps
        # What its states were encoded with. Tables fitted again, on another device, would decode them to noise.
        self.tables_id: str = first.tables_id if first else records.tables_id(stamps)
        if (
            first
            and (records.read_record(location, records.PLAN) or {}).get("tables", self.tables_id) != self.tables_id
        ):
            raise DFlashError(
                f"{location} was encoded with other tables than the store has now; delete and append it again"
            )
        self._arrays: dict[str, Any] = {}
        self._index: dict[str, np.ndarray] = {}
        self._codecs: dict[tuple[str, tuple[int, ...]], codecs.Codec] = {}

    def index(self, split: str) -> np.ndarray:
        """The split's documents, as records of `layout.DOCUMENT`."""
        if split not in self._index:
            self._index[split] = self.tensor(f"{split}/documents").numpy().view(layout.DOCUMENT)[:, 0]
        return self._index[split]

    def shard_index(self, split: str, shard: int) -> np.ndarray:
        index = self.index(split)
        return index[layout.shard_members(index["start"], shard, self.manifest.shard_rows)]

    def rows(self, split: str, names: Sequence[str], start: int, count: int) -> dict[str, Tensor]:
        """The same rows, all in one shard, of several of a split's arrays."""
        return self._read({name: (f"{split}/{name}", slice(start, start + count)) for name in names})

    def tensor(self, name: str) -> Tensor:
        """A whole array."""
        return self._read({name: (name, slice(None))})[name]

    def by_layer(self, name: str, layers: Sequence[int]) -> Tensor:
        return self.first.tensor(name)[[self.manifest.layers.index(layer) for layer in layers]]

    def codec(self, split: str, layers: Sequence[int]) -> codecs.Codec:
        key = split, tuple(layers)
        if key not in self._codecs:
            self._codecs[key] = self._read_codec(split, layers)
        return self._codecs[key]

    def _read_codec(self, split: str, layers: Sequence[int]) -> codecs.Codec:
        codec_id = self.manifest.splits[split].codec
        tables = {
            name: self.by_layer(key, layers) if name in codecs.LAYER_TABLES else self.first.tensor(key)
            for name in codecs.table_names(codec_id)
            for key in [f"codec/{name}"]
        }
        return codecs.make_codec(codec_id, tables)

    def file(self, key: str, stamps: records.Stamps | None = None) -> bytes:
        """A whole file, which must be what the plan's record, or `stamps`, says."""
        content = self.location.read(key)
        if content is None or records.stamp(content) != (stamps or self.plan_stamps).get(key):
            raise Damage(self.location, key)
        return content

    def _read(self, wanted: dict[str, tuple[str, slice]]) -> dict[str, Tensor]:
        reads = {label: self._array(name)[rows].read() for label, (name, rows) in wanted.items()}
        got = {}
        for label, read in reads.items():
            try:
                got[label] = layout.from_stored(read.result())
            except ValueError as error:
                raise self._blame(*wanted[label], error) from None
        return got

    def _blame(self, name: str, rows: slice, error: ValueError) -> DFlashError:
        if is_unreachable(error):
            with self.location.failures("read", name):
                raise error
        if rows.start is not None:
            shard = rows.start // self.manifest.shard_rows
            return Damage(self.location, layout.shard_key(name, shard, self._array(name).rank))
        for key in self.plan_stamps:
            if key.startswith(f"{name}/"):
                self.file(key)
        return Damage(self.location, name)

    def _array(self, name: str) -> Any:
        if name not in self._arrays:
            metadata = json.loads(self.file(f"{name}/{layout.NODE}"))
            spec = {"driver": "zarr3", "metadata": metadata, "fill_missing_data_reads": False}
            files = self.location.files / f"{name}/"
            opened = tensorstore.open(spec, kvstore=files, open=True, read=True, assume_metadata=True)
            self._arrays[name] = opened.result()
        return self._arrays[name]


def open_part(store: Location, number: int) -> Part:
    first = Part(store)
    return Part(layout.part_location(store, number), first) if number else first
