"""Commits the files of a store's part so that a crash at any moment is safe, and finds and repairs damaged ones.

Each step writes its files first and its commit record last, and nothing counts as written until that record exists
(`dflash_shared.store.records` says why). A record lists each file's checksum, so a repair makes the files again and
accepts only the same bytes. The caller holds the store's lock.

Functions take their `files` as a lazy iterator, since making them may tokenise all the data or load the target.
"""

import os
import shutil
import sys
from collections import Counter, deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any

from rich import filesize

from dflash_extract.write.arrays import CRC_BYTES, File, crc32c, data_bytes
from dflash_shared.errors import DFlashError
from dflash_shared.storage.lease import another_writer
from dflash_shared.storage.location import Location
from dflash_shared.storage.retry import in_threads
from dflash_shared.store import records
from dflash_shared.store.layout import NODE, Manifest, Shard, parse_manifest, part_location
from dflash_shared.store.part import Part
from dflash_shared.store.records import COMPLETE, PLAN, Record, Stamps
from dflash_shared.terminal import note, progress


def delete_below(part: Location, folder: str, keep: Container[str] = ()) -> None:
    """Delete the files below a folder whose keys are not in `keep`, and the folders that are then empty."""
    keys = (f"{folder}/{key}" for key in part.keys(f"{folder}/", unfinished=True))
    list(in_threads(part.delete, (key for key in keys if key not in keep), threads=32))
    for path, _, _ in os.walk(part.folder / folder, topdown=False) if part.folder else ():
        with suppress(OSError):
            os.rmdir(path)


def commit_plan(part: Location, files: Iterator[File], previous: Part | None, written: Stamps | None = None) -> None:
    """Write and commit all that precedes the shards. The manifest comes first in `files`.

    Usually the part is new, but it may be one that has lost its plan's record.
    previous: the part before this one. written: files that are in place already, and need only be listed.
    """
    manifest_file = write_manifest(part, files)
    written = written or {}
    # States that are stored already need the codec's tables as they are, and another device would fit others.
    keeps_tables = _surviving_id(part) is not None or bool(part_location(part, 1).read(NODE))

    def to_write() -> Iterator[File]:
        for key, content in files:
            if keeps_tables and key.startswith("codec/") and not key.endswith(NODE):
                content = part.read(key) or b""  # no record lists it any more, so only the CRC at its end can check it
                if len(content) <= CRC_BYTES or content[-CRC_BYTES:] != crc32c(content[:-CRC_BYTES]):
                    raise _not_reproduced(part, key)
                yield key, content
            elif key not in written:
                yield key, content

    stamps = written | write_files(part, to_write()) | {NODE: records.stamp(manifest_file)}
    # The copy of the manifest lets a repair restore it exactly, with the versions that first wrote it.
    body: Record = {"files": stamps, "manifest": manifest_file.decode()}
    if previous and records.CODEC_GROUP not in stamps:
        body["tables"] = previous.tables_id
    part.delete(records.record_key(PLAN))  # a damaged one would block the commit
    _commit(part, PLAN, parse_manifest(manifest_file, part).id, body)


def write_shard(part: Location, part_id: str, shard: Shard, files: Iterable[File]) -> None:
    """Write a shard's files, wait until all of them are stored, and commit them. Only then does the shard count."""
    stamps = write_files(part, files, threads=4)
    _commit(part, records.shard_record(*shard), part_id, {"files": stamps})


def finish(part: Location, manifest: Manifest) -> None:
    """Check that the plan and every shard are committed, and write the `complete` record that lets readers in."""
    part.delete_unfinished()
    if not bad_files(part, COMPLETE, [manifest.id]):
        return
    names = [PLAN] + [records.shard_record(*shard) for shard in manifest.shards()]
    bytes_by_folder: Counter[str] = Counter()  # for `info`, such as {"train/hidden": ...}
    for name, record in zip(names, in_threads(partial(intact_record, part), names), strict=True):
        if record is None or record["id"] not in manifest.ids:
            raise records.Damage(part, records.record_key(name))
        for key, (size, _checksum) in record["files"].items():
            folder = "/".join(key.split("/")[:2])
            bytes_by_folder[folder] += size
    outdated = part.read_version(records.record_key(COMPLETE)).version  # a damaged one, or that from before a removal
    _commit(part, COMPLETE, manifest.id, {"bytes": bytes_by_folder}, outdated)


def write_manifest(part: Location, files: Iterator[File]) -> bytes:
    """Write the first of the files, and return its content. It goes alone, since it marks the folder as a store."""
    version = part.read_version(NODE).version
    _, content = next(files)
    if part_id := parse_manifest(content, part).id:
        require_id(part, part_id)
    _swap(part, NODE, content, version)
    return content


def write_files(part: Location, files: Iterable[File], threads: int = 8) -> Stamps:
    stamps = {}
    with in_background(threads) as submit:
        for key, content in files:
            if key not in stamps:  # a group's `zarr.json` comes again with each table in the group
                stamps[key] = records.stamp(content)
                submit(part.write, key, content)
    return stamps


def _commit(part: Location, name: str, part_id: str, body: Record, version: object = None) -> None:
    _swap(part, records.record_key(name), records.seal({"record": name, "id": part_id} | body), version)


def _swap(part: Location, key: str, content: bytes, version: object = None) -> None:
    """Write a file only if it is absent, or at `version`. That catches a second writer even if the lock has failed."""
    if not part.compare_and_swap(key, content, version):
        raise another_writer(part)


@contextmanager
def in_background(limit: int) -> Iterator[Callable[..., None]]:
    """Yield `submit(work, *arguments)`, which starts a call in a thread. The block ends when all calls have ended.

    `submit` waits while `limit` calls are unfinished, which bounds the memory that their arguments hold. A call's error
    is raised by a later `submit`, or at the end of the block.
    """
    pool = ThreadPoolExecutor(limit)
    running: deque[Future[None]] = deque()

    def submit(work: Callable[..., None], *arguments: Any) -> None:
        if len(running) == limit:
            running.popleft().result()
        running.append(pool.submit(work, *arguments))

    try:
        yield submit
        for future in running:
            future.result()
    finally:
        # Ctrl-C should not have to wait for a write, which may be retried for minutes.
        pool.shutdown(wait=not isinstance(sys.exception(), KeyboardInterrupt))


# Checking for room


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
    indexes = ({split: part.index(split)[part.shard_members(split, shard)]} for split, shard in shards)
    require_room(store, sum(data_bytes(part.manifest, index) for index in indexes))


def readable(size: float) -> str:
    """Write a number of bytes in its largest decimal unit, as in `2.0 GB`."""
    return filesize.decimal(round(size))


# Finding damage


def intact_record(part: Location, name: str) -> Record | None:
    """Read a record, and treat one that is damaged as never written: both give None."""
    try:
        return records.read_record(part, name)
    except records.Damage:
        return None


def bad_files(part: Location, name: str, part_ids: Sequence[str] = (), *, contents: bool = True) -> list[str]:
    """Return the keys of the files that the record `name` lists and that are missing or differ from it.

    If the record itself is missing, damaged or has another id than the `part_ids`, the result is its own key. With
    `contents=False` only the record is checked, and none of its files is read.
    """
    record = intact_record(part, name)
    if record is None or (part_ids and record["id"] not in part_ids):
        return [records.record_key(name)]
    return _changed_files(part, record.get("files", {})) if contents else []  # the `complete` record lists none


def bad_shards(part: Location, manifest: Manifest, *, contents: bool = True) -> dict[Shard, list[str]]:
    """Return the shards that are damaged or not committed, in order, each with its `bad_files`."""
    names = {shard: records.shard_record(*shard) for shard in manifest.shards()}
    bad = {shard: [records.record_key(name)] for shard, name in names.items()}
    # One listing spares a read for each shard that is not written yet. A public bucket may not allow it.
    committed = set(names.values()) if intact_record(part, COMPLETE) else records.committed(part)
    to_check = {shard: name for shard, name in names.items() if name in committed}

    # Every worker of a resumed job waits for this, and a large store has some 30,000 shards.
    threads = 2 if contents else 32  # a shard's files take much memory
    check = partial(bad_files, part, part_ids=manifest.ids, contents=contents)
    with progress("check", len(to_check), "shards", quiet=True) as advance:
        for shard, files in zip(to_check, in_threads(check, to_check.values(), threads), strict=True):
            bad[shard] = files
            advance(1)
    return {shard: files for shard, files in bad.items() if files}


def _changed_files(part: Location, stamps: Stamps) -> list[str]:
    def differs(key: str) -> bool:
        content = part.read(key)
        return content is None or records.stamp(content) != stamps[key]

    return [key for key, is_bad in zip(stamps, in_threads(differs, stamps), strict=True) if is_bad]


# Repairing


def missing_shards(part: Location, manifest: Manifest, *, recheck: bool = True) -> list[Shard]:
    """Return the shards that are still to be written. A damaged shard has its record deleted, and so joins them."""
    missing = list(bad_shards(part, manifest, contents=recheck))
    if not missing:
        return []
    damaged = records.committed(part).intersection(records.shard_record(*shard) for shard in missing)
    # `complete` goes first, so that it never outlasts a record that it stands for.
    for name in (COMPLETE, *damaged):
        part.delete(records.record_key(name))
    if damaged:
        note(f"{part}: rewriting {len(damaged):,} damaged shards")
    return missing


def repair(part: Location, record: Record, keys: Iterable[str], files: Iterator[File]) -> None:
    """Check these files of a record, and restore the damaged ones. `files` is consumed only as far as that needs."""
    damaged = set(_changed_files(part, {key: record["files"][key] for key in keys}))
    if not damaged:
        return
    remaining = set(damaged)
    # The record's own copy of the manifest comes first, since a later release may describe the same data otherwise.
    for key, content in chain([(NODE, record["manifest"].encode())], files):
        if key in remaining and records.stamp(content) == record["files"][key]:
            part.write(key, content)
            remaining.remove(key)
        if not remaining:
            note(f"{part}: rewrote {len(damaged):,} damaged files of the plan")
            return
    raise _not_reproduced(part, min(remaining))


def _surviving_id(part: Location) -> str | None:
    """Return the part's id according to any intact record but the plan's, or None if there is no such record."""
    for name in records.committed(part) - {PLAN}:
        if record := intact_record(part, name):
            return record["id"]
    return None


def require_id(part: Location, part_id: str) -> None:
    if _surviving_id(part) not in (None, part_id):
        raise _not_reproduced(part, records.record_key(PLAN))


def _not_reproduced(part: Location, key: str) -> DFlashError:
    return DFlashError(
        f"{part}/{key} needs repair and this command does not reproduce it; repeat the command that made the "
        "store, on the same kind of device and with the kernels that `info` shows (--no-pack if it shows none), "
        "or restore that file from a copy"
    )
