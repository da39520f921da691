"""Format version 1: the manifest, and the name of everything in a store. docs/store.md specifies it."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel

from dflash_shared.errors import DFlashError
from dflash_shared.settings import require_version

FORMAT_VERSION = 1
MANIFEST_KEY = "dflash"  # among the root group's attributes
SPLITS = ("train", "val")

# The columns of `{split}/documents`. `start` counts rows of the split's arrays.
DOCUMENT = np.dtype([(name, "<i8") for name in ("start", "length", "supervised", "anchors", "source", "line")])

# Commit records, besides one for each shard. A part of the store counts only once its record exists.
PLAN, COMPLETE = "plan", "complete"


class TargetInfo(BaseModel):
    """What a drafter needs to know of its target, and what identifies the target."""

    model: str
    revision: str | None
    fingerprint: str
    model_type: str
    dtype: str
    num_layers: int
    width: int
    vocab_size: int
    intermediate_size: int | None
    max_positions: int | None
    rope_theta: float | None
    bos_token_id: int | None
    stop_token_ids: list[int]
    spare_token_ids: list[int]
    embedding_scale: float
    logit_scale: float
    logit_cap: float | None
    tied_head: bool
    head_bias: bool


class Source(BaseModel):
    """Where documents came from. `sampling` is how `generate` made their answers, if it did."""

    file: str
    sha256: str
    sampling: dict[str, Any] | None


class SplitInfo(BaseModel):
    documents: int
    tokens: int
    supervised_tokens: int
    shards: int
    codec: str


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    id: str
    target: TargetInfo
    layers: list[int]
    top_k: int
    final_hidden: bool
    shard_rows: int
    splits: dict[str, SplitInfo]
    sources: list[Source]
    chat_template: str | None
    settings: dict[str, Any]
    versions: dict[str, str]

    def shards(self) -> list[tuple[str, int]]:
        return [(split, shard) for split in SPLITS for shard in range(self.splits[split].shards)]


def read_manifest(store: Path) -> Manifest:
    file = store / "zarr.json"
    if not file.is_file():
        raise DFlashError(f"there is no store at {store}; make one with `dflash-extract run`")
    try:
        attributes = json.loads(file.read_bytes())["attributes"][MANIFEST_KEY]
        require_version(attributes["format_version"], FORMAT_VERSION, store)
        return Manifest.model_validate(attributes)
    except (ValueError, LookupError, TypeError):
        raise DFlashError(f"{file} is not a store's manifest; give a folder that `dflash-extract run` wrote") from None


def shard_record(split: str, shard: int) -> str:
    return f"{split}-{shard:06d}"


def record_path(store: Path, record: str) -> Path:
    return store / "commits" / f"{record}.json"


def committed(store: Path) -> set[str]:
    return {file.stem for file in (store / "commits").glob("*.json")}


def to_stored(tensor: torch.Tensor) -> np.ndarray:
    """Zarr has no bfloat16, so in a store uint16 always means its bits."""
    tensor = tensor.cpu()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def from_stored(array: np.ndarray) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor
