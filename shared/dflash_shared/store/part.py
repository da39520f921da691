"""Reads arrays from one part of a store, and names the file at fault if one is missing or damaged.

A read can fail for damage or for a fault of access, and the two need opposite advice. So a file is called damaged only
after `Location`, which waits out or reports any fault of access, has found it absent or has delivered bad content.
"""

import json
import threading
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dflash_shared.errors import DFlashError
from dflash_shared.storage.location import Location
from dflash_shared.storage.threads import in_threads
from dflash_shared.store import chunks, codecs, layout, lookup, records, upgrade
from dflash_shared.store.conversations import NO_KEYS, Conversations
from dflash_shared.store.records import Damage
from dflash_shared.terminal import note

_READS_IN_PLACE = 5  # tries, before the whole file is fetched
_SILENCE_SECONDS = 30.0
_WIDEST_GAP = 64  # rows that are read and dropped to save a request; a chunk has as many

_CODECS_LOCK = threading.Lock()


class Part:
    """A store's first extraction, or one that was appended. Its plan must be committed, but its shards need not be.

    `previous` is the part before it. Only the first holds the statistics, the embedding and the head. A part that has
    no tables for its codec uses those of the part before it.
    """

    def __init__(
        self, location: Location, previous: "Part | None" = None, stored: layout.StoredManifest | None = None
    ) -> None:
        self.location = location
        self.manifest, plan_stamps = stored or layout.read_manifest(location)
        if plan_stamps is None:
            raise Damage(location, records.record_key(records.PLAN))
        self.plan_stamps = plan_stamps
        self.tables_owner: Part = self
        self.tables_id: str = records.tables_id(plan_stamps)
        if previous and records.CODEC_GROUP not in plan_stamps:
            self.tables_owner = previous.tables_owner
            self.tables_id = previous.tables_id
            self._require_same_tables()
        self._reader = chunks.ArrayReader(location)
        self._descriptions: dict[str, dict[str, Any]] = {}
        self._tables: dict[str, np.ndarray] = {}
        self._members: dict[str, list[np.ndarray]] = {}
        self._codecs: dict[tuple[str, tuple[int, ...]], codecs.Codec] = {}

    def index(self, split: str) -> np.ndarray:
        """Return the split's documents, as a structured array of `layout.DOCUMENT`."""
        return self._table(f"{split}/documents", layout.DOCUMENT)

    def answers(self, split: str) -> np.ndarray:
        """Return the split's answers, as a structured array of `layout.ANSWER`."""
        if self.manifest.format_version == 1:
            return self._upgraded[split].answers
        return self._table(f"{split}/answers", layout.ANSWER)

    def conversations(self, split: str) -> Conversations:
        if self.manifest.format_version < 3:
            return self._upgraded[split].conversations
        has_common = f"{split}/common_keys/{layout.NODE}" in self.plan_stamps
        common = self.tensor(f"{split}/common_keys").numpy() if has_common else NO_KEYS
        ids = self.tensor(f"{split}/conversations").numpy()
        return Conversations(ids, self._table(f"{split}/keys", layout.KEY), common)

    def copies(self) -> np.ndarray:
        """Return a structured array of `layout.COPY`."""
        if f"train/copies/{layout.NODE}" not in self.plan_stamps:
            return np.empty(0, layout.COPY)
        return self._table("train/copies", layout.COPY)

    def answers_of(self, split: str, index: int) -> np.ndarray:
        """Return the entries of `answers` that belong to one document."""
        return lookup.answers_of(self.answers(split), index)

    def shard_members(self, split: str, shard: int) -> np.ndarray:
        """Return the indices of one shard's documents, in the order of their rows."""
        if split not in self._members:
            shards = self.manifest.splits[split].shards
            self._members[split] = lookup.members_by_shard(self.index(split), shards, self.manifest.shard_rows)
        return self._members[split][shard]

    def shard_index(self, split: str, shard: int) -> np.ndarray:
        """Return the entries of `index` that lie in one shard, in the order of their rows."""
        return self.index(split)[self.shard_members(split, shard)]

    def shard_length(self, split: str, shard: int) -> int:
        """Return how many of a shard's rows are used."""
        return int(lookup.own_lengths(self.shard_index(split, shard)).sum())

    def document(self, split: str, names: Sequence[str], index: int) -> dict[str, Tensor]:
        """Read a whole document from several of a split's arrays, of which one is `loss_mask`."""
        entry = self.index(split)[index]
        if not entry["borrowed"]:
            return self.rows(split, names, int(entry["start"]), int(entry["length"]))
        rows = lookup.document_rows(self.index(split), index)
        runs = np.split(rows, np.flatnonzero(np.diff(rows) > _WIDEST_GAP) + 1)
        reads = [self._start_reads(split, names, slice(int(run[0]), int(run[-1]) + 1)) for run in runs]
        pieces = [_without_gaps(finish(), run) for finish, run in zip(reads, runs, strict=True)]
        tensors = {name: torch.cat([piece[name] for piece in pieces]) for name in names}
        # A borrowed row has its lender's mask, and the two may learn different answers.
        tensors["loss_mask"] = lookup.mask_of(self.answers_of(split, index), int(entry["length"]))
        return tensors

    def tokens(self, split: str, index: int) -> np.ndarray:
        """Read only a document's token ids."""
        return self.document(split, layout.PLANNED, index)["tokens"].numpy()

    def rows(self, split: str, names: Sequence[str], start: int, count: int) -> dict[str, Tensor]:
        """Read the same rows from several of a split's arrays. The rows must all lie in one shard."""
        return self._start_reads(split, names, slice(start, start + count))()

    def _start_reads(self, split: str, names: Sequence[str], rows: slice) -> Callable[[], dict[str, Tensor]]:
        """Start every read, and return the function that waits for them."""
        reads = {name: self._start_read(f"{split}/{name}", rows) for name in names}

        def finish() -> dict[str, Tensor]:
            return {name: layout.from_stored(self._finish_read(f"{split}/{name}", rows, reads[name])) for name in names}

        return finish

    def tensor(self, name: str) -> Tensor:
        """Read the whole of one of the plan's tables."""
        description = self._description(name)
        table = np.empty(description["shape"], description["data_type"])
        file_rows = _rows_in_a_file(description)

        def fill_from(start: int) -> None:
            rows = slice(start, min(start + file_rows, len(table)))
            key = self._key_of(name, rows)
            table[rows] = chunks.decode(name, description, key, self.file(key), rows)

        list(in_threads(fill_from, range(0, len(table), file_rows)))
        return layout.from_stored(table)

    def by_layer(self, name: str, layers: Sequence[int]) -> Tensor:
        """Read a table that has one row for each stored layer, and keep the rows of `layers`, in that order."""
        table = self.tensor(name)
        rows = [self.manifest.layers.index(layer) for layer in layers]
        return table[rows]

    def codec(self, split: str, layers: Sequence[int]) -> codecs.Codec:
        """Return the split's codec, set up to encode and decode just these layers."""
        if self.tables_owner is not self:
            return self.tables_owner.codec(split, layers)
        key = (split, tuple(layers))
        with _CODECS_LOCK:  # or each reading thread would load its own tables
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

    @cached_property
    def _upgraded(self) -> dict[str, upgrade.SplitTables]:
        return upgrade.missing_tables(self)

    def _table(self, name: str, columns: np.dtype) -> np.ndarray:
        if name not in self._tables:
            table = self.tensor(name).numpy()  # [entries, columns]
            missing = len(columns.descr) - table.shape[1]  # format 1 lacks a document's last three, which are 0
            self._tables[name] = np.pad(table, [(0, 0), (0, missing)]).view(columns)[:, 0]
        return self._tables[name]

    def _require_same_tables(self) -> None:
        """Refuse an appended part if the part before it has been extracted again since, with other tables.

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
                tables[name] = self.tensor(f"codec/{name}")
        return codecs.make_codec(codec_id, tables)

    def _description(self, array: str) -> dict[str, Any]:
        if array not in self._descriptions:
            self._descriptions[array] = json.loads(self.file(f"{array}/{layout.NODE}"))
        return self._descriptions[array]

    def _key_of(self, array: str, rows: slice) -> str:
        description = self._description(array)
        return layout.shard_key(array, rows.start // _rows_in_a_file(description), len(description["shape"]))

    def _start_read(self, array: str, rows: slice) -> Any:
        return self._reader.start_read(array, self._description(array), self._key_of(array, rows), rows)

    def _finish_read(self, array: str, rows: slice, read: Any) -> np.ndarray:
        for tries_left in reversed(range(_READS_IN_PLACE)):
            try:
                return self._result_of(read)
            except chunks.FAILURES:
                self._await_access()
            if tries_left:
                read = self._start_read(array, rows)
        return self._rows_from_whole_file(array, rows)

    def _result_of(self, read: Any) -> np.ndarray:
        while True:
            try:
                return read.result(timeout=_SILENCE_SECONDS)
            except TimeoutError:
                self._await_access()  # so that an outage is announced, and is not taken for a stall

    def _await_access(self) -> None:
        """Return once the store can be reached, or raise the reason why it cannot."""
        self.location.read(records.record_key(records.COMPLETE))  # any small file would do, even an absent one

    def _rows_from_whole_file(self, array: str, rows: slice) -> np.ndarray:
        key = self._key_of(array, rows)
        content = self.location.read(key)
        if content is None:
            raise Damage(self.location, key)
        try:
            decoded = chunks.decode(array, self._description(array), key, content, rows)
        except chunks.FAILURES:
            raise Damage(self.location, key) from None
        _warn_of_whole_files(str(self.location))
        return decoded


def _without_gaps(tensors: dict[str, Tensor], rows: np.ndarray) -> dict[str, Tensor]:
    """Keep only these rows of tensors that reach from the first of them to the last."""
    if rows[-1] - rows[0] + 1 == len(rows):
        return tensors
    return {name: tensor[torch.from_numpy(rows - rows[0])] for name, tensor in tensors.items()}


def _rows_in_a_file(description: dict[str, Any]) -> int:
    return description["chunk_grid"]["configuration"]["chunk_shape"][0]


@cache  # so that it is said once
def _warn_of_whole_files(place: str) -> None:
    note(f"warning: reading part of a file in {place} keeps failing, so such files are read whole, which is slow")


def open_part(store: Location, number: int) -> Part:
    """Open one part of a store that may be unfinished. The first part is number 0."""
    return Part(layout.part_location(store, number), open_part(store, number - 1) if number else None)
