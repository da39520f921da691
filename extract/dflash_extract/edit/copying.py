"""Makes the shards of an edited part from those of the old one, and never rounds a state again unless it must.

An intact shard's files are copied byte for byte, and a repacked shard's rows as they are coded. Only a change of codec
decodes the states. Dropping layers is no such change, except with `--bits`, which codes all layers together.
"""

from collections.abc import Iterator, Sequence

import torch

from dflash_extract.edit.subset import Subset
from dflash_extract.write import writer
from dflash_extract.write.arrays import File, shard_file
from dflash_extract.write.shards import PlannedShard
from dflash_shared.storage.location import Location
from dflash_shared.storage.retry import in_threads
from dflash_shared.store import codecs, layout, lookup, records
from dflash_shared.store.layout import Manifest, Shard
from dflash_shared.store.part import Part
from dflash_shared.terminal import progress

_TOKENS_AT_ONCE = 1024  # are decoded and encoded, to bound the device's memory


def changes_codec(old: Manifest, new: Manifest, split: str = "train") -> bool:
    if old.splits[split].codec == new.splits[split].codec == codecs.PRINCIPAL:
        return (old.layers, old.principal_bytes) != (new.layers, new.principal_bytes)
    return old.splits[split].codec != new.splits[split].codec


def write_shards(subset: Subset, new: Part, location: Location, shards: Sequence[Shard], device: torch.device) -> None:
    """Write and commit these shards of `new`, whose files lie at `location`."""
    writer.require_room_for_shards(location, new, shards)
    with progress("write", len(shards), "shards") as advance:
        for shard in shards:
            writer.write_shard(location, new.manifest.id, shard, _shard_files(subset, new, *shard, device))
            advance(1)


def _shard_files(subset: Subset, new: Part, split: str, shard: int, device: torch.device) -> Iterator[File]:
    old, manifest = subset.old, new.manifest
    states = manifest.state_arrays(split, manifest.layers)
    is_recoded = changes_codec(old.manifest, manifest, split)
    if (number := subset.intact.get((split, shard))) is not None and manifest.top_k in (0, old.manifest.top_k):
        record = records.read_record(old.location, records.shard_record(split, number))
        if record is None:
            raise records.Damage(old.location, records.record_key(records.shard_record(split, number)))
        for name in (*manifest.teacher_arrays(), *(() if is_recoded else states)):
            old_key, key = (layout.shard_key(f"{split}/{name}", each, rank=2) for each in (number, shard))
            yield key, old.file(old_key, record["files"])
    else:
        positions = subset.positions(split, shard)
        teacher = old.read_positions(split, manifest.teacher_arrays(), positions)
        if manifest.top_k:
            ids, logprobs = (teacher[name] for name in layout.TEACHER)
            teacher |= zip(layout.TEACHER, lookup.cut_teacher(ids, logprobs, manifest.top_k), strict=True)
        is_unused = ~PlannedShard(new, split, shard).has_teacher  # as in a prefix that only a removed parent supervised
        for values in teacher.values():
            values[is_unused] = 0

        def repacked(name: str) -> File:
            values = teacher[name] if name in teacher else old.read_positions(split, [name], positions)[name]
            return shard_file(manifest, split, name, shard, layout.to_stored(values))

        yield from in_threads(repacked, [*teacher, *(() if is_recoded else states)])
    if not is_recoded:
        return

    old_states = old.manifest.state_arrays(split, manifest.layers)
    positions = subset.positions(split, shard)
    pieces = []
    for first in range(0, len(positions), _TOKENS_AT_ONCE):
        stored = old.read_positions(split, old_states, positions[first : first + _TOKENS_AT_ONCE])
        decoded = old.codec(split, manifest.layers).decode([stored[name].to(device) for name in old_states])
        pieces.append([values.cpu() for values in new.codec(split, manifest.layers).encode(decoded)])
    for name, column in zip(states, zip(*pieces, strict=True), strict=True):
        yield shard_file(manifest, split, name, shard, layout.to_stored(torch.cat(column)))
