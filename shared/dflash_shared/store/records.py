"""Commit records, which decide when a file of a store counts as written.

Zarr reads a missing shard as zeros and raises no error, and a drafter trained on zeros still converges. So the arrays
alone cannot tell a finished store from one whose extraction was killed. Instead, files count only once a small JSON
record in `commits/` lists each of them with its size and checksum. A record is written after all the files that it
lists, so a crash leaves at worst some files without a record, and the next run writes those again.

Each part of a store has three kinds of record, which are written in this order:

1. `plan` covers all that is fixed before the first shard: the manifest, the tables, the tokens and the masks.
2. One record for each shard, such as `train-000017`, covers that shard's states and teacher. **A shard counts as
   written when this record exists.**
3. `complete` says that all the others exist. A reader requires it, and so need not fetch every shard's record.

A record also carries a checksum of itself. After `--plan-only` there is no record yet, and `planned.json` lists what
has been written.
"""

import json
import re
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field

from dflash_shared.errors import DFlashError
from dflash_shared.storage.location import Location
from dflash_shared.storage.sealed import checksum

PLAN = "plan"
COMPLETE = "complete"
REMOVAL = "removal"  # the record that commits a removal, and the folder of its files
PLANNED_FILE = "planned.json"
CODEC_GROUP = "codec/zarr.json"  # a plan lists this file if its part has tables of its own
REPEAT_COMMAND = "repeat the `dflash-extract` command that wrote it, with its --append if any"
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)  # from odd JSON

Stamps = dict[str, list[Any]]  # each file's size and checksum, by its key
Record = dict[str, Any]  # a record's body: its name under "record", its part's "id", and usually "files", its stamps
Count = Annotated[int, Field(ge=0, lt=2**62, strict=True)]


class _Body(BaseModel):
    """The types in a record. No folder in a key starts with a dot, so none leads out of the store."""

    id: str = ""
    manifest: str = ""
    files: dict[Annotated[str, Field(pattern=r"^(\w[\w.]*/)*\w[\w.]*$", max_length=200)], tuple[Count, str]] = {}
    bytes: dict[str, Count] = {}


_REQUIRED = {PLAN: {"id", "files", "manifest"}, COMPLETE: {"id", "bytes"}, None: {"files", "manifest"}}


class Damage(DFlashError):
    """A file that should be in a store is missing, or is not what was written."""

    def __init__(self, location: Location, key: str) -> None:
        super().__init__(f"{location}/{key} is missing or damaged; to repair it, {REPEAT_COMMAND}")

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker pickles its errors, and this constructor cannot be called again with just the message.
        return DFlashError, self.args


def require(*conditions: Any) -> None:
    """Raise one of `MALFORMED` unless each condition, or each element of one, is true."""
    if not all(map(np.all, conditions)):
        raise ValueError


def stamp(content: bytes) -> list[Any]:
    """Return what a record says of a file: its size and checksum. It is a list, to equal one that is read from JSON."""
    return [len(content), checksum(content)]


def read_checked(part: Location, key: str, stamps: Stamps) -> bytes:
    """Read a file, and raise `Damage` unless it matches its stamp."""
    content = part.read(key)
    if content is None or stamp(content) != stamps.get(key):
        raise Damage(part, key)
    return content


def tables_id(plan: Stamps) -> str:
    """Identify a codec's tables by the checksums of their chunks, which the plan's record lists."""
    checksums = [file_checksum for key, (_size, file_checksum) in sorted(plan.items()) if re.match("codec/.*/c/", key)]
    return checksum(" ".join(checksums).encode())


def shard_record(split: str, shard: int) -> str:
    return f"{split}-{shard:06d}"


def record_key(name: str) -> str:
    return f"commits/{name}.json"


def seal(body: Record) -> bytes:
    """Return the content of a record's file: the body as canonical JSON, wrapped together with its checksum.

    Unlike in `storage.sealed`, the checksum is of the stored bytes, so that a reader in any language can check it.
    """
    text = json.dumps(body, separators=(",", ":"), sort_keys=True, allow_nan=False)
    return f'{{"xxh3":"{checksum(text.encode())}","body":{text}}}'.encode()


def unseal(content: bytes) -> Record | None:
    """Undo `seal`, or return None if the content is damaged."""
    try:
        body = json.loads(content)["body"]
        has_fields = _Body.model_validate(body).model_fields_set >= _REQUIRED.get(body.get("record"), {"id", "files"})
        is_intact = has_fields and seal(body) == content  # sealing the body again checks every byte
    except MALFORMED:
        return None
    return body if is_intact else None


def read_record(location: Location, name: str) -> Record | None:
    """Return a record's body, or None if it was never written. Raises `Damage` if the record itself is damaged."""
    key = record_key(name)
    content = location.read(key)
    if content is None:
        return None
    body = unseal(content)
    if body is None or body.get("record") != name:  # the name catches a record that was copied to the wrong place
        raise Damage(location, key)
    return body


def read_planned(part: Location) -> Record | None:
    """Return the body of the part's `planned.json`, or None if it has none or a damaged one."""
    return unseal(part.read(PLANNED_FILE) or b"")


def has_unfinished_removal(store: Location) -> bool:
    """Say whether a removal has been committed, and has not yet moved its files into place and deleted the old ones."""
    return store.read(record_key(REMOVAL)) is not None


def require_no_removal(store: Location) -> None:
    if has_unfinished_removal(store):
        raise DFlashError(f"{store} has an unfinished removal; repeat its `dflash-extract remove` first")


def committed(location: Location) -> set[str]:
    """Return the names of the records that exist in a part, without reading them."""
    return {key.removesuffix(".json") for key in location.keys("commits/") if key.endswith(".json")}
