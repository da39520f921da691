"""All that comes before the shards: the lock, tokenising and calibration."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial

from dflash_extract.inputs.sources import local_paths
from dflash_extract.plan import sizing
from dflash_extract.plan.destination import Destination, find_destination
from dflash_extract.plan.planning import write_draft, write_plan
from dflash_extract.plan.request import Request
from dflash_extract.store import writer
from dflash_extract.target.engines import open_target
from dflash_extract.target.resuming import note_other_kernels, require_same_rounding, require_same_states
from dflash_extract.target.runner import Runner
from dflash_shared.errors import accessing
from dflash_shared.storage.lease import store_lock
from dflash_shared.storage.permissions import make_subfolder, restrict
from dflash_shared.store.layout import Shard
from dflash_shared.store.part import Part
from dflash_shared.terminal import note


@dataclass(frozen=True)
class Remaining:
    """The shards that a tokenised and calibrated part still lacks."""

    part: Part
    part_number: int
    shards: list[Shard]
    load_target: Callable[[], Runner]  # loads the weights at most once, so calibration's copy is used again


@contextmanager
def prepared(request: Request) -> Iterator[Remaining | None]:
    """Hold the store's lock while the block writes the shards, then finish the part. `--plan-only` yields None."""
    find_destination(request)  # its refusals must come before the lock, which is itself a write
    with store_lock(request.store), _restricted_destination(request) as destination:
        if request.settings.plan_only:
            write_draft(request, destination)
            yield None
            return
        load_target = cache(partial(load_leaders_target, request, destination))
        part = write_plan(request, destination, load_target)
        yield Remaining(part, destination.number, _missing_shards(request, part), load_target)
        writer.finish(part.location, part.manifest)


def load_leaders_target(request: Request, destination: Destination) -> Runner:
    """Load the target, check it against what the store holds so far, and tell the user how it runs."""
    first_part = destination.first_part
    store_manifest = first_part.manifest if first_part else destination.begun
    target = open_target(request.pretrained, request.layers, request.devices[0], request.settings)
    for remark in target.remarks:
        note(remark)
    if store_manifest:
        require_same_rounding(target, store_manifest, request.store)
    if first_part and not destination.begun:
        require_same_states(target, first_part, request.settings.max_length)
    if destination.begun:
        note_other_kernels(target, destination.begun, destination.location)
    return target


@contextmanager
def _restricted_destination(request: Request) -> Iterator[Destination]:
    destination = find_destination(request)  # again, since another writer may have come before the lock
    folder = destination.location.folder
    try:
        if folder:
            with accessing("write", folder):
                make_subfolder(folder)
            restrict(folder, local_paths(request.files), is_folder=True)
        yield destination
    finally:
        if folder and destination.number:
            with suppress(OSError):  # left empty by a refused append, a private folder would lock the readers out
                folder.rmdir()
                folder.parent.rmdir()


def _missing_shards(request: Request, part: Part) -> list[Shard]:
    """List the shards to compute, and check that the disk has room. A damaged one loses its commit record here."""
    shards = writer.missing_shards(part.location, part.manifest, recheck=request.settings.recheck)
    if shards:
        sizing.require_room(request.store, sizing.shard_bytes(part, shards))
    else:
        note(f"{part.location} has all its shards already")
    return shards
