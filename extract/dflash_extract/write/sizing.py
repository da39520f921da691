"""Estimates a store's size from its manifest and its documents, and checks that the disk has room for it."""

import shutil
from collections.abc import Sequence

import numpy as np

from dflash_shared.errors import DFlashError
from dflash_shared.storage.location import Location
from dflash_shared.store.codecs import EXACT
from dflash_shared.store.layout import Manifest, Shard, split_arrays
from dflash_shared.store.lookup import own_lengths, teacher_tokens
from dflash_shared.store.part import Part

# The factors are the shares that zstd leaves, measured on SmolLM2.
_BFLOAT16_BYTES = 0.8 * 2
_TEACHER_ENTRY_BYTES = 0.55 * 6  # an int32 id and a float16 log-probability
_TOKEN_BYTES = 2


def data_bytes(manifest: Manifest, indexes: dict[str, np.ndarray]) -> int:
    """Estimate the bytes of some documents. `indexes` has their `layout.DOCUMENT`s by split."""
    teacher_bytes = _TEACHER_ENTRY_BYTES * manifest.top_k
    if manifest.final_hidden:
        teacher_bytes += _BFLOAT16_BYTES * manifest.target.width
    total = 0.0
    for split, index in indexes.items():
        arrays = split_arrays(manifest, split)
        columns = sum(arrays[name].shape[0] for name in manifest.state_arrays(split, manifest.layers))
        state_bytes = _BFLOAT16_BYTES * columns if manifest.splits[split].codec == EXACT else columns
        total += own_lengths(index).sum() * (state_bytes + _TOKEN_BYTES) + teacher_tokens(index) * teacher_bytes
    return round(total)


def fixed_bytes(manifest: Manifest) -> int:
    """Estimate the bytes of the embedding, the LM head and the codec's basis. An appended part adds none."""
    if manifest.previous_id:
        return 0
    target = manifest.target
    vectors = target.vocab_size * (1 if target.tied_head else 2) + len(manifest.layers) * manifest.joint_components
    return round(_BFLOAT16_BYTES * target.width * vectors)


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


def require_room_for_shards(store: Location, part: Part, shards: Sequence[Shard]) -> None:
    sizes = (data_bytes(part.manifest, {split: part.shard_index(split, shard)}) for split, shard in shards)
    require_room(store, sum(sizes))


def readable(size: float) -> str:
    """Write a number of bytes in its largest decimal unit, as in `2.0 GB`."""
    power = min(4, int(np.log10(max(size, 1))) // 3)
    unit = ("B", "kB", "MB", "GB", "TB")[power]
    return f"{size / 1000**power:,.1f} {unit}" if power else f"{size:,.0f} B"
