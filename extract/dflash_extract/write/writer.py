"""Commits the files of a store's part so that a crash at any moment is safe, and finds and repairs damaged ones.

Each step writes its files first and its commit record last, and nothing counts as written until that record exists
(`dflash_shared.store.records` says why). A record lists each file's checksum, so a repair makes the files again and
accepts only the same bytes. The caller holds the store's lock.

Functions take their `files` as a lazy iterator, since making them may tokenise all the data or load the target.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any

from numcodecs.checksum32 import CRC32C

from dflash_extract.write.arrays import File
from dflash_shared.errors import DFlashError
from dflash_shared.storage.local import Folder
from dflash_shared.storage.location import Location
from dflash_shared.storage.retry import in_threads
from dflash_shared.store import records
from dflash_shared.store.layout import NODE, Manifest, Shard, StoredManifest, parse_manifest, part_location
from dflash_shared.store.part import Part
from dflash_shared.store.records import COMPLETE, PLAN, PLANNED_FILE, Record, Stamps
from dflash_shared.terminal import note, progress

_PLAN_WRITES_AT_ONCE = 8
_SHARD_WRITES_AT_ONCE = 4
_RECORD_READS_AT_ONCE = 32
_SHARD_READS_AT_ONCE = 2  # each has several files in memory


def commit_tokens(part: Location, files: Iterator[File], tokenizer_hash: str) -> Record:
    """Write the tokens and the indexes, and return their record. The manifest comes first in `files`.

    The plan's record will list these files too, so this one is deleted once that exists.
    """
    manifest_file = _write_manifest(part, files)
    stamps = _write_files(part.write, files, _PLAN_WRITES_AT_ONCE)
    record = {"manifest": manifest_file.decode(), "tokenizer": tokenizer_hash, "files": stamps}
    part.write(PLANNED_FILE, records.seal(record))
    return record


def commit_plan(part: Location, files: Iterator[File], previous: Part | None, written: Stamps | None = None) -> None:
    """Write and commit all that precedes the shards. The manifest comes first in `files`.

    Usually the part is new, but it may be one that has lost its plan's record.
    previous: the part before this one. written: files that are in place already, and need only be listed.
    """
    manifest_file = _write_manifest(part, files)
    written = written or {}
    # States that are stored already need the codec's tables as they are, and another device would fit others.
    keeps_tables = surviving_id(part) is not None or bool(part_location(part, 1).read(NODE))

    def to_write() -> Iterator[File]:
        for key, content in files:
            if keeps_tables and key.startswith("codec/") and not key.endswith(NODE):
                yield key, _intact_chunk(part, key)
            elif key not in written:
                yield key, content

    stamps = written | _write_files(part.write, to_write(), _PLAN_WRITES_AT_ONCE) | {NODE: records.stamp(manifest_file)}
    # The copy of the manifest lets a repair restore it exactly, with the versions that first wrote it.
    body: Record = {"files": stamps, "manifest": manifest_file.decode()}
    if previous and records.CODEC_GROUP not in stamps:
        body["tables"] = previous.tables_id
    part.delete(records.record_key(PLAN))  # a damaged one would block the commit
    _commit(part, PLAN, parse_manifest(manifest_file, part).id, body)


def write_shard(part: Location, part_id: str, shard: Shard, files: Iterable[File]) -> None:
    """Write a shard's files, wait until all of them are stored, and commit them. Only then does the shard count."""
    stamps = _write_files(part.write, files, _SHARD_WRITES_AT_ONCE)
    _commit(part, records.shard_record(*shard), part_id, {"files": stamps})


def finish(part: Location, manifest: Manifest) -> None:
    """Check that the plan and every shard are committed, and write the `complete` record that lets readers in."""
    if part.folder:
        Folder(part.folder).delete_unfinished()
    if not bad_files(part, COMPLETE, manifest.id):
        return
    names = [PLAN] + [records.shard_record(*shard) for shard in manifest.shards()]
    bytes_by_folder: Counter[str] = Counter()  # for `info`, such as {"train/hidden": ...}
    for name, record in zip(names, in_threads(partial(intact_record, part), names), strict=True):
        if record is None or record["id"] != manifest.id:
            raise records.Damage(part, records.record_key(name))
        for key, (size, _checksum) in record["files"].items():
            folder = "/".join(key.split("/")[:2])
            bytes_by_folder[folder] += size
    part.delete(records.record_key(COMPLETE))  # a damaged one would block the commit
    _commit(part, COMPLETE, manifest.id, {"bytes": bytes_by_folder})


def _write_manifest(part: Location, files: Iterator[File]) -> bytes:
    """Write the first of the files, and return its content. It goes alone, since it marks the folder as a store."""
    version = part.read_version(NODE).version
    _, content = next(files)
    part_id = parse_manifest(content, part).id
    if part_id and surviving_id(part) not in (None, part_id):
        raise not_reproduced(part, records.record_key(PLAN))
    if not part.compare_and_swap(NODE, content, version):
        raise _second_writer(part)
    return content


def _write_files(write: Callable[[str, bytes], None], files: Iterable[File], threads: int) -> Stamps:
    stamps = {}
    with in_background(threads) as submit:
        for key, content in files:
            if key not in stamps:  # a group's `zarr.json` comes again with each table in the group
                stamps[key] = records.stamp(content)
                submit(write, key, content)
    return stamps


def _commit(part: Location, name: str, part_id: str, body: Record) -> None:
    """Write a record, but only if there is none. That catches a second writer even where the lock has failed."""
    if not part.compare_and_swap(records.record_key(name), records.seal({"record": name, "id": part_id} | body)):
        raise _second_writer(part)


def _second_writer(part: Location) -> DFlashError:
    return DFlashError(f"another process is writing {part}; when it has ended, repeat the command")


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

    interrupted = False
    try:
        yield submit
        for future in running:
            future.result()
    except KeyboardInterrupt:
        interrupted = True
        raise
    finally:
        # Ctrl-C should not have to wait for a write, which may be retried for minutes.
        pool.shutdown(wait=not interrupted)


# Finding damage


def intact_record(part: Location, name: str) -> Record | None:
    """Read a record, and treat one that is damaged as never written: both give None."""
    try:
        return records.read_record(part, name)
    except records.Damage:
        return None


def bad_files(part: Location, name: str, part_id: str | None = None, *, contents: bool = True) -> list[str]:
    """Return the keys of the files that the record `name` lists and that are missing or differ from it.

    If the record itself is missing, damaged or from another part than `part_id`, the result is its own key. With
    `contents=False` only the record is checked, and none of its files is read.
    """
    record = intact_record(part, name)
    if record is None or (part_id is not None and record["id"] != part_id):
        return [records.record_key(name)]
    return _changed_files(part, record.get("files", {})) if contents else []  # the `complete` record lists none


def bad_shards(part: Location, manifest: Manifest, *, contents: bool = True) -> dict[Shard, list[str]]:
    """Return the shards that are damaged or not committed, in order, each with its `bad_files`."""
    names = {shard: records.shard_record(*shard) for shard in manifest.shards()}
    committed = records.committed(part)  # one listing spares a read for each shard that is not written yet

    def check(name: str) -> list[str]:
        if name not in committed:
            return [records.record_key(name)]
        return bad_files(part, name, manifest.id, contents=contents)

    # Every worker of a resumed job waits for this, and a large store has some 30,000 shards.
    verdicts = in_threads(check, names.values(), _SHARD_READS_AT_ONCE if contents else _RECORD_READS_AT_ONCE)
    bad = {}
    with progress("check", len(committed.intersection(names.values())), "shards", quiet=True) as advance:
        for (shard, name), files in zip(names.items(), verdicts, strict=True):
            if files:
                bad[shard] = files
            if name in committed:
                advance(1)
    return bad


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
    raise not_reproduced(part, min(remaining))


def surviving_id(part: Location) -> str | None:
    """Return the part's id according to any intact record but the plan's, or None if there is no such record."""
    for name in records.committed(part) - {PLAN}:
        if record := intact_record(part, name):
            return record["id"]
    return None


def open_damaged(part: Location, manifest: Manifest, folder: str) -> Part:
    """Open a part to read the tables in `folder`. If the plan's record is lost, only their own CRCs vouch for them."""
    if record := intact_record(part, PLAN):
        return Part(part, stored=StoredManifest(manifest, record["files"]))
    stamps = {folder + key: records.stamp(part.read(folder + key) or b"") for key in part.keys(folder)}
    return Part(part, stored=StoredManifest(manifest, stamps))


def _intact_chunk(part: Location, key: str) -> bytes:
    """Read a chunk of a table that no record lists any more, and check the CRC at its end."""
    content = part.read(key) or b""
    with suppress(RuntimeError, ValueError):
        if len(CRC32C(location="end").decode(content)):
            return content
    raise not_reproduced(part, key)


def not_reproduced(part: Location, key: str) -> DFlashError:
    return DFlashError(
        f"{part}/{key} needs repair and this command does not reproduce it; repeat the command that made the "
        "store, on the same kind of device and with the kernels that `info` shows (--no-pack if it shows none), "
        "or restore that file from a copy"
    )
