"""How large a store will be, from its plan alone."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dflash_shared.errors import DFlashError
from dflash_shared.storage.location import Location
from dflash_shared.store.codecs import EXACT, joint_columns, stored_row
from dflash_shared.store.layout import Shard
from dflash_shared.store.part import Part

# What zstd leaves of bfloat16 values and of the teacher, measured on SmolLM2.
_COMPRESSED, _COMPRESSED_TEACHER = 0.8, 0.55
_TOKEN_BYTES = 2


@dataclass(frozen=True)
class Size:
    fixed: int  # bytes of tables, however much data there is
    data: int  # bytes that grow with the tokens

    @property
    def total(self) -> int:
        return self.fixed + self.data


def data_bytes(
    indexes: Mapping[str, np.ndarray],
    codecs: Mapping[str, str],
    width: int,
    layers: int,
    top_k: int,
    final: bool,
    components: int,
) -> int:
    """indexes, codecs: by split."""
    total = 0.0
    taught = _COMPRESSED_TEACHER * 6 * top_k + _COMPRESSED * 2 * width * final
    for split, index in indexes.items():
        state = _COMPRESSED * 2 * width if codecs[split] == EXACT else stored_row(codecs[split], width)[0]
        state = layers * state + joint_columns(components) * (codecs[split] != EXACT)
        total += index["length"].sum() * (state + _TOKEN_BYTES) + index["supervised"].sum() * taught
    return round(total)


def shard_bytes(part: Part, shards: Sequence[Shard]) -> int:
    manifest = part.manifest
    codecs = {split: info.codec for split, info in manifest.splits.items()}
    shape = (
        manifest.target.width,
        len(manifest.layers),
        manifest.top_k,
        manifest.final_hidden,
        manifest.joint_components,
    )
    return sum(data_bytes({split: part.shard_index(split, shard)}, codecs, *shape) for split, shard in shards)


def table_bytes(vocab_size: int, width: int, tied_head: bool, basis_rows: int) -> int:
    """The embedding, the head and the joint codec's basis, each of them bfloat16 rows of `width` values."""
    rows = vocab_size * (1 if tied_head else 2) + basis_rows
    return round(_COMPRESSED * 2 * width * rows)


def free_bytes(store: Location) -> int | None:
    if store.folder is None:
        return None
    folder = store.folder.resolve()
    return shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists())).free


def require_room(store: Location, needed: int) -> None:
    free = free_bytes(store)
    if free is not None and needed > free:
        raise DFlashError(
            f"{store} needs about {readable(needed)} and its disk has {readable(free)} free; "
            "make room, or choose a smaller --codec, fewer --layers or another place"
        )


def readable(size: float) -> str:
    power = min(4, int(np.log10(max(size, 1))) // 3)
    return f"{size / 1000**power:,.{1 if power else 0}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"
