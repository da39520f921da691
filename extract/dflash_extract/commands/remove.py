"""`dflash-extract remove`: deletes conversations from a store in place, so that a kill at any moment is safe.

1. Write the documents that stay in the affected shards to new shards, which no manifest lists yet.
2. Write each changed part's new manifest, tables and plan below `removal/`.
3. **Commit**, by writing one record. From then on, readers take the files in `removal/` for the store's.
4. Move those files into place, and delete every file that the store no longer lists.
5. Delete the record.

So a reader finds either all of the old documents or just those that stay. The same command again keeps the shards that
step 1 has committed, or finishes step 4.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from itertools import chain

import numpy as np
import torch

from dflash_extract.edit.subset import Choice, Subset, source_names, write_shards
from dflash_extract.settings import RemoveSettings
from dflash_extract.write import writer
from dflash_extract.write.arrays import skeleton, with_dimension_names
from dflash_extract.write.writer import readable
from dflash_shared.errors import DFlashError
from dflash_shared.storage.lease import store_lock
from dflash_shared.storage.location import Location
from dflash_shared.storage.permissions import restrict
from dflash_shared.store import layout, lookup, records
from dflash_shared.store.layout import PLANNED, SPLITS
from dflash_shared.store.part import Part
from dflash_shared.store.reader import open_all_parts
from dflash_shared.store.sources import abridged
from dflash_shared.terminal import note

_FIXED = re.compile(r"target/|codec/|statistics/(mean|std)/")  # the files of a plan that a removal leaves as they are
_WHAT_REMAINS = """\
These still reflect the removed documents:
- The channel statistics and the codec's tables, which are averages over a sample that may have had them.
- Hashes of openings that they shared with other documents.
- Stores made from this one, a --cache-dir, the Hub's cache and history, backups, a bucket's versions, a dataset card.
- Drafters that were trained on them. Their runs will not resume.
- Your data files. An --append of a changed file that has them would add them again."""


def remove(path: str, settings: RemoveSettings, confirm: Callable[[], None]) -> dict[str, int]:
    """Return the facts that `--json` prints. `confirm` is called once the user has been told them, and may raise."""
    root = Location(path)
    layout.read_manifest(next(layout.part_locations(root)))  # refuse what is no store before the lock is written
    if root.folder and (link := next((each for each in root.folder.rglob("*") if each.is_symlink()), None)):
        raise DFlashError(f"{link} is a link, whose target would keep the data; put the file itself in its place")

    with store_lock(root):
        record = records.seal({"record": records.REMOVAL, "source": settings.source, "data": settings.data})
        is_resumed = root.read(records.record_key(records.REMOVAL)) == record  # then nothing may be left to remove
        if records.has_unfinished_removal(root):
            note("finishing the removal that was interrupted")
            _apply(root)
        store = open_all_parts(path)
        names = source_names([store], () if is_resumed else settings.source or ())
        choice = Choice(store, set(names).difference(settings.source or ()))
        if settings.data:
            from dflash_extract.edit.matching import matching_documents  # only this waits for transformers

            choice.is_kept &= ~matching_documents(store, settings)
        if not choice.is_kept.any():
            raise DFlashError(f"that is every document of {path}; delete the store itself")

        subsets = [Subset(choice, number, in_place=True) for number in range(len(store.parts))]
        index = np.concatenate([store.index(split) for split in SPLITS])
        facts = {
            "documents": int((~choice.is_kept).sum()),
            "tokens": int(index["length"][~choice.is_kept].sum()),
            "shards_deleted": sum(len(subset.old.manifest.shards()) - len(subset.intact) for subset in subsets),
            "shards_written": sum(len(subset.repacked) for subset in subsets),
            "estimated_bytes_written": sum(subset.repacked_bytes() for subset in subsets),
        }
        if any(subset.is_changed for subset in subsets):
            _announce(choice, index, facts)
            confirm()
            _stage(root, subsets)
            root.write(records.record_key(records.REMOVAL), record)
            _apply(root)
        elif not is_resumed:
            raise DFlashError(f"{path} has no conversation of --data, so nothing was removed; check the file")
    note(_WHAT_REMAINS)
    return facts


def _announce(choice: Choice, index: np.ndarray, facts: dict[str, int]) -> None:
    store, is_removed = choice.store, ~choice.is_kept
    by_source = lookup.count_by_source(store.manifest.sources, index[is_removed])
    sources = abridged([f"{name} {counts['documents']:,}" for name, counts in by_source.items() if counts["documents"]])
    size = readable(facts["estimated_bytes_written"])
    note(
        f"removing {facts['documents']:,} of the {len(store):,} documents of {store.path} ({', '.join(sources)}), "
        f"with {facts['tokens']:,} tokens\nthat deletes {facts['shards_deleted']:,} shards, and first writes their "
        f"other documents to {facts['shards_written']:,} new ones, of about {size}"
    )
    if shared := choice.is_kept[store.copies()["document"]].sum() - len(choice.copies()):
        note(f"{shared:,} more of its documents stay, because other sources have them too")
    linked = store.conversations("all").ids
    if len(related := index[choice.is_kept & np.isin(linked, linked[is_removed])]):
        note(
            f"warning: {len(related):,} documents stay that share a question or an exchange with them, "
            f"such as {store.manifest.name_of(related[0])}"
        )


def _stage(root: Location, subsets: list[Subset]) -> None:
    """Steps 1 and 2. The parts after a changed one change too, since a part's id depends on that of the one before."""
    writer.delete_below(root, records.REMOVAL)
    previous: Part | None = None
    for number, subset in enumerate(subsets):
        old, location = subset.old.manifest, layout.part_location(root, number)
        previous_id = previous.manifest.id if previous else None
        if not subset.is_changed and previous_id == old.previous_id:
            previous = subset.old
            continue

        # The command that made the part still knows it by its data, and so repairs it and never refills it.
        changes = {"previous_id": previous_id, "former_ids": list(old.ids)}
        changes["data_sha256"] = old.data_sha256 or old.sources[0].sha256
        subset.manifest = manifest = subset.manifest.model_copy(update=changes).identified()
        intact = {layout.shard_key(f"{split}/{name}", shard, 1) for split, shard in subset.intact for name in PLANNED}
        stamps = {key: stamp for key, stamp in subset.old.plan_stamps.items() if key in intact or _FIXED.match(key)}
        nodes = [key for key in stamps if key.endswith(layout.NODE)]  # which lack dimension names in an earlier format
        named = (with_dimension_names(key, subset.old.file(key)) for key in nodes)
        stamps = {key: stamp for key, stamp in stamps.items() if key not in nodes}
        writer.require_room(root, subset.repacked_bytes())
        stamps |= writer.write_files(location, subset.token_files())
        staged = layout.StagedPart(root, number)
        restrict(staged.staged, [location / layout.NODE], is_folder=True)
        writer.commit_plan(staged.staged, chain(skeleton(manifest), named, subset.table_files()), previous, stamps)

        previous = Part(staged, previous)
        missing = []
        for shard in subset.repacked:
            name = records.shard_record(*shard)
            if writer.bad_files(location, name, [manifest.id]):
                location.delete(records.record_key(name))  # it may be that of another removal, which was never finished
                missing.append(shard)
        write_shards(subset, previous, location, missing, torch.device("cpu"))


def _apply(root: Location) -> None:
    """Steps 4 and 5."""
    staged = root / records.REMOVAL
    for key in staged.keys():  # noqa: SIM118 (it is no dict)
        root.write(key, staged.read(key) or b"")
    writer.delete_below(root, records.REMOVAL)

    for number, _ in enumerate(layout.part_locations(root)):
        part = layout.part_location(root, number)
        manifest, stamps = layout.read_manifest(part)
        with suppress(records.Damage):  # a repair has to wait for this removal, which must not wait for the repair
            writer.finish(part, manifest)
        listed = {*(stamps or ()), records.record_key(records.REMOVAL)}
        listed |= {records.record_key(name) for name in (records.PLAN, records.COMPLETE)}
        for split, shard in manifest.shards():
            listed.add(records.record_key(records.shard_record(split, shard)))
            arrays = layout.split_arrays(manifest, split)
            listed.update(layout.shard_key(f"{split}/{name}", shard, rank=2) for name in arrays)
        for folder in (*SPLITS, "commits"):
            writer.delete_below(part, folder, keep=listed)
    root.delete(records.record_key(records.REMOVAL))
