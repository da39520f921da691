"""Reading a finished store.

tensorstore does the reads: it is safe in threads, fetches a document's arrays in parallel, and can treat
a missing chunk as an error, where Zarr's default is to return zeros.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore
import torch
from torch import Tensor

from dflash_shared.errors import DFlashError
from dflash_shared.settings import shown
from dflash_shared.store import layout
from dflash_shared.store.codecs import Codec, codec_by_id
from dflash_shared.store.head import Embedding, Head

TEACHER = ("teacher_ids", "teacher_logprobs")
FINAL_HIDDEN = ("final_hidden",)


@dataclass(frozen=True)
class Document:
    """One tokenised conversation. Row t of the teacher and of `final_hidden` predicts token t+1."""

    split: str
    index: int
    tokens: Tensor  # [tokens]
    loss_mask: Tensor  # [tokens]
    encoded: Tensor  # [tokens, layers, columns], as stored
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

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = layout.read_manifest(path)
        if not layout.record_path(path, layout.COMPLETE).exists():
            raise DFlashError(f"the store {path} is unfinished; repeat its `dflash-extract run` command to finish it")
        self._arrays: dict[str, Any] = {}
        self._index: dict[str, np.ndarray] = {}

    @property
    def layers(self) -> list[int]:
        """The anchor layers' ids, in the order of a document's `hidden`."""
        return list(self.manifest.layers)

    def documents(self, split: str = "all") -> Iterator[Document]:
        """Every document of `"train"`, `"val"` or `"all"` (the two in that order)."""
        extras = (TEACHER if self.manifest.top_k else ()) + (FINAL_HIDDEN if self.manifest.final_hidden else ())
        return (self.read(name, index, self.layers, extras) for name, index in self.members(split))

    def members(self, split: str) -> list[tuple[str, int]]:
        if split not in (*layout.SPLITS, "all"):
            raise DFlashError(f"{split!r} is not a split; use train, val or all")
        names = layout.SPLITS if split == "all" else (split,)
        return [(name, index) for name in names for index in range(self.manifest.splits[name].documents)]

    def index(self, split: str) -> np.ndarray:
        """The split's documents, as records of `layout.DOCUMENT`."""
        if split not in self._index:
            self._index[split] = self.tensor(f"{split}/documents").numpy().view(layout.DOCUMENT)[:, 0]
        return self._index[split]

    def read(self, split: str, index: int, layers: Sequence[int], extras: Sequence[str] = ()) -> Document:
        """One document, touching only the given layers and optional arrays."""
        entry = self.index(split)[index]
        rows = slice(int(entry["start"]), int(entry["start"] + entry["length"]))
        states = [f"hidden/{layer}" for layer in layers]
        with self._reading(f"{split} shard {rows.start // self.manifest.shard_rows}"):
            reads = {
                name: self._array(f"{split}/{name}")[rows].read() for name in ("tokens", "loss_mask", *states, *extras)
            }
            got = {name: layout.from_stored(read.result()) for name, read in reads.items()}
        return Document(
            split=split,
            index=index,
            tokens=got["tokens"].long(),
            loss_mask=got["loss_mask"],
            encoded=torch.stack([got[name] for name in states], dim=1),
            codec=codec_by_id(self.manifest.splits[split].codec),
            **{name: got[name] for name in extras},
        )

    def tensor(self, name: str) -> Tensor:
        """A whole array."""
        with self._reading(name):
            return layout.from_stored(self._array(name).read().result())

    def spread(self, layers: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Each channel's mean and standard deviation: `[layers, width]` twice."""
        rows = [self.layers.index(layer) for layer in layers]
        return self.tensor("statistics/mean")[rows], self.tensor("statistics/std")[rows]

    def ends(self, device: torch.device, dtype: torch.dtype) -> tuple[Embedding, Head]:
        target = self.manifest.target

        def load(name: str) -> Tensor:
            return self.tensor(f"target/{name}").to(device, dtype)

        embedding = load("embedding")
        head = embedding if target.tied_head else load("head")
        bias = load("head_bias") if target.head_bias else None
        return Embedding(embedding, target.embedding_scale), Head(head, bias, target.logit_scale, target.logit_cap)

    def require_layers(self, layers: Sequence[int], asker: str) -> None:
        missing = [layer for layer in layers if layer not in self.layers]
        if missing:
            raise DFlashError(
                f"{asker} needs layer {shown(missing)} and the store {self.path} holds {shown(self.layers)}; "
                "choose among those or extract a store that has it"
            )

    def _array(self, name: str) -> Any:
        if name not in self._arrays:
            files = {"driver": "file", "path": f"{self.path.resolve() / name}/"}
            spec = {"driver": "zarr3", "kvstore": files, "fill_missing_data_reads": False}
            self._arrays[name] = tensorstore.open(spec, read=True).result()
        return self._arrays[name]

    @contextmanager
    def _reading(self, part: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise DFlashError(
                f"{part} of the store {self.path} is missing or damaged; copy the store again or extract a new one"
            ) from error


def open_store(path: str | os.PathLike[str]) -> Store:
    """Open a finished store. Raises `DFlashError` if it is missing, unfinished or of a newer format."""
    return Store(Path(path))
