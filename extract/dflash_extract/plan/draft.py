"""A draft: all of a part's plan that follows from the data alone, with no weights and no GPU.

A plain run makes one in memory and completes it at once. `--plan-only` saves it in the store, with the tokens, masks
and indexes already in their final files. A later run completes that one, and then deletes the draft's own file.

Meanwhile the part has a provisional manifest, which is known by its empty id. It has no commit record, so to readers
the part is unfinished.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field

from dflash_extract.store.arrays import File, manifest_file
from dflash_extract.store.threads import in_background
from dflash_extract.target.pretrained import PretrainedTarget
from dflash_shared.storage.location import Location
from dflash_shared.storage.threads import in_threads
from dflash_shared.store import layout, records
from dflash_shared.store.layout import Manifest
from dflash_shared.store.planned import PLANNED_FILE, read_planned

_WRITES_AT_ONCE = 8


@dataclass(frozen=True)
class Draft:
    manifest: Manifest  # provisional: without an id, kernels, or what only the loaded target can tell
    tokenizer: str  # see `tokenizer_hash`
    written: records.Stamps = field(default_factory=dict)  # the plan's files that are in the store already


def tokenizer_hash(pretrained: PretrainedTarget) -> str:
    """Identify the vocabulary and the stop tokens. A draft depends on these, and not on the weights."""
    tokenizer = pretrained.optional_tokenizer
    vocabulary = {} if tokenizer is None else tokenizer.get_vocab()
    return hashlib.sha256(json.dumps([vocabulary, pretrained.stop_ids], sort_keys=True).encode()).hexdigest()


def save_draft(part: Location, draft: Draft, files: Iterable[File]) -> None:
    """Write the manifest, which marks the place as a store, then the files, and last the draft that lists them."""
    manifest = manifest_file(draft.manifest)
    part.write(layout.NODE, manifest)
    written = {}
    with in_background(_WRITES_AT_ONCE) as submit:
        for key, content in files:
            if key not in written:  # a group's description comes again with each table in the group
                written[key] = records.stamp(content)
                submit(part.write, key, content)
    # It has a copy of the manifest, since a run that is killed while it completes the plan has replaced the other.
    body = {"manifest": manifest.decode(), "tokenizer": draft.tokenizer, "files": written}
    part.write(PLANNED_FILE, records.seal(body))


def read_draft(part: Location) -> Draft | None:
    """Return the part's draft, or None if it has none or a damaged one."""
    body = read_planned(part)
    if body is None:
        return None
    manifest = layout.parse_manifest(body["manifest"].encode(), part)
    return Draft(manifest, body["tokenizer"], body["files"])


def has_whole_files(part: Location, draft: Draft) -> bool:
    def is_whole(key: str) -> bool:
        content = part.read(key)
        return content is not None and records.stamp(content) == draft.written[key]

    return all(in_threads(is_whole, draft.written))


def delete_draft(part: Location) -> None:
    if part.read(PLANNED_FILE) is not None:  # a store that is whole is not written to
        part.delete(PLANNED_FILE)
