"""Reads the Zarr arrays of one part of a store, and names the file at fault if one is missing or damaged.

tensorstore does the reading, because it releases the GIL, which training needs meanwhile. It fetches only the chunks
that a read touches, checks their CRCs, and treats a missing one as an error, where Zarr's default is to return zeros.
On S3 it is given presigned URLs, so that one client decides the credentials and the endpoint. See `hub` for the Hub.

A read can fail because of damage or because the storage cannot be reached, and the two need opposite advice. So a file
is called damaged only after `Location`, which waits out or reports any fault of access, has found it absent or has
delivered bad content.
"""

import json
import math
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import tensorstore
import torch
from torch import Tensor

from dflash_shared.conversations import KEY, NO_KEYS, Conversations
from dflash_shared.errors import DFlashError, require_fits
from dflash_shared.storage.location import Location
from dflash_shared.storage.retry import in_threads
from dflash_shared.store import checks, codecs, layout, lookup, records
from dflash_shared.store.records import Damage
from dflash_shared.terminal import note
from dflash_shared.upgrade.stores import lacks_table, missing_tables, upgraded_table

# What tensorstore raises for a failed read. The type says nothing of the cause: a bad index can give any of them.
READ_ERRORS = (ValueError, IndexError, NotImplementedError)

_RANGE_READ_RETRIES = 4  # before the entire file is fetched
_MAX_GAP = 64  # tokens that are read and dropped to save a request; a chunk has as many
_MAX_OPEN_URLS = 8192
_TENSORSTORE_CONTEXT = {
    "file_io_concurrency": {"limit": max(64, os.cpu_count() or 1)},  # on NFS a request mostly waits
    "http_request_retries": {"max_retries": 2, "initial_delay": "100ms"},  # longer waits are `Location`'s job
}

_CODECS_LOCK = threading.Lock()


class Part:
    """A store's first extraction, or one that was appended. Its plan must be committed, but its shards need not be.

    `previous` is the part before it. Only the first holds the statistics, the embedding and the LM head. A part that
    has no tables for its codec uses those of the part before it. Threads may share a part.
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
            # The part before may have been extracted again since, on a device whose tables decode this one to noise.
            plan = records.read_record(location, records.PLAN) or {}
            if plan.get("tables", self.tables_id) != self.tables_id:
                raise DFlashError(
                    f"{location} was encoded with other tables than the store has now; delete and append it again"
                )
        self._tables: dict[tuple[str, str], np.ndarray] = {}
        self._members: dict[str, list[np.ndarray]] = {}
        self._codecs: dict[tuple[str, tuple[int, ...]], codecs.Codec] = {}
        self._metadata_by_array: dict[str, dict[str, Any]] = {}
        self._opened: dict[str, Any] = {}  # tensorstore's arrays; opening takes the GIL, so each is kept
        self._context = tensorstore.Context(_TENSORSTORE_CONTEXT)
        if str(location).startswith("s3://"):
            os.environ["TENSORSTORE_CA_BUNDLE"] = location.bucket.ca_bundle
        # tensorstore takes all three from nowhere else. Without these two, it waits for a silent server forever.
        os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", "30")
        os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_LIMIT_BYTES", "1")

    def index(self, split: str) -> np.ndarray:
        """Return the split's documents, as a structured array of `layout.DOCUMENT`."""
        return self._table(split, "documents", layout.DOCUMENT)

    def answers(self, split: str) -> np.ndarray:
        """Return the split's answers, as a structured array of `layout.ANSWER`."""
        return self._table(split, "answers", layout.ANSWER)

    def answers_of(self, split: str, index: int) -> np.ndarray:
        return lookup.answers_of(self.answers(split), index)

    def images(self, split: str) -> np.ndarray:
        return self._table(split, "images", layout.IMAGE, default=np.empty(0, layout.IMAGE))

    def conversations(self, split: str) -> Conversations:
        common = self._table(split, "common_keys", default=NO_KEYS)
        return Conversations(self._table(split, "conversations"), self._table(split, "keys", KEY), common)

    def copies(self) -> np.ndarray:
        return self._table("train", "copies", layout.COPY, default=np.empty(0, layout.COPY))

    def shard_members(self, split: str, shard: int) -> np.ndarray:
        """Return the indices of one shard's documents, in the order in which they are stored."""
        if split not in self._members:
            shards = self.manifest.splits[split].shards
            self._members[split] = lookup.members_by_shard(self.index(split), shards, self.manifest.shard_rows)
        return self._members[split][shard]

    def shard_length(self, split: str, shard: int) -> int:
        """Return how many tokens a shard stores."""
        return int(lookup.own_lengths(self.index(split)[self.shard_members(split, shard)]).sum())

    def document(self, split: str, names: Sequence[str], index: int) -> dict[str, Tensor]:
        """Read a document from several of a split's arrays, of which one is `loss_mask`."""
        entry = self.index(split)[index]
        values = sum(math.prod(self._metadata(f"{split}/{name}")["shape"][1:]) for name in names)
        require_fits(f"{split} document {index} of {self.location}", 4 * int(entry["length"]) * values)
        if not entry["borrowed"]:
            return self.read_range(split, names, int(entry["start"]), int(entry["length"]))

        tensors = self.read_positions(split, names, lookup.token_positions(self.index(split), index))
        # Shared tokens are stored with their parent's mask, and the two may train on different answers.
        tensors["loss_mask"] = lookup.mask_of(self.answers_of(split, index), int(entry["length"]))
        return tensors

    def read_positions(self, split: str, names: Sequence[str], positions: np.ndarray) -> dict[str, Tensor]:
        """Read the tokens at rising positions. They lie in runs, which are all requested before any is awaited."""
        is_next_shard = np.diff(positions // self.manifest.shard_rows) > 0
        runs = np.split(positions, np.flatnonzero(is_next_shard | (np.diff(positions) > _MAX_GAP)) + 1)
        spans = [slice(int(run[0]), int(run[-1]) + 1) for run in runs]
        futures = {name: [self._request(f"{split}/{name}", span) for span in spans] for name in names}
        tensors = {}
        for name in names:
            pieces = []
            for run, span, future in zip(runs, spans, futures[name], strict=True):
                piece = self._finish_read(f"{split}/{name}", span, future)
                has_gaps = len(piece) > len(run)
                pieces.append(piece[torch.from_numpy(run - run[0])] if has_gaps else piece)
            tensors[name] = torch.cat(pieces)
        return tensors

    def tokens(self, split: str, index: int) -> np.ndarray:
        """Read only a document's token ids."""
        return self.document(split, layout.PLANNED, index)["tokens"].numpy()

    def read_range(self, split: str, names: Sequence[str], start: int, count: int) -> dict[str, Tensor]:
        """Read the same range, which must lie in one shard, from several of a split's arrays."""
        span = slice(start, start + count)
        futures = {name: self._request(f"{split}/{name}", span) for name in names}
        return {name: self._finish_read(f"{split}/{name}", span, future) for name, future in futures.items()}

    def tensor(self, array: str) -> Tensor:
        """Read all of one of the plan's arrays."""
        metadata = self._metadata(array)
        require_fits(f"{self.location}/{array}", 2 * math.prod(metadata["shape"]))
        values = np.empty(metadata["shape"], metadata["data_type"])
        file_length = self._file_length(array)

        def fill_from(start: int) -> None:
            span = slice(start, min(start + file_length, len(values)))
            values[span] = self._decode(array, span, self.file(self._key(array, span)))

        with _as_damage(self.location, array):
            list(in_threads(fill_from, range(0, len(values), file_length)))
            records.require(values.dtype != np.int64 or values >= 0)  # these are counts, indices or 63-bit hashes
        return layout.from_stored(values)

    def by_layer(self, name: str, layers: Sequence[int]) -> Tensor:
        """Read a table that has an entry for each stored layer, and keep those of `layers`, in that order."""
        return self.tensor(name)[[self.manifest.layers.index(layer) for layer in layers]]

    def codec(self, split: str, layers: Sequence[int]) -> codecs.Codec:
        """Return the split's codec, set up to encode and decode just these layers."""
        if self.tables_owner is not self:
            return self.tables_owner.codec(split, layers)

        def read_table(name: str) -> Tensor:
            array = f"codec/{name}"
            return self.by_layer(array, layers) if name in codecs.LAYER_TABLES else self.tensor(array)

        key = (split, tuple(layers))
        with _CODECS_LOCK:  # or each reading thread would load its own tables
            if key not in self._codecs:
                load = partial(codecs.load_codec, self.manifest.splits[split].codec, cache(read_table))
                # Tables that fit together decode a token. Autocast spares this trial a float32 copy of the basis.
                formats = map(layout.split_arrays(self.manifest, split).get, self.manifest.state_arrays(split, layers))
                token = [layout.from_stored(np.zeros((1, *each.shape), each.dtype)) for each in formats if each]
                with _as_damage(self.location, "codec"), torch.autocast("cpu"):
                    load().decode(token).view(len(layers), self.manifest.target.width)
                self._codecs[key] = load()
        return self._codecs[key]

    def file(self, key: str, stamps: records.Stamps | None = None) -> bytes:
        """Read a file and check it against `stamps`, which by default are those of the plan's record."""
        return records.read_checked(self.location, key, stamps or self.plan_stamps)

    def _table(
        self, split: str, name: str, columns: np.dtype | None = None, default: np.ndarray | None = None
    ) -> np.ndarray:
        """Read one of a split's tables, once. With `columns` it is a structured array. `default` makes it optional."""
        if (split, name) not in self._tables:
            if lacks_table(self.manifest.format_version, name):
                with _as_damage(self.location, f"{split}/documents"):
                    table = self._missing_tables[f"{split}/{name}"]
            elif default is not None and f"{split}/{name}/{layout.NODE}" not in self.plan_stamps:
                return default
            else:
                table = self.tensor(f"{split}/{name}").numpy()
            if columns is not None:
                table = upgraded_table(table, len(columns.descr)).view(columns)[:, 0]
            with _as_damage(self.location, f"{split}/{name}"):
                checks.check_table(self.manifest, split, name, table, self.index)
            self._tables[split, name] = table
        return self._tables[split, name]

    @cached_property
    def _missing_tables(self) -> dict[str, np.ndarray]:
        documents = {split: self.index(split) for split in layout.SPLITS}

        def read_shard(split: str, shard: int) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
            first = shard * self.manifest.shard_rows
            arrays = self.read_range(split, layout.PLANNED, first, self.shard_length(split, shard))
            for index in self.shard_members(split, shard).tolist():
                positions = lookup.token_positions(documents[split], index) - first
                mask = arrays["loss_mask"].numpy()[positions]
                if documents[split]["borrowed"][index]:  # shared tokens are stored with their parent's mask
                    mask = lookup.mask_of(self.answers_of(split, index), len(positions)).numpy()
                yield index, arrays["tokens"].numpy()[positions], mask

        return missing_tables(documents, self.manifest.shards(), read_shard, self.manifest.target.stop_token_ids)

    # Fetching a range of one file

    def _finish_read(self, array: str, span: slice, future: Any) -> Tensor:
        """Wait for a `_request`, and try again if it fails."""
        with suppress(*READ_ERRORS):
            return self._result(array, span, future)
        for _ in range(_RANGE_READ_RETRIES):
            self._opened.pop(self._key(array, span), None)  # its URL may have expired
            self._wait_for_access()
            with suppress(*READ_ERRORS):
                return self._result(array, span, self._request(array, span))

        # Fetch the entire file, which tells damage from a fault of access.
        key = self._key(array, span)
        if content := self.location.read(key):
            with suppress(*READ_ERRORS):
                values = self._checked(self._decode(array, span, content))
                _warn_of_slow_reads(str(self.location))
                return values
        raise Damage(self.location, key)

    def _request(self, array: str, span: slice) -> Any:
        """Return tensorstore's future of a range. A remote array is opened for the one file that a URL leads to."""
        if self.location.folder:
            if array not in self._opened:
                files = {"driver": "file", "path": f"{self.location.folder.resolve() / array}/"}
                self._opened[array] = self._open(array, files, self._context)
            return self._opened[array][span].read()

        if len(self._opened) >= _MAX_OPEN_URLS:
            self._opened = {}
        key = self._key(array, span)
        if (opened := self._opened.get(key)) is None:
            if (url := self.location.url_of(key)) is None:
                raise Damage(self.location, key)
            one_file = {"driver": "kvstack", "layers": [{"exact": key.removeprefix(f"{array}/"), "base": url}]}
            opened = self._opened[key] = self._open(array, one_file, self._context)
        return opened[span].read()

    def _result(self, array: str, span: slice, future: Any) -> Tensor:
        while True:
            try:
                return self._checked(future.result(timeout=30))
            except TimeoutError:
                self._wait_for_access()  # so that an outage is announced, and is not taken for a hang
                if self.location.folder and not (self.location.folder / self._key(array, span)).is_file():
                    raise Damage(self.location, self._key(array, span)) from None  # opening a pipe never ends

    def _checked(self, values: np.ndarray) -> Tensor:
        records.require(values.dtype != np.int32 or values.view(np.uint32) < self.manifest.target.vocab_size)  # ids
        return layout.from_stored(values)

    def _wait_for_access(self) -> None:
        """Return once the store can be reached, or raise the reason why it cannot."""
        self.location.read(records.record_key(records.COMPLETE))  # any small file would do, even an absent one

    def _decode(self, array: str, span: slice, content: bytes) -> np.ndarray:
        """Decode a range from the content of the file that holds it."""
        opened = self._open(array, {"driver": "memory"}, tensorstore.Context())
        opened.kvstore.write(self._key(array, span).removeprefix(f"{array}/"), content).result()
        return opened[span].read().result()

    def _open(self, array: str, files: dict[str, Any], context: Any) -> Any:
        # The metadata is handed over, because tensorstore could not check its file against the plan's record.
        metadata = self._metadata(array)
        spec = {"driver": "zarr3", "kvstore": files, "metadata": metadata, "fill_missing_data_reads": False}
        with _as_damage(self.location, f"{array}/{layout.NODE}"):
            return tensorstore.open(spec, context=context, open=True, read=True, assume_metadata=True).result()

    def _metadata(self, array: str) -> dict[str, Any]:
        if array not in self._metadata_by_array:
            content = self.file(f"{array}/{layout.NODE}")
            with _as_damage(self.location, f"{array}/{layout.NODE}"):
                checks.check_array(array, metadata := json.loads(content), self.manifest, self.plan_stamps)
            self._metadata_by_array[array] = metadata
        return self._metadata_by_array[array]

    def _key(self, array: str, span: slice) -> str:
        return layout.shard_key(array, span.start // self._file_length(array), len(self._metadata(array)["shape"]))

    def _file_length(self, array: str) -> int:
        return self._metadata(array)["chunk_grid"]["configuration"]["chunk_shape"][0]


@contextmanager
def _as_damage(location: Location, key: str) -> Iterator[None]:
    try:
        yield
    except (*records.MALFORMED, RuntimeError):
        raise Damage(location, key) from None


@cache  # so that it is said once
def _warn_of_slow_reads(place: str) -> None:
    note(f"warning: range reads in {place} keep failing, so entire files are read, which is slow")


def open_part(store: Location, number: int) -> Part:
    """Open one part of a store that may be unfinished. The first part is number 0."""
    return Part(layout.part_location(store, number), open_part(store, number - 1) if number else None)
