"""`dflash-extract run`: check the request, write the plan, and have the workers make the shards that are missing.

Each step skips what the store has already, so the same command again resumes and repairs.
"""

from dflash_extract.inputs.sources import data_files
from dflash_extract.plan.request import resolve_request
from dflash_extract.plan.steps import prepared
from dflash_extract.settings import ExtractSettings
from dflash_extract.workers.launch import torchrun_team
from dflash_extract.workers.roles import MEMORY_CURE, Job, compute_shards, dismiss, follow
from dflash_extract.workers.team import ShardWorkers
from dflash_shared.devices import enough_memory
from dflash_shared.storage.lease import holder_of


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
        with prepared(request) as remaining:
            if remaining is None:
                dismiss(team)
                return
            job = Job(remaining.part_number, remaining.shards, request.pretrained.revision, holder_of(request.store))
            compute_shards(request, remaining.part, job, remaining.load_target, team)
