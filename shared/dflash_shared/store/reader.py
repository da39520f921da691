"""Reading a finished store, with the data that was appended to it, as one set of documents."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dflash_shared.errors import DFlashError
from dflash_shared.settings import shown
from dflash_shared.storage.location import Location
from dflash_shared.store import layout, records
from dflash_shared.store.cache import DocumentCache
from dflash_shared.store.codecs import Codec
from dflash_shared.store.part import Part
from dflash_shared.target_head import Embedding, Head
from dflash_shared.terminal import note

_DOCUMENTS_AT_ONCE = 16


@dataclass(frozen=True)
class Document:
    """One tokenised conversation. Row t of the teacher and of `final_hidden` predicts token t+1."""

    split: str
    index: int
    tokens: Tensor  # [tokens]
    loss_mask: Tensor  # [tokens]
    encoded: Sequence[Tensor]  # each [tokens, columns], as stored
    codec: Codec
    teacher_ids: Tensor | None = None  # [tokens, k]
    teacher_logprobs: Tensor | None = None  # [tokens, k + 1], the last being all other tokens together
    final_hidden: Tensor | None = None  # [tokens, width]

    @property
    def hidden(self) -> Tensor:
        """Decoded anchor-layer states in float32: `[tokens, layers, width]`."""
        return self.codec.decode(self.encoded)


class Store:
    """A finished store, read-only. Get one from `open_store`."""

    def __init__(self, parts: list[Part]) -> None:
        self.parts = parts
        self.path = parts[0].location.path
        self.manifest = layout.joined(parts[0].location, [part.manifest for part in parts])
        self._index: dict[str, np.ndarray] = {}
        self._cache: DocumentCache | None = None

    @property
    def layers(self) -> list[int]:
        """The anchor layers' ids, in the order of a document's `hidden`."""
        return list(self.manifest.layers)

    def documents(self, split: str = "all") -> Iterator[Document]:
        """Every document of `"train"`, `"val"` or `"all"` (the two in that order)."""
        extras = self.manifest.teacher_arrays()
        return (self.read(name, index, self.layers, extras) for name, index in self.document_ids(split))

    def as_of(self, store_id: str) -> "Store":
        """The store as it was when it had that id, before later appends. Itself, if it never had."""
        ids = [part.manifest.id for part in self.parts]
        return Store(self.parts[: ids.index(store_id) + 1]) if store_id in ids else self

    def use_cache(self, folder: Path, max_bytes: int) -> None:
        self._cache = DocumentCache(folder, max_bytes, self.parts[0].manifest.id)

    def document_ids(self, split: str) -> list[tuple[str, int]]:
        if split not in (*layout.SPLITS, "all"):
            raise DFlashError(f"{split!r} is not a split; use train, val or all")
        names = layout.SPLITS if split == "all" else (split,)
        return [(name, index) for name in names for index in range(self.manifest.splits[name].documents)]

    def index(self, split: str) -> np.ndarray:
        """The split's documents, as records of `layout.DOCUMENT` whose `source` counts over all parts."""
        if split not in self._index:
            indexes, sources = [part.index(split).copy() for part in self.parts], 0
            for part, index in zip(self.parts, indexes, strict=True):
                index["source"] += sources
                sources += len(part.manifest.sources)
            self._index[split] = np.concatenate(indexes)
        return self._index[split]

    def locate(self, split: str, index: int) -> tuple[Part, np.void]:
        for part in self.parts:
            if index < len(part.index(split)):
                return part, part.index(split)[index]
            index -= len(part.index(split))
        raise IndexError(index)

    def read(self, split: str, index: int, layers: Sequence[int], extras: Sequence[str] = ()) -> Document:
        """One document, touching only the given layers and optional arrays."""
        part, entry = self.locate(split, index)
        states = part.manifest.state_arrays(split, layers)
        names = (*layout.PLANNED, *states, *extras)
        fetch = partial(part.rows, split, names, int(entry["start"]), int(entry["length"]))
        key = f"{part.manifest.id} {part.tables_id} {split} {entry['start']} {' '.join(names)}"
        got = self._cache.get(key, fetch) if self._cache else fetch()
        return Document(
            split=split,
            index=index,
            tokens=got["tokens"].long(),
            loss_mask=got["loss_mask"],
            encoded=[got[name] for name in states],
            codec=part.first.codec(split, layers),
            **{name: got[name] for name in extras},
        )

    def read_many(
        self, split: str, indices: Sequence[int], layers: Sequence[int], extras: Sequence[str] = ()
    ) -> list[Document]:
        """Side by side, so that a row of many documents waits for the latency of S3 or NFS once."""
        self.parts[0].codec(split, layers)  # or every thread would load the same tables
        read = partial(self.read, split, layers=layers, extras=extras)
        with ThreadPoolExecutor(_DOCUMENTS_AT_ONCE) as pool:
            return list(pool.map(read, indices))

    def token_counts(self) -> Tensor:
        return torch.stack([part.tensor("statistics/token_counts") for part in self.parts]).sum(0)

    def mean_and_std(self, layers: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Each channel's mean and standard deviation: `[layers, width]` twice."""
        first = self.parts[0]
        return first.by_layer("statistics/mean", layers), first.by_layer("statistics/std", layers)

    def embedding_and_head(self, device: torch.device, dtype: torch.dtype) -> tuple[Embedding, Head]:
        target = self.manifest.target

        def load(name: str) -> Tensor:
            return self.parts[0].tensor(f"target/{name}").to(device, dtype)

        embedding = load("embedding")
        head = embedding if target.tied_head else load("head")
        bias = load("head_bias") if target.head_bias else None
        return Embedding(embedding, target.embedding_scale), Head(head, bias, target.logit_scale, target.logit_cap)

    # Released under these names.
    members = document_ids
    spread = mean_and_std
    ends = embedding_and_head

    def require_layers(self, layers: Sequence[int], asker: str) -> None:
        missing = [layer for layer in layers if layer not in self.layers]
        if missing:
            raise DFlashError(
                f"{asker} needs layer {shown(missing)} and the store {self.path} holds {shown(self.layers)}; "
                "choose among those or extract a store that has it"
            )


def open_store(path: str | os.PathLike[str]) -> Store:
    """Open a finished store, in a folder or at `s3://`. Raises `DFlashError` if that is not possible."""
    locations = list(layout.part_locations(Location(path)))
    parts: list[Part] = []
    for location in locations:
        if ending := records.read_record(location, records.COMPLETE):
            parts.append(Part(location, parts[0] if parts else None))
            if ending["id"] != parts[-1].manifest.id:
                raise records.Damage(location, records.record_key(records.COMPLETE))
            continue
        manifest, _ = layout.read_manifest(location)  # it may be no store at all
        unfinished = f"{location} is unfinished (it has no {records.record_key(records.COMPLETE)})"
        # Only an append that is still under way may be passed over, so that training can go on beside it.
        if not parts or location is not locations[-1] or len(records.committed(location)) > len(manifest.shards()):
            raise DFlashError(f"{unfinished}; to finish it, {records.repeat_command(location)}")
        note(f"warning: {unfinished}, and is left out")
    return Store(parts)
