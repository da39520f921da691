"""Writing a store: the manifest, the plan, then shard after shard, each followed by its commit record."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import zarr
from numpy.lib.recfunctions import structured_to_unstructured
from torch import Tensor
from zarr.codecs import BloscCodec, Crc32cCodec

from dflash_extract.documents import Corpus
from dflash_extract.plan import SplitPlan
from dflash_shared.files import sync, write_atomically
from dflash_shared.store import layout
from dflash_shared.store.layout import Manifest

CHUNK_ROWS = 64  # reading a document wastes one chunk on average
_TABLE_CHUNK_BYTES = 1 << 25


@dataclass(frozen=True)
class PlannedDocument:
    line: int
    offset: int  # in its shard
    tokens: Tensor
    loss_mask: Tensor


class StoreWriter:
    """The caller holds the store's lock. Every step can be repeated after a crash."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path = path
        self.manifest = manifest
        self._index: dict[str, np.ndarray] = {}
        # Readers treat a missing chunk as damage, so a chunk of zeros must be written like any other.
        zarr.config.set({"array.write_empty_chunks": True})

    def write_plan(self, corpus: Corpus, plans: Mapping[str, SplitPlan], tables: Mapping[str, Tensor]) -> None:
        """Everything but the target's outputs. From here on the data file is no longer needed."""
        group = {
            "zarr_format": 3,
            "node_type": "group",
            "attributes": {layout.MANIFEST_KEY: self.manifest.model_dump()},
        }
        write_atomically(self.path / "zarr.json", json.dumps(group, indent=2))
        for name, table in tables.items():
            self._write_table(name, layout.to_stored(table))
        for split, plan in plans.items():
            index = corpus.index[plan.members]
            index["start"] = plan.starts
            self._write_table(f"{split}/documents", structured_to_unstructured(index))
            self._create_split(split, plan.shards)
            for shard in range(plan.shards):
                members = corpus.index[plan.members[self._members(plan.starts, shard)]]
                spans = [slice(each["start"], each["start"] + each["length"]) for each in members]
                for name, flat in (("tokens", corpus.tokens), ("loss_mask", corpus.loss_mask)):
                    self._write_rows(f"{split}/{name}", shard, np.concatenate([flat[span] for span in spans]))
        self._commit(layout.PLAN, [file for file in self.path.glob("*/**/*") if file.is_file()])

    def shard_tokens(self, split: str, shard: int) -> int:
        return int(self._entries(split, shard)["length"].sum())

    def planned(self, split: str, shard: int) -> list[PlannedDocument]:
        members = self._entries(split, shard)
        first, lengths = shard * self.manifest.shard_rows, members["length"].tolist()
        tokens, masks = (
            torch.from_numpy(self._open(f"{split}/{name}")[first : first + sum(lengths)]).split(lengths)
            for name in ("tokens", "loss_mask")
        )
        return [
            PlannedDocument(int(entry["line"]), int(entry["start"]) - first, *pair)
            for entry, *pair in zip(members, tokens, masks, strict=True)
        ]

    def write_shard(self, split: str, shard: int, arrays: Mapping[str, Tensor]) -> None:
        files = [self._write_rows(f"{split}/{name}", shard, layout.to_stored(rows)) for name, rows in arrays.items()]
        self._commit(layout.shard_record(split, shard), files)

    def finish(self) -> None:
        """One record that stands for all the others, so that readers need not list them."""
        records = {"shards": {split: info.shards for split, info in self.manifest.splits.items()}}
        write_atomically(layout.record_path(self.path, layout.COMPLETE), json.dumps(records))

    def _create_split(self, split: str, shards: int) -> None:
        manifest, width = self.manifest, self.manifest.target.width
        arrays: dict[str, tuple[tuple[int, ...], str]] = {"tokens": ((), "int32"), "loss_mask": ((), "bool")}
        arrays |= {f"hidden/{layer}": ((width,), "uint16") for layer in manifest.layers}
        if manifest.top_k:
            arrays["teacher_ids"] = ((manifest.top_k,), "int32")
            arrays["teacher_logprobs"] = ((manifest.top_k + 1,), "float16")
        if manifest.final_hidden:
            arrays["final_hidden"] = ((width,), "uint16")
        for name, (columns, dtype) in arrays.items():
            # Tokens and masks are a few bytes a row, and need longer chunks to compress at all.
            chunk_rows = CHUNK_ROWS if columns else math.gcd(manifest.shard_rows, 4096)
            shape, shard_shape = (shards * manifest.shard_rows, *columns), (manifest.shard_rows, *columns)
            self._create(f"{split}/{name}", shape, np.dtype(dtype), (chunk_rows, *columns), shard_shape)

    def _write_table(self, name: str, table: np.ndarray) -> None:
        rows = min(len(table), _TABLE_CHUNK_BYTES // (table.itemsize * math.prod(table.shape[1:])))
        self._create(name, table.shape, table.dtype, (max(rows, 1), *table.shape[1:]), None)[:] = table

    def _create(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: np.dtype,
        chunks: tuple[int, ...],
        shards: tuple[int, ...] | None,
    ) -> zarr.Array:
        # Shuffling bytes puts bf16's exponents together, and they are the part that compresses.
        compressors = [BloscCodec(cname="zstd", clevel=1, shuffle="shuffle", typesize=dtype.itemsize), Crc32cCodec()]
        return zarr.open_group(self.path, mode="r+").create_array(
            name, shape=shape, dtype=dtype, chunks=chunks, shards=shards, compressors=compressors, overwrite=True
        )

    def _write_rows(self, name: str, shard: int, rows: np.ndarray) -> Path:
        array = self._open(name)
        file = self.path / name / array.metadata.encode_chunk_key((shard, *[0] * (array.ndim - 1)))
        file.unlink(missing_ok=True)  # Zarr would merge with what an interrupted run left
        first = shard * self.manifest.shard_rows
        array[first : first + len(rows)] = rows
        return file

    def _commit(self, record: str, files: Iterable[Path]) -> None:
        sizes = {}
        for file in files:
            sync(file)
            sizes[file.relative_to(self.path).as_posix()] = file.stat().st_size
        path = layout.record_path(self.path, record)
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, json.dumps({"bytes": sizes}))

    def _entries(self, split: str, shard: int) -> np.ndarray:
        if split not in self._index:
            self._index[split] = np.asarray(self._open(f"{split}/documents")[:]).view(layout.DOCUMENT)[:, 0]
        return self._index[split][self._members(self._index[split]["start"], shard)]

    def _members(self, starts: np.ndarray, shard: int) -> slice:
        rows = self.manifest.shard_rows
        return slice(*np.searchsorted(starts, [shard * rows, (shard + 1) * rows]))

    def _open(self, name: str) -> zarr.Array:
        return zarr.open_array(self.path / name, mode="r+")
