"""`dflash-extract run`: check the request, write the plan, and have the workers make the shards that are missing.

Each step skips what the store has already, so the same command again resumes and repairs.
"""

from collections.abc import Callable
from functools import cache, partial

from dflash_extract.inputs.sources import data_files
from dflash_extract.plan import sizing
from dflash_extract.plan.destination import Destination, find_destination
from dflash_extract.plan.planning import plan_files
from dflash_extract.plan.request import Request, resolve_request
from dflash_extract.settings import ExtractSettings
from dflash_extract.store import writer
from dflash_extract.target.forward import Target
from dflash_extract.workers.roles import MEMORY_CURE, Job, compute_shards, follow, load_leaders_target, torchrun_team
from dflash_extract.workers.team import ShardWorkers
from dflash_shared.devices import enough_memory
from dflash_shared.storage.lease import store_lock
from dflash_shared.store.layout import Shard
from dflash_shared.store.part import Part, open_part
from dflash_shared.terminal import note


def extract(settings: ExtractSettings) -> bool:
    """Return whether this process should report the result. Under torchrun, only rank 0 does."""
    with enough_memory(MEMORY_CURE), torchrun_team() as team:
        if team is not None and team.rank > 0:
            follow(settings, team)
            return False
        _write_store(settings, team)
        return True


def _write_store(settings: ExtractSettings, team: ShardWorkers | None) -> None:
    with data_files(settings) as files:
        request = resolve_request(settings, files)
        find_destination(request)  # its refusals must come before the lock, which is itself a write
        with store_lock(request.store):
            destination = find_destination(request)  # again, since another writer may have come in between
            # The weights load at most once, and not at all if the store is whole.
            load_target = cache(partial(load_leaders_target, request, destination))

            # Planning tokenises the data, and runs the target on a sample of it to fit the codec.
            part = _write_plan(request, destination, load_target)
            shards = _missing_shards(request, part)
            job = Job(destination.number, shards, request.pretrained.revision)
            compute_shards(request, part, job, load_target, team)
            writer.finish(part.location, part.manifest)


def _write_plan(request: Request, destination: Destination, load_target: Callable[[], Target]) -> Part:
    """Write or repair the part's plan if it needs that, and open the part."""
    make_files = partial(plan_files, request, destination, load_target)
    writer.ensure_plan(destination.location, make_files, destination.first_part, recheck=request.settings.recheck)
    return open_part(request.store, destination.number)


def _missing_shards(request: Request, part: Part) -> list[Shard]:
    """List the shards to compute, and check that the disk has room. A damaged one loses its commit record here."""
    shards = writer.missing_shards(part.location, part.manifest, recheck=request.settings.recheck)
    if shards:
        sizing.require_room(request.store, sizing.shard_bytes(part, shards))
    else:
        note(f"{part.location} has all its shards already")
    return shards
