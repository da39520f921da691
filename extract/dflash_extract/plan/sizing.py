"""Estimating a store's size from its plan alone, and checking that the disk has room for it."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dflash_extract.plan.coding import Coding
from dflash_shared.errors import DFlashError
from dflash_shared.storage.location import Location
from dflash_shared.store.codecs import EXACT
from dflash_shared.store.layout import Shard
from dflash_shared.store.lookup import own_lengths, taught_rows
from dflash_shared.store.part import Part

# The factors are the shares that zstd leaves, measured on SmolLM2.
_BFLOAT16_SHARE = 0.8
_BFLOAT16_BYTES = _BFLOAT16_SHARE * 2
_TEACHER_ENTRY_BYTES = 0.55 * 6  # an int32 id and a float16 log-probability
_TOKEN_BYTES = 2
_UNITS = ("B", "kB", "MB", "GB", "TB")


@dataclass(frozen=True)
class Size:
    fixed: int  # bytes of tables, however much data there is
    data: int  # bytes that grow with the tokens

    @property
    def total(self) -> int:
        return self.fixed + self.data


@dataclass(frozen=True)
class TokenShape:
    """What a store keeps for each token."""

    width: int
    layers: int
    top_k: int
    final_hidden: bool
    coding: Coding


def data_bytes(indexes: Mapping[str, np.ndarray], shape: TokenShape) -> int:
    """Estimate the bytes of some documents. `indexes` are by split."""
    teacher_bytes = _TEACHER_ENTRY_BYTES * shape.top_k
    if shape.final_hidden:
        teacher_bytes += _BFLOAT16_BYTES * shape.width
    total = 0.0
    for split, index in indexes.items():
        token_bytes = _state_bytes(split, shape) + _TOKEN_BYTES
        total += own_lengths(index).sum() * token_bytes + taught_rows(index) * teacher_bytes
    return round(total)


def shard_bytes(part: Part, shards: Sequence[Shard]) -> int:
    """Estimate the bytes of some shards of a planned part."""
    manifest = part.manifest
    shape = TokenShape(
        width=manifest.target.width,
        layers=len(manifest.layers),
        top_k=manifest.top_k,
        final_hidden=manifest.final_hidden,
        coding=Coding.of(manifest),
    )
    return sum(data_bytes({split: part.shard_index(split, shard)}, shape) for split, shard in shards)


def table_bytes(vocab_size: int, tied_head: bool, shape: TokenShape) -> int:
    """Estimate the bytes of the embedding, the head and a codec's basis, which are all bfloat16 rows."""
    head_rows = 0 if tied_head else vocab_size
    basis_rows = shape.layers * shape.coding.joint_components
    return round(_BFLOAT16_BYTES * shape.width * (vocab_size + head_rows + basis_rows))


def free_bytes(store: Location) -> int | None:
    """The room on the store's disk, or None for S3."""
    if store.folder is None:
        return None
    folder = store.folder.resolve()
    while not folder.exists():  # a dry run does not create it
        folder = folder.parent
    return shutil.disk_usage(folder).free


def require_room(store: Location, needed: int) -> None:
    free = free_bytes(store)
    if free is not None and needed > free:
        raise DFlashError(
            f"{store} needs about {readable(needed)} and its disk has {readable(free)} free; "
            "make room, or choose a smaller --codec or --bits, fewer --layers or another place"
        )


def readable(size: float) -> str:
    """Write a number of bytes in its largest decimal unit, as in `2.0 GB`."""
    power = min(len(_UNITS) - 1, int(np.log10(max(size, 1))) // 3)
    decimals = 1 if power else 0
    return f"{size / 1000**power:,.{decimals}f} {_UNITS[power]}"


def _state_bytes(split: str, shape: TokenShape) -> float:
    """The bytes of one token's states in all the layers."""
    size = shape.coding.state_bytes(split, shape.layers, shape.width)
    if shape.coding.codec_of(split) == EXACT:
        return _BFLOAT16_SHARE * size
    return size
