"""Committing one part of a store: the plan, then shard after shard, then the record that ends it.

The caller holds the store's lock. Every step can be repeated after a crash, and repeating it repairs.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from dflash_extract.arrays import File
from dflash_extract.damage import bad_files, bad_shards, in_threads, whole_record
from dflash_shared.errors import DFlashError
from dflash_shared.store import records
from dflash_shared.store.layout import Manifest, Shard
from dflash_shared.store.location import Location
from dflash_shared.store.records import COMPLETE, PLAN
from dflash_shared.terminal import note


def ensure_plan(part: Location, files: Callable[[], Iterable[File]], *, recheck: bool = True) -> None:
    """Write the plan, or what is damaged of it. `files` is called only if that is needed."""
    bad = set(bad_files(part, PLAN, contents=recheck))
    if not bad:
        return
    record = whole_record(part, PLAN)
    has_shards = bool(records.committed(part) - {PLAN})
    stamps: records.Stamps = {}
    with in_background(8) as submit:
        for key, content in files():
            if key in stamps or (record and key not in bad):
                continue
            stamps[key] = records.stamp(content)
            if record:
                same = stamps[key] == record["files"][key]
            else:  # shards that are already encoded fix the codec's tables
                same = not (has_shards and key.startswith("codec/")) or part.read(key) == content
            if not same:
                raise _not_rebuilt(part, key)
            if len(stamps) == 1:
                part.write(key, content)  # the manifest, which marks the folder as ours before all else
            else:
                submit(part.write, key, content)
    if not record:
        part.write(records.record_key(PLAN), None)
        _commit(part, PLAN, files=stamps)
    elif left := bad - set(stamps):
        raise _not_rebuilt(part, min(left))
    else:
        note(f"{part}: rewrote {len(bad):,} damaged files of the plan")


def missing_shards(part: Location, manifest: Manifest, *, recheck: bool = True) -> list[Shard]:
    """Shards that are still to be written. Damaged ones lose their record, and so join them."""
    todo, present = list(bad_shards(part, manifest, contents=recheck)), records.committed(part)
    damaged = [name for shard in todo if (name := records.shard_record(*shard)) in present]
    for name in [COMPLETE, *damaged] if todo else ():
        part.write(records.record_key(name), None)
    if damaged:
        note(f"{part}: rewriting {len(damaged):,} damaged shards")
    return todo


def write_shard(part: Location, shard: Shard, files: Iterable[File]) -> None:
    stamps = {}
    with in_background(4) as submit:
        for key, content in files:
            stamps[key] = records.stamp(content)
            submit(part.write, key, content)
    _commit(part, records.shard_record(*shard), files=stamps)


def finish(part: Location, manifest: Manifest) -> None:
    """One record that stands for all the others, so that readers need not fetch them."""
    if whole_record(part, COMPLETE):
        return
    names = [PLAN, *(records.shard_record(*shard) for shard in manifest.shards())]
    sizes: Counter[str] = Counter()
    for name, record in zip(names, in_threads(lambda each: whole_record(part, each), names), strict=True):
        if record is None:
            raise records.Damage(part, records.record_key(name))
        for key, (size, _) in record["files"].items():
            sizes["/".join(key.split("/")[:2])] += size
    part.write(records.record_key(COMPLETE), None)
    _commit(part, COMPLETE, bytes=sizes)


@contextmanager
def in_background(limit: int) -> Iterator[Callable[..., None]]:
    """Yield `submit(work, *arguments)`, which waits while `limit` calls are running. Errors come back."""
    running: deque[Future[None]] = deque()

    def submit(work: Callable[..., None], *arguments: Any) -> None:
        if len(running) == limit:
            running.popleft().result()
        running.append(pool.submit(work, *arguments))

    with ThreadPoolExecutor(limit) as pool:
        yield submit
        for future in running:
            future.result()


def _commit(part: Location, name: str, **body: Any) -> None:
    if not part.swap(records.record_key(name), records.seal({"record": name} | body)):
        raise DFlashError(f"another process is writing {part}; when it has ended, repeat the command")


def _not_rebuilt(part: Location, key: str) -> DFlashError:
    return DFlashError(
        f"{part}/{key} needs repair and this command does not reproduce it; repeat the command that made the "
        "store, on the same kind of device, or restore that file from a copy"
    )
