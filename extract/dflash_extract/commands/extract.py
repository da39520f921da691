"""`dflash-extract run`: check the request, write the plan, and have the workers make the shards that are missing.

Each step skips what the store has already, so the same command again resumes and repairs.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial

from dflash_extract.inputs.sources import data_files, local_paths
from dflash_extract.plan import sizing
from dflash_extract.plan.destination import Destination, find_destination
from dflash_extract.plan.planning import write_draft, write_plan
from dflash_extract.plan.request import Request, resolve_request
from dflash_extract.settings import ExtractSettings
from dflash_extract.store import writer
from dflash_extract.workers.launch import torchrun_team
from dflash_extract.workers.roles import MEMORY_CURE, Job, compute_shards, dismiss, follow, load_leaders_target
from dflash_extract.workers.team import ShardWorkers
from dflash_shared.devices import enough_memory
from dflash_shared.errors import accessing
from dflash_shared.storage.lease import holder_of, store_lock
from dflash_shared.storage.permissions import make_subfolder, restrict
from dflash_shared.store.layout import Shard
from dflash_shared.store.part import Part
from dflash_shared.terminal import note


def extract(settings: ExtractSettings) -> bool:
    """Return whether this process should report the result. Under torchrun, only rank 0 does."""
    with enough_memory(MEMORY_CURE), torchrun_team(settings.stall_seconds) as team:
        if team is not None and team.rank > 0:
            follow(settings, team)
            return False
        _write_store(settings, team)
        return True


def _write_store(settings: ExtractSettings, team: ShardWorkers | None) -> None:
    with data_files(settings) as files:
        request = resolve_request(settings, files)
        find_destination(request)  # its refusals must come before the lock, which is itself a write
        with store_lock(request.store), _restricted_destination(request) as destination:
            if settings.plan_only:
                write_draft(request, destination)
                dismiss(team)
                return

            # The weights load at most once, and not at all if the store is whole.
            load_target = cache(partial(load_leaders_target, request, destination))
            # Planning tokenises the data, unless `--plan-only` has, and fits the codec to a sample of the states.
            part = write_plan(request, destination, load_target)
            shards = _missing_shards(request, part)
            job = Job(destination.number, shards, request.pretrained.revision, holder_of(request.store))
            compute_shards(request, part, job, load_target, team)
            writer.finish(part.location, part.manifest)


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
