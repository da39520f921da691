"""Reads a finished store, with the data that was appended to it, as one set of documents.

Opening a store checks only that each part has its `complete` record (see `records`), which takes a few small reads
whatever its size. Each chunk is then checked when it is read, so damage stops a run when the run reaches it.
"""

import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import overload

import numpy as np
import torch
from torch import Tensor

from dflash_shared.conversations import Conversations, joined, renumbered
from dflash_shared.errors import DFlashError
from dflash_shared.settings import shown
from dflash_shared.storage.location import Location
from dflash_shared.store import layout, records
from dflash_shared.store.cache import DocumentCache
from dflash_shared.store.codecs import Codec, Exact
from dflash_shared.store.part import Part
from dflash_shared.target_head import Embedding, LMHead
from dflash_shared.terminal import note


@dataclass(frozen=True)
class Document:
    """One tokenised conversation. Position t of the teacher and of `final_hidden` predicts token t+1."""

    split: str
    index: int
    tokens: Tensor  # [tokens]
    loss_mask: Tensor  # [tokens]
    encoded: Sequence[Tensor]  # the states as stored, each [tokens, columns]; `codec` decodes them on any device
    codec: Codec
    teacher_ids: Tensor | None = None  # [tokens, k]
    teacher_logprobs: Tensor | None = None  # [tokens, k + 1], the last being all other tokens together
    final_hidden: Tensor | None = None  # [tokens, hidden]
    source: str = ""  # the name of its source

    @property
    def hidden(self) -> Tensor:
        """The anchor-layer states in float32, `[tokens, layers, hidden]`. Each access decodes them again."""
        return self.codec.decode(self.encoded)


class Documents(Sequence[Document]):
    """Some of a store's documents. Each is read on demand, and a loop leaves them there for the next loop."""

    def __init__(self, store: "Store", numbers: range) -> None:
        self._store = store
        self._numbers = numbers  # which count through the training split and then the validation split
        self._taken = 0  # by `next`

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[Document]:
        return (self[index] for index in range(self._taken, len(self)))

    def __next__(self) -> Document:
        if self._taken == len(self):
            raise StopIteration
        self._taken += 1
        return self[self._taken - 1]

    @overload
    def __getitem__(self, index: int) -> Document: ...

    @overload
    def __getitem__(self, index: slice) -> "Documents": ...

    def __getitem__(self, index: int | slice) -> "Document | Documents":
        if isinstance(index, slice):
            return Documents(self._store, self._numbers[index])
        manifest = self._store.manifest
        number = self._numbers[index]
        in_train = manifest.splits["train"].documents
        split, index = ("train", number) if number < in_train else ("val", number - in_train)
        return self._store.read(split, index, manifest.layers, manifest.teacher_arrays())


class Store(Documents):
    """A finished store, read-only, and the sequence of all its documents. Get one from `open_store`."""

    def __init__(self, parts: list[Part]) -> None:
        self.parts = parts
        self.path = parts[0].location.path
        self.manifest = layout.joined(parts[0].location, [part.manifest for part in parts])
        super().__init__(self, range(sum(split.documents for split in self.manifest.splits.values())))
        self._source_counts = [len(part.manifest.sources) for part in parts]
        self._indexes: dict[str, np.ndarray] = {}
        self._cache: DocumentCache | None = None
        use_cache([self])

    @property
    def layers(self) -> list[int]:
        """The anchor layers' ids, in the order of a document's `hidden`."""
        return list(self.manifest.layers)

    @property
    def ids(self) -> list[str]:
        """The id that the store had at first, and after each append."""
        return [part.manifest.id for part in self.parts]

    def documents(self, split: str = "all") -> Documents:
        """Return the documents of `"train"`, `"val"` or `"all"` (the two in that order)."""
        names = _splits_named(split)
        in_train = self.manifest.splits["train"].documents
        return self[0 if "train" in names else in_train : len(self) if "val" in names else in_train]

    def as_of(self, store_id: str) -> "Store":
        """Return the store as it was when it had one of its `ids`, without later appends. No id gives all of it."""
        if not store_id:
            return self
        self.require_unedited_since(store_id)
        if store_id not in self.ids:
            raise DFlashError(
                f"{self.path} has never had the id {store_id}; give the store that had it, with all its appended parts"
            )
        return Store(self.parts[: self.ids.index(store_id) + 1])

    def is_edited_since(self, *store_ids: str) -> bool:
        """Say whether `remove` has taken documents that the store had under one of these ids."""
        return any(store_id in part.manifest.former_ids for part in self.parts for store_id in store_ids)

    def require_unedited_since(self, *store_ids: str) -> None:
        if self.is_edited_since(*store_ids):
            raise DFlashError(
                f"documents have been removed from {self.path} since this work began, and a drafter may have learned "
                "them; start again in another --out"
            )

    def document_ids(self, split: str) -> list[tuple[str, int]]:
        """List the documents of a split, or of `"all"`, as the split and index that `read` takes."""
        return [(name, index) for name in _splits_named(split) for index in range(len(self.index(name)))]

    def index(self, split: str) -> np.ndarray:  # type: ignore[override]
        """Return the split's documents in all parts, as a structured array of `layout.DOCUMENT`.

        `source` is an index into this store's `manifest.sources`, but the position and the parent count within the
        document's own part.
        """
        if split not in self._indexes:
            self._indexes[split] = renumbered([part.index(split) for part in self.parts], self._source_counts, "source")
        return self._indexes[split]

    def answers(self, split: str) -> np.ndarray:
        """Return the split's answers in all parts, as a structured array of `layout.ANSWER`."""
        counts = [part.manifest.splits[split].documents for part in self.parts]
        return renumbered([part.answers(split) for part in self.parts], counts)

    def with_images(self, split: str) -> np.ndarray:
        """Return the indices of the split's documents that have an image."""
        counts = [part.manifest.splits[split].documents for part in self.parts]
        return np.unique(renumbered([part.images(split) for part in self.parts], counts)["document"])

    def conversations(self, split: str) -> Conversations:
        """Return the conversations of the documents of a split, or of `"all"`, in the order of `document_ids`."""
        return joined([part.conversations(name) for name in _splits_named(split) for part in self.parts])

    def copies(self) -> np.ndarray:
        """Return the `layout.COPY`s of all parts. `source` is an index into this store's `manifest.sources`."""
        copies = renumbered([part.copies() for part in self.parts], self._source_counts, "source")
        return copies[copies["document"] < self.manifest.splits["train"].documents]

    def locate(self, split: str, index: int) -> tuple[Part, int]:
        """Return the part that holds a document, and the document's index within that part."""
        for part in self.parts:
            documents = part.manifest.splits[split].documents
            if index < documents:
                return part, index
            index -= documents
        raise IndexError(index)

    def read(self, split: str, index: int, layers: Sequence[int], extras: Sequence[str] = ()) -> Document:
        """Read one document. Only these layers are fetched, and only the teacher's arrays named in `extras`."""
        part, index_in_part = self.locate(split, index)
        state_names = part.manifest.state_arrays(split, layers)
        names = (*layout.PLANNED, *state_names, *extras)
        entry = part.index(split)[index_in_part]
        fetch = partial(part.document, split, names, index_in_part)
        # Two extractions can have the same id and yet other tables. A stranger's can claim both, but not the path.
        key = f"{self.path} {part.manifest.id} {part.tables_id} {split}/{index_in_part} {' '.join(names)}"
        arrays = self._cache.get(key, fetch) if self._cache else fetch()
        return Document(
            split=split,
            index=index,
            tokens=arrays["tokens"].long(),
            loss_mask=arrays["loss_mask"],
            encoded=[arrays[name] for name in state_names],
            codec=part.codec(split, layers),
            source=part.manifest.sources[entry["source"]].source_name,
            **{name: arrays[name] for name in extras},
        )

    def tokens_and_mask(self, split: str, index: int) -> tuple[Tensor, Tensor]:
        """Read one document without its states."""
        part, index_in_part = self.locate(split, index)
        arrays = part.document(split, layout.PLANNED, index_in_part)
        return arrays["tokens"].long(), arrays["loss_mask"]

    def token_counts(self) -> Tensor:
        """Return how often each token id occurs in all parts: `[vocabulary]`."""
        return torch.stack([part.tensor("statistics/token_counts") for part in self.parts]).sum(0)

    def mean_and_std(self, layers: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Return the mean and the standard deviation of each channel of the states, both `[layers, hidden]`."""
        first = self.parts[0]
        return first.by_layer("statistics/mean", layers), first.by_layer("statistics/std", layers)

    def embedding_and_lm_head(self, device: torch.device, dtype: torch.dtype) -> tuple[Embedding, LMHead]:
        """Load the target's embedding and LM head. If the target ties them, they share one tensor."""
        target = self.manifest.target

        def load(name: str) -> Tensor:
            return self.parts[0].tensor(f"target/{name}").to(device, dtype)

        embedding = load("embedding")
        weight = embedding if target.tied_head else load("head")
        bias = load("head_bias") if target.head_bias else None
        return Embedding(embedding, target.embedding_scale), LMHead(weight, bias, target.logit_scale, target.logit_cap)

    def require_layers(self, layers: Sequence[int], asker: str) -> None:
        """Refuse layers that are not stored. `asker` names the flag or the drafter that wants them."""
        missing = [layer for layer in layers if layer not in self.layers]
        if missing:
            raise DFlashError(
                f"{asker} needs layer {shown(missing)} and the store {self.path} holds {shown(self.layers)}; "
                "choose among those or extract a store that has it"
            )


def _splits_named(split: str) -> tuple[str, ...]:
    if split not in (*layout.SPLITS, "all"):
        raise DFlashError(f"{split!r} is not a split; use train, val or all")
    return layout.SPLITS if split == "all" else (split,)


def use_cache(stores: Sequence[Store], folder: Path | None = None, max_bytes: int = 10**11) -> None:
    """Give stores that are read together one cache, in which none evicts another's documents."""
    if folder is None:  # then only those on the Hub get one, which leaves half of the disk's room free
        if not (stores := [store for store in stores if str(store.path).startswith("hf://")]):
            return
        folder = import_module("dflash_shared.storage.hub").client.cached_assets_path("dflash-offline", str(max_bytes))
        size = sum(file.stat().st_size for file in folder.glob("*.sqlite"))
        max_bytes = min(max_bytes, max(size, (size + shutil.disk_usage(folder).free) // 2))
    owner = f"{stores[0].path} {stores[0].parts[0].manifest.id}"
    manifests = [part.location / layout.NODE for store in stores for part in store.parts]
    cache = DocumentCache(folder, max_bytes, owner, manifests)
    for store in stores:
        store._cache = cache


def manifest_files(*stores: str | Path) -> list[Location]:
    """Return each part's manifest. Those who can read them all can read the stores."""
    return [part / layout.NODE for path in set(stores) for part in layout.part_locations(Location.of_store(path))]


def open_store(path: str | os.PathLike[str]) -> Store:
    """Open a finished store, in a folder, at `s3://` or at `hf://`. Raises `DFlashError` if that is not possible."""
    locations = list(layout.part_locations(Location.of_store(path)))
    if isinstance(locations[0], layout.StagedPart):
        note(f"warning: {path} still has the files of removed documents; repeat its `dflash-extract remove`")
    parts: list[Part] = []
    for location in locations:
        complete = records.read_record(location, records.COMPLETE)
        if complete is not None:
            part = Part(location, parts[-1] if parts else None)
            if complete["id"] not in part.manifest.ids:
                raise records.Damage(location, records.record_key(records.COMPLETE))
            parts.append(part)
            continue
        manifest = layout.read_manifest(location).manifest  # this raises if there is no store at all
        problem, advice = layout.why_unfinished(location, manifest)
        is_latest_append = len(parts) > 0 and location is locations[-1]  # training may run while it is being written
        if not is_latest_append:
            raise DFlashError(f"{problem}; to finish it, {advice}")
        note(f"warning: {problem}, and is left out; unless it is still being written, {advice}")
    return Store(parts)


def open_all_parts(path: str) -> Store:
    """Open a store to edit or copy it. Training passes over an append that is under way, but they must not."""
    store = open_store(path)
    root = store.parts[0].location
    records.require_no_removal(root)
    if unfinished := list(layout.part_locations(root))[len(store.parts) :]:
        problem, advice = layout.why_unfinished(unfinished[0], layout.read_manifest(unfinished[0]).manifest)
        raise DFlashError(f"{problem}; first {advice}")
    return store


def open_planned(path: str | os.PathLike[str]) -> Store:
    """Open a store that may be only planned or partly extracted, to estimate the cost of a run.

    Its tokens and sizes are real, but its hidden states may read as zeros. Never train or evaluate on it.
    """
    location = Location.of_store(path)
    if records.read_record(location, records.COMPLETE):
        return open_store(location.path)
    stored = layout.read_manifest(location)
    if stored.plan_stamps is None:
        planned = records.read_planned(location)
        if planned is None or f"train/tokens/{layout.NODE}" not in planned["files"]:
            raise DFlashError(
                f"the plan of {location} cannot be read yet; finish its extraction, or plan a new --store"
            )
        manifest = layout.parse_manifest(planned["manifest"].encode(), location)
        stored = layout.StoredManifest(manifest.identified(), planned["files"])
    return Store([_PlannedPart(location, None, stored)])


class _PlannedPart(Part):
    """A part whose missing arrays read as zeros of the right shape."""

    def document(self, split: str, names: Sequence[str], index: int) -> dict[str, Tensor]:
        arrays = super().document(split, layout.PLANNED, index)
        formats = layout.split_arrays(self.manifest, split)
        for name in set(names) - set(arrays):
            shape, dtype = formats[name]
            arrays[name] = layout.from_stored(np.zeros((len(arrays["tokens"]), *shape), dtype))
        return arrays

    def by_layer(self, name: str, layers: Sequence[int]) -> Tensor:
        return torch.ones(len(layers), self.manifest.target.width)

    def codec(self, split: str, layers: Sequence[int]) -> Codec:
        return _UnfittedCodec((len(layers), self.manifest.target.width))


class _UnfittedCodec(Exact):
    def __init__(self, state_shape: tuple[int, int]) -> None:
        self.state_shape = state_shape

    def decode(self, stored: Sequence[Tensor]) -> Tensor:
        return torch.zeros(len(stored[0]), *self.state_shape)
